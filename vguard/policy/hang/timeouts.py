"""How long an engine may show no progress before it counts as hung."""

from dataclasses import dataclass, replace

from vguard.core.launch import Launch
from vguard.releases.defaults import backend, is_multi_node, step_timeout, uses_ray
from vguard.releases.long_work import allows_long_calls, recovery_window

LONG_CALL = 1800.0  # vLLM's guide gives ten minutes for writing the profile of a 70B model


@dataclass(frozen=True)
class HangTimeouts:
    """Seconds."""

    plain: float  # with no sign but the lack of progress, since a long prefill or a compile looks the same
    stopped: float  # with a stopped process
    all_stopped: float  # with all of them stopped, which is how somebody pauses a server
    idle_gpus: float
    waking: float  # when the engine was last seen asleep: loading new weights blocks its loop
    has_spare: bool = False  # a hot spare can take over from a doubtful engine, so a stall is looked for sooner

    @classmethod
    def of(cls, hang_timeout: float | None, step_timeout: float, all_local: bool) -> "HangTimeouts":
        """`hang_timeout` is None for `auto`."""
        auto = max(step_timeout, 300.0) + 30.0
        if hang_timeout is None:
            return cls(auto, 5.0, 20.0, 90.0 if all_local else auto, auto)
        return cls(hang_timeout, hang_timeout, hang_timeout, hang_timeout, max(hang_timeout, auto))

    @classmethod
    def for_launch(cls, hang_timeout: float | None, launch: Launch, gpu_count: int | None) -> "HangTimeouts":
        """Longer where the launch allows work during which a healthy engine answers nothing."""
        # An adapter is read within a step, from storage of any speed, while the GPUs wait.
        gpus_tell = is_all_local(launch, gpu_count) and not launch.switch("--enable-lora")
        timeouts = cls.of(hang_timeout, step_timeout(launch), gpus_tell)
        if hang_timeout is None and allows_long_calls(launch):
            longest = max(timeouts.plain, LONG_CALL)
            timeouts = replace(timeouts, plain=longest, idle_gpus=longest, waking=longest)
        limits = (timeouts.plain, timeouts.stopped, timeouts.all_stopped, timeouts.idle_gpus, timeouts.waking)
        plain, stopped, all_stopped, idle_gpus, waking = (seconds + recovery_window(launch) for seconds in limits)
        return cls(plain, stopped, all_stopped, idle_gpus, waking)

    @property
    def quiet(self) -> float:
        """The pause between probes that fail, and between checks of the engine's loop."""
        return min(30.0, self.plain / 2)

    @property
    def probe_after(self) -> float:
        """Without progress for this long, the engine is probed."""
        return min(1.0, self.quiet) if self.has_spare else self.quiet

    @property
    def scrape_interval(self) -> float:
        return min(2.0 if self.has_spare else 5.0, self.plain / 5)

    @property
    def scrape_timeout(self) -> float:
        return min(10.0, self.plain / 2)


def is_all_local(launch: Launch, gpu_count: int | None) -> bool:
    """Whether every worker is in vguard's process tree, so that it sees all their GPUs and compilers."""
    is_known = not launch.opaque and backend(launch, gpu_count) in ("uni", "mp")
    return is_known and not (uses_ray(launch, gpu_count) or is_multi_node(launch))
