"""Decides from its answers to one fixed request, the canary, whether an engine that serves has gone wrong.

Only a flaw that no working model shows is proof. An answer that merely differs is not, since batching and new weights
change answers too.
"""

import math
import re

from vguard.core.samples import ModelOutput

IN_A_ROW = 3
_ADOPTED_AFTER = 20  # a different answer that has come this often in a row is the model's own
# Six times the same, of the canary's eight tokens: the first comes from the prefill, which may be sound.
_REPEATED_END = re.compile(r"(.{1,64}?)\1{5}\Z", re.DOTALL)
_HABIT = 3  # times the same
_LONGEST_TEXT = 1024
_SAME_DIRECTION = 0.99  # the cosine between two embeddings of one text


def flaw_in(output: ModelOutput, usual: ModelOutput | None = None) -> str | None:
    """Completes "the answer ...". What the `usual` answer repeats too is a habit, which batching may draw out."""
    if not all(map(math.isfinite, output.values)):
        return "holds values that are not finite"
    if output.text is None:
        return "is all zeros" if len(output.values) > 1 and not any(output.values) else None
    repeated = _REPEATED_END.search(output.text[-_LONGEST_TEXT:])
    if repeated and usual and repeated[1] * _HABIT in (usual.text or ""):
        return None
    if not output.text.strip():
        return "is empty"
    return "repeats one token" if repeated else None


def _is_same(one: ModelOutput, other: ModelOutput) -> bool:
    if one.text is not None or other.text is not None:
        return one.text == other.text
    if len(one.values) != len(other.values):
        return False
    product = sum(a * b for a, b in zip(one.values, other.values, strict=True))
    return product >= _SAME_DIRECTION * math.hypot(*one.values) * math.hypot(*other.values)


class CanaryJudge:
    """Of one engine during one start. A canary that waits, fails or is turned away is not shown to it."""

    def __init__(self) -> None:
        # Conclusions, for the watcher to read after each answer.
        self.asks_again = False  # at once, and for log-probabilities
        self.corruption: str | None = None  # the proof that calls for a restart; given once for each run of flaws
        self.broken: str | None = None  # a warning: the answers are flawed, but a restart would not help
        self.changed: str | None = None  # a warning

        self._expected: ModelOutput | None = None
        self._last: ModelOutput | None = None
        self._flawed = self._different = self._repeated = 0  # answers in a row
        self._began_broken = self._has_been_sound = False

    def weights_may_change(self) -> None:
        """After a sleep or a weight update, the engine may hold no weights or half of them until it answers soundly."""
        self._expected = None

    def answered(self, output: ModelOutput) -> None:
        self.corruption = None
        if flaw := flaw_in(output, self._expected):
            self._take_flaw(flaw)
        else:
            self._take_sound(output)
        self._last = output

    def _take_flaw(self, flaw: str) -> None:
        self._flawed += 1
        self.asks_again = self._flawed < IN_A_ROW
        if self._flawed != IN_A_ROW:
            return
        self._began_broken |= not self._has_been_sound
        what = f"the answer to vguard's canary {flaw}"
        if self._began_broken:
            self.broken = f"{what}, and was flawed when vLLM came up. Check the weights, --dtype and --quantization"
        elif self._expected is None:
            self.broken = f"{what}, maybe from a sleep or a weight update. Load the weights, or run `vguard restart`"
        else:
            self.corruption = f"{what}, {IN_A_ROW} times in a row, although it was sound before"

    def _take_sound(self, output: ModelOutput) -> None:
        is_new = self._last is None or not _is_same(output, self._last)
        self._repeated = 1 if is_new else self._repeated + 1
        if self._expected is None or self._repeated >= _ADOPTED_AFTER:
            self._expected = output
        self._different = 0 if _is_same(output, self._expected) else self._different + 1
        # Text that looks sound may still come from logits that are not finite.
        self.asks_again = is_new and self._different > 0 and not self.asks_again
        self._has_been_sound, self._flawed, self.broken, self.changed = True, 0, None, None
        if self._different >= IN_A_ROW:
            self.changed = "the answer to vguard's canary has changed. Unless weights were updated, check the output"
