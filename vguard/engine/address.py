"""Where a client reaches a launch."""

from vguard.model.launch import Endpoint


def address_of(endpoint: Endpoint) -> str:
    """Where to connect: a server that binds every address is asked over loopback."""
    if endpoint.uds:
        return f"unix:{endpoint.uds}"
    host = {"": "127.0.0.1", "0.0.0.0": "127.0.0.1", "::": "::1"}.get(endpoint.host or "", endpoint.host or "")
    return f"{'https' if endpoint.tls else 'http'}://{f'[{host}]' if ':' in host else host}:{endpoint.port}"
