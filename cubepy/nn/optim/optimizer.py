"""What all optimizers share."""

from __future__ import annotations

import abc
import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from cubepy.dsl.mathematics import where
from cubepy.dsl.types import I32, widened
from cubepy.errors import ArgumentError, DTypeError, GradientError, RecordError
from cubepy.kernels.layout import Shape, Span
from cubepy.nn.arguments import in_range
from cubepy.nn.conversion import converted
from cubepy.runtime.device import Device
from cubepy.runtime.faults.taints import own_faults
from cubepy.runtime.replay.capture import untraced
from cubepy.tensors import Tensor
from cubepy.tensors.autodiff.backward import Gradients, no_grad
from cubepy.tensors.autodiff.kept_losses import losses
from cubepy.tensors.gates import Gate
from cubepy.tensors.jit.functionalization import effect, live, read_setting, write_setting
from cubepy.tensors.ops import views
from cubepy.tensors.ops.creation import full, tensor
from cubepy.tensors.pytorch_hints import NO_STORED_GRADIENTS, redirect
from cubepy.tensors.tensor import apply, realize

State = dict[str, Tensor]
Group = dict[str, Any]
Params = Iterable[Tensor] | Iterable[Group]


def require_gradients(name: str, grads: object) -> None:
    if not isinstance(grads, Gradients):
        raise DTypeError(f"{name} takes the result of loss.backward(), not a {type(grads).__name__}")


def _spread(rates: Tensor, place: int, shape: Shape) -> Tensor:
    """`rates[place]` in that shape, with fewer checks than indexing has."""
    one = apply(views.SLICE, [rates], (Span(place, 1, 1),))
    return apply(views.BROADCAST if shape else views.RESHAPE, [one], shape)


def _listed(params: Any) -> list[Any]:
    if isinstance(params, Tensor | Mapping) or hasattr(params, "parameters") or not isinstance(params, Iterable):
        raise DTypeError("an optimizer takes a list of tensors, such as `module.parameters()`, or a list of groups")
    return list({id(item): item for item in params}.values())


class _NextState(State):
    """What is put in it is the old value again if the step is left out.

    An update that reads it back is then one chain of ops, and so one kernel, which stores the state on its way.
    """

    def __init__(self, state: State, unless_left_out: Callable[[Tensor, Tensor], Tensor]) -> None:
        super().__init__(state)
        self._old, self._unless_left_out = state, unless_left_out

    def __setitem__(self, name: str, value: Tensor) -> None:
        super().__setitem__(name, self._unless_left_out(value, self._old[name]))


class Optimizer(abc.ABC):
    """Updates parameters from their gradients. Halves are updated in f32 and then rounded.

    `param_groups` is a list of dicts, each with its "params" and its options, which may be changed between steps.
    """

    _numbers: tuple[str, ...] = ()  # the options, besides the rate and the decay, that are numbers from 0 up
    _decouples_decay = False  # whether weight decay bypasses the gradient

    def __init__(self, params: Params, **defaults: Any) -> None:
        self.defaults = defaults
        self.param_groups: list[Group] = []
        self._members: list[tuple[Tensor, int]] = []  # each parameter, with its group's number
        self._states: list[State] = []
        # By group and device, each member's steps so far. Only the device knows which steps were left out.
        self._counts: dict[tuple[int, Device], Tensor] = {}
        self._devices: dict[int, Device] = {}  # where each state is; asking a tensor would make it a plan's input
        given = _listed(params)
        for group in given if given and isinstance(given[0], Mapping) else [{"params": given}]:
            self.add_param_group(group)
        if not self._members:
            raise ArgumentError("the optimizer got no parameters")

    def add_param_group(self, param_group: Group) -> None:
        """Train more parameters. Options that the dict leaves out are those of the constructor."""
        if not isinstance(param_group, Mapping) or "params" not in param_group:
            raise DTypeError('a parameter group is a dict with "params" and any options of its own')
        if unknown := [name for name in param_group if name not in (*self.defaults, "params", "name", "initial_lr")]:
            raise ArgumentError(f"{type(self).__name__} has no option {unknown[0]!r}, only {', '.join(self.defaults)}")
        params = param_group["params"]
        group = {**self.defaults, **param_group, "params": [params] if isinstance(params, Tensor) else _listed(params)}
        known = {id(parameter) for parameter, _ in self._members}
        for parameter in group["params"]:
            if not isinstance(parameter, Tensor):
                raise DTypeError(f"an optimizer takes tensors, not a {type(parameter).__name__}")
            if parameter.requires_grad and not parameter._is_leaf():
                raise ArgumentError("a computed tensor cannot be optimized. Make one with requires_grad=True.")
            if id(parameter) in known:
                raise ArgumentError(f"a parameter of shape {parameter.shape} is in two groups")
        group["lr"] = in_range("lr", group["lr"])
        self._check(group)
        self._members += [(parameter, len(self.param_groups)) for parameter in group["params"]]
        self._states += [{} for _ in group["params"]]
        self.param_groups.append(group)

    @property
    def lr(self) -> float:
        """The first group's rate. Assigning sets that of every group."""
        return float(read_setting((id(self), "lr"), lambda: self.param_groups[0]["lr"]))

    @lr.setter
    def lr(self, rate: float) -> None:
        rate = in_range("lr", rate)
        # Under `cb.jit`, the setting is for the function's own reads, and the effect for the steps that follow.
        write_setting((id(self), "lr"), lambda _: None, rate)
        effect(functools.partial(self._set_rates, rate))

    def _set_rates(self, rate: float) -> None:
        for group in self.param_groups:
            group["lr"] = rate

    def _check(self, group: Group) -> None:
        """Refuse bad options, and make the numbers among them Python's."""
        for name in ("weight_decay", *self._numbers):
            group[name] = in_range(name, group[name])

    @abc.abstractmethod
    def _initial(self, group: Group) -> dict[str, float]:
        """The names of a parameter's state, and the number that fills each at first."""

    def _rates(self, group: Group, lr: Tensor, step: Tensor) -> tuple[Any, ...]:
        """The numbers that change from step to step. `step` counts from 1, and has an element for each member."""
        return (lr,)

    @abc.abstractmethod
    def _updated(self, group: Group, value: Tensor, grad: Tensor, state: State, *rates: Tensor) -> Tensor:
        """A parameter's next value. It puts the next state in `state`, and reads it back from there."""

    def step(self, grads: Gradients) -> None:
        """Update each parameter that has a gradient in `grads`, the result of `loss.backward()`."""
        self._step(grads)

    def _step(self, grads: Gradients, only_if: Tensor | None = None) -> None:
        require_gradients("step", grads)
        read_setting((id(self), "options"), self._options)
        listed = [(id(parameter), k) for k, group in enumerate(self.param_groups) for parameter in group["params"]]
        if listed != [(id(parameter), k) for parameter, k in self._members]:
            raise ArgumentError("the parameters in param_groups have been changed. Add some with add_param_group.")
        found = {k: grads[parameter] for k, (parameter, _) in enumerate(self._members) if parameter in grads}
        if not found:
            raise GradientError("the loss depends on none of this optimizer's parameters")
        shares: dict[tuple[int, Device], dict[int, Tensor]] = defaultdict(dict)
        for k, grad in found.items():
            self._prepare(k)
            shares[self._members[k][1], grad.device][k] = grad
        with no_grad():
            updates = [each for key, share in shares.items() for each in self._updates(*key, share, only_if)]
        del found, shares, grad
        realize(*(value for _, value in updates))
        # Only now, so that a failure above leaves every parameter as it was. State keeps its handles, which is how
        # `cb.jit` finds it again.
        for handle, value in updates:
            handle._bind(value._node)
        losses.free_old()

    def _options(self) -> list[Any]:
        """What a plan bakes in."""
        names = [name for name in self.defaults if name != "lr"]
        return [[len(group["params"]), *map(group.get, names)] for group in self.param_groups]

    def _updates(
        self, number: int, device: Device, grads: dict[int, Tensor], only_if: Tensor | None
    ) -> list[tuple[Tensor, Tensor]]:
        """Each tensor that a step changes, with its next value, for those of a group's members that are on a device."""
        group, counts, places = self.param_groups[number], self._counts[number, device], self._places(number)
        gate = Gate([*grads.values(), *([] if only_if is None else [only_if])])
        stepped = 1 if len(grads) == len(places) else np.array([k in grads for k in places], np.int32)

        def unless_left_out(new: Tensor, old: Tensor) -> Tensor:
            return gate(new if only_if is None else where(only_if, new, old), old)

        updates, rates = [(counts, unless_left_out(counts + stepped, counts))], {}
        for k, grad in grads.items():
            parameter, state = self._members[k][0], _NextState(self._states[k], unless_left_out)
            if (dtype := widened(parameter.dtype)) not in rates:
                (lr,) = live(device._queue, dtype, 1, lambda: (self.param_groups[number]["lr"],))
                rates[dtype] = self._rates(group, lr, (counts + 1).astype(dtype))
            own = [
                _spread(rate, k - places.start, grad.shape) if getattr(rate, "ndim", 0) else rate
                for rate in rates[dtype]
            ]
            grad = -grad.astype(dtype) if group.get("maximize") else grad.astype(dtype)
            value = parameter.astype(dtype)
            if group.get("weight_decay") and not self._decouples_decay:
                grad = grad + group["weight_decay"] * value
            value = unless_left_out(self._updated(group, value, grad, state, *own).astype(parameter.dtype), parameter)
            updates += [(parameter, value), *((handle, state[name]) for name, handle in self._states[k].items())]
        return updates

    def _places(self, number: int) -> range:
        """Those of a group's parameters among the members."""
        start = sum(len(group["params"]) for group in self.param_groups[:number])
        return range(start, start + len(self.param_groups[number]["params"]))

    def _prepare(self, k: int) -> None:
        """Make the state that a parameter lacks, and bring the rest to its device."""
        parameter, number = self._members[k]
        state, shape, dtype, device = self._states[k], parameter.shape, widened(parameter.dtype), parameter.device
        starts = self._initial(self.param_groups[number])
        if starts.keys() <= state.keys() and self._devices.get(k) is device:
            return

        def prepare() -> None:
            for handle in state.values():
                if handle.device is not device:
                    handle._bind(handle.to(device)._node)
            for name, start in starts.items():
                state.setdefault(name, full(shape, start, dtype, device=device))
            if self._devices.get(k, device) is not device or (number, device) not in self._counts:
                steps = self._steps()
                self._counts.setdefault((number, device), full((), 0, device=device))
                self._set_steps(steps)

        # Beneath any trace, which then takes the state for an input, so that the first step's plan serves all.
        untraced(prepare)
        self._devices[k] = device

    def _steps(self) -> list[int]:
        """Each member's. It waits for the device."""
        steps = np.zeros(len(self._members), np.int32)
        with own_faults():
            for (number, _), counts in self._counts.items():
                steps[self._places(number)] = np.maximum(steps[self._places(number)], counts.numpy())
        return list(steps.tolist())

    def _set_steps(self, steps: list[int]) -> None:
        for (number, device), counts in self._counts.items():
            counts._bind(tensor([steps[k] for k in self._places(number)], I32, device=device)._node)

    def state_dict(self) -> dict[str, Any]:
        """The "state" by each parameter's number, and the "param_groups". Later steps do not change it."""
        state = {
            k: {"step": steps, **{name: item.detach() for name, item in self._states[k].items()}}
            for k, steps in enumerate(self._steps())
            if steps
        }
        groups = [{**group, "params": list(self._places(number))} for number, group in enumerate(self.param_groups)]
        return {"state": state, "param_groups": groups}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Take the state and options of an optimizer of the same kind. If any does not fit, none changes."""
        if not isinstance(state_dict, Mapping) or not {"state", "param_groups"} <= state_dict.keys():
            raise RecordError('an optimizer\'s state is a dict with "state" and "param_groups"')
        groups = self._loaded_groups(state_dict["param_groups"])
        saved = {int(k): dict(state) for k, state in state_dict["state"].items()}
        # A checkpoint's "step" may include those that loss scaling left out.
        taken = {k: int(state.pop("step", 0)) - int(state.pop("skipped_steps", 0)) for k, state in saved.items()}
        states = [self._loaded_state(k, groups, saved.get(k, {})) for k in range(len(self._members))]
        for own, state in zip(self._states, states, strict=True):
            for name, item in state.items():
                own.setdefault(name, item)._bind(item._node)
        for group, loaded in zip(self.param_groups, groups, strict=True):
            group.update(loaded)
        for k, (parameter, number) in enumerate(self._members):
            self._devices[k] = parameter.device
            self._counts.setdefault((number, parameter.device), full((), 0, device=parameter.device))
        self._set_steps([taken.get(k, 0) for k in range(len(self._members))])

    def _loaded_groups(self, saved: list[Group]) -> list[Group]:
        sizes = [[len(group["params"]) for group in groups] for groups in (saved, self.param_groups)]
        if sizes[0] != sizes[1]:
            raise RecordError(f"the saved optimizer has groups of {sizes[0]} parameters, and this one of {sizes[1]}")
        groups = []
        for group, own in zip(saved, self.param_groups, strict=True):
            if missing := [name for name in self.defaults if name not in group]:
                raise RecordError(f"the saved optimizer is no {type(self).__name__}: it has no {', '.join(missing)}")
            groups.append({**group, "params": own["params"]})
            self._check(groups[-1])
        return groups

    def _loaded_state(self, k: int, groups: list[Group], saved: dict[str, Any]) -> State:
        parameter, number = self._members[k]
        starts, state = self._initial(groups[number]), {}
        for name in {**self._states[k], **saved}:
            shape, dtype = parameter.shape, widened(parameter.dtype)
            value = saved[name] if name in saved else full(shape, starts.get(name, 0.0))
            state[name] = converted(value, dtype, parameter.device, f"the saved {name} of parameter {k}")
            if state[name].shape != shape:
                raise RecordError(f"the saved {name} of parameter {k} has shape {state[name].shape}, not {shape}")
        return state


redirect(Optimizer, zero_grad=NO_STORED_GRADIENTS)
