"""Bundles and ONNX files as people export them, behind the protocol."""

import numpy as np
import onnx.parser
import pytest

import cubepy as cb
from cubepy.serve.loading import serve_file
from tests import rigs

same = np.testing.assert_array_equal
LOOKUP = """(int64[N, T] ids, float16[N] scale) => (float16[N, T] found, int64[N, T] next)
<float16[3] table = {15360, 16384, 16896}, int64 one = {1}, int64[1] axis = {1}> {
    picked = Gather(table, ids)
    column = Unsqueeze(scale, axis)
    found = Mul(picked, column)
    next = Add(ids, one)
}"""  # the table is 1, 2 and 3, as bits


def onnx_file(folder, graph, name="model.onnx"):
    onnx.save(
        onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["" : 18]> graph {graph}'), folder / name, "protobuf"
    )
    return folder / name


def described(ports):
    return [tuple(port.metadata().values()) for port in ports]


@pytest.mark.parametrize("names", [["cpu"], ["vulkan", "cpu"]])
def test_onnx_with_sizes_that_vary(tmp_path, names):
    serving, signature = serve_file(onnx_file(tmp_path, LOOKUP, "A.ONNX"), list(map(rigs.open_device, names)), 2)
    assert described(signature.inputs) == [("ids", "INT64", [-1, -1]), ("scale", "FP16", [-1])]
    assert described(signature.outputs) == [("found", "FP16", [-1, -1]), ("next", "INT64", [-1, -1])]
    with serving:
        for length in (1, 4):
            ids, scale = np.arange(8 * length).reshape(8, length) % 3, np.arange(8, dtype=np.float16)
            found, following = serving.run(ids, scale)
            same(found, (ids + 1) * scale[:, None])
            same(following, ids + 1)
        with pytest.raises(cb.BoundsError):
            serving.run(np.array([[3]]), scale[:1])


@pytest.mark.parametrize("rows", [1, 3])
def test_onnx_with_a_fixed_batch_takes_any_number_of_rows(tmp_path, cpu, rows):
    path = onnx_file(tmp_path, f"(double[{rows}, 2] x) => (double[{rows}, 2] y) {{ y = Neg(x) }}")
    serving, signature = serve_file(path, [cpu], None)
    with serving:
        assert (serving.batch_size, signature.inputs[0].shape) == (rows, (-1, 2))
        x = np.arange(14.0).reshape(7, 2) / 3
        same(serving.run(x), -x, strict=True)


def test_onnx_with_bounds_and_padding(tmp_path, cpu, traces):
    path, dims = onnx_file(tmp_path, LOOKUP), {"N": cb.Dim("N", max=3), "T": cb.Dim("T", max=9)}
    serving, _ = serve_file(path, [cpu], None, dims=dims, padding={"ids": 0}, batch_timeout_ms=1e6)
    planned, scale = len(traces), np.full(1, 2, np.float16)
    with serving:
        futures = {length: serving.submit(np.arange(length)[None] % 3, scale) for length in (5, 9, 7)}
    for length, future in futures.items():
        same(future.result(0)[0], (np.arange(length)[None] % 3 + 1) * 2)
    assert serving.statistics().batch_sizes == {3: 1} and len(traces) == planned > 0
    for options, message in [
        ({"dims": dims, "padding": {"ids": 0.5}}, "`ids` holds int64, so it cannot be padded with 0.5"),
        ({"padding": {"ids": 0}}, "`--dim`"),
        ({"dynamic_shapes": {"idz": {1: dims["T"]}}}, "'idz'.* ids, scale"),
        ({"dims": {"L": dims["T"]}}, "axis named `L`. It names N, T"),
        ({"entry": "step"}, "only a bundle has entries"),
    ]:
        with pytest.raises(cb.CubeError, match=message):
            serve_file(path, [cpu], None, **options)


def test_entries_and_state(tmp_path, cpu):
    total, x, path = cb.zeros(1), np.ones(1, np.float32), tmp_path / "m.cube"
    cb.deploy.export({"up": lambda x: x + 1, "down": lambda x: x - 1}, {"up": x, "down": x}, path)
    with serve_file(path, [cpu], None, entry="down")[0] as serving:
        same(serving.run(x), [0])
    with pytest.raises(ValueError, match=r"several entries: up, down\. Choose one with --entry"):
        serve_file(path, [cpu], None)
    cb.deploy.export({"add": total.__iadd__, "down": lambda x: x - total}, {"add": x, "down": x}, path)
    with pytest.raises(ValueError, match="state cannot be served"):
        serve_file(path, [cpu], None)


def test_a_bundles_outputs_keep_their_names(tmp_path, cpu):
    def model(x):
        return {"z": x + 1, "a": x > 2}

    x = np.arange(10, dtype=np.float32).reshape(5, 2)
    cb.deploy.export(model, x[:4], tmp_path / "m.cube", batch_sizes=[1])
    serving, signature = serve_file(tmp_path / "m.cube", [cpu], None)
    with serving:
        assert described(signature.outputs) == [("z", "FP32", [-1, 2]), ("a", "BOOL", [-1, 2])]
        found = serving.run(x)
        assert (serving.batch_size, list(found)) == (4, ["z", "a"])
        same(found["z"], x + 1)


@pytest.mark.parametrize(
    ("graph", "batch_size", "message"),
    [
        ("(float[N] x) => (float y) { y = ReduceSum<keepdims=0>(x) }", None, r"`y` has shape \[\]"),
        ("(float[N, 2] x, float[2] b) => (float[N, 2] y) { y = Add(x, b) }", None, r"`b` has shape \[2\]"),
        ("(float[N, 2] x) => (float[2, N] y) { y = Transpose(x) }", None, r"`y` has shape \[2, -1\]"),
        ("(float[4] x) => (float[4] y) { y = Neg(x) }", 2, "exactly 4 rows, not of 2"),
        ("(seq(float[N]) x) => (int64[1] y) { n = SequenceLength(x) y = Identity(n) }", None, "`x` as a tensor"),
        ("() => (float[1] y) { y = Constant<value = float[1] {1}>() }", None, "has no inputs"),
    ],
)
def test_a_file_that_cannot_be_served_says_why(tmp_path, cpu, graph, batch_size, message):
    with pytest.raises(cb.CubeError, match=message):
        serve_file(onnx_file(tmp_path, graph), [cpu], batch_size)
