"""Small models, written in ONNX's text syntax, and ONNX Runtime to check them against."""

import numpy as np
import onnx

import cubepy as cb
from tests import rigs


def model(text, opset=18, **initializers):
    domains = '"com.acme": 1, "com.microsoft": 1, "local": 1'
    parsed = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}, {domains}]> graph {text}')
    parsed.graph.initializer.extend(onnx.numpy_helper.from_array(value, name) for name, value in initializers.items())
    return parsed


def floats(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def runtime_results(source, inputs):
    try:
        import onnxruntime
    except ImportError:
        rigs.lacking("agreement with ONNX Runtime", "run `python3 scripts/run.py install peers`")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    source = source.SerializeToString() if isinstance(source, onnx.ModelProto) else str(source)
    session = onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])
    return session.run(None, {each.name: value for each, value in zip(session.get_inputs(), inputs, strict=True)})


def assert_matches_runtime(source, *inputs, net=None, tolerance=1e-5):
    results = (net or cb.deploy.load_onnx(source))(*inputs)
    results = results if isinstance(results, tuple) else [results]
    for found, expected in zip(results, runtime_results(source, inputs), strict=True):
        if expected.dtype == np.int64 and "i64" not in found.device.features:
            expected = expected.astype(np.int32)
        np.testing.assert_allclose(found.numpy(), expected, rtol=tolerance, atol=tolerance, strict=True)


def assert_plans(fast, count=1):
    traces = [each._symbols for _, each in fast._executables]
    assert len(traces) == count, [each.show(x) for each in traces for x in each.guards]


def planned(source, **bounds):
    net = cb.deploy.load_onnx(source)
    return cb.jit(net, dynamic_shapes=net.dynamic_shapes(**bounds))
