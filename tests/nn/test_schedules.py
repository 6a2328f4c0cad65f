"""Schedules beside other schedules and rates set by hand, against PyTorch's."""

import random

import pytest

import cubepy as cb
from cubepy import nn
from cubepy.nn.optim import lr_scheduler

pytestmark = pytest.mark.filterwarnings("ignore:Detected call of")


def optimizer_of(library):
    groups = [{"params": [library.ones(1, requires_grad=True)], "lr": lr} for lr in (0.1, 0.02)]
    return (nn.optim if library is cb else library.optim).SGD(groups)


def rates(optimizer):
    return [group["lr"] for group in optimizer.param_groups]


def single(draw):
    factor, steps = draw.uniform(0.3, 1), draw.randint(1, 6)
    return draw.choice(
        [
            ("StepLR", steps, factor),
            ("MultiStepLR", draw.choices(range(9), k=3), factor),
            ("ExponentialLR", factor),
            ("CosineAnnealingLR", steps),
            ("CosineAnnealingLR", 30, 1e-3),
            ("CosineAnnealingWarmRestarts", steps, draw.randint(1, 2), 1e-4),
            ("LinearLR", factor, draw.random(), steps),
            ("ConstantLR", factor, steps),
            ("LambdaLR", lambda count: factor / (1 + count)),
        ]
    )


def recipe(draw):
    parts = [single(draw) for _ in range(draw.randint(2, 3))]
    milestones = sorted(draw.choices(range(12), k=len(parts) - 1))
    joined = [("SequentialLR", parts, milestones), ("ChainedScheduler", parts), ("ReduceLROnPlateau", "min", 0.5, 1)]
    return draw.choice(parts + joined)


def build(module, optimizer, name, *arguments):
    if name in ("SequentialLR", "ChainedScheduler"):
        arguments = [build(module, optimizer, *part) for part in arguments[0]], *arguments[1:]
    return getattr(module, name)(*[optimizer] * (name != "ChainedScheduler"), *arguments)


def step(schedules):
    for schedule in schedules:
        schedule.step(*[1.0] * ("Plateau" in type(schedule).__name__))


@pytest.mark.parametrize("wrap", [lambda f: f, cb.jit], ids=["eager", "jit"])
def test_random_chains_with_rates_set_by_hand_and_resumed(cpu, torch, tmp_path, wrap):
    for seed in range(150):
        draw = random.Random(seed)
        recipes = [recipe(draw) for _ in range(draw.randint(1, 3))]

        def start(recipes=recipes):
            optimizer = optimizer_of(cb)
            schedules = [build(lr_scheduler, optimizer, *each) for each in recipes]
            parts = {"optimizer": optimizer} | {f"schedule_{k}": each for k, each in enumerate(schedules)}
            return optimizer, parts, wrap(lambda: step(schedules))

        theirs, (ours, parts, our_step) = optimizer_of(torch), start()
        their_schedules = [build(torch.optim.lr_scheduler, theirs, *each) for each in recipes]
        for count in range(20):
            assert rates(ours) == pytest.approx(rates(theirs), rel=1e-9, abs=1e-15), (seed, count)
            if draw.random() < 0.15:
                group = draw.randrange(2)
                ours.param_groups[group]["lr"] = theirs.param_groups[group]["lr"] = draw.uniform(0.01, 0.3)
            if draw.random() < 0.05:
                nn.save_checkpoint(tmp_path / "run", **parts)
                ours, parts, our_step = start()
                nn.load_checkpoint(tmp_path / "run", **dict(draw.sample(list(parts.items()), len(parts))))
            step(their_schedules)
            our_step()


@pytest.mark.parametrize("has_rates", [True, False])
@pytest.mark.parametrize("with_optimizer", [True, False])
def test_a_schedule_resumes_alone_and_from_its_count_alone(cpu, has_rates, with_optimizer):
    first, second = (lr_scheduler.ExponentialLR(optimizer_of(cb), 0.5) for _ in range(2))
    step([first] * 3)
    if with_optimizer:
        second.optimizer.load_state_dict(first.optimizer.state_dict())
    second.load_state_dict(first.state_dict() if has_rates else {"last_epoch": 3})
    second.step()
    assert (second.last_epoch, second.get_last_lr()) == (4, [0.1 / 16, 0.02 / 16])


def test_a_rate_set_between_two_loads_stays(cpu):
    first, second = (lr_scheduler.ExponentialLR(optimizer_of(cb), 0.5) for _ in range(2))
    first.step()
    second.optimizer.load_state_dict(first.optimizer.state_dict())
    second.optimizer.lr = 8
    second.load_state_dict(first.state_dict())
    second.step()
    assert second.get_last_lr() == [4, 4]


def test_a_checkpoint_that_does_not_fit_leaves_the_rates(cpu, tmp_path):
    first, second = (lr_scheduler.ExponentialLR(optimizer_of(cb), 0.5) for _ in range(2))
    first.step()
    nn.save_checkpoint(tmp_path / "run", schedule=first, optimizer=first.optimizer, net=nn.Linear(1, 1))
    with pytest.raises(cb.CubeError, match="its net does not fit"):
        nn.load_checkpoint(tmp_path / "run", schedule=second, optimizer=second.optimizer, net=nn.Linear(2, 2))
    assert (second.last_epoch, second.get_last_lr()) == (0, [0.1, 0.02])


def test_a_warm_up_may_start_from_zero(cpu):
    for name, arguments, expected in [("LinearLR", (0, 1, 2), [0.05, 0.1, 0.1]), ("ConstantLR", (0, 2), [0, 0.1, 0.1])]:
        schedule = build(lr_scheduler, optimizer_of(cb), name, *arguments)
        assert [schedule.step() or schedule.optimizer.lr for _ in range(3)] == expected


def test_a_planned_function_reads_the_present_rate_or_raises(cpu):
    schedule = lr_scheduler.ExponentialLR(optimizer_of(cb), 0.5)
    read_first = cb.jit(lambda: (schedule.get_last_lr(), schedule.step())[0])
    assert [read_first() for _ in range(3)] == [[0.1, 0.02], [0.05, 0.01], [0.025, 0.005]]
    with pytest.raises(cb.CubeError, match="Read the rate before the step"):
        cb.jit(lambda: (schedule.step(), schedule.get_last_lr()))()
    assert schedule.last_epoch == 3
