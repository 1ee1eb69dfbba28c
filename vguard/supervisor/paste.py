"""The command at the end of an incident. Pasted into another shell, it starts the same server with the same vguard."""

import re
from collections.abc import Mapping
from dataclasses import replace

from vguard.core.launch import Launch
from vguard.launch.edit import changed_variables
from vguard.launch.secrets import Scrubber, masked_command, shell_word
from vguard.recovery.names import VARIABLES

# What vguard, vLLM and the libraries below it read.
_MATTERS = re.compile(
    r"(VGUARD|VLLM|CUDA|HIP|ROCR|NCCL|GLOO|UCX|NIXL|RAY|HF|HUGGING_FACE|TRANSFORMERS|TORCH|TORCHDYNAMO|TORCHINDUCTOR"
    r"|PYTORCH|TRITON|FLASHINFER|LMCACHE|OMP)_\w+|LD_LIBRARY_PATH|LD_PRELOAD|PYTHONPATH|STATE_DIRECTORY",
    re.ASCII,
)
# With the same prefixes: an image's labels, and what Kubernetes sets for each service.
_NOISE = re.compile(r"(CUDA|NCCL)_VERSION|\w+_SERVICE_(HOST|PORT\w*)|\w+_PORT_\d+_(TCP|UDP)\w*")


def command_to_paste(launch: Launch, invocation: tuple[str, ...], scrub: Scrubber) -> str:
    """A secret variable is taken from the shell, which refuses to go on without it. Other secrets are masked."""
    changed = changed_variables(launch)
    variables = [
        f"{name}={shell_word(text)}" if scrub.value(text, name) == text else f'{name}="${{{name}:?}}"'
        for name, text in _that_matter(launch.env).items()
        if name not in changed
    ]
    invocation = tuple(map(scrub, invocation))
    if invocation[-1:] == ("serve",):
        return " ".join([*variables, masked_command(replace(launch, program=invocation))])
    return " ".join([*variables, masked_command(launch, behind=invocation)])


def _that_matter(env: Mapping[str, str]) -> dict[str, str]:
    names = [name for name in env if name in VARIABLES or (_MATTERS.fullmatch(name) and not _NOISE.fullmatch(name))]
    return {name: env[name] for name in sorted(names)}
