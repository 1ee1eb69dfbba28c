"""What a part is given to work with."""

import os
from dataclasses import dataclass

from tests.support.real import RealVllm


@dataclass(frozen=True)
class Effort:
    trials: int
    seconds: int | None = None  # None leaves it to the part
    megabytes: int = 200


def real_vllm() -> RealVllm:
    if not (home := os.environ.get("VGUARD_TEST_VLLM")):
        raise SystemExit("This part needs real vLLM. Run it with scripts/bench.sh, which installs that.")
    return RealVllm(home)
