"""What ONNX's node tests leave out: older opsets, rarer attributes, and constants where they have inputs."""

import numpy as np
import pytest

import cubepy as cb
from tests.importers.onnx.models import assert_matches_runtime, floats, model

IMAGES, STEPS = floats(2, 4, 7, 6), floats(5, 3, 4)
NAMES = {"float32": "float", "int64": "int64", "int32": "int32", "uint8": "uint8", "int8": "int8", "bool": "bool"}


def ints(*values):
    return np.array(values, np.int64)


def reals(*values):
    return np.array(values, np.float32)


def quantized(*shape, dtype=np.uint8):
    return (floats(*shape) * 40).astype(np.int32).astype(dtype)


def recurrent(gates, directions):
    shapes = {"w": (3 * gates, 4), "r": (3 * gates, 3), "b": (6 * gates,), "h": (3, 3), "p": (9,)}
    return {name: floats(directions, *shape) / 2 for name, shape in shapes.items()} | {"n": np.int32([5, 2, 4])}


def case(nodes, x=IMAGES, opset=18, outputs="y", **initializers):
    graph = f"({NAMES[x.dtype.name]}[{','.join(map(str, x.shape))}] x) => ({outputs}) {{ {nodes} }}"
    return pytest.param(model(graph, opset, **initializers), x, id=f"{opset}-{' '.join(nodes.split())[:90]}")


BOXES = np.abs(floats(2, 40, 4))
REGIONS = np.float32([[0, 0, 5, 6], [1.5, -2, 9, 3.2], [2, 2, 2.3, 2.4]])
REPEATED = (np.abs(floats(2, 3, 9, 5)) * 3).astype(np.int64) % 7 - 3
CASES = [
    case("y = Softmax <axis=1> (x)", opset=11),
    case("y = LogSoftmax (x)", opset=11),
    case("y = Hardmax <axis=2> (x)", opset=11),
    case("y = Clip <min=-0.5, max=0.25> (x)", opset=10),
    case('y = Pad <pads=[0,0,1,2,0,0,2,1], mode="reflect"> (x)', opset=10),
    case("y = Pad (x, p, v)", opset=11, p=ints(0, -1, 2, -2, 1, 0, -3, 1), v=np.float32(7)),
    case("y = Slice <starts=[1,-3], ends=[3,100], axes=[1,3]> (x)", opset=9),
    case("y = Slice (x, s, e, a, t)", s=ints(-100, -1), e=ints(-200, -(2**63)), a=ints(1, -1), t=ints(-1, -2)),
    case("y, z = Split <axis=2, split=[3,4]> (x)", opset=11, outputs="y, z"),
    case("a = ReduceMean <axes=[-1,0], keepdims=0> (x) y = Unsqueeze <axes=[-1,0]> (a)", opset=11),
    case("y = ReduceMean <axes=[1]> (x)", quantized(4, 3, dtype=np.int32), opset=13),
    case("y, z = TopK <k=3, axis=2> (x)", opset=9, outputs="y, z"),
    case(
        "y = Div (x, d) z = Mod <fmod=1> (x, d)", quantized(9, 2, dtype=np.int32), outputs="y, z", d=np.int32([-7, 3])
    ),
    case('y = Conv <auto_pad="SAME_LOWER", strides=[2,3], group=2> (x, w, b)', w=floats(6, 2, 2, 4), b=floats(6)),
    case("y = Conv <pads=[0,3,2,0], dilations=[2,1]> (x, w)", w=floats(5, 4, 3, 3)),
    case("y = Conv <pads=[0,0,1,1]> (x, w)", w=floats(8, 4, 1, 1)),
    case('y = ConvTranspose <auto_pad="SAME_LOWER", strides=[2,2], group=2> (x, w)', w=floats(4, 3, 3, 3)),
    case("y = ConvTranspose <pads=[0,2,1,0], strides=[3,2], output_padding=[2,1]> (x, w)", w=floats(4, 2, 3, 3)),
    case("y, z = MaxPool <kernel_shape=[3,2], strides=[2,2], pads=[0,1,2,0], ceil_mode=1> (x)", outputs="y, z"),
    case("y, z = MaxPool <kernel_shape=[2,2], dilations=[2,1], storage_order=1> (x)", outputs="y, z"),
    case("y = AveragePool <kernel_shape=[2,3], strides=[2,2], ceil_mode=1, count_include_pad=1> (x)"),
    case("y = AveragePool <kernel_shape=[3,3], strides=[2,3], pads=[1,0,0,1], ceil_mode=1, count_include_pad=1> (x)"),
    *(
        case(f"y = AveragePool <kernel_shape=[3,2], dilations=[2,3], strides=[1,2], {more}> (x)", opset=19)
        for more in ("pads=[2,0,1,1]", "pads=[2,0,1,1], count_include_pad=1", "pads=[0,1,2,0], ceil_mode=1")
    ),
    case("y = LpPool <kernel_shape=[3,2], pads=[1,0,0,1], p=3> (x)"),
    case("y = LpNormalization <axis=1, p=1> (x)", IMAGES * (floats(7, 6) > 0)),
    case("y = LRN <size=3, alpha=0.5> (x)"),
    case("y = GroupNormalization <num_groups=2> (x, s, b)", opset=21, s=floats(4), b=floats(4, seed=1)),
    case("y = LayerNormalization <axis=2> (x, s, b)", s=floats(6), b=floats(7, 1)),
    case('y = Upsample <mode="linear"> (x, s)', opset=9, s=reals(1, 1, 2, 1.5)),
    case("y = Resize (x, s)", opset=10, s=reals(1, 1, 0.6, 2.5)),
    case("y = Resize (x, r, s)", floats(1, 1, 10, 10), opset=11, r=reals(), s=reals(1, 1, 0.7, 1.3)),
    *(
        case(f'y = Resize <mode="{mode}", coordinate_transformation_mode="{at}"> (x, "", "", s)', s=ints(2, 4, 13, 1))
        for mode, at in [("linear", "align_corners"), ("cubic", "pytorch_half_pixel"), ("nearest", "asymmetric")]
    ),
    *(
        case(f'y = GridSample <mode="{mode}", padding_mode="{pad}", align_corners={k}> (x, g)', g=floats(2, 3, 5, 2))
        for mode, pad, k in [("bicubic", "reflection", 0), ("bilinear", "reflection", 1), ("nearest", "border", 0)]
    ),
    *(
        case(f'y = ScatterElements <axis=2, reduction="{how}"> (x, i, u)', i=REPEATED, u=floats(2, 3, 9, 5))
        for how in ("add", "mul", "max")
    ),
    case("y = GatherElements <axis=2> (x, i)", i=REPEATED),
    case("y = GatherND <batch_dims=1> (x, i)", i=REPEATED[..., :2]),
    case(
        """y = If (c) <then_branch = t () => (float[] u) { u = Abs (b) }, else_branch = e () => (float[] v)
        { v = Neg (a) }> b = Sin (a) a = Exp (x)""",
        c=np.array(True),
    ),
    case("y = Det (x)", floats(3, 5, 5)),
    case('y = Einsum <equation="b c h w, c w -> b h"> (x, w)', w=floats(4, 6)),
    case(
        """y, z, c = LSTM <hidden_size=3, direction="bidirectional", clip=0.9> (x, w, r, b, n, h, h, p)""",
        STEPS,
        outputs="y, z, c",
        **recurrent(4, 2),
    ),
    case('y, z = RNN <hidden_size=3, clip=0.5> (x, w, r, "", n)', STEPS, outputs="y, z", **recurrent(1, 1)),
    case("y = GRU <hidden_size=3, clip=0.5> (x, w, r)", STEPS, **recurrent(3, 1)),
    case("y = LSTM <hidden_size=3, input_forget=1> (x, w, r, b)", STEPS, **recurrent(4, 1)),
    case(
        'y, z = GRU <hidden_size=3, direction="reverse"> (x, w, r, b, n, h)', STEPS, outputs="y, z", **recurrent(3, 1)
    ),
    case(
        """y = GRU <hidden_size=3, linear_before_reset=1, activations=["HardSigmoid", "LeakyRelu"],
        activation_alpha=[0.3, 0.1], activation_beta=[0.4]> (x, w, r, b)""",
        STEPS,
        **recurrent(3, 1),
    ),
    case(
        "y = ConvInteger <pads=[1,0,1,2], group=2> (x, w, z, z)",
        quantized(2, 4, 7, 6),
        w=quantized(6, 2, 3, 3),
        z=np.uint8(9),
    ),
    case("q, s, z = DynamicQuantizeLinear (x) y = MatMulInteger (q, w, z)", w=quantized(6, 5)),
    case(
        "q = QuantizeLinear <axis=2, block_size=3> (x, s, z) y = DequantizeLinear <axis=2, block_size=3> (q, s, z)",
        opset=21,
        s=np.abs(floats(2, 4, 3, 6)) / 50,
        z=quantized(2, 4, 3, 6, dtype=np.int8),
    ),
    case("y = RoiAlign <output_height=2, output_width=3> (x, r, i)", r=REGIONS, i=ints(1, 0, 1)),
    case(
        'y = RoiAlign <mode="max", sampling_ratio=2, spatial_scale=0.5> (x, r, i)', opset=10, r=REGIONS, i=ints(1, 0, 1)
    ),
    case('y = STFT (x, s, w, "")', floats(2, 40, 1), s=np.int64(5), w=floats(12)),
    case(
        """y, z = Scan (s, x) <num_scan_inputs=1, scan_input_axes=[1], scan_input_directions=[1], scan_output_axes=[2],
        body = step (float[5,4] a, float[5,4] v) => (float[5,4] b, float[5,4] c)
        { t = Mul (a, s) b = Add (t, v) c = Neg (b) }>""",
        STEPS,
        outputs="y, z",
        s=floats(5, 4),
    ),
]
# The size of each result follows from the data.
EAGER_CASES = [
    case("y = NonMaxSuppression (b, x, n, t, s)", floats(2, 3, 40), b=BOXES, n=ints(9), t=reals(0.2), s=reals(-0.5)),
    case("y, z, i, c = Unique <sorted=0, axis=1> (x)", REPEATED[0, :2, :, :1].repeat(2, 1), outputs="y, z, i, c"),
    case("a = Relu (x) y = NonZero (a)"),
]


@pytest.mark.parametrize(("source", "x"), CASES + EAGER_CASES)
def test_it_matches_onnx_runtime(source, x, cpu):
    assert_matches_runtime(source, x, tolerance=2e-5)


@pytest.mark.all_onnx
@pytest.mark.parametrize("library_device", ["vulkan-portable"], indirect=True)
@pytest.mark.parametrize(("source", "x"), CASES + EAGER_CASES)
def test_it_matches_as_a_plan_within_the_portable_profile(source, x, library_device):
    net = cb.deploy.load_onnx(source)
    is_eager = any(source is each.values[0] for each in EAGER_CASES)
    assert_matches_runtime(source, x, net=net if is_eager else cb.jit(net), tolerance=2e-5)
