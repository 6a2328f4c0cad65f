"""A bundle with a language model's entries and metadata, which gives a known answer to everything."""

import json

import numpy as np
import tokenizers

import cubepy as cb

CONTEXT, CHUNK = 200, 16


def recital(path, answer, *, is_endless=False):
    """Each byte of the answer follows the one before it."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({x: k for k, x in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|end|>", "<|answer|>"])
    chain = tokenizer.encode(f"<|answer|>{answer}{answer[0] if is_endless else '<|end|>'}").ids
    assert len(set(chain[:-1])) == len(chain) - 1
    following = np.full(tokenizer.get_vocab_size(), chain[1], np.int32)
    following[chain[:-1]] = chain[1:]
    template = "{% for each in messages %}{{ each.role }}:{{ each.content }}{{ eos_token }}{% endfor %}<|answer|>"
    metadata = {
        "tokenizer": tokenizer.to_str(),
        "chat_template": template,
        "special_tokens": json.dumps({"eos_token": "<|end|>"}),
        "stop_tokens": str(tokenizer.token_to_id("<|end|>")),
        "context": str(10**6 if is_endless else CONTEXT),
    }
    with cb.device("cpu"):
        table = cb.tensor(following)

        def advance(tokens, start, sampling):
            return {"token": table[tokens[:, -1]]}

        example = np.zeros((1, 1), np.int32), np.zeros(1, np.int32), np.zeros((1, 6), np.float32)
        shapes = {"prompt": {"tokens": {1: cb.Dim("length", max=CHUNK)}}}
        entries, examples = (dict.fromkeys(("prompt", "step"), each) for each in (advance, example))
        cb.deploy.export(entries, examples, path, dynamic_shapes=shapes, metadata=metadata)
    return path
