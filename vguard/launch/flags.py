"""Which flags a release has, and which changes a launch can take. Pure."""

from vguard.launch.edit import arguments, reread
from vguard.launch.hints import nearest_flag, successor
from vguard.launch.table import find_flag, nearest_known
from vguard.model.launch import Change, Launch, Value
from vguard.model.version import NEWEST, OLDEST, Version

__all__ = ["can_change", "has_flag", "nearest_flag", "successor"]


def has_flag(version: Version | None, flag: str) -> bool:
    """`flag` is in full, positive spelling. An unknown version counts as the newest."""
    return find_flag(version, flag) is not None


def can_change(launch: Launch, flag: str, value: Value) -> bool:
    """Whether vLLM would read `value` if the change were made. A variable can always be changed."""
    if not flag.startswith("--"):
        return True
    shape = find_flag(launch.version, flag)
    if launch.opaque or shape is None:
        return False
    if launch.version != nearest_known(launch.version) and launch.given(flag) is None:
        # With no version to go by, add only what every release has.
        always = find_flag(OLDEST, flag)
        if always is None or not has_flag(NEWEST, flag) or always.is_switch != shape.is_switch:
            return False
    before = reread(launch, arguments(launch))
    after = reread(launch, arguments(launch.with_changes([Change(flag, None, value, "")])))
    read = after.options.get(shape.name)
    if shape.is_switch and not shape.may_be_on:
        read, value = bool(read), bool(value)
    if shape.takes == "many" and value is not None and not isinstance(value, list):
        value = [value]
    return read == value and set(after.remarks) <= set(before.remarks)
