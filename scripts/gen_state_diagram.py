#!/usr/bin/env python3
"""Draws the state diagram in docs/architecture.md, by running the state machine through every step that it can take."""

import re
import signal
from collections import defaultdict
from pathlib import Path

from vguard.launch.read import read_serve
from vguard.model.failure import Cause, Diagnosis, Figures, Obstacle
from vguard.model.version import NEWEST
from vguard.recovery.plan import Context
from vguard.settings import Settings
from vguard.supervisor import events
from vguard.supervisor.machine import advance
from vguard.supervisor.state import Policy, State, Step

PAGE = Path(__file__).resolve().parents[1] / "docs/architecture.md"
EVENTS = (
    events.Tick(),
    events.Looked(None),
    events.Looked(Obstacle(Cause.PORT_IN_USE, "the port", 0)),
    events.SpawnFailed("not found", 127),
    events.Answered(Figures(), 0),
    events.Died("exited", 0),
    events.Diagnosed("1", Diagnosis(Cause.ENGINE_BUG, "serving", ""), Context("safe", 0)),
    events.Cleared(),
    events.Cleared("a process"),
    events.StopAsked(signal.SIGTERM),
    events.RestartAsked(),
    events.ResetAsked(),
)


def diagram() -> str:
    policy = Policy(Settings(max_restarts=1), read_serve("vllm", ["model"], {}, NEWEST))
    arrows: dict[tuple[Step, Step], set[str]] = defaultdict(set)
    todo, seen = [State()], set()
    while todo:
        state = todo.pop()
        for event in EVENTS:
            after, _ = advance(policy, state, event, 0)
            if after.step is not state.step:
                arrows[state.step, after.step].add(type(event).__name__)
            if (kind := (after.step, after.outcome, after.spent, after.diagnosing, after.escalation)) not in seen:
                seen.add(kind)
                todo.append(after)
    lines = [
        f"    {start.value} --> {end.value}: {', '.join(sorted(arrows[start, end]))}"
        for start in Step
        for end in Step
        if (start, end) in arrows
    ]
    return "\n".join(["```mermaid", "stateDiagram-v2", f"    [*] --> {State().step.value}", *lines, "```"])


def page() -> str:
    return re.sub(r"```mermaid\n.*?```", lambda _: diagram(), PAGE.read_text(), flags=re.DOTALL)


if __name__ == "__main__":
    PAGE.write_text(page())
