from vguard.core.launch import Launch
from vguard.releases.known import NEWEST


def launch_with(options=None, env=None, version=NEWEST, **fields):
    """A launch from the values that vLLM would read."""
    return Launch(("vllm", "serve"), (), env or {}, version, {"--model": "m", **(options or {})}, **fields)
