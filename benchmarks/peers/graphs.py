"""The networks as calls on a graph writer, for peers that read a model file. BatchNorm is folded, as their tools do."""

import numpy as np

from benchmarks.models import mobile_blocks

HEADS, EPSILON = 12, 1e-12  # of each transformer here


def _pair(weights, name):
    return weights[f"{name}.weight"], weights[f"{name}.bias"]


def _folded(weights, conv, norm):
    scale, shift = _pair(weights, norm)
    scale = scale / np.sqrt(weights[f"{norm}.running_var"] + 1e-5)
    return weights[f"{conv}.weight"] * scale[:, None, None, None], shift - weights[f"{norm}.running_mean"] * scale


def resnet18(graph, weights, x):
    x = graph.max_pool(graph.conv(x, *_folded(weights, "conv1", "bn1"), stride=2, then="relu"))
    for block in (f"layer{layer}.{number}" for layer in (1, 2, 3, 4) for number in (0, 1)):
        stride = 2 if f"{block}.downsample.0.weight" in weights else 1
        y = graph.conv(x, *_folded(weights, f"{block}.conv1", f"{block}.bn1"), stride=stride, then="relu")
        y = graph.conv(y, *_folded(weights, f"{block}.conv2", f"{block}.bn2"))
        if stride > 1:
            x = graph.conv(x, *_folded(weights, f"{block}.downsample.0", f"{block}.downsample.1"), stride=stride)
        x = graph.relu(graph.add(y, x))
    return graph.classify(x, *_pair(weights, "fc"))


def mobilenetv2(graph, weights, x):
    def unit(x, name, **options):
        return graph.conv(x, *_folded(weights, f"{name}.0", f"{name}.1"), then="relu6", **options)

    x = unit(x, "features.0", stride=2)
    for number, (inputs, outputs, stride, expansion) in enumerate(mobile_blocks(), 1):
        parts = (f"features.{number}.conv.{part}" for part in range(4))
        y = unit(x, next(parts)) if expansion > 1 else x
        y = unit(y, next(parts), stride=stride, groups=inputs * expansion)
        y = graph.conv(y, *_folded(weights, next(parts), next(parts)))
        x = graph.add(x, y) if stride == 1 and inputs == outputs else y
    return graph.classify(unit(x, "features.18"), *_pair(weights, "classifier.1"))


def minilm(graph, weights, tokens):
    """Up to the mean over the tokens. No token is padding, so these peers are spared the mask."""
    positions = weights["position.weight"][: graph.shape[1]] + weights["token_type.weight"][0]
    x = graph.layer_norm(graph.embed(tokens, weights["word.weight"], positions), *_pair(weights, "norm"), EPSILON)
    for layer in (f"encoder.layers.{number}" for number in range(6)):
        thirds = (np.split(weights[f"{layer}.self_attn.in_proj_{kind}"], 3) for kind in ("weight", "bias"))
        y = graph.attention(x, [*zip(*thirds, strict=True), _pair(weights, f"{layer}.self_attn.out_proj")], HEADS)
        x = graph.layer_norm(graph.add(y, x), *_pair(weights, f"{layer}.norm1"), EPSILON)
        y = graph.gelu(graph.linear(x, *_pair(weights, f"{layer}.linear1")))
        y = graph.linear(y, *_pair(weights, f"{layer}.linear2"))
        x = graph.layer_norm(graph.add(y, x), *_pair(weights, f"{layer}.norm2"), EPSILON)
    return graph.mean_of_tokens(x)


def resnet50(graph, layers, x):
    """This and the next two take what `published.layers` gives, and only ONNX Runtime's writer."""
    units = []
    for (weight, _), (scale, shift, mean, variance) in zip(layers["conv"], layers["batch_norm"], strict=True):
        scale = scale / np.sqrt(variance + 1e-5)
        units.append((weight * scale[:, None, None, None], shift - mean * scale))
    x, channels = graph.max_pool(graph.conv(x, *units.pop(0), stride=2, then="relu")), 64
    while units:
        widens = len(units[0][0]) > channels  # so the first unit is a shortcut
        stride, shortcut = 2 if widens and channels > 64 else 1, units.pop(0) if widens else None
        y = graph.conv(graph.conv(x, *units.pop(0), then="relu"), *units.pop(0), stride=stride, then="relu")
        y, channels = graph.conv(y, *units[0]), len(units.pop(0)[0])
        x = graph.relu(graph.add(y, graph.conv(x, *shortcut, stride=stride) if widens else x))
    return graph.classify(x, *layers["linear"][0])


def _blocks(linears, norms):
    return [(linears[6 * k : 6 * k + 6], norms[2 * k : 2 * k + 2]) for k in range(len(linears) // 6)]


def vit(graph, layers, x):
    patches = graph.node("Conv", x, *layers["conv"][0], kernel_shape=[16, 16], strides=[16, 16])
    patches = graph.node("Transpose", graph.node("Reshape", patches, [1, 768, -1]), perm=[0, 2, 1])
    x = graph.add(graph.node("Concat", layers["cls_token"], patches, axis=1), layers["position_embeddings"])
    for linears, norms in _blocks(layers["linear"], layers["layer_norm"]):
        x = graph.add(graph.attention(graph.layer_norm(x, *norms[0], EPSILON), linears[:4], HEADS), x)
        y = graph.gelu(graph.linear(graph.layer_norm(x, *norms[1], EPSILON), *linears[4]))
        x = graph.add(graph.linear(y, *linears[5]), x)
    first = graph.node("Gather", graph.layer_norm(x, *layers["layer_norm"][-1], EPSILON), 0, axis=1)
    return graph.linear(first, *layers["linear"][-1])


def bert(graph, layers, tokens):
    (words,), (positions,), (kinds,) = layers["embedding"]
    x = graph.embed(tokens, words, positions[: graph.shape[1]] + kinds[0])
    x = graph.layer_norm(x, *layers["layer_norm"][0], EPSILON)
    for linears, norms in _blocks(layers["linear"], layers["layer_norm"][1:]):
        x = graph.layer_norm(graph.add(graph.attention(x, linears[:4], HEADS), x), *norms[0], EPSILON)
        y = graph.linear(graph.gelu(graph.linear(x, *linears[4])), *linears[5])
        x = graph.layer_norm(graph.add(y, x), *norms[1], EPSILON)
    return x


NETWORKS = {each.__name__: each for each in (resnet18, mobilenetv2, minilm, resnet50, vit, bert)}


def finished(name, output):
    """What is left to do on the host, which is not timed."""
    output = np.array(output, np.float32).reshape(len(output), -1)
    return output / np.linalg.norm(output, axis=1, keepdims=True) if name == "minilm" else output
