"""Runs cuda_user.py on real PyTorch for the CPU. Tensors are real; `torch.cuda` checks only each call's signature."""

import contextlib
import io
import json
import runpy
import sys
from pathlib import Path
from unittest import mock

import torch


class OnTheCpu(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        if kwargs and "device" in kwargs:
            assert torch.device(kwargs["device"]).type == "cuda"
            kwargs = {**kwargs, "device": "cpu"}
        return function(*args, **(kwargs or {}))


def main(folder):
    user = runpy.run_path(str(Path(__file__).parents[1] / "cuda_user.py"))
    device = mock.Mock(spec_set=["major", "minor", "uuid"], major=9, minor=0, uuid="a")
    answers = {"mem_get_info": (1, 2**16), "get_device_properties": device, "_sleep": None, "synchronize": None}
    calls = [mock.patch.object(torch.cuda, name, autospec=True, return_value=answers[name]).start() for name in answers]
    torch.version.cuda, torch.cuda._lazy_init = "13.0", lambda: None

    def step(batch_tokens=1024, **order):
        Path(folder, "next_step.json").write_text(json.dumps(order))
        user["step"](folder, batch_tokens)

    with OnTheCpu():
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            user["describe"]()
        assert json.loads(printed.getvalue())["vllm"] == str(Path(sys.executable).with_name("vllm"))
        assert user["allocate"](1000).nbytes == 1000
        step(full_batch=True, busy_seconds=1)
        step(2048, full_batch=True, position=7)
        with contextlib.suppress(IndexError):  # what the CPU makes of the assert
            step(position=8)
            sys.exit("position 8 lies inside the table")
    assert all(call.called for call in calls)


main(sys.argv[1])
