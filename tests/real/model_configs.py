"""Run by vLLM's interpreter: saves the default config of each family of models, and reads it as vLLM does.

Writes a JSON line for each to the file named by the second argument. The first is a scratch folder.
"""

import json
import sys
from pathlib import Path

from transformers import CONFIG_MAPPING
from transformers.models.auto import modeling_auto
from vllm.config.model import _get_and_verify_max_len
from vllm.model_executor.models.registry import ModelRegistry
from vllm.transformers_utils import model_arch_config_convertor as convertors
from vllm.transformers_utils.config import get_config, get_hf_text_config


def as_vllm_reads(folder):
    config = get_config(str(folder), trust_remote_code=False)
    text = get_hf_text_config(config)
    kind = convertors.MODEL_ARCH_CONFIG_CONVERTORS.get(config.model_type, convertors.ModelArchConfigConvertorBase)
    shape = kind(config, text).convert()

    def length(given):
        try:
            return _get_and_verify_max_len(text, shape, None, given, False, None)
        except ValueError:
            return None

    return shape, length


if __name__ == "__main__":
    names = {
        **modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
        **modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    }
    with open(sys.argv[2], "w") as output:
        for model_type, architecture in names.items():
            if architecture not in ModelRegistry.get_supported_archs():
                continue
            folder = Path(sys.argv[1], model_type)
            try:
                CONFIG_MAPPING[model_type](architectures=[architecture]).save_pretrained(folder)
                shape, length = as_vllm_reads(folder)
                default = length(None)
            except Exception:  # some configs have no usable defaults
                continue
            record = {"folder": str(folder), "heads": shape.total_num_attention_heads, "experts": shape.num_experts}
            record |= {"kv_heads": shape.total_num_kv_heads, "head_size": shape.head_size, "length": default}
            record["takes_longer"] = length((default or 0) + 1) is not None
            print(json.dumps(record), file=output)
