"""Periodic jobs keep to one beat. An idle vguard's cost is mostly in waking up, so they wake up together."""

import time


def to_next_beat(period: float) -> float:
    """Seconds until the monotonic clock next passes a multiple of `period`; never next to none."""
    left = period - time.monotonic() % period
    return left if left > period / 10 else left + period
