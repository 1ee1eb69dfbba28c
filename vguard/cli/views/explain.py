"""The report of `vguard explain`, for people and as JSON."""

from collections.abc import Callable, Iterator

from vguard.cli.output import wrap
from vguard.core.documents import SCHEMA, Document
from vguard.core.failure import Cause, Diagnosis
from vguard.diagnosis.scanner import LogScanner

_WHEN = {"startup": " at start", "serving": " while serving", None: ""}


def explain_document(diagnosis: Diagnosis, scanner: LogScanner, scrub: Callable[[str], str]) -> Document:
    return {
        "schema": SCHEMA,
        "cause": diagnosis.cause.value,
        "phase": diagnosis.phase,
        "summary": scrub(diagnosis.summary),
        "evidence": [{"line": item.line, "text": scrub(item.text)} for item in diagnosis.evidence],
        "remedy": diagnosis.advice,
        "earlier_failures": {cause.value: count for cause, count in scanner.earlier_failures().items()},
    }


def explain_text(diagnosis: Diagnosis, scanner: LogScanner, scrub: Callable[[str], str], width: int | None) -> str:
    """`width` wraps it. Unwrapped, each paragraph is one line."""
    return "\n".join(_lines(diagnosis, scanner, scrub, width))


def _lines(diagnosis: Diagnosis, scanner: LogScanner, scrub: Callable[[str], str], width: int | None) -> Iterator[str]:
    yield f"Cause: {diagnosis.cause}{_WHEN[diagnosis.phase]}"
    yield from wrap(scrub(diagnosis.summary), width, "  ")
    if diagnosis.cause is Cause.NONE and not diagnosis.evidence and not scanner.milestones and not scanner.is_up:
        yield from wrap("Nothing in it looks like vLLM's output.", width, "  ")
    if diagnosis.evidence:
        yield "\nEvidence:"
        for item in diagnosis.evidence:
            yield from wrap(scrub(item.text), width, f"  line {item.line}: ", "    ")
    yield "\nRemedy:" if diagnosis.cause is not Cause.NONE else "\nNote:"
    yield from wrap(diagnosis.advice, width, "  ")
    if earlier := scanner.earlier_failures():
        total, counts = sum(earlier.values()), ", ".join(f"{count} {cause}" for cause, count in earlier.items())
        yield ""
        yield from wrap(f"{total} earlier failure{'s' if total > 1 else ''} in this log: {counts}.", width)
    if scanner.recovered:
        yield "\nvLLM served again after this failure."
