"""GPT-2 as it is trained: with logits for every token, in mixed precision, by AdamW."""

from typing import NamedTuple

import cubepy as cb
from cubepy import nn

LEARNING_RATE, LOSS_SCALE = 3e-4, 1024.0


class Sizes(NamedTuple):
    """Those of GPT-2 124M, and of its batch."""

    layers: int = 12
    heads: int = 12
    width: int = 768
    vocabulary: int = 50257
    batch: int = 8
    tokens: int = 1024


class GPT2(nn.Module):
    def __init__(self, sizes):
        width = sizes.width
        self.word, self.position = nn.Embedding(sizes.vocabulary, width), nn.Embedding(sizes.tokens, width)
        layer = nn.TransformerEncoderLayer(
            width, sizes.heads, 4 * width, 0.0, nn.GELU("tanh"), batch_first=True, norm_first=True
        )
        self.stack = nn.TransformerEncoder(layer, sizes.layers, norm=nn.LayerNorm(width))

    def forward(self, tokens):
        x = self.stack(self.word(tokens) + self.position.weight, is_causal=True)
        return nn.functional.linear(x, self.word.weight)


def training_step(network):
    """A function of the tokens and of those that follow them, which gives the loss."""
    optimizer, scaler = nn.optim.AdamW(network.parameters(), LEARNING_RATE), nn.optim.GradScaler(init_scale=LOSS_SCALE)

    def step(tokens, following):
        with nn.mixed_precision(network):
            logits = network(tokens)
        loss = nn.functional.cross_entropy(logits.reshape(tokens.size, -1).astype(cb.f32), following.reshape(-1))
        scaler.step(optimizer, scaler.backward(loss))
        return loss

    return step
