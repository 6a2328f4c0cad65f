"""Optimizers, schedules, clipping and loss scaling, against PyTorch's."""

import numpy as np
import pytest

import cubepy as cb
from cubepy import nn
from cubepy.nn import optim
from cubepy.nn.optim import lr_scheduler

OPTIONS = [
    ("SGD", {"lr": 0.1, "momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1, "maximize": True}),
    ("Adam", {"lr": 0.05, "betas": (0.0, 0.6), "eps": 1e-3, "weight_decay": 0.1, "amsgrad": True}),
    ("AdamW", {"lr": 0.05, "betas": (0.8, 0.9), "weight_decay": 0.3}),
    ("RMSprop", {"alpha": 0.8, "eps": 1e-3, "weight_decay": 0.1, "momentum": 0.7, "centered": True}),
    ("Adagrad", {"lr": 0.1, "lr_decay": 0.2, "weight_decay": 0.1, "initial_accumulator_value": 0.3}),
    ("Muon", {"lr": 0.02, "momentum": 0.8, "nesterov": False, "ns_steps": 3, "adjust_lr_fn": "match_rms_adamw"}),
]
DEFAULTS = [(name, {}) for name, _ in OPTIONS]


@pytest.fixture
def exact_muon(torch, monkeypatch):
    """PyTorch's own iteration, without its rounding to bf16."""
    monkeypatch.setattr(torch.Tensor, "bfloat16", torch.Tensor.clone)


def loss_of(weights, x):
    """Without a matrix product, which takes a software driver seconds to compile."""
    return sum(((weight * x[: weight.shape[1], : len(weight)].T - 1) ** 2).mean() for weight in weights)


def twins(torch, rng, name, options):
    """For each library, the weights and an optimizer with two groups."""
    starts = [rng.standard_normal(shape) / 3 for shape in ((7, 5), (5, 9))]
    for library, package in ((torch, torch.optim), (cb, optim)):
        weights = [library.tensor(start, requires_grad=True) for start in starts]
        yield weights, getattr(package, name)([{"params": weights[:1]}, {"params": weights[1], "lr": 0.02}], **options)


def require_close(ours, theirs):
    for own, other in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(own.numpy(), other.detach(), atol=1e-5)


def require_ten_steps(torch, rng, name, options, wrap):
    (theirs, their_optimizer), (ours, optimizer) = twins(torch, rng, name, options)
    their_schedule = torch.optim.lr_scheduler.ExponentialLR(their_optimizer, 0.9)
    schedule = lr_scheduler.ExponentialLR(optimizer, 0.9)

    @wrap
    def step(x):
        optimizer.step(loss_of(ours, x).backward())
        schedule.step()

    for x in rng.standard_normal((10, 11, 7)):
        their_optimizer.zero_grad()
        loss_of(theirs, torch.tensor(x)).backward()
        their_optimizer.step()
        their_schedule.step()
        step(cb.tensor(x))
    require_close(ours, theirs)


@pytest.mark.parametrize(("name", "options"), OPTIONS, ids=[name for name, _ in OPTIONS])
def test_ten_replayed_steps(library_device, torch, exact_muon, rng, name, options):
    require_ten_steps(torch, rng, name, options, cb.jit)


@pytest.mark.parametrize(("name", "options"), OPTIONS + DEFAULTS, ids=str)
def test_ten_eager_steps(cpu, torch, exact_muon, rng, name, options):
    require_ten_steps(torch, rng, name, options, lambda step: step)


@pytest.mark.parametrize(("name", "options"), OPTIONS, ids=str)
def test_loss_scaling_skips_the_steps_that_overflow(cpu, torch, exact_muon, rng, name, options):
    (theirs, their_optimizer), (ours, optimizer) = twins(torch, rng, name, options)
    their_scaler, scaler = torch.amp.GradScaler("cpu", growth_interval=3), optim.GradScaler(growth_interval=3)
    step = cb.jit(lambda x: scaler.step(optimizer, scaler.backward(loss_of(ours, x))))
    for k, x in enumerate(rng.standard_normal((10, 11, 7))):
        x[0, 0] = np.inf if k in (0, 5) else x[0, 0]
        their_optimizer.zero_grad()
        their_scaler.scale(loss_of(theirs, torch.tensor(x))).backward()
        their_scaler.step(their_optimizer)
        their_scaler.update()
        step(x)
        assert scaler.get_scale() == their_scaler.get_scale()
    require_close(ours, theirs)


@pytest.mark.parametrize(("name", "options"), OPTIONS, ids=str)
def test_state_goes_back_through_a_checkpoint_into_a_live_plan(cpu, torch, rng, tmp_path, name, options):
    _, (weights, optimizer) = twins(torch, rng, name, options)
    x, step = rng.standard_normal((11, 7)), cb.jit(lambda x: optimizer.step(loss_of(weights, x).backward()))
    for _ in range(2):  # first before any step
        nn.save_checkpoint(tmp_path / "state", optimizer=optimizer, weights=weights)
        step(x), step(x)
        expected, optimizer.lr = [w.tolist() for w in weights], 5
        saved = nn.load_checkpoint(tmp_path / "state", optimizer=optimizer)
        with cb.no_grad():
            weights[0][...], weights[1][...] = saved["weights"]
        step(x), step(x)
        assert [w.tolist() for w in weights] == expected


def test_a_plan_follows_a_changed_option(cpu):
    w = cb.ones(1, requires_grad=True)
    optimizer = optim.SGD([w], lr=0.5)
    step = cb.jit(lambda: optimizer.step(w.sum().backward()))
    step()
    optimizer.param_groups[0]["weight_decay"] = 2
    step()
    assert w.item() == 0.5 - 0.5 * (1 + 2 * 0.5)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [("norm", (0.1,)), ("norm", (1e3,)), ("norm", (0.1, 1.5)), ("norm", (0.1, np.inf)), ("value", (0.05,))],
    ids=str,
)
def test_accumulated_and_clipped_gradients(cpu, torch, rng, name, arguments):
    ((theirs, _), (ours, _)), grads = twins(torch, rng, "SGD", {}), None
    for x in rng.standard_normal((3, 11, 7)):
        loss_of(theirs, torch.tensor(x)).backward()
        loss = loss_of(ours, cb.tensor(x))
        grads = optim.add_grads(grads, loss.backward())
    getattr(torch.nn.utils, f"clip_grad_{name}_")(theirs, *arguments)
    grads = getattr(optim, f"clip_grad_{name}")(grads, *arguments)
    require_close([grads[w] for w in ours], [w.grad for w in theirs])


SCHEDULES = {
    "step": lambda s, o: s.StepLR(o, 3, 0.5),
    "multi-step": lambda s, o: s.MultiStepLR(o, [2, 7, 7]),
    "exponential": lambda s, o: s.ExponentialLR(o, 0.8),
    "cosine": lambda s, o: s.CosineAnnealingLR(o, 9, 1e-4),
    "restarts": lambda s, o: s.CosineAnnealingWarmRestarts(o, 2, 3, 1e-4),
    "even restarts": lambda s, o: s.CosineAnnealingWarmRestarts(o, 5),
    "linear": lambda s, o: s.LinearLR(o, 0.1, 0.9, 6),
    "constant": lambda s, o: s.ConstantLR(o),
    "lambda": lambda s, o: s.LambdaLR(o, lambda k: 1 / (1 + k)),
    "sequential": lambda s, o: s.SequentialLR(o, [s.LinearLR(o, 0.1, 1, 4), s.CosineAnnealingLR(o, 12)], [4]),
    "chained": lambda s, o: s.ChainedScheduler([s.ConstantLR(o, 0.1, 3), s.ExponentialLR(o, 0.9)]),
    "plateau": lambda s, o: s.ReduceLROnPlateau(o, factor=0.3, patience=1, cooldown=2, threshold=0.1, min_lr=5e-4),
    "rising plateau": lambda s, o: s.ReduceLROnPlateau(o, "max", patience=2, threshold=0.2, threshold_mode="abs"),
}


@pytest.mark.filterwarnings("ignore:Detected call of")
@pytest.mark.parametrize("name", SCHEDULES)
def test_schedules(cpu, torch, rng, name):
    (_, theirs), (_, ours) = twins(torch, rng, "SGD", {})
    schedules = [SCHEDULES[name](torch.optim.lr_scheduler, theirs), SCHEDULES[name](lr_scheduler, ours)]
    for k, figure in enumerate(rng.random(16)):
        assert schedules[1].get_last_lr() == pytest.approx([group["lr"] for group in theirs.param_groups])
        for schedule in schedules:
            schedule.step(*[figure] * ("plateau" in name))
        if k == 6:
            saved, (_, (_, fresh)) = (ours.state_dict(), schedules[1].state_dict()), twins(torch, rng, "SGD", {})
            schedules[1] = SCHEDULES[name](lr_scheduler, fresh)
            fresh.load_state_dict(saved[0])
            schedules[1].load_state_dict(saved[1])


def test_a_parameter_put_into_a_group_is_refused_and_not_passed_over(cpu):
    layer = nn.Linear(1, 1)
    optimizer = optim.SGD([layer.weight])
    step = cb.jit(lambda x: optimizer.step(layer(x).sum().backward()))
    step(cb.ones(1))
    optimizer.param_groups[0]["params"].append(layer.bias)
    with pytest.raises(cb.CubeError, match="Add some with add_param_group"):
        step(cb.ones(1))


MISTAKES = {
    "no option 'weight_decy'": lambda w: optim.AdamW([{"params": [w], "weight_decy": 0}]),
    "is in two groups": lambda w: optim.SGD([{"params": [w]}, {"params": [w]}]),
    r"Muon trains matrices, not shape \(3,\)": lambda w: optim.Muon([w]),
    "is no Adam: it has no betas": lambda w: optim.Adam([w]).load_state_dict(optim.SGD([w]).state_dict()),
    "takes the result of loss.backward": lambda w: optim.clip_grad_norm([w], 1.0),
    "one rising milestone": lambda w: lr_scheduler.SequentialLR(optim.SGD([w]), [], [3]),
    "T_max must be at least 1": lambda w: lr_scheduler.CosineAnnealingLR(optim.SGD([w]), 0),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_named(cpu, message):
    with pytest.raises(cb.CubeError, match=message):
        MISTAKES[message](cb.ones(3, requires_grad=True))
