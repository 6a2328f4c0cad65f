"""Schedules, which set the learning rate of each group of an optimizer."""

from __future__ import annotations

import abc
import bisect
import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from cubepy.errors import ArgumentError, DTypeError, RecordError, TraceError
from cubepy.exports import defined_names
from cubepy.nn.arguments import in_range
from cubepy.nn.optim.optimizer import Optimizer
from cubepy.tensors.jit.functionalization import effect, read_setting, write_setting
from cubepy.tensors.ops.checks import as_integer


def _rates_of(optimizer: Optimizer) -> list[float]:
    return [group["lr"] for group in optimizer.param_groups]


class _LaterRate:
    """Stands for `optimizer.lr` in a function under `cb.jit`, once that has stepped a schedule."""

    def __float__(self) -> float:
        raise TraceError(
            "a function under cb.jit cannot read the learning rate after it has stepped a schedule, since the step "
            "takes place when the plan runs. Read the rate before the step, or outside the function."
        )


class _RateSetter:
    """What every schedule does with its optimizer."""

    def __init__(self, optimizer: Optimizer) -> None:
        if not isinstance(optimizer, Optimizer):
            raise DTypeError(f"a schedule takes an optimizer from nn.optim, not {optimizer!r}")
        self.optimizer = optimizer

    def get_last_lr(self) -> list[float]:
        """Each group's present rate."""
        optimizer = self.optimizer  # read so that `cb.jit` plans again when the rates change
        first, rates = optimizer.lr, read_setting((id(optimizer), "rates"), lambda: _rates_of(optimizer))
        return list(rates) if first == rates[0] else [first] * len(rates)  # the planned function has assigned `lr`

    def _step_in_each_run(self, step: Callable[[], None]) -> None:
        effect(step)
        write_setting((id(self.optimizer), "lr"), lambda _: None, _LaterRate())


class LRScheduler(_RateSetter, abc.ABC):
    """Makes each group's next rate from its present one, whatever set that. `last_epoch` counts the calls of `step`."""

    def __init__(self, optimizer: Optimizer) -> None:
        super().__init__(optimizer)
        self._step_to(0)

    @abc.abstractmethod
    def _next(self, rate: float, initial: float, count: int) -> float:
        """The rate of step `count`, from the rate before it and the group's first."""

    def _initial_rates(self) -> list[float]:
        for group in self.optimizer.param_groups:
            group.setdefault("initial_lr", group["lr"])
        return [group["initial_lr"] for group in self.optimizer.param_groups]

    def _step_to(self, count: int) -> None:
        pairs = zip(_rates_of(self.optimizer), self._initial_rates(), strict=True)
        self._set(count, [self._next(rate, initial, count) for rate, initial in pairs])

    def _set(self, count: int, rates: Sequence[float]) -> None:
        rates = [in_range("a schedule's rate", rate) for rate in rates]
        for group, rate in zip(self.optimizer.param_groups, rates, strict=True):
            group["lr"] = rate
        self.last_epoch, self._last_set = count, rates

    def step(self) -> None:
        """Go on to the next rate. It may be called within `cb.jit`."""
        self._step_in_each_run(lambda: self._step_to(self.last_epoch + 1))

    def state_dict(self) -> dict[str, Any]:
        return {"last_epoch": self.last_epoch, "rates": _rates_of(self.optimizer)}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Go on from the saved step. A rate that was loaded with the optimizer, or set by hand, stays."""
        count, rates = as_integer("last_epoch", state_dict["last_epoch"], 0), _rates_of(self.optimizer)
        if rates != self._last_set:
            self.last_epoch = count
            return
        saved = state_dict.get("rates") or [self._undisturbed(initial, count) for initial in self._initial_rates()]
        if len(saved) != len(rates):
            raise RecordError(f"the saved schedule has {len(saved)} groups, and this optimizer has {len(rates)}")
        self._set(count, saved)

    def _undisturbed(self, initial: float, count: int) -> float:
        """The rate of step `count`, if nothing else has set it."""
        return functools.reduce(lambda rate, k: self._next(rate, initial, k), range(count + 1), initial)


def _rescaled(rate: float, initial: float, old_factor: float, new_factor: float) -> float:
    """An undisturbed rate gathers no rounding error, and a factor of zero leaves no rate to go on from."""
    if rate == initial * old_factor or not old_factor:
        return initial * new_factor
    return rate * (new_factor / old_factor)


class StepLR(LRScheduler):
    """Times `gamma` after every `step_size` steps."""

    def __init__(self, optimizer: Optimizer, step_size: int, gamma: float = 0.1) -> None:
        self.step_size, self.gamma = as_integer("step_size", step_size, 1), in_range("gamma", gamma)
        super().__init__(optimizer)

    def _next(self, rate: float, initial: float, count: int) -> float:
        return rate * self.gamma if count and count % self.step_size == 0 else rate


class MultiStepLR(LRScheduler):
    """Times `gamma` at each milestone."""

    def __init__(self, optimizer: Optimizer, milestones: Iterable[int], gamma: float = 0.1) -> None:
        self.milestones = sorted(as_integer("a milestone", milestone, 0) for milestone in milestones)
        self.gamma = in_range("gamma", gamma)
        super().__init__(optimizer)

    def _next(self, rate: float, initial: float, count: int) -> float:
        return rate * self.gamma ** self.milestones.count(count)


class ExponentialLR(StepLR):
    """Times `gamma` after every step."""

    def __init__(self, optimizer: Optimizer, gamma: float) -> None:
        super().__init__(optimizer, 1, gamma)


class CosineAnnealingLR(LRScheduler):
    """Half a cosine, down to `eta_min` at step `T_max`. After that it rises again."""

    def __init__(self, optimizer: Optimizer, T_max: int, eta_min: float = 0.0) -> None:
        self.T_max, self.eta_min = as_integer("T_max", T_max, 1), in_range("eta_min", eta_min)
        super().__init__(optimizer)

    def _next(self, rate: float, initial: float, count: int) -> float:
        if not count:
            return rate
        before, now = (1 + math.cos(math.pi * k / self.T_max) for k in (count - 1, count))
        if (count - 1) % (2 * self.T_max) == self.T_max:  # at the bottom, there is no height to scale
            return rate + (initial - self.eta_min) * now / 2
        return self.eta_min + (rate - self.eta_min) * (now / before)


class CosineAnnealingWarmRestarts(LRScheduler):
    """Half a cosine in `T_0` steps, again and again, each `T_mult` times as long as the last."""

    def __init__(self, optimizer: Optimizer, T_0: int, T_mult: int = 1, eta_min: float = 0.0) -> None:
        self.T_0, self.T_mult = as_integer("T_0", T_0, 1), as_integer("T_mult", T_mult, 1)
        self.eta_min = in_range("eta_min", eta_min)
        super().__init__(optimizer)

    def _next(self, rate: float, initial: float, count: int) -> float:
        period = self.T_0
        while self.T_mult > 1 and count >= period:
            count, period = count - period, period * self.T_mult
        return self.eta_min + (initial - self.eta_min) * (1 + math.cos(math.pi * (count % period) / period)) / 2


class LinearLR(LRScheduler):
    """Times a factor that goes in a line from `start_factor` to `end_factor` in `total_iters` steps: a warm-up."""

    def __init__(
        self, optimizer: Optimizer, start_factor: float = 1 / 3, end_factor: float = 1.0, total_iters: int = 5
    ) -> None:
        self.start_factor, self.end_factor = in_range("start_factor", start_factor), in_range("end_factor", end_factor)
        self.total_iters = as_integer("total_iters", total_iters, 1)
        super().__init__(optimizer)

    def _factor(self, count: int) -> float:
        done = count / self.total_iters
        return self.start_factor * (1 - done) + self.end_factor * done

    def _next(self, rate: float, initial: float, count: int) -> float:
        if count > self.total_iters:
            return rate
        return _rescaled(rate, initial, self._factor(count - 1) if count else 1, self._factor(count))


class ConstantLR(LRScheduler):
    """Times `factor` for the first `total_iters` steps."""

    def __init__(self, optimizer: Optimizer, factor: float = 1 / 3, total_iters: int = 5) -> None:
        self.factor, self.total_iters = in_range("factor", factor), as_integer("total_iters", total_iters, 0)
        super().__init__(optimizer)

    def _next(self, rate: float, initial: float, count: int) -> float:
        before, now = (self.factor if 0 <= k < self.total_iters else 1 for k in (count - 1, count))
        return rate if before == now else _rescaled(rate, initial, before, now)


class LambdaLR(LRScheduler):
    """The group's first rate times `lr_lambda(steps so far)`."""

    def __init__(self, optimizer: Optimizer, lr_lambda: Callable[[int], float]) -> None:
        if not callable(lr_lambda):
            raise DTypeError(f"lr_lambda must be one function of the step's number, not {lr_lambda!r}")
        self.lr_lambda = lr_lambda
        super().__init__(optimizer)

    def _next(self, rate: float, initial: float, count: int) -> float:
        return initial * self.lr_lambda(count)


def _require_parts(name: str, schedulers: Sequence[LRScheduler], optimizer: Optimizer | None) -> Optimizer:
    """Their one optimizer."""
    for scheduler in schedulers:
        if not isinstance(scheduler, LRScheduler):
            raise DTypeError(f"a {type(scheduler).__name__} cannot be part of a {name}")
        optimizer = optimizer or scheduler.optimizer
        if scheduler.optimizer is not optimizer:
            raise ArgumentError(f"the schedules of a {name} must all have its optimizer")
    if optimizer is None or not schedulers:
        raise ArgumentError(f"a {name} needs at least one schedule")
    return optimizer


class SequentialLR(LRScheduler):
    """Each schedule in turn. At each milestone the next one starts from its own step 0, and the group's first rate."""

    def __init__(self, optimizer: Optimizer, schedulers: Sequence[LRScheduler], milestones: Sequence[int]) -> None:
        self._schedulers = list(schedulers)
        self._starts = [0, *(as_integer("a milestone", milestone, 0) for milestone in milestones)]
        if len(self._starts) != len(self._schedulers) or self._starts != sorted(self._starts):
            raise ArgumentError(f"SequentialLR needs one rising milestone between each two schedules, not {milestones}")
        super().__init__(_require_parts("SequentialLR", self._schedulers, optimizer))

    def _next(self, rate: float, initial: float, count: int) -> float:
        turn = bisect.bisect_right(self._starts, count) - 1
        count -= self._starts[turn]
        return self._schedulers[turn]._next(rate if count else initial, initial, count)


class ChainedScheduler(LRScheduler):
    """Steps all its schedules, in order. It makes one schedule of several, for `nn.compile`."""

    def __init__(self, schedulers: Sequence[LRScheduler], optimizer: Optimizer | None = None) -> None:
        self._schedulers = list(schedulers)
        self.optimizer = _require_parts("ChainedScheduler", self._schedulers, optimizer)
        self._set(0, _rates_of(self.optimizer))  # each took its step 0 when it was made

    def _next(self, rate: float, initial: float, count: int) -> float:
        for scheduler in self._schedulers:
            rate = scheduler._next(rate, initial, scheduler.last_epoch + count)
        return rate


class ReduceLROnPlateau(_RateSetter):
    """Times `factor` when the number given to `step` has not improved for more than `patience` steps."""

    _STATE = ("best", "num_bad_epochs", "cooldown_counter")

    def __init__(
        self,
        optimizer: Optimizer,
        mode: str = "min",
        factor: float = 0.1,
        patience: int = 10,
        threshold: float = 1e-4,
        threshold_mode: str = "rel",
        cooldown: int = 0,
        min_lr: float = 0.0,
        eps: float = 1e-8,
    ) -> None:
        if mode not in ("min", "max"):
            raise ArgumentError(f'mode must be "min" or "max", not {mode!r}')
        if threshold_mode not in ("rel", "abs"):
            raise ArgumentError(f'threshold_mode must be "rel" or "abs", not {threshold_mode!r}')
        super().__init__(optimizer)
        self.mode, self.threshold_mode = mode, threshold_mode
        self.factor, self.threshold = in_range("factor", factor, below=1), in_range("threshold", threshold)
        self.patience, self.cooldown = as_integer("patience", patience, 0), as_integer("cooldown", cooldown, 0)
        self.min_lr, self.eps = in_range("min_lr", min_lr), in_range("eps", eps)
        self.best = math.inf if mode == "min" else -math.inf
        self.num_bad_epochs = self.cooldown_counter = 0

    def _is_better(self, value: float) -> bool:
        margin = -self.threshold if self.mode == "min" else self.threshold
        bar = self.best * (1 + margin) if self.threshold_mode == "rel" else self.best + margin
        return value < bar if self.mode == "min" else value > bar

    def step(self, metrics: float) -> None:
        """Take the latest value of the number that it watches."""
        self._step_in_each_run(functools.partial(self._watch, float(metrics)))

    def _watch(self, value: float) -> None:
        if self._is_better(value):
            self.best, self.num_bad_epochs = value, 0
        else:
            self.num_bad_epochs += 1
        if self.cooldown_counter:
            self.cooldown_counter, self.num_bad_epochs = self.cooldown_counter - 1, 0
        if self.num_bad_epochs > self.patience:
            for group in self.optimizer.param_groups:
                if group["lr"] - (lower := max(group["lr"] * self.factor, self.min_lr)) > self.eps:
                    group["lr"] = lower
            self.cooldown_counter, self.num_bad_epochs = self.cooldown, 0

    def state_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._STATE}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        vars(self).update({name: state_dict[name] for name in self._STATE})


if not TYPE_CHECKING:
    __all__ = defined_names(globals())
