"""ncnn on Vulkan. Its model files are written here, so that no converter is needed."""

import collections
import tempfile
from pathlib import Path

import ncnn
import numpy as np

from benchmarks.peers import graphs

MAGIC = 7767517
FLOAT32 = bytes(4)  # the tag before a matrix; biases and norms have none
ACTIVATIONS = {None: {}, "relu": {9: 1}, "relu6": {9: 3, -23310: "2,0.0,6.0"}}


class Graph:
    """Layers take numbered parameters, which ncnn's docs/developer-guide/operators.md lists."""

    def __init__(self, shape):
        self.shape, self._layers, self._data = shape, [], []

    def layer(self, kind, inputs=(), parameters=None, data=()):
        self._layers.append((kind, inputs, f"v{len(self._layers)}", parameters or {}))
        self._data += data
        return self._layers[-1][2]

    def conv(self, x, weight, bias, stride=1, groups=1, then=None):
        size = weight.shape[-1]
        parameters = {0: len(weight), 1: size, 3: stride, 4: size // 2, 5: 1, 6: weight.size, **ACTIVATIONS[then]}
        if groups > 1:
            return self.layer("ConvolutionDepthWise", [x], {**parameters, 7: groups}, [FLOAT32, weight, bias])
        return self.layer("Convolution", [x], parameters, [FLOAT32, weight, bias])

    def max_pool(self, x):
        return self.layer("Pooling", [x], {0: 0, 1: 3, 2: 2, 3: 1, 5: 1})

    def add(self, x, y):
        return self.layer("BinaryOp", [x, y], {0: 0})

    def relu(self, x):
        return self.layer("ReLU", [x])

    def gelu(self, x):
        return self.layer("GELU", [x])

    def classify(self, x, weight, bias):
        pooled = self.layer("Pooling", [x], {0: 1, 4: 1})
        return self.layer("InnerProduct", [pooled], {0: len(weight), 1: 1, 2: weight.size}, [FLOAT32, weight, bias])

    def linear(self, x, weight, bias):
        parameters = {3: 1, 5: 1, 6: 1, 7: self.shape[1], 8: len(weight), 9: weight.shape[1], 10: 4}
        return self.layer("Gemm", [x], parameters, [FLOAT32, weight, FLOAT32, bias])

    def embed(self, tokens, table, positions):
        """ncnn runs the look-up on the CPU."""
        rows, width = table.shape
        words = self.layer("Embed", [tokens], {0: width, 1: rows, 3: table.size}, [FLOAT32, table])
        return self.add(words, self.layer("MemoryData", [], {0: width, 1: len(positions)}, [positions]))

    def layer_norm(self, x, weight, bias, epsilon):
        return self.layer("LayerNorm", [x], {0: len(weight), 1: f"{epsilon:e}", 2: 1}, [weight, bias])

    def attention(self, x, projections, heads):
        width = len(projections[0][0])
        data = [part for weight, bias in projections for part in (FLOAT32, weight, bias)]
        return self.layer("MultiHeadAttention", [x], {0: width, 1: heads, 2: width * width, 3: width, 4: width}, data)

    def mean_of_tokens(self, x):
        return self.layer("Reduction", [x], {0: 3, 1: 0, -23303: "1,0", 5: 1})

    def _text(self):
        """A value has one reader, so one that has more goes through a Split."""
        readers = collections.Counter(name for _, inputs, _, _ in self._layers for name in inputs)
        lines, copies = [], {}
        for kind, inputs, output, parameters in self._layers:
            names = [copies[name].pop() if name in copies else name for name in inputs]
            settings = [f"{key}={value}" for key, value in parameters.items()]
            lines.append([kind, f"make_{output}", len(names), 1, *names, output, *settings])
            if (count := readers[output]) > 1:
                copies[output] = [f"{output}_{number}" for number in range(count)]
                lines.append(["Split", f"split_{output}", 1, count, output, *copies[output]])
        values = sum(line[3] for line in lines)
        return "".join(" ".join(map(str, line)) + "\n" for line in [[MAGIC], [len(lines), values], *lines])

    def load(self, is_half):
        if not ncnn.get_gpu_count():
            raise RuntimeError("ncnn finds no Vulkan device")
        net = ncnn.Net()
        net.opt.use_vulkan_compute = True
        net.opt.use_fp16_packed = net.opt.use_fp16_storage = net.opt.use_fp16_arithmetic = is_half
        net.opt.use_bf16_packed = net.opt.use_bf16_storage = False
        net.opt.num_threads = min(net.opt.num_threads, 8)
        net.set_vulkan_device(ncnn.get_default_gpu_index())
        with tempfile.TemporaryDirectory() as folder:
            layers, data = Path(folder, "model.param"), Path(folder, "model.bin")
            layers.write_text(self._text())
            data.write_bytes(b"".join(part if part is FLOAT32 else part.astype("<f4").tobytes() for part in self._data))
            if net.load_param(str(layers)) or net.load_model(str(data)):
                raise RuntimeError("ncnn refuses the model")
        if not net.opt.use_vulkan_compute:
            raise RuntimeError("ncnn fell back to the CPU")
        return net


def modes(name, weights, x, dtype):
    graph = Graph(x.shape)
    source = graph.layer("Input")
    output = graphs.NETWORKS[name](graph, weights, source)
    net = graph.load(dtype == np.float16)
    host = x.astype(np.float32) if x.dtype.kind == "f" else x  # ncnn takes no f16 from the host
    given = (ncnn.Mat(host, batch_index=0) if len(x) > 1 else ncnn.Mat(host[0])).clone()

    def run():
        with net.create_extractor() as extractor:
            extractor.input(source, given)
            failure, result = extractor.extract(output)
            if failure:
                raise RuntimeError(f"ncnn fails with code {failure}")
            return np.array(result.numpy(batch_index=0) if len(x) > 1 else result.numpy()[None])

    return [run]
