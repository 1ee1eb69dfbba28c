"""One prompt's generation, taken up where its journal ends."""

from __future__ import annotations

import asyncio
import contextlib
import copy
import time
from collections import defaultdict, deque
from collections.abc import AsyncGenerator
from contextvars import ContextVar
from typing import Any

from . import engine_core, entries

_TURN_SECONDS = 0.005  # for which a replay keeps the event loop from other requests


class CannotResume(Exception):
    """Its text completes the error that the client gets."""


class Resumption:
    def __init__(self, llm: Any, journal: list[Any], *, apart: bool) -> None:
        """`apart`: the engine must take the earlier tokens as output, not as part of the prompt."""
        self.is_replaying = True
        self._llm, self._journal, self._apart = llm, journal, apart
        self._choices: defaultdict[int, list[entries.Delta]] = defaultdict(list)
        self._finished: set[int] = set()
        self._open_choices = 0
        self._has_engine_hook = False
        self._obstacle: str | None = None

    async def outputs(self, fresh: AsyncGenerator[Any, None]) -> AsyncGenerator[Any, None]:
        """The earlier outputs, and then the new. `fresh` is vLLM's own generator, not yet started."""
        (checksum, cache_counts), *later = self._journal
        steps = deque(entries.Step(*entry) for entry in later)
        self._journal = later = []
        for delta in (delta for step in steps for delta in step.deltas):
            self._choices[delta.index].append(delta)
            if delta.finish_reason:
                self._finished.add(delta.index)
        reader = None
        try:
            first = await self._start(fresh)
            if entries.opening(first)[0] != checksum:
                raise CannotResume("its prompt is no longer the same")
            like, blank_choice = self._as_before(copy.copy(first), cache_counts), first.outputs[0]
            # vLLM would merge what is generated during the replay into one delta, which some parsers get wrong.
            ahead = deque([first])
            reader = asyncio.ensure_future(self._read_ahead(fresh, ahead))
            turn_ends = time.monotonic() + _TURN_SECONDS
            while steps:
                step = steps.popleft()
                yield step.as_output(like, blank_choice, finished=not (steps or self._open_choices))
                if time.monotonic() > turn_ends:
                    await asyncio.sleep(0)
                    turn_ends = time.monotonic() + _TURN_SECONDS
            self.is_replaying = False
            if not self._open_choices:
                return
            await reader
            while output := ahead.popleft() if ahead else await _next(fresh):
                if self._as_before(output, cache_counts).outputs:
                    yield output
        finally:
            if reader and not reader.done():
                reader.cancel()  # which makes vLLM drop the request
            else:
                if reader and not reader.cancelled():
                    reader.exception()  # or asyncio would log it
                await fresh.aclose()

    async def _start(self, fresh: AsyncGenerator[Any, None]) -> Any:
        self._has_engine_hook = await _connect(self._llm.engine_core)
        token = _STARTING.set(self)
        try:
            first = await fresh.__anext__()
        finally:
            _STARTING.reset(token)
            self._choices.clear()
        if self._obstacle:
            raise CannotResume(self._obstacle)
        return first

    async def _read_ahead(self, fresh: AsyncGenerator[Any, None], ahead: deque[Any]) -> None:
        while self.is_replaying and (output := await _next(fresh)):
            ahead.append(output)

    def _as_before(self, output: Any, cache_counts: dict[str, Any]) -> Any:
        """Without the traces of the resumption."""
        for name, count in cache_counts.items():
            setattr(output, name, count)
        output.outputs = [choice for choice in output.outputs if choice.index not in self._finished]
        if any(choice.stop_reason == engine_core.GRAMMAR_REFUSED for choice in output.outputs):
            raise CannotResume("its grammar does not accept the output so far")
        return output

    def for_engine(self, request: Any) -> Any:
        """What the engine gets in place of one choice's request, which vLLM's output processor has just registered.

        This never raises or waits: vLLM would then keep the request registered for ever.
        """
        try:
            state = self._llm.output_processor.request_states[request.request_id]
            # A choice that had finished is run for one token, so that vLLM clears it away as it does any other.
            if state.request_index not in self._finished:
                self._open_choices += 1
                return self._continued(request, state, self._choices[state.request_index])
        except CannotResume as error:
            self._obstacle = str(error)
        except Exception as error:
            self._obstacle = f"vguard's resume hook failed with a {type(error).__name__}"
        return engine_core.changed(request, max_tokens=1, min_tokens=0)

    def _continued(self, request: Any, state: Any, deltas: list[entries.Delta]) -> Any:
        tokens = [token for delta in deltas for token in delta.token_ids]
        if not tokens:
            return request
        params = request.sampling_params
        is_guided = getattr(params, "structured_outputs", None) or getattr(params, "guided_decoding", None)
        if (is_guided or self._apart) and not self._has_engine_hook:
            raise CannotResume("vLLM's engine has not loaded vguard's hooks")
        if getattr(request, "prompt_embeds", None) is not None:
            raise CannotResume("its prompt holds embeddings")
        if len(tokens) >= params.max_tokens:
            raise CannotResume("it no longer fits the context")
        for delta in deltas:  # the detokenizer may hold half a character, or the beginning of a stop string
            stop = state.detokenizer.update(delta.token_ids, False)
            if stop or state.detokenizer.get_next_output_text(False, True) != delta.text:
                raise CannotResume("its tokens no longer give the same text")
            if delta.logprobs:
                state.logprobs_processor.logprobs.extend(delta.logprobs)
        if hasattr(state, "sent_tokens_offset"):
            state.sent_tokens_offset = len(tokens)
        return engine_core.continued(request, tokens, guided=bool(is_guided), apart=self._apart)


_STARTING: ContextVar[Resumption | None] = ContextVar("vguard_resumption", default=None)


async def _next(outputs: AsyncGenerator[Any, None]) -> Any:
    with contextlib.suppress(StopAsyncIteration):
        return await outputs.__anext__()
    return None


async def _connect(client: Any) -> bool:
    """Steps in between the front end and the engine, at the first resumption. Returns whether the engine has the hook.

    An engine on another node may lack it.
    """
    if not hasattr(client, "vguard_engine_hook"):
        add_request = client.add_request_async

        def add_resumed_request(request: Any, *args: Any, **kwargs: Any) -> Any:
            resumption = _STARTING.get()
            return add_request(resumption.for_engine(request) if resumption else request, *args, **kwargs)

        client.add_request_async = add_resumed_request
        client.vguard_engine_hook = asyncio.ensure_future(engine_core.is_hooked(client))
    return bool(await asyncio.shield(client.vguard_engine_hook))
