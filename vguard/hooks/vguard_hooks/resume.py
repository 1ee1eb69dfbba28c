"""Lets the shield resume a stream."""


def install() -> None:
    raise LookupError("it is not written yet")
