"""Tiny random models, as folders and as GGUF files. They need neither PyTorch nor a download."""

import functools
import json
import re

import gguf
import numpy as np
import tokenizers
from safetensors.numpy import load_file, save_file
from tokenizers import decoders, models, pre_tokenizers, trainers

TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role + '\\n' + message.content }}<|im_end|>{{ '\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant{{ '\\n' }}{% endif %}"
)
SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
CONFIG = {
    "model_type": "llama",
    "vocab_size": 288,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 128,
    "rms_norm_eps": 1e-5,
    "rope_theta": 10000.0,
    "tie_word_embeddings": False,
    "eos_token_id": 2,
}


@functools.cache
def tokenizer_definition():
    """Byte-level BPE with 288 tokens, so most characters beyond ASCII take several."""
    tokenizer = tokenizers.Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=288, special_tokens=SPECIAL, initial_alphabet=alphabet, show_progress=False
    )
    text = "the user and the assistant say hello to the world, and then there is nothing more to tell"
    tokenizer.train_from_iterator([text], trainer)
    return tokenizer.to_str()


def random_weights(config, seed=0):
    """Large enough that every part, and every position, shows in the logits."""
    family, width, inner = config["model_type"], config["hidden_size"], config["intermediate_size"]
    queries, keys = (config[f"num_{kind}_heads"] * config["head_dim"] for kind in ("attention", "key_value"))
    attention = {"q": (queries, width), "k": (keys, width), "v": (keys, width), "o": (width, queries)}
    layer = {f"self_attn.{name}_proj.weight": shape for name, shape in attention.items()}
    feed_forward = {"gate": (inner, width), "up": (inner, width), "down": (width, inner)}
    layer |= {f"mlp.{name}_proj.weight": shape for name, shape in feed_forward.items()}
    biased = "qkv" if family == "qwen2" else "qkvo" if config.get("attention_bias") else ""
    layer |= {f"self_attn.{name}_proj.bias": attention[name][:1] for name in biased}
    layer |= {f"mlp.{name}_proj.bias": shape[:1] for name, shape in feed_forward.items() if config.get("mlp_bias")}
    layer |= {f"self_attn.{name}_norm.weight": (config["head_dim"],) for name in "qk" if family == "qwen3"}
    layer |= {f"{name}_layernorm.weight": (width,) for name in ("input", "post_attention")}
    shapes = {
        f"model.layers.{n}.{name}": each for n in range(config["num_hidden_layers"]) for name, each in layer.items()
    }
    shapes |= {"model.embed_tokens.weight": (config["vocab_size"], width), "model.norm.weight": (width,)}
    shapes |= {} if config["tie_word_embeddings"] else {"lm_head.weight": (config["vocab_size"], width)}
    rng, weights = np.random.default_rng(seed), {}
    for name, shape in shapes.items():
        spread = shape[1] ** -0.5 if len(shape) == 2 else 0.2
        weights[name] = rng.standard_normal(shape, np.float32) * spread + ("norm" in name)
    return weights


def write_folder(path, edit=None, **options):
    """`options` replace those of `CONFIG`, and `edit` may change the dict of weights."""
    config, _ = CONFIG | options, path.mkdir(parents=True, exist_ok=True)
    weights = random_weights(config)
    if edit is not None:
        edit(weights)
    save_file(weights, path / "model.safetensors", {"format": "pt"})
    (path / "config.json").write_text(json.dumps(config))
    (path / "tokenizer.json").write_text(tokenizer_definition(), encoding="utf-8")
    settings = {"chat_template": TEMPLATE, "bos_token": SPECIAL[1], "eos_token": SPECIAL[2]}
    (path / "tokenizer_config.json").write_text(json.dumps(settings))
    return path


def add_sizes(writer, config):
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_vocab_size(config["vocab_size"])
    for add in (writer.add_key_length, writer.add_value_length, writer.add_rope_dimension_count):
        add(config.get("head_dim", config["hidden_size"] // config["num_attention_heads"]))


def _add_tokenizer(writer, folder, pre):
    definition = json.loads((folder / "tokenizer.json").read_text("utf-8"))
    settings, vocabulary = (
        json.loads((folder / "tokenizer_config.json").read_text("utf-8")),
        definition["model"]["vocab"],
    )
    tokens, special = sorted(vocabulary, key=vocabulary.get), {each["content"] for each in definition["added_tokens"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre)
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.CONTROL if each in special else gguf.TokenType.NORMAL for each in tokens])
    writer.add_token_merges(
        [each if isinstance(each, str) else " ".join(each) for each in definition["model"]["merges"]]
    )
    writer.add_bos_token_id(vocabulary[settings["bos_token"]])
    writer.add_eos_token_id(vocabulary[settings["eos_token"]])
    writer.add_chat_template(settings["chat_template"])


def finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_gguf(path, folder, kind="F32", pre="gpt-2", edit=None, **splitting):
    """The folder's model as llama.cpp keeps it, with its matrices in the format `kind`. `edit` gets the writer."""
    config = json.loads((folder / "config.json").read_text())
    family = config["model_type"].replace("mistral", "llama")
    writer, kind = gguf.GGUFWriter(path, family, **splitting), gguf.GGMLQuantizationType[kind]
    add_sizes(writer, config)
    _add_tokenizer(writer, folder, pre)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[family.upper()], config["num_hidden_layers"])
    for name, weight in load_file(folder / "model.safetensors").items():
        weight = weight.astype(np.float32)
        if family == "llama" and (found := re.search(r"\.([qk])_proj", name)):
            heads = config["num_attention_heads" if found[1] == "q" else "num_key_value_heads"]
            weight = weight[np.arange(len(weight)).reshape(heads, 2, -1).mT.ravel()]
        own = kind if weight.ndim == 2 else gguf.GGMLQuantizationType.F32
        writer.add_tensor(names.get_name(name, (".weight", ".bias")), gguf.quantize(weight, own), raw_dtype=own)
    if edit is not None:
        edit(writer)
    finish(writer)
    return path
