"""The networks of `benchmarks.models` in plain PyTorch, with the same weights."""

import torch
from torch import nn
from torch.nn import functional

from benchmarks import models


class Block(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        stride = outputs // inputs
        self.conv1, self.bn1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs)
        self.conv2, self.bn2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False), nn.BatchNorm2d(outputs)
        self.downsample = None
        if stride > 1:
            self.downsample = nn.Sequential(nn.Conv2d(inputs, outputs, 1, stride, bias=False), nn.BatchNorm2d(outputs))

    def forward(self, x):
        y = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu_()))
        return y.add_(x if self.downsample is None else self.downsample(x)).relu_()


class ResNet18(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64)
        for number, width in enumerate((64, 128, 256, 512), 1):
            self.add_module(f"layer{number}", nn.Sequential(Block(max(64, width // 2), width), Block(width, width)))
        self.fc = nn.Linear(512, 1000)

    def forward(self, x):
        x = functional.max_pool2d(self.bn1(self.conv1(x)).relu_(), 3, 2, 1)
        return self.fc(self.layer4(self.layer3(self.layer2(self.layer1(x)))).mean((2, 3)))


def conv_unit(inputs, outputs, size, stride=1, groups=1):
    conv = nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), nn.ReLU6(inplace=True))


class InvertedResidual(nn.Module):
    def __init__(self, inputs, outputs, stride, expansion):
        super().__init__()
        wide = inputs * expansion
        self.conv = nn.Sequential(*([conv_unit(inputs, wide, 1)] if expansion > 1 else []))
        self.conv.append(conv_unit(wide, wide, 3, stride, wide))
        self.conv.extend([nn.Conv2d(wide, outputs, 1, bias=False), nn.BatchNorm2d(outputs)])
        self.is_residual = stride == 1 and inputs == outputs

    def forward(self, x):
        return self.conv(x).add_(x) if self.is_residual else self.conv(x)


class MobileNetV2(nn.Module):
    def __init__(self):
        super().__init__()
        blocks = (InvertedResidual(*sizes) for sizes in models.mobile_blocks())
        self.features = nn.Sequential(conv_unit(3, 32, 3, 2), *blocks, conv_unit(320, 1280, 1))
        self.classifier = nn.Sequential(nn.Dropout(0.2), nn.Linear(1280, 1000))

    def forward(self, x):
        return self.classifier(self.features(x).mean((2, 3)))


def stack(width, eps, norm=None, heads=12, layers=6):
    """Only its weights and sublayers are used: its own `forward` has no cache, and reads a mask back to the host."""
    layer = nn.TransformerEncoderLayer(width, heads, 4 * width, layer_norm_eps=eps, batch_first=True)
    return nn.TransformerEncoder(layer, layers, norm, enable_nested_tensor=False)


def projected(layer, x):
    """The query, key and value, each of shape `(batch, heads, length, head_dim)`."""
    together = functional.linear(x, layer.self_attn.in_proj_weight, layer.self_attn.in_proj_bias)
    return together.unflatten(-1, (3, layer.self_attn.num_heads, -1)).permute(2, 0, 3, 1, 4)


def attended(layer, *parts, **options):
    mixed = functional.scaled_dot_product_attention(*parts, **options)
    return layer.self_attn.out_proj(mixed.transpose(1, 2).flatten(2))


class MiniLM(nn.Module):
    def __init__(self):
        super().__init__()
        self.word, self.position, self.token_type = (nn.Embedding(rows, 384) for rows in (30522, 512, 2))
        self.norm, self.encoder = nn.LayerNorm(384, eps=1e-12), stack(384, 1e-12)

    def forward(self, tokens, is_padding):
        x = self.norm(self.word(tokens) + self.position.weight[: tokens.shape[1]] + self.token_type.weight[0])
        mask = x.new_zeros(tokens.shape).masked_fill_(is_padding, -torch.inf)[:, None, None]
        for layer in self.encoder.layers:
            x = layer.norm1(x + attended(layer, *projected(layer, x), attn_mask=mask))
            x = layer.norm2(x + layer.linear2(functional.gelu(layer.linear1(x))))
        return functional.normalize(x.masked_fill(is_padding[..., None], 0).sum(1))


class GPT2(nn.Module):
    def __init__(self):
        super().__init__()
        self.word, self.position = nn.Embedding(50257, 768), nn.Embedding(1024, 768)
        self.stack = stack(768, 1e-5, nn.LayerNorm(768))

    def forward(self, tokens, cache):
        """The next token's logits. `cache` is a dict, empty for the prompt; later calls have one token each."""
        seen = cache[0][0].shape[2] if cache else 0
        x = self.word(tokens) + self.position.weight[seen : seen + tokens.shape[1]]
        for number, layer in enumerate(self.stack.layers):
            query, *pair = projected(layer, layer.norm1(x))
            cache[number] = [torch.cat(both, 2) for both in zip(cache[number], pair, strict=True)] if seen else pair
            x = x + attended(layer, query, *cache[number], is_causal=not seen)
            x = x + layer.linear2(functional.gelu(layer.linear1(layer.norm2(x)), approximate="tanh"))
        return functional.linear(self.stack.norm(x[:, -1]), self.word.weight)


class TrainedGPT2(nn.Module):
    """That of `benchmarks.gpt2`."""

    def __init__(self, sizes):
        super().__init__()
        self.word, self.position = (nn.Embedding(rows, sizes.width) for rows in (sizes.vocabulary, sizes.tokens))
        self.stack = stack(sizes.width, 1e-5, nn.LayerNorm(sizes.width), sizes.heads, sizes.layers)

    def forward(self, tokens):
        x = self.word(tokens) + self.position.weight
        for layer in self.stack.layers:
            x = x + attended(layer, *projected(layer, layer.norm1(x)), is_causal=True)
            x = x + layer.linear2(functional.gelu(layer.linear1(layer.norm2(x)), approximate="tanh"))
        return functional.linear(self.stack.norm(x), self.word.weight)


NETWORKS = {"resnet18": ResNet18, "mobilenetv2": MobileNetV2, "minilm": MiniLM, "distilgpt2": GPT2}


def build(name, dtype=torch.float32, device="cpu"):
    """The network in eval mode."""
    state = {key: torch.tensor(array, device=device) for key, array in models.weights(name).items()}
    if name == "distilgpt2":
        state["word.weight"] = state.pop("words.weight")
    with torch.device("meta"):
        network = NETWORKS[name]()
    network.load_state_dict(state, assign=True)
    return network.to(dtype).eval()
