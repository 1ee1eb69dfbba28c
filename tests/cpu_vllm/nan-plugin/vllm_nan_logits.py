"""A vLLM plugin for tests, loaded by putting this folder on PYTHONPATH.

Once the file $NAN_LOGITS_WHEN appears, the engine that sees it removes it and computes NaN logits until it ends.
"""

import os


def register():
    from vllm.model_executor.layers.logits_processor import LogitsProcessor

    forward, trigger = LogitsProcessor.forward, os.environ["NAN_LOGITS_WHEN"]
    broken = False

    def forward_or_nan(*args, **kwargs):
        nonlocal broken
        if not broken and os.path.exists(trigger):
            os.unlink(trigger)
            broken = True
        logits = forward(*args, **kwargs)
        return logits * float("nan") if broken and logits is not None else logits

    LogitsProcessor.forward = forward_or_nan
