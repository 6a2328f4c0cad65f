"""Finds the sentence nearest in meaning to a question, with MiniLM's weights from Hugging Face (91 MB)."""

import sys
from typing import Any

import numpy as np
from safetensors.numpy import load_file

import cubepy as cb
from cubepy import nn

NAME = "sentence-transformers/all-MiniLM-L6-v2"
WIDTH, LAYERS = 384, 6
# Our names for the checkpoint's.
LAYER_NAMES = {
    "self_attn.out_proj": "attention.output.dense",
    "norm1": "attention.output.LayerNorm",
    "linear1": "intermediate.dense",
    "linear2": "output.dense",
    "norm2": "output.LayerNorm",
}
SENTENCES = [
    "The cat sleeps on the warm windowsill.",
    "Knead the dough, let it rise, and put it in a hot oven.",
    "A graphics card runs thousands of threads at once.",
    "The last train to the airport leaves shortly before midnight.",
]


class MiniLM(nn.Module):
    def __init__(self) -> None:
        self.word = nn.Embedding(30522, WIDTH)
        self.position = nn.Embedding(512, WIDTH)
        self.token_type = nn.Embedding(2, WIDTH)
        self.norm = nn.LayerNorm(WIDTH, eps=1e-12)
        layer = nn.TransformerEncoderLayer(WIDTH, 12, 1536, activation="gelu", layer_norm_eps=1e-12, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, LAYERS)

    def forward(self, tokens: cb.Tensor, is_padding: cb.Tensor) -> cb.Tensor:
        """A unit vector for each sentence: the direction of the mean over its tokens."""
        x = self.word(tokens) + self.position(cb.arange(tokens.shape[1])) + self.token_type.weight[0]
        x = self.encoder(self.norm(x), src_key_padding_mask=is_padding)
        total: cb.Tensor = cb.where(is_padding[..., None], 0, x).sum(axis=1)
        return total / cb.vector_norm(total, axis=1, keepdims=True)


def pretrained() -> MiniLM:
    from huggingface_hub import hf_hub_download

    saved = load_file(hf_hub_download(NAME, "model.safetensors"))
    tables = ("word", "position", "token_type")
    weights = {f"{table}.weight": saved[f"embeddings.{table}_embeddings.weight"] for table in tables}
    for kind in ("weight", "bias"):
        weights[f"norm.{kind}"] = saved[f"embeddings.LayerNorm.{kind}"]
        for number in range(LAYERS):
            ours, theirs = f"encoder.layers.{number}", f"encoder.layer.{number}"
            weights |= {f"{ours}.{new}.{kind}": saved[f"{theirs}.{old}.{kind}"] for new, old in LAYER_NAMES.items()}
            parts = [saved[f"{theirs}.attention.self.{part}.{kind}"] for part in ("query", "key", "value")]
            weights[f"{ours}.self_attn.in_proj_{kind}"] = np.concatenate(parts)
    model = MiniLM()
    model.load_state_dict(weights)
    return model.eval()


def embed(model: MiniLM, sentences: list[str]) -> Any:
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(hf_hub_download(NAME, "tokenizer.json"))
    tokenizer.enable_padding()  # to the longest in the batch
    tokenizer.enable_truncation(256)
    batch = tokenizer.encode_batch(sentences)
    with cb.no_grad():
        return model(cb.tensor([each.ids for each in batch]), cb.tensor([each.attention_mask for each in batch]) == 0)


def main() -> None:
    question = " ".join(sys.argv[1:]) or "How do I bake bread?"
    vectors = embed(pretrained(), [question, *SENTENCES])
    print(question)
    for cosine, sentence in sorted(zip((vectors[1:] @ vectors[0]).tolist(), SENTENCES, strict=True), reverse=True):
        print(f"{cosine:5.2f}  {sentence}")


if __name__ == "__main__":
    main()
