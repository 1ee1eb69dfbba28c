"""tiny_model.py SMOL FOLDER [--sees], in vLLM's Python: a model with seeded random weights and a part of smol's tokens.

It is quick enough for hundreds of streams. It favours a few words, so that penalties change what it says, and every
token of its context counts. With --sees it is a LLaVA, which takes images.
"""

import json
import sys
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file
from tokenizers import AddedToken, Tokenizer

MARKERS = [
    "<think>",
    "</think>",
    "<tool_call>",
    "</tool_call>",
    "<tool_response>",
    "</tool_response>",
    "<|python_tag|>",
]
WORDS = "the a red blue cat dog runs sleeps over under house river and then"
TEMPLATE = (
    "{% for message in messages %}{% if message.content is string %}{{ message.content }}{% else %}"
    "{% for part in message.content %}{{ part.text if part.type == 'text' else '<image>' }}{% endfor %}"
    "{% endif %}{% endfor %}<file_sep>"
)
WIDTH, SMOL_TOKENS, VOCABULARY = 64, 8128, 8192
SHAPE = {"hidden_size": WIDTH, "intermediate_size": WIDTH, "num_hidden_layers": 1, "num_attention_heads": 1}
LLAMA = {
    **SHAPE,
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": VOCABULARY,
    "max_position_embeddings": 32768,
    "tie_word_embeddings": False,
    "eos_token_id": 2,
}
random = np.random.default_rng(0)


def matrix(*shape, scale=0.2):
    return (random.standard_normal(shape) * scale).astype(np.float32)


def llama_weights(tokenizer):
    head = matrix(VOCABULARY, WIDTH, scale=0.02)
    favoured = tokenizer.encode(" " + WORDS).ids
    head[favoured] = matrix(len(favoured), WIDTH, scale=0.3)
    layer = "model.layers.0."
    matrices = [f"self_attn.{name}_proj" for name in "qkvo"] + [f"mlp.{name}_proj" for name in ("gate", "up", "down")]
    norms = [layer + "input_layernorm", layer + "post_attention_layernorm", "model.norm"]
    return {
        "lm_head.weight": head,
        "model.embed_tokens.weight": matrix(VOCABULARY, WIDTH, scale=1),
        **{f"{layer}{name}.weight": matrix(WIDTH, WIDTH) for name in matrices},
        **{f"{name}.weight": np.ones(WIDTH, np.float32) for name in norms},
    }


def with_eyes(folder, weights, image_token):
    """Returns the config and the weights."""
    tower, layer = "vision_tower.vision_model.", "vision_tower.vision_model.encoder.layers.0."
    linears = [f"{layer}self_attn.{name}_proj" for name in ("q", "k", "v", "out")]
    linears += [
        layer + "mlp.fc1",
        layer + "mlp.fc2",
        "multi_modal_projector.linear_1",
        "multi_modal_projector.linear_2",
    ]
    norms = [tower + "pre_layrnorm", tower + "post_layernorm", layer + "layer_norm1", layer + "layer_norm2"]
    weights = {
        **{f"language_model.{name}": value for name, value in weights.items()},
        **{f"{name}.weight": matrix(WIDTH, WIDTH) for name in linears},
        **{f"{name}.weight": np.ones(WIDTH, np.float32) for name in norms},
        **{f"{name}.bias": np.zeros(WIDTH, np.float32) for name in linears + norms},
        tower + "embeddings.class_embedding": matrix(WIDTH),
        tower + "embeddings.patch_embedding.weight": matrix(WIDTH, 3, 8, 8),
        tower + "embeddings.position_embedding.weight": matrix(17, WIDTH),
    }
    kind = {"processor_class": "LlavaProcessor"}
    sizes = {"size": {"shortest_edge": 32}, "crop_size": {"height": 32, "width": 32}}
    processor = {"patch_size": 8, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
    write(folder / "preprocessor_config.json", {**kind, **sizes, "image_processor_type": "CLIPImageProcessor"})
    write(folder / "processor_config.json", {**kind, **processor, "image_token": "<image>"})
    config = {"architectures": ["LlavaForConditionalGeneration"], "model_type": "llava", "text_config": LLAMA}
    config["vision_config"] = {**SHAPE, "model_type": "clip_vision_model", "image_size": 32, "patch_size": 8}
    config["vision_config"]["hidden_act"] = config["projector_hidden_act"] = "relu"  # it needs no compiled kernel
    return {
        **config,
        "image_token_index": image_token,
        "vision_feature_layer": -1,
        "tie_word_embeddings": False,
    }, weights


def shortened_tokenizer(smol):
    """A grammar's masks cost time for each token of the vocabulary."""
    fields = json.loads(Path(smol, "tokenizer.json").read_text())
    model = fields["model"]
    model["vocab"] = {text: token for text, token in model["vocab"].items() if token < SMOL_TOKENS}
    pairs = [merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"]]
    model["merges"] = [
        " ".join(pair) for pair in pairs if all(text in model["vocab"] for text in (*pair, "".join(pair)))
    ]
    return Tokenizer.from_str(json.dumps(fields))


def write(path, fields):
    path.write_text(json.dumps(fields))


def main(smol, folder, sees=None):
    folder = Path(folder)
    folder.mkdir()
    tokenizer = shortened_tokenizer(smol)
    tokenizer.add_tokens([AddedToken(marker, normalized=False) for marker in MARKERS])
    tokenizer.add_special_tokens(["<image>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|im_end|>", "chat_template": TEMPLATE}
    write(folder / "tokenizer_config.json", {**settings, "clean_up_tokenization_spaces": False})
    config, weights = LLAMA, llama_weights(tokenizer)
    if sees:
        config, weights = with_eyes(folder, weights, tokenizer.token_to_id("<image>"))
    write(folder / "config.json", config)
    save_file(weights, str(folder / "model.safetensors"), {"format": "pt"})


if __name__ == "__main__":
    main(*sys.argv[1:])
