"""No finite weight or input becomes infinite on its way into a module, and masks keep working."""

import numpy as np
import pytest

import cubepy as cb
from cubepy import nn
from cubepy.nn import functional as F

LOWEST = float(np.finfo(np.float32).min)
# From a dtype to another, and a number that only the first holds.
NARROWINGS = [(cb.f32, cb.f16, 1e6), (cb.f32, cb.f16, -1e9), (cb.f32, cb.bf16, 3.4e38), (cb.f64, cb.f32, -1e39)]
NARROWINGS += [(cb.bf16, cb.f16, 7e4)]


def with_large(name, number, dtype):
    net = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)).to(dtype)
    values = {key: value.numpy() for key, value in net.state_dict().items()}
    values[name].flat[-1] = number
    net.load_state_dict(values)
    return net


def numbers(net):
    return {name: (value.dtype, value.tolist()) for name, value in net.state_dict().items()}


@pytest.mark.parametrize(("wide", "narrow", "number"), NARROWINGS)
@pytest.mark.parametrize("name", ["0.weight", "1.running_var"])
def test_a_weight_that_does_not_fit_is_named_and_nothing_changes(name, wide, narrow, number, cpu, tmp_path):
    big = with_large(name, number if name == "0.weight" else abs(number), wide)
    small, path = with_large(name, 1, narrow), tmp_path / "weights"
    before = numbers(big), numbers(small)
    big.save(path)
    nn.save_checkpoint(tmp_path / "run", model=big)
    for attempt in (
        lambda: big.to(narrow),
        lambda: big.save(path, dtype=narrow),
        lambda: small.load(path),
        lambda: small.load_state_dict(big.state_dict()),
        lambda: nn.load_checkpoint(tmp_path / "run", model=small),
    ):
        with pytest.raises(cb.CubeError, match=f"{name}.* too large for {narrow}"):
            attempt()
    assert (numbers(big), numbers(small)) == before


def test_what_fits_or_is_not_finite_is_converted(cpu):
    net = nn.Linear(2, 2)
    net.load_state_dict({"weight": [[65519, -65519], [np.inf, -np.inf]], "bias": [np.nan, 1e-9]})
    assert net.to(cb.f16).weight.tolist() == [[65504, -65504], [np.inf, -np.inf]]
    np.testing.assert_equal(net.bias.tolist(), [np.nan, 0])


@pytest.mark.parametrize("count", [2.5, 1e12, np.nan])
def test_an_integer_weight_takes_only_whole_floats(count, cpu):
    norm = nn.BatchNorm1d(2)
    norm.load_state_dict({"num_batches_tracked": np.array(7, np.float16)}, strict=False)
    with pytest.raises(cb.CubeError, match=r"num_batches_tracked.* i32 cannot hold"):
        norm.load_state_dict({"num_batches_tracked": np.float32(count)}, strict=False)
    assert norm.num_batches_tracked.item() == 7


def test_an_optimizers_state_that_does_not_fit_is_named(cpu, tmp_path):
    wide, narrow = nn.Linear(1, 1, dtype=cb.f64), nn.Linear(1, 1)
    optimizer = nn.optim.Adam(wide.parameters())
    optimizer.step((wide.weight * 1e30).sum().backward())
    nn.save_checkpoint(tmp_path / "run", optimizer=optimizer)
    with pytest.raises(cb.CubeError, match=r"exp_avg_sq of parameter 0 holds 1e\+57"):
        nn.load_checkpoint(tmp_path / "run", optimizer=nn.optim.Adam(narrow.parameters()))


@pytest.mark.parametrize(("dtype", "number"), [(cb.f16, 7e4), (cb.f16, -1e9), (cb.bf16, 3.4e38), (cb.f32, 1e39)])
def test_an_input_that_does_not_fit_is_named(dtype, number, cpu):
    net = nn.Linear(2, 1).to(dtype)
    model, good, bad = nn.compile(net, "mse"), np.ones((2, 2)), np.array([[1, 1], [1, number]])
    with nn.Serving(net) as serving:
        for name, attempt in [
            ("input 0", lambda: model.fit(bad, good[:, :1], verbose=False)),
            ("input 0", lambda: model.evaluate(bad, good[:, :1])),
            ("`y`", lambda: model.evaluate(good, bad[:, 1:])),
            ("input 0", lambda: model.predict(bad)),
            ("input 0", lambda: serving.run(bad)),
            ("`input`", lambda: serving.run(input=bad)),
        ]:
            with pytest.raises(OverflowError, match=f"{name} holds .* too large for {dtype}"):
                attempt()
        np.testing.assert_array_equal(serving.run(good), model.predict(good))


def test_mixed_precision_refuses_what_does_not_fit(cpu):
    net, x = nn.Linear(2, 1), np.ones((2, 2), np.float32)
    model = nn.compile(net, "mse", mixed_precision=cb.f16)
    with pytest.raises(OverflowError, match="input 0 holds 100000"):
        model.fit(x * 1e5, x[:, :1], verbose=False)
    model.fit(x, x[:, :1], verbose=False)
    net.load_state_dict({"bias": [1e5]}, strict=False)
    with pytest.raises(OverflowError, match="bias holds 100000"):
        model.fit(x, x[:, :1], verbose=False)
    with pytest.raises(OverflowError, match="bias holds 100000"), nn.mixed_precision(net):
        pass
    assert net.weight.dtype is cb.f32


def test_mixed_precision_reads_a_parameter_back_only_once(cpu, monkeypatch):
    net, reads, numpy = nn.Linear(2, 1), [], cb.Tensor.numpy
    monkeypatch.setattr(cb.Tensor, "numpy", lambda self: reads.append(self.shape) or numpy(self))
    optimizer = nn.optim.SGD(net.parameters())
    for _ in range(3):
        with nn.mixed_precision(net):
            loss = net(cb.ones(2, cb.f16)).sum()
        optimizer.step(loss.backward())
    assert reads == [(1, 2), (1,)]


class Attending(nn.Module):
    def __init__(self, mask):
        self.scale = nn.Parameter(cb.ones(1))
        self.register_buffer("mask", cb.tensor(mask))

    def forward(self, x, mask=None):
        x, mask = x * self.scale, self.mask if mask is None else mask
        spelt = cb.softmax(x @ x.mT / 2 + mask) @ x
        return cb.concat([spelt, F.scaled_dot_product_attention(x, x, x, mask)], -1)


def masked(constant):
    """A mask whose first row hides every key, some tokens, and what attention gives in float64."""
    is_hidden = np.triu(np.ones((4, 4), bool))
    x = np.random.default_rng(0).normal(size=(1, 4, 4)).astype(np.float16).astype(np.float64)
    weights = np.where(is_hidden, 0, np.exp(x @ x.mT / 2))
    weights[:, 0] = 1
    mixed = weights / weights.sum(-1, keepdims=True) @ x
    return np.where(is_hidden, constant, 0).astype(np.float32), x, np.concatenate([mixed, mixed], -1)


@pytest.mark.parametrize(("dtype", "constant"), [(cb.f16, -1e9), (cb.f16, -1e6), (cb.f16, LOWEST), (cb.bf16, LOWEST)])
def test_a_buffer_that_is_a_mask_works_in_halves(dtype, constant, device, tmp_path):
    mask, x, expected = masked(constant)
    Attending(mask).save(tmp_path / "full")
    Attending(mask).save(tmp_path / "half", dtype=dtype)
    loaded = [Attending(mask * 0).to(dtype).load(tmp_path / name) for name in ("full", "half")]
    for net in (Attending(mask).to(dtype), *loaded):
        result = net(cb.tensor(x, dtype))
        assert result.dtype is dtype
        np.testing.assert_allclose(result.numpy(), expected, atol=4 * cb.finfo(dtype).eps)


def test_a_masked_row_takes_scores_far_below_zero(cpu):
    mask = Attending(np.full(2, -1e9)).to(cb.f16).mask
    assert cb.softmax(cb.full(2, -500.0, cb.f16) + mask).tolist() == [0.5, 0.5]


@pytest.mark.parametrize("constant", [-1e9, LOWEST])
def test_an_input_that_is_a_mask_works_in_halves(constant, cpu):
    mask, x, expected = masked(constant)
    net = Attending(mask * 0)
    mixed = nn.compile(net, "mse", learning_rate=0, mixed_precision=cb.f16)
    assert mixed.fit((x, mask[None]), expected, verbose=False)["loss"][0] < 1e-5
    with nn.Serving(net.to(cb.f16)) as serving:
        for found in (serving.run(x, mask=mask[None]), nn.compile(net).predict((x, mask[None]))):
            np.testing.assert_allclose(found, expected, atol=4e-3)
