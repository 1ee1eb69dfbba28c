"""Test-only plugin, loaded through PYTHONPATH: the prompt dictates the model's tokens.

A prompt that ends in `<gh_stars>TEXT<file_sep>` is answered with TEXT, which is percent-encoded so that no parser
finds its markers in the prompt. After that the model speaks for itself. Dictating only raises logits, so a grammar
still overrules it. The model is the one that `tiny_model.py` writes to DICTATION_MODEL.

While the file DICTATION_HOLD has a number in it, requests stop at that many tokens. DICTATION_HOLD.count says how many.
"""

import asyncio
import functools
import importlib
import importlib.util
import os
import sys
import time
from pathlib import Path
from types import SimpleNamespace
from unittest import mock
from urllib.parse import unquote

from tokenizers import Tokenizer

TOKENIZER = Tokenizer.from_file(os.environ["DICTATION_MODEL"] + "/tokenizer.json")
BEGIN, END = TOKENIZER.token_to_id("<gh_stars>"), TOKENIZER.token_to_id("<file_sep>")
# A model without training would fill a JSON document with these for ever.
BLANKS = [token for text, token in TOKENIZER.get_vocab().items() if not text.strip("ĠĊĉč")]

# And with a required tool, it would make call after call.
ENDINGS = [token for text, token in TOKENIZER.get_vocab().items() if text in ("<|im_end|>", "]", "}]")]


@functools.cache
def script(encoded):
    return TOKENIZER.encode(unquote(TOKENIZER.decode(list(encoded))), add_special_tokens=False).ids


def dictate(logits, sequences):
    logits[:, BLANKS] -= 20
    for row, tokens in zip(logits, sequences, strict=False):
        if row.min().isinf():  # a grammar has masked it
            row[ENDINGS] += 20
        if BEGIN in tokens and END in tokens:
            end = tokens.index(END)
            wanted = script(tuple(tokens[tokens.index(BEGIN) + 1 : end]))
            if (position := len(tokens) - end - 1) < len(wanted):
                row[wanted[position]] += 60
    return logits


def dictate_in_old_runner():
    runner = importlib.import_module("vllm.v1.worker.gpu_model_runner").GPUModelRunner
    execute = runner.execute_model

    def execute_model(self, *args, **kwargs):
        def compute_logits(*inputs):
            del self.model.compute_logits  # later calls of this step are for the prompts' logprobs
            requests = [self.requests[name] for name in self.input_batch.req_ids]
            sequences = [[*request.prompt_token_ids, *request.output_token_ids] for request in requests]
            return dictate(self.model.compute_logits(*inputs), sequences)

        self.model.compute_logits = compute_logits
        return execute(self, *args, **kwargs)

    runner.execute_model = execute_model


def dictate_in_new_runner():
    module = importlib.import_module("vllm.v1.worker.cpu.sampler")
    sample = module.CPUSampler.__call__

    def call(self, logits, batch):
        states = self.req_states
        dictate(logits, [states.all_token_ids[row, : states.total_len[row]].tolist() for row in batch.idx_mapping_np])
        return sample(self, logits, batch)

    module.CPUSampler.__call__ = call


def hold_requests(scheduler, file):
    schedule = scheduler.schedule

    def schedule_the_others(self, *args, **kwargs):
        if not file.exists():
            return schedule(self, *args, **kwargs)
        length = int(file.read_text())
        held = [request for request in self.running if request.num_output_tokens >= length]
        self.running[:] = [request for request in self.running if request not in held]
        file.with_suffix(".count").write_text(str(len(held)))
        time.sleep(0 if self.running else 0.02)
        try:
            return schedule(self, *args, **kwargs)
        finally:
            self.running += held

    scheduler.schedule = schedule_the_others


def never_merge_outputs():
    """vLLM merges the outputs that a busy front end has not taken yet, which changes its count of reasoning tokens."""
    module = importlib.import_module("vllm.v1.engine.output_processor")
    if not hasattr(module, "RequestOutputCollector"):

        def seemingly_empty():
            queue = asyncio.Queue()
            return SimpleNamespace(put_nowait=queue.put_nowait, get=queue.get, empty=lambda: True)

        changed = SimpleNamespace(**{**vars(asyncio), "Queue": seemingly_empty})
        importlib.import_module("vllm.v1.engine.async_llm").asyncio = changed
        return
    collector = module.RequestOutputCollector

    def waiting(self):
        return vars(self).setdefault("waiting", asyncio.Queue())

    async def get(self):
        if isinstance(output := await waiting(self).get(), Exception):
            raise output
        return output

    collector.put = lambda self, output: waiting(self).put_nowait(output)
    collector.get, collector.get_nowait = get, lambda _: None


def register():
    """A worker's modules cannot be imported before vLLM has chosen its platform and worker."""
    is_old = importlib.util.find_spec("vllm.v1.worker.gpu_model_runner") is not None
    wrapper = importlib.import_module(f"vllm{'' if is_old else '.v1'}.worker.worker_base").WorkerWrapperBase
    init_device = wrapper.init_device

    def init(self):
        (dictate_in_old_runner if is_old else dictate_in_new_runner)()
        init_device(self)

    wrapper.init_device = init
    never_merge_outputs()
    if not is_old:  # vLLM's LLaVA imports Pixtral's image processor, which needs torchvision
        sys.modules["transformers.models.pixtral.image_processing_pixtral"] = mock.Mock()
    place = (
        "vllm.v1.core.sched.scheduler" if importlib.util.find_spec("vllm.v1.core.sched") else "vllm.v1.core.scheduler"
    )
    hold_requests(importlib.import_module(place).Scheduler, Path(os.environ["DICTATION_HOLD"]))
