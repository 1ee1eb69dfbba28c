"""A model that needs no download: a config for `--load-format dummy`, and a tokenizer of made-up words."""

import json

from tests.preflight import write_model

CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 512,
    "head_dim": 128,  # every attention backend has this size
    "intermediate_size": 1024,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "vocab_size": 1024,
    "torch_dtype": "float16",  # GPUs before Ampere lack bfloat16
}


def write_tiny_model(folder):
    """Older releases decode a completion's prompt even with --skip-tokenizer-init, so it has a tokenizer."""
    write_model(folder, CONFIG)
    words = {f"w{number}": number for number in range(CONFIG["vocab_size"])}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": {"type": "Whitespace"},
        "model": {"type": "WordLevel", "vocab": words, "unk_token": "w0"},
    }
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "w2"}')
    return folder
