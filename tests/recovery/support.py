"""A supervisor with no processes: it feeds failures to `plan` and keeps the history."""

import shlex

from vguard.core.facts import ModelFacts, ModelShape
from vguard.core.failure import Cause, Diagnosis, LoggedFigures
from vguard.core.gpu import Gpu
from vguard.core.version import parse_version
from vguard.launch.read import read_command, read_serve
from vguard.policy.exit_status import give_up_status
from vguard.recovery.history_updates import rechecked, resumed, served
from vguard.recovery.plan import plan
from vguard.recovery.situation import RecoveryContext

GIB = 2**30
TEXT = ModelFacts(multimodal=False, max_len=32768)
VISION = ModelFacts(multimodal=True, max_len=32768)
ENCODER = ModelFacts(multimodal=False, max_len=8192, encoder="only", may_pool=True)
EMBEDDER = ModelFacts(multimodal=False, max_len=8192, may_pool=True, pools_whole_prompt=True)
SPEECH = ModelFacts(multimodal=True, max_len=448, encoder="with-decoder")
MAMBA = ModelFacts(multimodal=False, max_len=32768, shape=ModelShape("hybrid", 48, 12, 2, 256, state_size=2**19))
SPARK = Gpu(0, "GPU-0", "NVIDIA GB10")  # NVML gives no sizes for it


def gpu(used=0.9, fault=None, index=0):
    return Gpu(index, f"GPU-{index}", "NVIDIA H100", 80 * GIB, int(80 * GIB * used), fault=fault)


def launch_of(args="", version="0.35.0", env=None, opaque=False):
    version = version and parse_version(version)
    if opaque:
        return read_command(["bash", "-c", "./start.sh"], env or {}, version)
    return read_serve("vllm", ["/models/m", *shlex.split(args)], env or {}, version)


class Story:
    def __init__(self, args="", version="0.35.0", env=None, opaque=False, degrade="safe", model=TEXT, **context):
        self.base = launch_of(args, version, env, opaque)
        self.degrade, self.context, self.now = degrade, {"model": model, **context}, 1e9
        self.history = resumed(None, self.base, degrade)[0]

    @property
    def launch(self):
        return self.base.with_changes(self.history.changes)

    @property
    def degraded(self):
        return {change.name: change.new for change in self.history.degraded}

    def serve(self, seconds=30, **figures):
        self.history = served(self.history, self.base, LoggedFigures(**figures), self.now)
        self.now += seconds

    def fail(self, cause, phase, hints=(), **figures):
        self.now += 10
        diagnosis = Diagnosis(
            Cause(cause), phase, "it failed", hints=frozenset(hints), figures=LoggedFigures(**figures)
        )
        self.plan = plan(diagnosis, self.base, self.history, RecoveryContext(self.degrade, self.now, **self.context))
        self.history = self.plan.history
        return {step.name: step.new for step in self.plan.steps}

    def crash(self, cause, *hints, after=30, **figures):
        """Serve, then fail. Returns the steps taken, by name."""
        self.serve(after, **figures)
        return self.fail(cause, "serving", hints, **figures)

    def fail_start(self, cause, *hints, **figures):
        return self.fail(cause, "startup", hints, **figures)

    def resume(self):
        """vguard exits and is started again."""
        self.history, line = resumed(self.history, self.base, self.degrade)
        facts = RecoveryContext(self.degrade, self.now, **self.context).facts
        self.history, lines = rechecked(self.history, self.base, facts, self.now)
        return "; ".join(filter(None, (line, *lines))) or None

    @property
    def outcome(self):
        if self.plan.action == "give_up":
            return give_up_status(self.history, hopeless=self.plan.hopeless)
        return self.plan.action
