"""The networks that are measured, with seeded random weights. Nothing here needs PyTorch or a download."""

import functools
import math

import numpy as np

from cubepy import nn
from examples.resnet import ResNet18
from examples.sentence_search import MiniLM
from examples.write_text import GPT2

# Of each stage of MobileNetV2: the expansion, the channels, the number of blocks and the first one's stride.
STAGES = ((1, 16, 1, 1), (6, 24, 2, 2), (6, 32, 3, 2), (6, 64, 4, 2), (6, 96, 3, 1), (6, 160, 3, 2), (6, 320, 1, 1))


def mobile_blocks():
    """The inputs, outputs, stride and expansion of each of MobileNetV2's blocks."""
    inputs = 32
    for expansion, outputs, count, stride in STAGES:
        for number in range(count):
            yield inputs, outputs, stride if number == 0 else 1, expansion
            inputs = outputs


def conv_unit(inputs, outputs, size, stride=1, groups=1):
    conv = nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), nn.ReLU6())


class InvertedResidual(nn.Module):
    def __init__(self, inputs, outputs, stride, expansion):
        wide = inputs * expansion
        self.is_residual = stride == 1 and inputs == outputs
        self.conv = nn.Sequential(
            *([conv_unit(inputs, wide, 1)] if expansion > 1 else []),
            conv_unit(wide, wide, 3, stride, groups=wide),
            nn.Conv2d(wide, outputs, 1, bias=False),
            nn.BatchNorm2d(outputs),
        )

    def forward(self, x):
        return x + self.conv(x) if self.is_residual else self.conv(x)


class MobileNetV2(nn.Module):
    """With torchvision's weight names."""

    def __init__(self):
        blocks = (InvertedResidual(*sizes) for sizes in mobile_blocks())
        self.features = nn.Sequential(conv_unit(3, 32, 3, 2), *blocks, conv_unit(320, 1280, 1))
        self.classifier = nn.Sequential(nn.Dropout(0.2), nn.Linear(1280, 1000))

    def forward(self, x):
        return self.classifier(self.features(x).mean((2, 3)))


NETWORKS = {"resnet18": ResNet18, "mobilenetv2": MobileNetV2, "minilm": MiniLM, "distilgpt2": GPT2}
TITLES = {"resnet18": "ResNet-18", "mobilenetv2": "MobileNetV2", "minilm": "MiniLM-L6", "distilgpt2": "distilgpt2"}


def drawn(rng, name, shape):
    """Scaled so that the input, and not the biases, decides the output, and so that f16 holds every activation."""
    if name.endswith("num_batches_tracked"):
        return np.zeros(shape, np.int32)
    centred = (rng.random(shape, np.float32) - 0.5) * math.sqrt(12)  # a mean of 0 and a variance of 1
    if name.endswith(("bias", "running_mean")):
        return 0.05 * centred
    if len(shape) == 1:  # a norm's scale or variance
        return 1 + 0.2 * centred
    return centred * math.sqrt((1.6 if len(shape) == 4 else 1) / math.prod(shape[1:]))


@functools.cache
def weights(name):
    """A network's state, as NumPy arrays."""
    rng = np.random.default_rng(0)
    state = {key: drawn(rng, key, value.shape) for key, value in NETWORKS[name]().state_dict().items()}
    if name == "distilgpt2":
        state["position.weight"] *= 50  # or it would write one token over and over
    return state


def build(name, dtype=np.float32):
    """The network on the current device, in eval mode."""
    network = NETWORKS[name]().to(dtype=dtype)
    network.load_state_dict(weights(name))
    return network.eval()


def inputs(name, batch, dtype=np.float32, *, side=224, tokens=128):
    """The arguments of a network other than distilgpt2. A smaller batch is the start of a larger one."""
    rng = np.random.default_rng(1)
    if name == "minilm":
        return rng.integers(0, 30522, (batch, tokens), np.int32), np.zeros((batch, tokens), bool)
    # Each picture has a tint, or the mean over its pixels would be nearly the same for all.
    pictures = [rng.standard_normal((3, side, side)) + rng.standard_normal((3, 1, 1)) for _ in range(batch)]
    return (np.stack(pictures).astype(np.float16).astype(dtype),)  # the same values in either dtype
