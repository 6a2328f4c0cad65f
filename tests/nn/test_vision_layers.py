"""Convolutions, pools, resampling and norms agree with PyTorch's in float64: outputs, gradients and buffers."""

import pickle

import numpy as np
import pytest

import cubepy as cb
from cubepy import nn
from cubepy.errors import ArgumentError, DTypeError, ShapeError
from cubepy.nn import functional

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")


def case(name, shape, *arguments, **options):
    label = "-".join(map(str, [name, *arguments, *(f"{key}={value}" for key, value in options.items())]))
    return pytest.param((name, shape, arguments, options), id=label.replace(" ", ""))


def require_close(ours, theirs, tolerance=2e-5):
    expected = theirs.detach().numpy()
    assert ours.shape == expected.shape
    np.testing.assert_allclose(ours.numpy(), expected, rtol=0, atol=tolerance * np.abs(expected).max(initial=1))


def twins(torch, rng, make):
    theirs, ours = make(torch.nn).double(), make(nn)
    with torch.no_grad():
        for parameter in theirs.parameters():
            parameter.copy_(torch.tensor(rng.uniform(-1, 1, parameter.shape)))
    ours.load_state_dict({key: value.numpy() for key, value in theirs.state_dict().items()})
    return ours, theirs


def require_same_layer(torch, rng, layer, modes=(True,)):
    name, shape, arguments, options = layer
    ours, theirs = twins(torch, rng, lambda package: getattr(package, name)(*arguments, **options))
    for mode in modes:
        values = rng.standard_normal(shape).round(1)  # with ties
        x, their_x = cb.tensor(values, requires_grad=True), torch.tensor(values, requires_grad=True)
        result, expected = ours.train(mode)(x), theirs.train(mode)(their_x)
        if options.get("return_indices"):
            (result, indices), (expected, their_indices) = result, expected
            assert indices.tolist() == their_indices.tolist()
        require_close(result, expected)
        seed = rng.standard_normal(result.shape)
        grads = (result * seed).sum().backward()
        their_grads = torch.autograd.grad(expected, [their_x, *theirs.parameters()], torch.tensor(seed))
        for source, their_grad in zip([x, *ours.parameters()], their_grads, strict=True):
            require_close(grads[source], their_grad)
        for buffer, their_buffer in zip(ours.buffers(), theirs.buffers(), strict=True):
            require_close(buffer, their_buffer)


ON_EVERY_DEVICE = [
    case("Conv2d", (3, 10, 19, 13), 10, 14, (3, 2), stride=(2, 1), padding=(2, 1), dilation=(1, 3), groups=2),
    case("ConvTranspose3d", (2, 3, 2, 3, 4), 3, 3, 2, stride=(1, 2, 3), padding=(0, 1, 1), groups=3, bias=False),
    case("MaxPool2d", (2, 3, 9, 8), 3, 2, 1, (1, 2), return_indices=True, ceil_mode=True),
    case("AdaptiveMaxPool2d", (2, 7, 5), (3, 7), return_indices=True),
    case("AvgPool1d", (2, 3, 10), 3, 2, 1, ceil_mode=True, count_include_pad=False),
    case("Upsample", (2, 3, 5), 8, mode="linear"),
    case("BatchNorm2d", (3, 5, 3, 7), 5, momentum=None),
]
ON_CPU = [
    case("Conv1d", (4, 11), 4, 6, 4, padding="same", dilation=3),
    case("Conv1d", (2, 2, 1), 2, 3, 5, stride=3, padding=7),
    case("Conv2d", (0, 2, 5, 5), 2, 6, 3, padding="valid"),
    case("Conv3d", (2, 4, 5, 6, 7), 4, 10, (1, 2, 3), (2, 1, 3), (0, 2, 1), (1, 2, 1), 2),
    *(
        case("Conv2d", (2, 3, 5, 6), 3, 2, (2, 3), padding="same", padding_mode=mode)
        for mode in ("reflect", "replicate", "circular")
    ),
    case("ConvTranspose1d", (4, 7), 4, 6, 3, 3, 2, 2, 2, dilation=2),
    case("ConvTranspose2d", (2, 6, 4, 5), 6, 5, (4, 3), (2, 1), 1, 1, dilation=(1, 2)),
    case("MaxPool1d", (3, 5), 2, 2, 1, ceil_mode=True),
    case("MaxPool3d", (2, 2, 5, 6, 7), (2, 3, 2), return_indices=True),
    case("AvgPool2d", (2, 3, 8, 7), (3, 2), 2, 1, ceil_mode=True),
    case("AvgPool2d", (3, 7, 6), 2),
    case("AvgPool3d", (1, 2, 5, 6, 7), 3, (1, 2, 3), 1, divisor_override=5),
    case("AdaptiveMaxPool1d", (2, 3, 10), 4),
    case("AdaptiveMaxPool3d", (1, 2, 5, 6, 7), (2, None, 1)),
    case("AdaptiveAvgPool1d", (3, 4), 7),
    case("AdaptiveAvgPool2d", (2, 3, 6, 7), (2, 1)),
    case("AdaptiveAvgPool3d", (1, 2, 5, 6, 7), (3, None, 4)),
    *(
        case("Upsample", (2, 2, 5, 7), mode=mode, **size)
        for mode in ("nearest", "nearest-exact", "area", "bilinear", "bicubic")
        for size in ({"scale_factor": 2}, {"scale_factor": (1.7, 0.6)}, {"size": (3, 11)})
    ),
    case("Upsample", (1, 2, 4, 5), (1, 9), mode="bicubic", align_corners=True),
    case("Upsample", (1, 2, 3, 4, 5), scale_factor=1.5, mode="trilinear", recompute_scale_factor=True),
    case("PixelShuffle", (2, 18, 2, 5), 3),
    case("PixelUnshuffle", (3, 4, 6), 2),
    case("BatchNorm1d", (6, 4), 4, eps=0.1, momentum=0.3),
    case("BatchNorm1d", (2, 4, 3), 4, affine=False, track_running_stats=False),
    case("BatchNorm3d", (2, 3, 2, 3, 4), 3),
    case("InstanceNorm1d", (3, 7), 3),
    case("InstanceNorm2d", (2, 3, 4, 5), 3, affine=True, track_running_stats=True),
    case("InstanceNorm3d", (2, 3, 2, 3, 4), 3, eps=0.01),
    case("GroupNorm", (2, 6, 3, 5), 2, 6),
    case("GroupNorm", (2, 6), 1, 6, affine=False),
    case("LayerNorm", (2, 3, 5), (3, 5), bias=False),
    case("RMSNorm", (2, 3, 5), 5),
    case("RMSNorm", (2, 3, 5), (3, 5), eps=0.1, elementwise_affine=False),
    case("Flatten", (2, 3, 4, 5), 1, -2),
    case("Unflatten", (2, 12, 5), -2, (3, -1)),
    case("ZeroPad2d", (2, 3, 4, 5), (1, 2, -1, 3)),
    case("ConstantPad1d", (2, 3, 4), (2, -1), 3.5),
    case("ReflectionPad2d", (2, 3, 4, 5), (4, -2, 0, 3)),
    case("ReplicationPad1d", (3, 4), 6),
]


@pytest.mark.parametrize("layer", ON_EVERY_DEVICE)
def test_kernels(library_device, torch, rng, layer):
    require_same_layer(torch, rng, layer)


@pytest.mark.parametrize("layer", ON_EVERY_DEVICE + ON_CPU)
def test_options(cpu, torch, rng, layer):
    require_same_layer(torch, rng, layer, modes=(True, True, False))


def test_halves_add_up_in_f32_with_the_bias_in_the_same_kernel(gpu, torch, rng):
    values = [rng.standard_normal(shape).astype(np.float16) for shape in ((2, 64, 4, 4), (6, 64, 3, 3), (6,))]
    fused = cb.jit(lambda *operands: functional.relu(functional.conv2d(*operands, padding=1)))
    result = fused(*values)
    expected = torch.conv2d(*(torch.tensor(each).double() for each in values), padding=1).relu()
    assert result.dtype == cb.f16
    assert any("convolution add" in kernel for kernel in fused.plan.kernels)
    require_close(result, expected, tolerance=2**-10)  # two roundings


def test_second_derivatives_of_a_convolution(cpu, torch, rng):
    values, options = [rng.standard_normal(shape) for shape in ((2, 4, 7), (6, 2, 3))], {"stride": 2, "groups": 2}
    slopes = cb.grad(lambda x, w: (functional.conv1d(x, w, **options) ** 2).sum(), (0, 1))
    ours = cb.grad(lambda x, w: sum((slope**2).sum() for slope in slopes(x, w)), (0, 1))(*values)
    inputs = [torch.tensor(each, requires_grad=True) for each in values]
    first = torch.autograd.grad((torch.conv1d(*inputs, **options) ** 2).sum(), inputs, create_graph=True)
    for grad, expected in zip(ours, torch.autograd.grad(sum((g**2).sum() for g in first), inputs), strict=True):
        require_close(grad, expected)


def test_a_max_pool_keeps_nan_and_minus_infinity(library_device):
    row = cb.tensor([[-np.inf, 1, np.nan, np.nan, 2, -3]])
    np.testing.assert_array_equal(functional.max_pool1d(row, 2, padding=1).numpy(), [[-np.inf, np.nan, np.nan, -3]])


@pytest.mark.parametrize("mode", ["constant", "reflect", "replicate", "circular"])
@pytest.mark.parametrize("widths", [(1, 2, 3, 0, 2, 2), (-1, 2, 1, -2, 0, 0)], ids=str)
def test_pad(cpu, torch, rng, widths, mode):
    values = rng.standard_normal((2, 1, 3, 4, 5))
    expected = torch.nn.functional.pad(torch.tensor(values), widths, mode)
    require_close(functional.pad(cb.tensor(values), widths, mode), expected)


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_dropout_of_whole_channels(cpu, rank):
    cb.seed(0)
    layer, x = getattr(nn, f"Dropout{rank}d")(0.2), cb.ones((50, 40, *[2] * rank))
    channels = layer(x).numpy().reshape(2000, -1)
    assert np.unique(channels, axis=0).tolist() == [[0] * 2**rank, [1.25] * 2**rank]
    assert channels.mean() == pytest.approx(1, abs=0.04)
    assert layer.eval()(x).min().item() == 1


@pytest.mark.parametrize("name", ["conv2d", "max_pool3d", "dropout1d", "lstm_cell"])
def test_a_variant_is_a_function_like_any_other(name):
    function = getattr(functional, name)
    assert function.__name__ == name
    assert pickle.loads(pickle.dumps(function)) is function


def test_output_size_picks_the_output_padding(cpu):
    layer, x = nn.ConvTranspose2d(2, 3, 3, stride=2, padding=1), cb.ones((1, 2, 4, 4))
    assert layer(x, output_size=(1, 3, 8, 7)).shape == (1, 3, 8, 7)
    with pytest.raises(ShapeError, match=r"output_size must be \(7, 7\)"):
        layer(x, output_size=(9, 9))


def test_ten_replayed_steps_of_a_network(cpu, torch, rng):
    def network(n):
        down = n.Conv2d(2, 6, 3, padding=1, bias=False), n.BatchNorm2d(6, momentum=None), n.ReLU(True), n.MaxPool2d(2)
        up = n.ConvTranspose2d(6, 4, 2, 2), n.GroupNorm(2, 4), n.ReLU(True), n.Upsample(9, mode="bilinear")
        return n.Sequential(*down, *up, n.AdaptiveAvgPool2d(2), n.ReLU(True), n.Flatten(), n.RMSNorm(16))

    ours, theirs = twins(torch, rng, network)
    optimizer, their_optimizer = nn.optim.SGD(ours.parameters(), 0.05), torch.optim.SGD(theirs.parameters(), 0.05)
    step = cb.jit(lambda x, y: optimizer.step(functional.cross_entropy(ours(x), y).backward()))
    for _ in range(10):
        x, y = rng.standard_normal((4, 2, 6, 6)), rng.integers(0, 16, 4)
        step(x, y)
        their_optimizer.zero_grad()
        torch.nn.functional.cross_entropy(theirs(torch.tensor(x)), torch.tensor(y)).backward()
        their_optimizer.step()
    for name, expected in theirs.state_dict().items():
        require_close(ours.state_dict()[name], expected)


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda x: nn.Conv2d(3, 4, 1)(x), ShapeError, "3 input channels got 2.*Channels come before"),
        (lambda x: nn.Conv1d(2, 4, 1)(x), ShapeError, r"\(batch, channels, length\)"),
        (lambda x: nn.Conv2d(2, 4, 3, dilation=2)(x), ShapeError, r"window spans \(5, 5\)"),
        (lambda x: nn.Conv2d(2, 4, 1)(x.astype(cb.u8)), DTypeError, "takes floats"),
        (lambda x: nn.Conv2d(2, 3, 1, groups=2), ArgumentError, "2 groups must divide"),
        (lambda x: nn.Conv2d(2, 2, 3, 2, "same"), ArgumentError, "stride of 1"),
        (lambda x: nn.Conv2d(2, 2, (1, 2, 3)), ArgumentError, "kernel_size takes one integer"),
        (lambda x: nn.ConvTranspose2d(2, 2, 1, output_padding=1)(x), ArgumentError, "output_padding must be less"),
        (lambda x: nn.MaxPool2d(2, padding=2), ArgumentError, "at most half"),
        (lambda x: nn.MaxPool2d(2, 1, 1, (1, 4))(x), ShapeError, "steps over"),
        (lambda x: nn.BatchNorm2d(3)(x), ShapeError, "has 2 channels"),
        (lambda x: nn.BatchNorm1d(2)(x[:, :, 0, 0]), ShapeError, "one value for each channel"),
        (lambda x: nn.Upsample(2, 2)(x), ArgumentError, "exactly one of"),
        (lambda x: nn.Upsample(2, mode="linear")(x), ShapeError, "1 more axes"),
        (lambda x: functional.pad(x, (1, 2, 3)), ArgumentError, "two widths for each"),
        (lambda x: functional.pad(x, (-2, -2)), ShapeError, "crop more than"),
        (lambda x: nn.ZeroPad2d((1, 2)), ArgumentError, "one width or 4"),
        (lambda x: nn.Dropout2d()(x[0]), ShapeError, "use dropout1d"),
        (lambda x: nn.PixelShuffle(2)(x), ShapeError, "multiple of 4 channels"),
    ],
)
def test_mistakes_are_named(cpu, mistake, error, message):
    with pytest.raises(error, match=message):
        mistake(cb.ones((1, 2, 4, 3)))
