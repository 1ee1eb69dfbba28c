"""The report of `vguard check`, for people and as JSON."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import click

from vguard.checkpoint.location import model_name
from vguard.cli.output import table, wrap
from vguard.core.documents import SCHEMA, Document
from vguard.core.finding import Finding
from vguard.core.launch import Launch
from vguard.core.text import ranges, size
from vguard.preflight.fit import Fit, Range
from vguard.preflight.rule import plural

Scrub = Callable[[str], str]

_COLOURS = {"error": "red", "fix": "cyan", "warning": "yellow", "note": "blue"}
_SHOWN = (
    *("model", "host", "port", "uds", "tensor_parallel_size", "pipeline_parallel_size", "data_parallel_size"),
    *("distributed_executor_backend", "max_model_len", "max_num_batched_tokens", "max_num_seqs"),
    *("gpu_memory_utilization", "enable_chunked_prefill", "dtype", "quantization"),
)
_INDENT = " " * 9


def check_document(launch: Launch, findings: Sequence[Finding], fit: Fit | None, scrub: Scrub) -> Document:
    def shown(key: str) -> Any:
        value = launch.given("--" + key.replace("_", "-"))
        if isinstance(value, float) and not math.isfinite(value):
            return None  # JSON has no NaN or infinity
        return scrub(value) if isinstance(value, str) else value

    return {
        "schema": SCHEMA,
        "vllm_version": str(launch.version) if launch.version else None,
        "launch": {key: shown(key) for key in _SHOWN},
        "findings": [
            {"rule": f.rule, "severity": f.severity, "message": f.message, "remedy": f.remedy} for f in findings
        ],
        "fit": fit and _fit_document(fit),
    }


def _fit_document(fit: Fit) -> Document:
    return {
        "weights_bytes": fit.weights,
        "kv_bytes_per_token": fit.kv_per_token,
        "kv_tokens": fit.tokens,
        "longest_request": fit.longest,
        "concurrency": fit.concurrency and [round(each, 2) for each in fit.concurrency],
        "smallest_tensor_parallel_size": fit.smallest_tensor_size,
        "gpus": [
            {"index": g.gpu.index, "name": g.gpu.name, "budget_bytes": g.budget, "kv_cache_bytes": g.kv_cache}
            for g in fit.gpus
        ],
    }


def check_text(launch: Launch, findings: Sequence[Finding], fit: Fit | None, scrub: Scrub, width: int | None) -> str:
    """Styled text; `width` wraps it. Unwrapped, each message and each remedy is one line."""
    title = f"{scrub(model_name(launch) or 'No model')} on vLLM {launch.version or 'of unknown version'}"
    blocks = [click.style("\n".join(wrap(title, width)), bold=True)]
    blocks += ["\n".join(_finding(finding, width)) for finding in findings]
    if fit:
        blocks += ["\n".join(lines) for lines in (list(_table(fit, width)), list(_figures(fit))) if lines]
    return "\n\n".join([*blocks, _verdict(findings, width)])


def _finding(finding: Finding, width: int | None) -> Iterator[str]:
    label = click.style(finding.severity.ljust(len(_INDENT)), fg=_COLOURS[finding.severity], bold=True)
    first, *rest = wrap(f"{finding.rule}: {finding.message}", width, _INDENT)
    yield label + click.style(finding.rule, bold=True) + first.removeprefix(_INDENT + finding.rule)
    yield from rest
    if finding.remedy:
        yield from (click.style(line, fg="green") for line in wrap(finding.remedy, width, _INDENT))


def _table(fit: Fit, width: int | None) -> Iterator[str]:
    if not fit.gpus:
        return
    rows = [("GPU", "Name", "Memory", "Free", "For vLLM", "Weights", "KV cache")]
    for each in fit.gpus:
        gpu = each.gpu
        sizes = ("?" if value is None else size(value) for value in (gpu.total, gpu.free, each.budget, fit.weights))
        total, free, budget, weights = sizes
        rows.append((str(gpu.index), gpu.name, total, free, budget, weights, _span(each.kv_cache, _gib)))
    header, *body = table(rows, align=["left"] * 2 + ["right"] * 5)
    if width and len(header) > width:  # the names go above the table
        for name in dict.fromkeys(each.gpu.name for each in fit.gpus):
            indexes = [each.gpu.index for each in fit.gpus if each.gpu.name == name]
            yield from wrap(f"GPU {ranges(indexes)}: {name}", width)
        header, *body = table([(index, *sizes) for index, _, *sizes in rows], align=["left"] + ["right"] * 5)
    yield click.style(header, bold=True)
    yield from body


def _figures(fit: Fit) -> Iterator[str]:
    figures = {}
    if fit.weights is not None and not fit.gpus:
        figures["Weights"] = f"{size(fit.weights)} per GPU"
    if fit.kv_per_token:
        figures["KV per token"] = _span(fit.kv_per_token, lambda count: f"{count / 1024:.1f} KiB") + " per GPU"
    if fit.longest:
        figures["Longest request"] = _span(fit.longest, "{:,}".format) + " tokens"
    if fit.concurrency:
        low, high = (f"{each:.1f}" for each in fit.concurrency)
        figures["At once"] = f"{low if low == high else f'{low} to {high}'} requests of {fit.length:,} tokens"
    if fit.smallest_tensor_size:
        figures["Smallest safe TP"] = str(fit.smallest_tensor_size)
    yield from (f"{name:19}{value}" for name, value in figures.items())


def _gib(count: int) -> str:
    return f"{count / 2**30:.1f} GiB"


def _span(span: Range, show: Callable[[int], str]) -> str:
    low, high = show(span.low), show(span.high)
    return high if low == high else f"{low.partition(' ')[0]} to {high}"


def _verdict(findings: Sequence[Finding], width: int | None) -> str:
    counts = Counter(finding.severity for finding in findings)
    tally = ", ".join(plural(count, severity).replace("fixs", "fixes") for severity, count in counts.items())
    if not counts["error"]:
        return click.style("No error found", fg="green", bold=True) + (f": {tally}." if tally else ".")
    rules = ",".join(dict.fromkeys(finding.rule for finding in findings if finding.severity == "error"))
    verdict = click.style("vLLM would fail", fg="red", bold=True)
    override = f"If that is wrong, override it with `vguard --skip-check {rules}`."
    gap = " " if width is None else "\n"
    return f"{verdict}: {tally}.{gap}" + "\n".join(wrap(override, width))
