"""Models as `transformers` defines them, with seeded random weights."""

import functools

import numpy as np
import torch
import transformers
from torch import nn

from benchmarks import models


class Picked(nn.Module):
    """A model's first result, from arguments that are given in order."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, *inputs):
        return self.model(*inputs)[0]


class SentenceEncoder(Picked):
    def forward(self, tokens, is_padding):
        x = self.model(tokens, ~is_padding)[0]
        return nn.functional.normalize(x.masked_fill(is_padding[..., None], 0).sum(1))


def _members(model, kind):
    return [module for module in model.modules() if isinstance(module, kind)]


def _minilm():
    """With the weights of the hand-written one, whose query, key and value are one matrix."""
    config = transformers.BertConfig(hidden_size=384, num_hidden_layers=6, intermediate_size=1536)
    model, weights = transformers.BertModel(config, add_pooling_layer=False), models.weights("minilm")
    arrays = [
        weights[name] for name in ("word.weight", "position.weight", "token_type.weight", "norm.weight", "norm.bias")
    ]
    for layer in (f"encoder.layers.{number}" for number in range(6)):
        thirds = (np.split(weights[f"{layer}.self_attn.in_proj_{kind}"], 3) for kind in ("weight", "bias"))
        arrays += [array for pair in zip(*thirds, strict=True) for array in pair]
        parts = ("self_attn.out_proj", "norm1", "linear1", "linear2", "norm2")
        arrays += [weights[f"{layer}.{part}.{kind}"] for part in parts for kind in ("weight", "bias")]
    for parameter, array in zip(model.parameters(), arrays, strict=True):
        parameter.data = torch.tensor(array)
    return SentenceEncoder(model)


@functools.cache
def build(name, small=False):
    """In f32 and in eval mode. A small one has fewer layers, and takes smaller pictures."""
    if name == "minilm":
        return _minilm().eval()
    layers = {"num_hidden_layers": 1} if small else {}
    if name == "resnet50":
        depths = {"depths": [1, 2, 1, 1]} if small else {}
        model = transformers.ResNetForImageClassification(transformers.ResNetConfig(num_labels=1000, **depths))
    elif name == "vit":
        config = transformers.ViTConfig(num_labels=1000, image_size=32 if small else 224, **layers)
        model = transformers.ViTForImageClassification(config)
    else:
        model = transformers.BertModel(transformers.BertConfig(**layers), add_pooling_layer=False)
    rng = np.random.default_rng(0)
    state = {key: models.drawn(rng, key, value.shape) for key, value in model.state_dict().items()}
    model.load_state_dict({key: torch.tensor(array) for key, array in state.items()})
    return Picked(model).eval()


def layers(network):
    """Its weights as arrays, by kind and in the order of their definition, which outlasts their names."""

    def arrays(kind, *names):
        found = ([getattr(module, name) for name in names] for module in _members(network, kind))
        return [[None if x is None else x.detach().numpy() for x in each] for each in found]

    loose = {name.rpartition(".")[2]: x.detach().numpy() for name, x in network.named_parameters() if x.ndim == 3}
    return loose | {
        "linear": arrays(nn.Linear, "weight", "bias"),
        "layer_norm": arrays(nn.LayerNorm, "weight", "bias"),
        "conv": arrays(nn.Conv2d, "weight", "bias"),
        "batch_norm": arrays(nn.BatchNorm2d, "weight", "bias", "running_mean", "running_var"),
        "embedding": arrays(nn.Embedding, "weight"),
    }
