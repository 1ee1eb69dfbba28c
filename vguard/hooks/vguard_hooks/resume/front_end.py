"""Wraps `AsyncLLM.generate`, through which every route gets the engine's outputs."""

from __future__ import annotations

import functools
import logging
from collections.abc import AsyncGenerator
from typing import Any

from . import entries
from .resumption import CannotResume, Resumption
from .transport import RECORDER, Recorder

log = logging.getLogger("vllm.vguard")

Outputs = AsyncGenerator[Any, None]

# These treat the output differently from the prompt. A repetition penalty does not, and the lengths can be adjusted.
_NEEDS_OUTPUT_APART = (
    *("presence_penalty", "frequency_penalty", "bad_words", "repetition_detection", "trace_decode_token_ids"),
    "extra_args",
)


def wrap(llm: Any, *, keeps_output: bool) -> None:
    """`keeps_output`: this vLLM's engine can start a request that has output already."""
    generate = llm.generate

    @functools.wraps(generate)
    def generate_with_journal(self: Any, *args: Any, **kwargs: Any) -> Outputs:
        outputs: Outputs = generate(self, *args, **kwargs)
        recorder = RECORDER.get()
        if recorder is None or not recorder.is_open:
            return outputs
        prompt, recorder.prompts = recorder.prompts, recorder.prompts + 1
        earlier = recorder.earlier.pop(prompt, None)
        try:
            params = args[1] if len(args) > 1 else kwargs["sampling_params"]
            setting = _needs_output_apart(self, params)
            if params.output_kind.name != "DELTA" or (setting and not keeps_output):
                # With no journal, the request runs again from its start, and the shield compares the two streams.
                if earlier or (params.temperature and params.seed is None):
                    recorder.notify("cannot", f"this vLLM cannot go on exactly with {setting or 'this request'}")
                return outputs
        except Exception as error:
            _give_up(recorder, error)
            return outputs
        resumption = Resumption(self, earlier, apart=bool(setting)) if earlier else None
        return _journaled(outputs, recorder, prompt, resumption)

    llm.generate = generate_with_journal


def _needs_output_apart(llm: Any, params: Any) -> str | None:
    """What would sample differently if the output so far became part of the prompt."""
    for name in _NEEDS_OUTPUT_APART:
        if getattr(params, name, None):
            return f"`{name}`"
    if getattr(params, "thinking_token_budget", None) is not None:
        return "`thinking_token_budget`"
    if getattr(llm.model_config, "logits_processors", None):
        return "--logits-processors"
    return "--watermark-config" if getattr(getattr(llm, "vllm_config", None), "watermark_config", None) else None


async def _journaled(outputs: Outputs, recorder: Recorder, prompt: int, resumption: Resumption | None) -> Outputs:
    is_first = resumption is None
    if resumption:
        outputs = resumption.outputs(outputs)
    try:
        async for output in outputs:
            if recorder.is_open and not (resumption and resumption.is_replaying):
                try:
                    _record(output, recorder, prompt, is_first=is_first)
                except Exception as error:
                    _give_up(recorder, error)
                is_first = False
            yield output
    except CannotResume as error:
        recorder.notify("cannot", str(error))
        raise
    except Exception as error:
        # Some routes close their blocks before they report an error. The shield holds those events back too.
        recorder.notify("failed", type(error).__name__)
        raise
    finally:
        await outputs.aclose()


def _record(output: Any, recorder: Recorder, prompt: int, *, is_first: bool) -> None:
    for choice in output.outputs:
        if choice.finish_reason in ("abort", "error"):
            return recorder.notify("failed", choice.finish_reason)
    if is_first:
        recorder.entries.append(entries.opening_entry(prompt, output))
    return recorder.entries.append(entries.entry_of(prompt, output))


def _give_up(recorder: Recorder, error: Exception) -> None:
    """The request itself goes on."""
    _warn_once(why := f"vguard's resume hook failed with a {type(error).__name__}")
    recorder.notify("cannot", why)


@functools.cache
def _warn_once(why: str) -> None:
    log.warning("%s. Such streams are served, but cannot be resumed after a crash.", why)
