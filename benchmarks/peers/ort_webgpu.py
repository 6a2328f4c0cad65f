"""ONNX Runtime's WebGPU provider, with attention fused as its transformer optimizer would leave it."""

import functools
import os

import numpy as np
import onnxruntime as ort
import onnxruntime_ep_webgpu as provider
from onnx import helper, numpy_helper

from benchmarks.peers import graphs


class Graph:
    def __init__(self, shape, dtype):
        self.shape, self._dtype, self._nodes, self._constants = shape, dtype, [], []

    def node(self, kind, *inputs, **attributes):
        """An input is a value's name, or a constant."""
        names = [each if isinstance(each, str) else self._constant(np.asarray(each)) for each in inputs]
        self._nodes.append(helper.make_node(kind, names, [f"v{len(self._nodes)}"], **attributes))
        return self._nodes[-1].output[0]

    def _constant(self, array):
        array = array.astype(self._dtype if array.dtype.kind == "f" else np.int64, order="C")
        self._constants.append(numpy_helper.from_array(array, f"c{len(self._constants)}"))
        return self._constants[-1].name

    def conv(self, x, weight, bias, stride=1, groups=1, then=None):
        size = weight.shape[-1]
        window = {"kernel_shape": [size] * 2, "strides": [stride] * 2, "pads": [size // 2] * 4}
        x = self.node("Conv", x, weight, bias, group=groups, **window)
        return self.node("Clip", x, 0.0, 6.0) if then == "relu6" else self.relu(x) if then else x

    def max_pool(self, x):
        return self.node("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)

    def add(self, x, y):
        return self.node("Add", x, y)

    def relu(self, x):
        return self.node("Relu", x)

    def gelu(self, x):
        return self.node("Gelu", x)

    def classify(self, x, weight, bias):
        return self.node("Gemm", self.node("Flatten", self.node("GlobalAveragePool", x)), weight, bias, transB=1)

    def linear(self, x, weight, bias):
        return self.add(self.node("MatMul", x, weight.T), bias)

    def embed(self, tokens, table, positions):
        return self.add(self.node("Gather", table, tokens), positions)

    def layer_norm(self, x, weight, bias, epsilon):
        return self.node("LayerNormalization", x, weight, bias, epsilon=epsilon)

    def attention(self, x, projections, heads):
        parts = [self.linear(x, *pair) for pair in projections[:3]]
        mixed = self.node("MultiHeadAttention", *parts, num_heads=heads, domain="com.microsoft")
        return self.linear(mixed, *projections[3])

    def mean_of_tokens(self, x):
        return self.node("ReduceMean", x, [1], keepdims=0)

    def serialized(self, input_dtype, output):
        def declared(name, dtype, shape):
            return [helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)]

        ends = declared("x", input_dtype, self.shape), declared(output, self._dtype, None)
        graph = helper.make_graph(self._nodes, "network", *ends, self._constants)
        versions = [helper.make_opsetid("", 20), helper.make_opsetid("com.microsoft", 1)]
        return helper.make_model(graph, ir_version=9, opset_imports=versions).SerializeToString()


@functools.cache
def _device():
    # Or a container that hides its GPU from ONNX Runtime's own search has no device. Dawn still picks the best.
    os.environ.setdefault("ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER", "1")
    ort.disable_telemetry_events()
    ort.set_default_logger_severity(3)
    ort.register_execution_provider_library("webgpu", provider.get_library_path())
    for device in ort.get_ep_devices():
        if device.ep_name == provider.get_ep_name():
            return device
    raise RuntimeError("ONNX Runtime finds no WebGPU device")


def _session(model, is_captured):
    options = ort.SessionOptions()
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    options.enable_mem_pattern = not is_captured
    settings = {"powerPreference": "high-performance", "preserveDevice": "1"}
    options.add_provider_for_devices([_device()], {**settings, "enableGraphCapture": str(int(is_captured))})
    return ort.InferenceSession(model, options, enable_fallback=False)


def _captured(session, x, output, like):
    """A captured graph reads and writes fixed buffers on the device."""
    source, result = ort.OrtValue.ortvalue_from_numpy(x), ort.OrtValue.ortvalue_from_numpy(np.zeros_like(like))
    uploaded, computed = (
        session.create_ortvalue_from_shape_and_type(array.shape, array.dtype.type, "webgpu") for array in (x, like)
    )
    binding = session.io_binding()
    binding.bind_ortvalue_input("x", uploaded)
    binding.bind_ortvalue_output(output, computed)

    def run():
        ort.copy_tensors([source], [uploaded])
        session.run_with_iobinding(binding)
        ort.copy_tensors([computed], [result])
        return result.numpy()

    return run


def modes(name, weights, x, dtype):
    """Without graph capture, and with it."""
    graph = Graph(x.shape, dtype)
    output = graphs.NETWORKS[name](graph, weights, "x")
    model = graph.serialized(x.dtype, output)
    session = _session(model, is_captured=False)

    def run():
        return session.run(None, {"x": x})[0]

    return [run, _captured(_session(model, is_captured=True), x, output, run())]
