"""Lets the shield resume any stream, by having vLLM write it again from its beginning.

`transport` gives the shield a journal of what the engine has generated, and takes it back after a crash. `front_end`
then hands vLLM's parsers and formats the same outputs as before, while the engine goes on from the last token.
`engine_core` brings a grammar and the sampler up to that token.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import inspect
from typing import Any

from .. import link
from . import engine_core, front_end, transport


def install() -> None:
    key = link.SETUP["resume_key"]
    app = _find("fastapi", "FastAPI", __call__="scope receive send")
    llm = _find("vllm.v1.engine.async_llm", "AsyncLLM", generate="prompt sampling_params")
    _find("vllm.v1.engine.core_client", "AsyncMPClient", add_request_async="request")
    _find("vllm.v1.engine.output_processor", "RequestState", __init__="request_index detokenizer logprobs_processor")
    _find(
        "vllm.v1.engine.detokenizer",
        "IncrementalDetokenizer",
        update="new_token_ids stop_terminated",
        get_next_output_text="finished delta",
    )
    _find("vllm.outputs", "RequestOutput", __init__="outputs finished prompt_token_ids num_cached_tokens")
    _find("vllm.outputs", "CompletionOutput", __init__="index text token_ids logprobs finish_reason stop_reason")
    core = _find("vllm.v1.engine.core", "EngineCore")
    request = _find(
        "vllm.v1.request", "Request", from_engine_core_request="request", append_output_token_ids="token_ids"
    )
    grammars = _find("vllm.v1.structured_output", "StructuredOutputManager", grammar_init="request")
    keeps_output = engine_core.can_start_with_output()

    engine_core.wrap(core, request, grammars)
    front_end.wrap(llm, keeps_output=keeps_output)
    transport.wrap(app, key, at_start=functools.partial(check_engine, llm))


def check_engine(llm: type, app: Any) -> None:
    """Some releases choose between two engines, and only after they have loaded their plugins."""
    with contextlib.suppress(AttributeError, OSError):
        if not isinstance(engine := app.state.engine_client, llm):
            link.tell(installed={"resume": f"its engine is a {type(engine).__name__}, not the V1 engine"})


def _find(module: str, name: str, **methods: str) -> Any:
    """The class, if each of these methods has these parameters."""
    found = getattr(importlib.import_module(module), name)
    for method, expected in methods.items():
        if missing := set(expected.split()) - set(inspect.signature(getattr(found, method)).parameters):
            raise TypeError(f"{name}.{method} takes no {min(missing)}")
    return found
