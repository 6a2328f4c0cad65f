"""Where 64-bit integers are held in 32 bits, a model agrees with ONNX Runtime or raises. Doubles are refused."""

import itertools

import numpy as np
import pytest

import cubepy as cb
from cubepy.deploy import load_onnx
from tests.importers.onnx.models import model, runtime_results

TOP, BOTTOM = 2**31 - 1, -(2**31)
NUMBERS = {
    "int64": [0, 3, -1, 46341, TOP, BOTTOM],
    "uint64": [0, 3, 31, 65536, 2**32 - 1],
    "int32": [3, -1, TOP],
    "uint32": [3, 2**32 - 1],
    "float": [-2.5, 2.0**31 - 128, 2.0**31, -(2.0**31), -3e9, 1e18],
}
PAIR = "pair = Concat <axis = 0> (a, b)"
TWICE = "at = Constant <value_ints = [0, 0]> ()"
MOST = "most = Constant <value_int = 9223372036854775807> ()"

# The dtype of the inputs `a` and `b`, and nodes that give `y`.
CASES = [
    *(("int64", f"y = {op} (a, b)") for op in ("Add", "Sub", "Mul", "Max", "BitwiseXor", "Less")),
    *(("uint64", f"y = {op} (a, b)") for op in ("Add", "Sub", "Mul")),
    *(("int64", f"y = {op} (a)") for op in ("Neg", "Abs", "BitwiseNot", "Sign")),
    *(("int64", f"{PAIR} y = {op} (pair)") for op in ("ReduceSum", "ReduceProd", "ReduceMax")),
    ("int64", "n = Constant <value_int = -1> () y = Div (a, n)"),
    ("int64", "n = Constant <value_int = 3> () y = Pow (a, n)"),
    ("int64", "n = Constant <value_int = -3> () k = Constant <value_int = 1> () c = BitwiseOr (a, k) y = Pow (c, n)"),
    ("int64", "n = Constant <value_int = 19> () y = Pow (a, n)"),
    ("int64", "n = Constant <value_float = 19.0> () y = Pow (a, n)"),
    ("int64", "z = Constant <value_int = 0> () c = Max (a, z) d = Min (c, z) y = Add (d, b)"),
    ("int64", "y = ReduceL1 (a)"),
    ("int64", "y = ReduceSumSquare (a)"),
    ("int64", f"{PAIR} zero = Constant <value_int = 0> () y = CumSum (pair, zero)"),
    ("int64", f"{PAIR} y = MatMul (pair, pair)"),
    ("int64", f'{PAIR} y = Einsum <equation = "i,j->ij"> (a, b)'),
    ("int64", f'{PAIR} {TWICE} y = ScatterElements <reduction = "add"> (a, at, pair)'),
    ("int64", 'at = Constant <value_ints = [0]> () y = ScatterElements <reduction = "mul"> (a, at, b)'),
    ("int64", "y = Cast <to = 13> (a)"),
    ("int64", "y = Cast <to = 12> (a)"),
    ("int64", "k = Constant <value_int = 4294967297> () like = CastLike (k, a) y = Sub (like, a)"),
    ("int64", f"{MOST} y = Min (a, most)"),
    ("int64", f'{MOST} y = Clip (a, "", most)'),
    ("int64", f"{MOST} y = Equal (a, most)"),
    ("int64", f"{MOST} y = Max (a, most)"),
    ("int64", f"{MOST} y = Sub (most, a)"),
    ("uint64", "y = BitwiseNot (a)"),
    ("uint64", 'n = Constant <value = uint64 {30}> () y = BitShift <direction = "LEFT"> (a, n)'),
    ("uint64", 'n = Constant <value = uint64 {40}> () y = BitShift <direction = "RIGHT"> (a, n)'),
    ("uint64", "y = Cast <to = 7> (a)"),
    ("uint32", "y = Cast <to = 7> (a)"),
    ("float", "y = Cast <to = 7> (a)"),
    ("float", "k = Shape (a) y = CastLike (a, k)"),
    # What the model gives 32 bits still wraps.
    ("int32", "c = Mul (a, b) y = Add (c, a)"),
    ("uint32", "c = Mul (a, b) y = BitwiseNot (c)"),
    ("int64", "c = Cast <to = 6> (a) y = Mul (c, c)"),
    ("int32", "c = Cast <to = 7> (a) y = Mul (c, c)"),
    ("int32", "c = Shape (a) k = Constant <value_int = 2147483647> () d = ArgMax (a) e = Add (d, k) y = Add (e, c)"),
]


@pytest.fixture
def narrow():
    with cb.device("cpu", profile="portable") as device:
        yield device


def fits_32_bits(values):
    held = np.iinfo(np.uint32 if values.dtype.kind == "u" else np.int32)
    return held.min <= int(values.min()) and int(values.max()) <= held.max


@pytest.mark.parametrize(("dtype", "nodes"), CASES)
def test_it_raises_only_where_the_result_does_not_fit(narrow, dtype, nodes):
    source = model(f"({dtype}[1] a, {dtype}[1] b) => (y) {{ {nodes} }}")
    net, others = load_onnx(source), NUMBERS[dtype] if "b)" in nodes else [0]
    for pair in itertools.product(NUMBERS[dtype], others):
        inputs = list(np.array(pair, "float32" if dtype == "float" else dtype)[:, None])
        (expected,) = runtime_results(source, inputs)
        if fits_32_bits(expected):
            assert net(*inputs).tolist() == expected.tolist(), pair
        else:
            with pytest.raises(cb.RangeError, match="unexported on a device with i64"):
                net(*inputs).numpy()


def test_an_infinity_may_be_cast_and_discarded(narrow):
    nodes = "l = Log (a) c = Cast <to = 7> (l) k = Cast <to = 7> (a) b = Cast <to = 9> (a) y = Where (b, c, k)"
    source, inputs = model(f"(float[2] a) => (y) {{ {nodes} }}"), [np.float32([0, 30])]
    assert load_onnx(source)(*inputs).tolist() == runtime_results(source, inputs)[0].tolist()


@pytest.mark.parametrize(
    ("nodes", "small", "expected"),
    [
        ("y = PRelu (a, a)", -3, 9),
        ("y = Gemm <alpha = 3.0> (a, a, a)", 3, 30),
        ("y = ReduceL2 (a)", -3, 3),
        ("n = Constant <value_float = 1.5> () c = Abs (a) y = Pow (c, n)", 5, 11),
    ],
)
def test_ops_that_the_runtime_lacks_or_computes_in_doubles(narrow, nodes, small, expected):
    net = load_onnx(model(f"(int64[1, 1] a) => (y) {{ {nodes} }}"))
    assert net(np.array([[small]])).item() == expected
    with pytest.raises(cb.RangeError):
        net(np.array([[-(2**24) - 1]])).item()


def test_the_greatest_of_nothing_does_not_fit(narrow):
    with pytest.raises(cb.RangeError):
        load_onnx(model("(int64[n] a) => (y) { y = ReduceMax (a) }"))(np.zeros(0, np.int64))


@pytest.mark.parametrize("device", ["cpu", "vulkan"], indirect=True)
def test_a_bundle_checks_each_input(device, tmp_path):
    source = model("(int64[n] x) => (y) <int64 k = {1000003}, int64 m = {1000}> { t = Mul (x, k) y = Mod (t, m) }")
    cb.deploy.export(load_onnx(source), np.array([5, 6]), tmp_path / "hash.cube")
    bundle = cb.deploy.load(tmp_path / "hash.cube")
    assert bundle(np.array([5, 2147])).tolist() == [15, 441]
    with pytest.raises(cb.RangeError, match="the result of Mul does not fit in i32"):
        bundle(np.array([5, 2148]))


def test_a_weight_that_needs_64_bits_is_not_exported(cpu, tmp_path):
    net = load_onnx(model("(int64[n] x) => (y) { y = Gather (table, x) }", table=np.arange(2000) << 32))
    with pytest.raises(cb.CubeError, match="64-bit"):
        cb.deploy.export(net, np.array([5]), tmp_path / "table.cube")


def test_index_arithmetic_that_cannot_overflow_is_not_checked(narrow):
    """RoBERTa's positions."""
    nodes = """is_padding = Equal (ids, one) is_real = Not (is_padding) mask = Cast <to = 7> (is_real)
        counts = CumSum (mask, one) kept = Mul (counts, mask) y = Add (kept, one)"""
    planned = cb.jit(load_onnx(model(f"(int64[1, 4] ids) => (y) <int64 one = {{1}}> {{ {nodes} }}")))
    assert planned(np.array([[7, 8, 9, 1]])).tolist() == [[2, 3, 4, 1]]
    assert "range_check" not in " ".join(planned.plan.kernels)


@pytest.mark.parametrize(
    "text",
    [
        "(double[n] x) => (y) <double k = {1700000000}> { y = Sub (x, k) }",
        "(double[n] x) => (x) { }",
        "(float[n] x) => (y) { d = Cast <to = 11> (x) s = Mul (d, d) y = Cast <to = 1> (s) }",
    ],
)
def test_doubles_are_refused(cpu, text, tmp_path):
    with pytest.raises(cb.DeviceError, match="computes in doubles"):
        cb.deploy.export(load_onnx(model(text)), np.ones(2), tmp_path / "doubles.cube")
    with cb.device("cpu", profile="portable"), pytest.raises(cb.DeviceError, match="computes in doubles"):
        load_onnx(model(text))(np.ones(2))


def test_doubles_that_are_folded_or_only_cast_to_float_are_not(narrow):
    nodes = (
        "r = Sqrt (k) s = Cast <to = 1> (r) f = Cast <to = 1> (x) g = Cast <to = 1> (w) p = Mul (f, s) y = Add (p, g)"
    )
    net = load_onnx(model(f"(double[2] x) => (y) <double k = {{4}}> {{ {nodes} }}", w=np.array([0.5, 1.5])))
    assert net(np.array([1.0, 2.0])).tolist() == [2.5, 5.5]
