"""Seeded random networks over sequences or images, whose sizes are random dims."""

import random
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import cubepy as cb
from cubepy import nn
from cubepy.nn import functional as F


class Network(NamedTuple):
    """`function(x, mask)` gives a tuple of f32 tensors. Sizes are given in the order of `dims`."""

    function: Callable
    dynamic_shapes: dict
    dims: tuple
    patterns: tuple  # the shapes of `x` and `mask`, with dims in them
    steps: tuple  # the names of its steps
    seed: int

    def inputs(self, sizes):
        """NumPy arrays: f32, and i32 that is 0 or 1."""
        rng, known = np.random.default_rng([self.seed, *sizes]), dict(zip(self.dims, sizes, strict=True))
        x, mask = ([known.get(n, n) for n in pattern] for pattern in self.patterns)
        return rng.standard_normal(x, np.float32), rng.integers(0, 2, mask, np.int32)

    def sizes(self, count=3):
        """So many at random, then both bounds, and each dim in turn as near to 1 as it can be."""
        chance = random.Random(self.seed)
        drawn = [tuple(chance.choice(dim.sizes) for dim in self.dims) for _ in range(count)]
        ones = [(*drawn[0][:k], dim.sizes[0], *drawn[0][k + 1 :]) for k, dim in enumerate(self.dims)]
        bounds = [tuple(dim.sizes[end] for dim in self.dims) for end in (0, -1)]
        return list(dict.fromkeys(drawn + bounds + ones))


# Each maker takes a `random.Random` and the number of channels, and gives a step that keeps that number. A step takes
# any size from 1 up. Sequences are `(batch, length, channels)`, and images `(batch, channels, height, width)`.


def _either_kind(chance, channels):
    axis = chance.choice([0, 1, 2, -1])
    return {
        "activation": lambda: chance.choice([F.gelu, cb.tanh, F.silu, F.softplus]),
        "softmax": lambda: lambda x: x + cb.softmax(x, axis),
        "standardize": lambda: lambda x: (x - x.mean(axis, keepdims=True)) / (x.var(axis, keepdims=True) + 1),
        "maximum": lambda: lambda x: x - 0.5 * x.max(axis, keepdims=True),
        "scan": lambda: lambda x: cb.cumulative_sum(x, axis) / x.shape[axis] + x,
        "roll": lambda: lambda x: x - 0.5 * cb.roll(cb.flip(x, axis), x.shape[axis] // 3, axis),
        "scale": lambda: lambda x: x * (1 + x.shape[axis] ** -0.5) - (x.size % 5) / 4,
    }


def _written(x):
    y = x.copy()
    y[:, 1::2] = x[:, : x.shape[1] // 2] * 0.5
    return y


def _for_sequences(chance, channels):
    stride, multiple, is_causal = chance.randint(1, 3), chance.choice([2, 4, 5]), chance.random() < 0.5

    def convolution():
        layer = nn.Conv1d(channels, channels, 3, stride, 1)
        return lambda x: layer(x.mT).mT

    def attention():
        layer = nn.Linear(channels, 3 * channels)

        def step(x):
            heads = cb.rearrange(layer(x), "b l (k h d) -> k b h l d", k=3, h=2)
            mixed = F.scaled_dot_product_attention(*cb.unstack(heads), is_causal=is_causal)
            return x + cb.rearrange(mixed, "b h l d -> b l (h d)")

        return step

    return {
        "linear": lambda: nn.Linear(channels, channels),
        "layer norm": lambda: nn.LayerNorm(channels),
        "attention": attention,
        "convolution": convolution,
        "gram": lambda: lambda x: cb.tanh(x @ (x.mT @ x) / x.shape[1]),
        "rotary": lambda: F.rotary_embedding,
        "positions": lambda: lambda x: x + F.sinusoidal_embedding(cb.arange(x.shape[1]), channels),
        "slice": lambda: lambda x: x[:, x.shape[1] // 3 :: stride],
        "concat": lambda: lambda x: cb.concat([x[:, -2:], x, x.mean(1, keepdims=True)], 1),
        "pad": lambda: lambda x: F.pad(x, (0, 0, 0, -x.shape[1] % multiple), "replicate"),
        "sort": lambda: lambda x: cb.sort(x + cb.arange(x.shape[1])[:, None] / 64, 1),
        "gather": lambda: lambda x: x[:, cb.arange(x.shape[1] + 1) * multiple % x.shape[1]],
        "write": lambda: _written,
    }


def _for_images(chance, channels):
    stride, groups, grid = chance.randint(1, 2), chance.choice([1, 2, channels]), chance.randint(1, 4)
    mode, is_rounded_up = chance.choice(["nearest", "bilinear"]), chance.random() < 0.5

    def skip():
        down = nn.Conv2d(channels, channels, 3, 2, 1)
        return lambda x: x + F.interpolate(down(x), x.shape[2:], mode=mode)

    def transposed():
        up = nn.ConvTranspose2d(channels, channels, 3, 2, 1)
        return lambda x: up(x[..., ::2, ::2])

    return {
        "convolution": lambda: nn.Conv2d(channels, channels, 3, stride, 1, groups=groups),
        "pointwise": lambda: nn.Conv2d(channels, channels, 1, stride),
        "transposed": transposed,
        "skip": skip,
        "batch norm": lambda: nn.BatchNorm2d(channels).eval(),
        "group norm": lambda: nn.GroupNorm(1, channels, eps=0.1),
        "max pool": lambda: nn.MaxPool2d(3, stride, 1, ceil_mode=is_rounded_up),
        "mean pool": lambda: nn.AvgPool2d(3, stride, 1, is_rounded_up, count_include_pad=False),
        "adaptive pool": lambda: chance.choice([nn.AdaptiveAvgPool2d, nn.AdaptiveMaxPool2d])((grid, None)),
        "pad": lambda: nn.ReplicationPad2d((1, 0, 0, 2)),
        "swap": lambda: lambda x: x.mT,
    }


def _branch(chance, dims, pattern, then, otherwise):
    """On a size of the step's own input, which earlier steps may have changed."""
    axis = chance.choice([k for k, n in enumerate(pattern) if n in dims])
    limit = chance.choice(pattern[axis].sizes)
    test = chance.choice([lambda n: n > limit, lambda n: n % 2, lambda n: n == 1])
    return lambda x: then(x) if test(x.shape[axis]) else otherwise(x)


def _dim(chance, name, most):
    step = chance.choice([1, 1, 1, 2, 4])
    return cb.Dim(name, min=chance.choice([1, 1, 1, 3]), max=chance.randint(2 * step + 3, most + 8), multiple_of=step)


def network(seed, branches=True):
    """Its weights are on the current device. With `branches`, about half of the networks branch on a size."""
    chance = random.Random(seed)
    cb.seed(seed)
    channels, is_image = chance.choice([4, 8, 12]), chance.random() < 0.4
    names = {"batch": 4, "height": 20, "width": 20} if is_image else {"batch": 4, "length": chance.choice([10, 140])}
    varying = chance.sample(list(names), chance.randint(1, len(names)))
    sizes = [_dim(chance, name, most) if name in varying else chance.randint(1, most) for name, most in names.items()]
    dims = tuple(n for n in sizes if isinstance(n, cb.Dim))
    pattern = (sizes[0], channels, *sizes[1:]) if is_image else (*sizes, channels)
    used = []

    def step():
        makers = (_either_kind if chance.random() < 0.3 else _for_images if is_image else _for_sequences)(
            chance, channels
        )
        used.append(chance.choice(list(makers)))
        return makers[used[-1]]()

    steps = [step() for _ in range(chance.randint(2, 5))]
    if chance.random() < 0.5 and branches:
        steps.insert(chance.randint(0, len(steps)), _branch(chance, dims, pattern, step(), step()))
        used.append("branch")
    # Where elements are equal, which one gets a gradient could depend on rounding.
    has_gradient = chance.random() < 0.3 and not {"sort", "maximum", "max pool", "adaptive pool"} & set(used)

    def body(x, mask):
        x = x * (0.5 + cb.expand_dims(mask, 1 if is_image else 2))
        for each in steps:
            x = each(x)
        return x

    def function(x, mask):
        y = body(x, mask)
        gradient = [cb.grad(lambda x: cb.sin(body(x, mask)).sum())(x).detach()] if has_gradient else []
        return y.detach(), y.detach().mean((2, 3) if is_image else 1), *gradient

    patterns = pattern, tuple(sizes)
    shapes = {
        name: {k: n for k, n in enumerate(each) if n in dims}
        for name, each in zip(("x", "mask"), patterns, strict=True)
    }
    return Network(function, shapes, dims, patterns, (*used, *["gradient"] * has_gradient), seed)
