"""One plan for all the sizes of a model's named axes, against ONNX Runtime."""

import numpy as np
import pytest

import cubepy as cb
from cubepy.errors import ArgumentError, ShapeError, VariableSizeError
from tests.importers.onnx.models import assert_matches_runtime, assert_plans, floats, model, planned

SIZES = ((3, 7), (1, 1), (5, 40), (2, 10), (1, 21))
CONSTANTS = {
    **{f"i{n}".replace("-", "_"): np.array(n) for n in (-3, -1, 0, 1, 2, 3, 4, 9)},
    **{f"v{n}".replace("-", "_"): np.array([n]) for n in (-99, -2, -1, 0, 1, 2, 3, 4)},
    **{name: np.array(n, np.float32) for name, n in {"f0": 0, "f1": 1, "f3": 3, "half": 0.5, "most": 0.7}.items()},
    "end": np.array([2**63 - 1]),
    "begin": np.array([-(2**63)]),
    "table": floats(40, 4),
}
# Each makes `y` from `x`, its shape `s`, its sizes `b` and `n`, their vectors `bs` and `ns`, and `n` as a float `f`.
GRAPHS = {
    "shape": "y = Identity (s)",
    "size": "c = Size (x) y = Mul (c, i2)",
    "product": "c = ReduceProd (s) y = Reshape (x, c)",
    "heads": "t = Concat <axis = 0> (bs, ns, v2, v_1) y = Reshape (x, t)",
    "copied sizes": "t = Concat <axis = 0> (v0, v_1) y = Reshape (x, t)",
    "merged": "c = Mul (bs, ns) t = Concat <axis = 0> (c, v4) y = Reshape (x, t)",
    "split shape": "p, q, r = Split <num_outputs = 3> (s) t = Concat <axis = 0> (r, q, p) y = Reshape (x, t)",
    "reversed shape": "t = Slice (s, v_1, begin, v0, v_1) y = Reshape (x, t)",
    "expand": """t = Concat <axis = 0> (bs, v_1, ns, v_1) r = Shape (t) o = ConstantOfShape <value = int64[1] {1}> (r)
        m = Mul (o, i_1) e = Equal (t, m) w = Where (e, o, t) u = Unsqueeze (x, v1) y = Expand (u, w)""",
    "signed division": """d = Sub (i9, n) p = Div (d, i4) q = Div (d, i_3) r = Mod (d, i4) t = Mod <fmod = 1> (d, i4)
        u = Mod (n, b) v = Div (d, b) z = SequenceConstruct (p, q, r, t, u, v)
        y = ConcatFromSequence <axis = 0, new_axis = 1> (z)""",
    "chosen size": "c = Greater (ns, v4) t = Where (c, bs, ns) y = ConstantOfShape <value = float[1] {2}> (t)",
    "logic": "p = Less (s, i4) q = Equal (s, b) r = Not (q) t = GreaterOrEqual (s, i3) u = Xor (p, t) y = And (u, r)",
    "clipped": "c = Clip (ns, i3, i9) d = Min (c, end) y = Slice (table, v0, d)",
    "positions": "r = Range (i0, n, i1) p = Gather (table, r) y = Add (x, p)",
    "range from a size": "c = Add (b, n) y = Range (b, c, i2)",
    "range down": "y = Range (n, i0, i_3)",
    "range of floats": "y = Range (f0, f, half)",
    "table": "p = Slice (table, v0, ns) y = Add (x, p)",
    "last": "c = Sub (n, i1) y = Gather <axis = 1> (x, c)",
    "gathered by sizes": "c = Sub (s, i1) y = Gather (table, c)",
    "second half": "c = Div (ns, v2) y = Slice (x, c, end, v1)",
    "from the end": "c = Neg (bs) y = Slice (x, c, end, v1)",
    "backward": "y = Slice (x, v_2, begin, v1, v_2)",
    "backward from before": "y = Slice (x, v_99, begin, v1, v_1)",
    "scale": "r = Sqrt (f) q = Div (x, r) h = Mul (f, half) y = Add (q, h)",
    "like": "c = CastLike (n, x) y = Div (x, c)",
    "floor": "q = Mul (f, most) r = Floor (q) c = Cast <to = 7> (r) y = Range (i0, c, i1)",
    "ceil": """p = Sub (f, f1) q = Div (p, f3) r = Ceil (q) m = Max (r, f1) c = Cast <to = 7> (m)
        y = Range (i0, c, i1)""",
    "truncated": "p = Sub (f3, f) q = Div (p, f3) y = Cast <to = 7> (q)",
    "pad to a multiple": """c = Neg (ns) r = Mod (c, v4) p = Concat <axis = 0> (v0, v1, v0, v0, r, v0)
        y = Pad (x, p)""",
    "crop by pads": "c = Sub (v4, ns) p = Concat <axis = 0> (v0, v0, v0, v0, c, v0) y = Pad (x, p)",
    "edge": 'p = Concat <axis = 0> (v0, bs, v0, v0, v2, v0) y = Pad <mode = "edge"> (x, p)',
    "split": """c = Div (ns, v3) d = Sub (ns, c) t = Concat <axis = 0> (c, d) p, q = Split <axis = 1> (x, t)
        y = Concat <axis = 1> (q, p)""",
    "split evenly": "t = Concat <axis = 1> (x, x, x) p, y = Split <axis = 1, num_outputs = 2> (t)",
    "tile": "t = Concat <axis = 0> (v2, bs, v1) y = Tile (x, t)",
    "triangle": "t = Concat <axis = 0> (bs, ns) o = Expand (f1, t) k = Sub (n, b) y = Trilu <upper = 0> (o, k)",
    "top": "k = Min (ns, v3) y, at = TopK <axis = 1> (x, k)",
    "one hot": "r = Range (i0, b, i1) p = Slice (table, v0, v2) v = Gather <axis = 1> (p, i0) y = OneHot (r, n, v)",
    "running total": "c = CumSum <exclusive = 1, reverse = 1> (x, i1) m = ReduceMean (c, v1) y = Sub (c, m)",
    "search": "y = ArgMax <axis = 1, select_last_index = 1> (x)",
    "function body": "g = Mish (x) y = Softsign (g)",
    "scatter": """c = Sub (ns, v1) at = Unsqueeze (c, v0) t = Transpose <perm = [1, 0, 2]> (x) u = Slice (t, v0, v1)
        y = ScatterND (t, at, u)""",
    "settled branch": """c = Greater (n, i0)
        y = If (c) <then_branch = g () => (p) { p = Mul (x, f) }, else_branch = h () => (q) { q = Neg (x) }>""",
    "same padding": """w = Reshape (table, filters) t = Transpose <perm = [0, 2, 1]> (x)
        c = Conv <auto_pad = "SAME_UPPER", strides = [2]> (t, w)
        y = MaxPool <kernel_shape = [3], auto_pad = "SAME_UPPER", strides = [2]> (c)""",
    "dilated average": """t = Transpose <perm = [0, 2, 1]> (x)
        y = AveragePool <kernel_shape = [2], dilations = [2], pads = [1, 1], count_include_pad = 1> (t)""",
    "affine grid": """p = Slice (table, v0, v2) q = Slice (p, v0, v3, v1) e = Concat <axis = 0> (bs, v2, v3)
        u = Expand (q, e) c = Add (ns, v1) t = Concat <axis = 0> (bs, v1, c, v3) y = AffineGrid (u, t)""",
    "attention": """u = Unsqueeze (x, v1) c = Sub (bs, v1) p = Slice (u, v0, c, v2)
        y, keys, values = Attention <is_causal = 1> (u, u, u, "", p, p)""",
    "multi-head attention": "y = com.microsoft.MultiHeadAttention <num_heads = 2, unidirectional = 1> (x, x, x)",
    "quantized": "q, step, zero = DynamicQuantizeLinear (x) y = DequantizeLinear (q, step, zero)",
    "resize to sizes": """c = Add (ns, bs) t = Concat <axis = 0> (bs, v1, c, v3) u = Unsqueeze (x, v1)
        y = Resize <mode = "linear"> (u, "", "", t)""",
    "resize by scales": 'u = Unsqueeze (x, v1) y = Resize <mode = "nearest"> (u, "", scales)',
    "resize by a ratio": """d = Add (f, f) r = Div (d, f) v = Unsqueeze (r, v0) o = Slice (scales, v0, v2)
        w = Slice (scales, v3, v4) t = Concat <axis = 0> (o, v, w)
        u = Unsqueeze (x, v1) y = Resize <mode = "linear"> (u, "", t)""",
}


def graph(body):
    start = """s = Shape (x) b = Gather (s, i0) n = Gather (s, i1) bs = Unsqueeze (b, v0) ns = Slice (s, v1, v2)
        f = Cast <to = 1> (n)"""
    others = {"filters": np.array([8, 4, 5]), "scales": np.array([1, 1, 1.5, 2], np.float32)}
    return model(f"(float[batch, length, 4] x) => (y) {{ {start} {body} }}", 23, **CONSTANTS, **others)


def on_devices(name):
    marks = () if name in ("signed division", "scale", "crop by pads", "last") else pytest.mark.all_onnx
    return [(name, "cpu"), pytest.param(name, "vulkan", marks=marks)]


@pytest.mark.parametrize(
    ("name", "device"), [each for name in GRAPHS for each in on_devices(name)], indirect=["device"]
)
def test_arithmetic_on_shapes_takes_one_plan(name, device):
    source = graph(GRAPHS[name])
    fast = planned(source, batch=5, length=40)
    for size in SIZES:
        assert_matches_runtime(source, floats(*size, 4), net=fast)
    assert_plans(fast)


def test_grouped_attention_takes_a_plan_for_prompts_and_one_for_steps(cpu):
    source = model("""(float[b, n, 32] q, float[b, n, 16] k, float[b, 1, seen, 16] past, int32[b, total] mask)
        => (y, keys, values) <int64 one = {1}, int64[1] axes = {1}, int32 step = {1}> {
        s = Shape (mask) size = Gather (s, one) all = Cast <to = 6> (size)
        counts = ReduceSum <keepdims = 0> (mask, axes) last = Sub (counts, step)
        y, keys, values = com.microsoft.GroupQueryAttention <num_heads = 2, kv_num_heads = 1>
            (q, k, k, past, past, last, all) }""")
    fast = planned(source, b=3, n=8, seen=(0, 30), total=38)
    for b, n, seen in ((2, 5, 0), (2, 1, 5), (1, 8, 30), (3, 1, 0), (3, 1, 1)):
        inputs = floats(b, n, 32), floats(b, n, 16), floats(b, 1, seen, 16), np.ones((b, n + seen), np.int32)
        assert_matches_runtime(source, *inputs, net=fast)
    assert_plans(fast, 2)


def test_an_average_takes_a_plan_for_each_width_of_its_padding(device):
    source = graph("""t = Transpose <perm = [0, 2, 1]> (x)
        y = AveragePool <kernel_shape = [3], auto_pad = "SAME_UPPER", strides = [2]> (t)""")
    fast = planned(source, length=40)
    for length in (7, 1, 40, 10):
        assert_matches_runtime(source, floats(2, length, 4), net=fast)
    assert_plans(fast, 2)


def test_a_branch_on_a_shape_takes_a_plan_for_each_side(cpu):
    source = graph(GRAPHS["settled branch"].replace("i0", "i9"))
    fast = planned(source, batch=5, length=40)
    for size in SIZES:
        assert_matches_runtime(source, floats(*size, 4), net=fast)
    assert_plans(fast, 2)


@pytest.mark.parametrize("name", ["expand", "floor", "function body"])
def test_nothing_is_kept_from_another_trace(name, cpu):
    source = graph(GRAPHS[name])
    net = cb.deploy.load_onnx(source)
    shapes = ({"batch": 5, "length": 40}, {"length": 50}, {"batch": 9}, {})
    for call in [*(cb.jit(net, dynamic_shapes=net.dynamic_shapes(**each)) for each in shapes), net]:
        for size in SIZES[:3]:
            assert_matches_runtime(source, floats(*size, 4), net=call)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("q = Div (f1, f) r = Mul (q, f) p = Floor (r)", "Floor node `p`: the whole part of .* depends on how floats"),
        ("p = Sqrt (f)", "Sqrt node `p`: a shape depends on its result, .* variable size `length`"),
    ],
)
def test_a_size_that_no_plan_can_follow_is_refused(body, message, cpu):
    source, x = graph(f"{body} c = Cast <to = 7> (p) y = Range (i0, c, i1)"), floats(2, 41, 4)  # 1 / 41 * 41 < 1
    with pytest.raises(VariableSizeError, match=message):
        planned(source, batch=5, length=50)(x)
    assert_matches_runtime(source, x, net=planned(source, batch=5))


def test_bounds_become_dims_by_the_names_of_axes(cpu):
    net = cb.deploy.load_onnx(
        model("(float[n, m] a, float[2, m] b, float[2] c) => (y) { y = Concat <axis = 0> (a, b) }")
    )
    n, m = cb.Dim("n", max=8), cb.Dim("m", min=0, max=4)
    assert net.dynamic_shapes(n=8, m=(0, 4)) == {"a": {0: n, 1: m}, "b": {1: m}}
    assert net.dynamic_shapes(n=m) == {"a": {0: m}}
    with pytest.raises(ArgumentError, match=r"no axis named 'batch'\. Their axes are named 'n', 'm'"):
        net.dynamic_shapes(batch=8)
    with pytest.raises(ArgumentError, match="`max` of Dim 'n' is an integer"):
        net.dynamic_shapes(n=(1, 2, 3))
    with pytest.raises(ShapeError, match="`n` is 9 in axis 0 of `a`, and must be from 1 to 8"):
        cb.jit(net, dynamic_shapes=net.dynamic_shapes(n=8))(c=floats(2), b=floats(2, 3), a=floats(9, 3))
