"""What the engine gets for a resumed choice, and what it does with that in its own process.

The earlier tokens always travel at the end of the prompt, which is all that most requests need. Where more is
needed, `extra_args` holds their number. It is in bytes, which no client can put there through JSON.
"""

from __future__ import annotations

import copy
import dataclasses
import functools
import importlib
import importlib.util
import logging
import struct
from concurrent.futures import Future
from typing import Any

log = logging.getLogger("vllm.vguard")

GRAMMAR_REFUSED = "vguard: the grammar was not resumed"  # a stop reason
_MARK = "vguard_resumed"
_COUNT_AND_APART = struct.Struct("<I?")


def can_start_with_output() -> bool:
    """Whether workers take a new request with output as they take one that was preempted. The older runner does not."""
    if importlib.util.find_spec("vllm.v1.worker.gpu_model_runner"):
        return False
    new_request = importlib.import_module("vllm.v1.core.sched.output").NewRequestData
    return any(field.name == "prefill_token_ids" for field in dataclasses.fields(new_request))


def changed(request: Any, prompt: Any = None, **settings: Any) -> Any:
    """A copy: the front end keeps the original, and the choices of a request share their sampling parameters."""
    request = copy.copy(request)
    request.sampling_params = copy.copy(request.sampling_params)
    for name, value in settings.items():
        setattr(request.sampling_params, name, value)
    if prompt is not None:
        request.prompt_token_ids = prompt
    return request


def continued(request: Any, tokens: list[int], *, guided: bool, apart: bool) -> Any:
    params, count = request.sampling_params, len(tokens)
    settings = {"max_tokens": params.max_tokens - count, "min_tokens": max(params.min_tokens - count, 0)}
    if guided or apart:
        settings["extra_args"] = {**(params.extra_args or {}), _MARK: _COUNT_AND_APART.pack(count, apart)}
    return changed(request, [*request.prompt_token_ids, *tokens], prompt_logprobs=None, **settings)


async def is_hooked(client: Any) -> bool:
    try:
        call = getattr(client, "call_utility_async", None) or client._call_utility_async
        return bool(await call("vguard_resumes"))
    except Exception:
        return False


def wrap(core: Any, request_class: Any, grammars: Any) -> None:
    build, grammar_init = request_class.from_engine_core_request.__func__, grammars.grammar_init

    @functools.wraps(build)
    def build_resumed(cls: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
        params = request.sampling_params
        mark = (getattr(params, "extra_args", None) or {}).get(_MARK)
        if not isinstance(mark, bytes):
            return build(cls, request, *args, **kwargs)
        del params.extra_args[_MARK]
        count, apart = _COUNT_AND_APART.unpack(mark)
        prompt, tokens = request.prompt_token_ids[:-count], list(map(int, request.prompt_token_ids[-count:]))
        least = params.min_tokens and params.min_tokens + count
        original = changed(request, prompt, max_tokens=params.max_tokens + count, min_tokens=least)
        built = build(cls, original if apart else request, *args, **kwargs)
        if apart:
            built.append_output_token_ids(tokens)
            built.num_preemptions = 1  # or the scheduler asserts that the prefix cache holds no more than the prompt
        if built.use_structured_output:
            built.vguard_earlier = build(cls, original, *args, **kwargs), tokens
        return built

    @functools.wraps(grammar_init)
    def init_resumed_grammar(self: Any, request: Any) -> Any:
        if not hasattr(request, "vguard_earlier"):
            return grammar_init(self, request)
        twin, tokens = request.vguard_earlier
        del request.vguard_earlier
        grammar_init(self, twin)
        request.structured_output_request.grammar = self.executor.submit(_catch_up, self, request, twin, tokens)
        return None

    request_class.from_engine_core_request = classmethod(build_resumed)
    grammars.grammar_init = init_resumed_grammar
    core.vguard_resumes = lambda _: True


def _catch_up(manager: Any, request: Any, twin: Any, tokens: list[int]) -> Any:
    """The grammar after `tokens`. `twin` is the request before its first token, and is fed as the scheduler would."""
    guided = twin.structured_output_request
    grammar = guided._grammar
    guided.grammar = grammar = grammar.result() if isinstance(grammar, Future) else grammar
    try:
        if hasattr(manager, "should_fill_bitmask"):
            manager.should_fill_bitmask(twin)  # looks whether the prompt has ended the reasoning
        accepted = all(_accept(manager, twin, grammar, token) for token in tokens)
        if hasattr(guided, "reasoning_ended"):
            request.structured_output_request.reasoning_ended = guided.reasoning_ended
    except Exception as error:  # in some releases it would end the engine
        log.warning("vguard's resume hook failed with a %s. One stream is lost.", type(error).__name__)
        accepted = False
    if not accepted:
        request.max_tokens, request.stop_reason = request.num_output_tokens + 1, GRAMMAR_REFUSED
    return grammar


def _accept(manager: Any, request: Any, grammar: Any, token: int) -> bool:
    """The manager knows whether the model still reasons, in which case the grammar does not apply yet."""
    request.num_computed_tokens = request.num_tokens
    request.append_output_token_ids(token)
    if hasattr(manager, "accept_tokens"):
        return bool(manager.accept_tokens(request, [token]))
    if hasattr(manager, "should_advance") and not manager.should_advance(request):
        return True
    return bool(grammar.accept_tokens(request.request_id, [token]))
