"""The one definition of a dead vLLM: nobody listens at its address, or `/health` reports a dead engine.

The supervisor's probe and the shield both go by it. Any other trouble says nothing about vLLM.
"""

from vguard.core.samples import Health

DEAD = (Health.FAILING, Health.REFUSED)


def health_in_answer(status: int, body: bytes) -> Health:
    if status < 500:  # a 401 or 404 comes from a middleware, in a server that is up
        return Health.WELL
    return Health.UNCLEAR if b"scaling" in body else Health.FAILING


def health_in_error(error: BaseException) -> Health:
    """Of a probe that got no answer."""
    return Health.REFUSED if _nobody_listens(error) else Health.UNCLEAR


def _nobody_listens(error: BaseException | None) -> bool:
    """A connection also fails when vguard is out of descriptors or the backlog is full, with vLLM in good health."""
    while error is not None:
        if isinstance(error, ConnectionRefusedError | FileNotFoundError):
            return True
        if parts := getattr(error, "exceptions", ()):
            return all(map(_nobody_listens, parts))
        error = error.__cause__ or error.__context__
    return False
