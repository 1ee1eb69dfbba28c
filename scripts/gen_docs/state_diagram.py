"""The state diagram, drawn by running the state machine through every step that it can take."""

import re
import signal
from collections import defaultdict

from vguard.core.failure import Cause, Diagnosis, LoggedFigures, Obstacle
from vguard.launch.read import read_serve
from vguard.policy import events
from vguard.policy.machine import advance
from vguard.policy.state import AskedLaunch, MachineState, Reload, RunConfig, RunState
from vguard.recovery.situation import RecoveryContext
from vguard.releases.known import NEWEST
from vguard.settings import Settings

LAUNCH = read_serve("vllm", ["model"], {}, NEWEST)
EVENTS = (
    events.Tick(),
    events.ReadinessChecked(None),
    events.ReadinessChecked(Obstacle(Cause.PORT_IN_USE, "the port", 0)),
    events.SpawnFailed("not found", 127),
    events.BeganServing(LoggedFigures(), 0),
    events.Died("exited", 0),
    events.Diagnosed("1", Diagnosis(Cause.ENGINE_BUG, "serving", ""), RecoveryContext("safe", 0)),
    events.Cleared(),
    events.Cleared("a process"),
    events.StopAsked(signal.SIGTERM),
    events.ReloadAsked(Reload(AskedLaunch(LAUNCH, number=1), is_restart=True)),
    events.Drained(),
    events.ResetAsked(),
)


def diagram() -> str:
    config = RunConfig(Settings(max_restarts=1, shield=True))
    arrows: dict[tuple[RunState, RunState], set[str]] = defaultdict(set)
    todo, seen = [MachineState(AskedLaunch(LAUNCH))], set()
    while todo:
        state = todo.pop()
        for event in EVENTS:
            after, _ = advance(config, state, event, 0)
            if after.run_state is not state.run_state:
                arrows[state.run_state, after.run_state].add(type(event).__name__)
            kind = (after.run_state, after.outcome, min(after.spent, 2), after.diagnosing, after.stop_stage)
            if kind not in seen:
                seen.add(kind)
                todo.append(after)
    lines = [
        f"    {start.value} --> {end.value}: {', '.join(sorted(arrows[start, end]))}"
        for start in RunState
        for end in RunState
        if (start, end) in arrows
    ]
    return "\n".join(["```mermaid", "stateDiagram-v2", f"    [*] --> {MachineState.run_state.value}", *lines, "```"])


def redrawn(page: str) -> str:
    """`page` with the current diagram in place of its old one."""
    text, count = re.subn(r"```mermaid\nstateDiagram.*?```", lambda _: diagram(), page, flags=re.DOTALL)
    if count != 1:
        raise SystemExit(f"The page must hold one mermaid block that starts with stateDiagram-v2, and holds {count}.")
    return text
