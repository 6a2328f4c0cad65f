"""Continues a text one token at a time, with distilgpt2's weights from Hugging Face (353 MB) and a key-value cache."""

import argparse
from collections.abc import Callable, Iterator

import numpy as np
from safetensors.numpy import load_file

import cubepy as cb
from cubepy import nn

NAME = "distilbert/distilgpt2"
WIDTH, LAYERS, CONTEXT, END_OF_TEXT = 768, 6, 1024, 50256
# Our names for the checkpoint's, up to "weight" or "bias".
LAYER_NAMES = {
    "norm1.": "ln_1.",
    "self_attn.in_proj_": "attn.c_attn.",
    "self_attn.out_proj.": "attn.c_proj.",
    "norm2.": "ln_2.",
    "linear1.": "mlp.c_fc.",
    "linear2.": "mlp.c_proj.",
}


class GPT2(nn.Module):
    def __init__(self) -> None:
        self.words = nn.Embedding(50257, WIDTH)
        self.position = nn.Embedding(CONTEXT, WIDTH)
        layer = nn.TransformerEncoderLayer(WIDTH, 12, 3072, 0.1, nn.GELU("tanh"), batch_first=True, norm_first=True)
        self.stack = nn.TransformerEncoder(layer, LAYERS, norm=nn.LayerNorm(WIDTH))

    def forward(self, tokens: cb.Tensor, cache: list[nn.KeyValueCache]) -> cb.Tensor:
        """The logits of the token that follows those in the cache and then `tokens`."""
        x = self.words(tokens) + self.position(cache[0].next_positions(tokens.shape[1]))
        last: cb.Tensor = self.stack(x, cache=cache)[:, -1]
        return last @ self.words.weight.T


def pretrained() -> GPT2:
    from huggingface_hub import hf_hub_download

    file = load_file(hf_hub_download(NAME, "model.safetensors"))
    saved = {name.removeprefix("transformer."): array for name, array in file.items()}
    weights = {"words.weight": saved["wte.weight"], "position.weight": saved["wpe.weight"]}
    for kind in ("weight", "bias"):
        weights[f"stack.norm.{kind}"] = saved[f"ln_f.{kind}"]
        for number in range(LAYERS):
            for new, old in LAYER_NAMES.items():  # GPT-2 stores its matrices as (in, out)
                weights[f"stack.layers.{number}.{new}{kind}"] = saved[f"h.{number}.{old}{kind}"].T
    model = GPT2()
    model.load_state_dict(weights)
    return model.eval()


def greedy(model: GPT2, cache: list[nn.KeyValueCache]) -> Callable[[cb.Tensor], cb.Tensor]:
    """Gives the likeliest next token. There are two plans: one for the prompt, and one for every later step."""

    @cb.jit
    def step(tokens: cb.Tensor) -> cb.Tensor:
        with cb.no_grad():
            logits: cb.Tensor = model(tokens, cache)
        return logits.argmax(axis=-1)[:, None].copy()

    return step


def generate(model: GPT2, prompt: list[int], count: int) -> Iterator[int]:
    step = greedy(model, model.stack.make_cache(batch_size=1, capacity=len(prompt) + count))
    tokens = cb.tensor([prompt])
    for _ in range(count):
        tokens = step(tokens)
        if (token := tokens.item()) == END_OF_TEXT:
            return
        yield token


def export(model: GPT2, path: str, capacity: int = CONTEXT) -> None:
    """Both entries add their tokens to the cache inside the bundle, and give the likeliest next one."""
    step = greedy(model, model.stack.make_cache(batch_size=1, capacity=capacity))
    examples = dict.fromkeys(("prompt", "step"), np.zeros((1, 1), np.int32))
    shapes = {"prompt": {"tokens": {1: cb.Dim("length", max=capacity)}}}
    cb.deploy.export({"prompt": step, "step": step}, examples, path, dynamic_shapes=shapes)


def generate_from(bundle: cb.deploy.Bundle, prompt: list[int], count: int) -> Iterator[int]:
    bundle.reset()
    tokens = bundle["prompt"]([prompt])
    for number in range(count):
        tokens = bundle["step"](tokens) if number else tokens
        if (token := tokens.item()) == END_OF_TEXT:
            return
        yield token


def main() -> None:
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default="The best way to learn a new language is")
    parser.add_argument("--tokens", type=int, default=30)
    parser.add_argument("--bundle", metavar="FILE", help="export the model to this file, and write from that")
    options = parser.parse_args()
    tokenizer = Tokenizer.from_file(hf_hub_download(NAME, "tokenizer.json"))
    prompt = tokenizer.encode(options.prompt).ids or [END_OF_TEXT]
    if not 0 <= options.tokens <= CONTEXT - len(prompt):
        parser.error(
            f"the model reads {CONTEXT} tokens: {len(prompt)} of the prompt and {options.tokens} more do not fit"
        )
    if options.bundle:
        export(pretrained(), options.bundle)
        tokens = generate_from(cb.deploy.load(options.bundle), prompt, options.tokens)
    else:
        tokens = generate(pretrained(), prompt, options.tokens)
    print(tokenizer.decode([*prompt, *tokens]))


if __name__ == "__main__":
    main()
