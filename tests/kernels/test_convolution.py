"""Each way of gathering a convolution's operands, with each kind of kernel, against PyTorch in float64."""

import numpy as np
import pytest

import cubepy as cb
from cubepy import nn
from cubepy.nn import functional
from tests.kernels.forcing import REGISTER_TILINGS, for_hardware, fragment_tilings, multiplying_by, slow

# Input channels, output channels, the window, and further arguments.
FORMS = {
    "vectors": (16, 24, 3, {"padding": 1}),
    "strided": (8, 12, (3, 2), {"stride": (2, 3), "padding": (2, 1), "dilation": (2, 1)}),
    "photograph": (3, 8, 5, {"stride": 2, "padding": 2}),
    "pointwise": (24, 16, 1, {}),
    "grouped": (16, 16, 3, {"groups": 2}),
    "depthwise": (12, 12, 3, {"groups": 12, "stride": 2, "padding": 1}),
}


def require_convolution(torch, rng, form, dtype):
    inputs, outputs, window, options = FORMS[form]
    shapes = (2, inputs, 9, 11), (outputs, inputs // options.get("groups", 1), *np.broadcast_to(window, 2))
    ours = [cb.tensor(rng.standard_normal(shape), dtype, requires_grad=True) for shape in shapes]
    theirs = [torch.tensor(x.numpy()).double().requires_grad_() for x in ours]
    result, expected = functional.conv2d(*ours, **options), torch.conv2d(*theirs, **options)
    slope = cb.tensor(rng.standard_normal(result.shape), dtype)
    grads = (result * slope).sum().backward()
    wanted = (expected, *torch.autograd.grad(expected, theirs, torch.tensor(slope.numpy()).double()))
    for got, want in zip((result, *(grads[x] for x in ours)), wanted, strict=True):
        want = want.detach().numpy()
        assert np.abs(got.numpy() - want).max() <= (2**-10 if dtype is cb.f16 else 2e-6) * np.abs(want).max()


@pytest.mark.parametrize("form", FORMS)
def test_each_form(library_device, torch, rng, form):
    require_convolution(torch, rng, form, cb.f32)


@pytest.mark.parametrize("form", [form if form in ("vectors", "depthwise") else slow(form) for form in FORMS])
def test_each_form_in_halves(vulkan, torch, rng, form):
    require_convolution(torch, rng, form, cb.f16)


@pytest.mark.parametrize("form", [slow("strided"), for_hardware("grouped")])
def test_split_k(vulkan, torch, rng, form):
    with multiplying_by(REGISTER_TILINGS[-1], splits=3):
        require_convolution(torch, rng, form, cb.f32)
    with multiplying_by(fragment_tilings(vulkan)[-2], splits=2):
        require_convolution(torch, rng, form, cb.f16)


def test_numpy_pads_windows_of_any_geometry(torch, rng):
    """Half of them keep the image's size, and some reach further than the image is long."""
    for case in range(200):
        rank, keeps_size = rng.integers(1, 3), case % 2
        window, dilation = rng.integers(1, 6, rank) | keeps_size, rng.integers(1, 4, rank)
        reach = (window - 1) * dilation
        stride, padding = (np.ones(rank, int), reach // 2) if keeps_size else rng.integers(1, 4, (2, rank))
        size = np.maximum(rng.integers(1, 7, rank), reach + 1 - 2 * padding)
        arrays = rng.standard_normal((rng.integers(1, 4), 4, *size)), rng.standard_normal((2, 2, *window))
        options = {"stride": stride.tolist(), "padding": padding.tolist(), "dilation": dilation.tolist(), "groups": 2}
        result = getattr(functional, f"conv{rank}d")(*(cb.tensor(x, device="cpu") for x in arrays), **options)
        expected = getattr(torch, f"conv{rank}d")(*map(torch.tensor, arrays), **options)
        np.testing.assert_allclose(result.numpy(), expected, atol=1e-5, err_msg=f"{size} {window} {options}")


class Residual(nn.Module):
    def __init__(self):
        self.first, self.norm, self.second = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.Conv2d(8, 8, 3, padding=1)

    def forward(self, x):
        x = functional.max_pool2d(functional.relu(self.norm(self.first(x))), 2)
        return functional.relu(self.second(x) + x).mean((2, 3))


def test_layers_hand_on_their_results_without_copies(vulkan, rng):
    net, x = Residual().eval(), rng.standard_normal((2, 3, 10, 10))
    fast = cb.jit(net)
    with cb.no_grad(), multiplying_by(REGISTER_TILINGS[-1]):
        result = fast(x).numpy()
    kernels = [name.partition(":")[0] for name in fast.plan.kernels]
    assert kernels == ["register_matmul", "max_pool", "register_matmul", "reduce_columns"]
    np.testing.assert_allclose(result, net.to("cpu")(cb.tensor(x, device="cpu")).numpy(), atol=1e-5)


def test_a_value_stored_with_its_channels_last_is_still_read_in_order(library_device, torch, rng):
    x, weight = rng.standard_normal((2, 4, 5, 6)), rng.standard_normal((8, 4, 1, 1))
    held = functional.conv2d(cb.tensor(x), cb.tensor(weight))
    held.sum().item()
    expected = torch.conv2d(torch.tensor(x), torch.tensor(weight)).numpy()
    np.testing.assert_allclose((held * 2)[1, 2:5].numpy(), 2 * expected[1, 2:5], atol=1e-5)
    held[0] = 0
    np.testing.assert_allclose(held.numpy(), expected * [[[[0]]], [[[1]]]], atol=1e-5)
