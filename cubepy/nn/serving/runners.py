"""How each kind of model runs a batch on one device."""

from __future__ import annotations

import contextvars
import copy
import functools
from collections.abc import Iterable
from typing import Any

from cubepy.dsl.types import HostArray
from cubepy.nn.module import Module, local_modes
from cubepy.nn.replaying import Replayed
from cubepy.nn.serving.arrays import BatchKey, Shapes, call
from cubepy.nn.serving.axes import Axes
from cubepy.nn.serving.declarations import is_bundle
from cubepy.nn.serving.stateless import refuse_writing_plan, without_state
from cubepy.nn.training.model import Model
from cubepy.runtime.device import Device
from cubepy.runtime.faults.taints import current_scope
from cubepy.runtime.replay.capture import untraced
from cubepy.tensors import Tensor
from cubepy.tensors.autodiff.backward import no_grad
from cubepy.tensors.jit.guards import edits
from cubepy.tensors.jit.jitted import Jitted
from cubepy.tensors.ops.creation import tensor

MAX_KEYS = 16  # of batches, for which a module keeps its plans


class Runner:
    """For any callable on NumPy arrays."""

    compiles_late = True  # whether a size that it has not seen may make it compile
    edited_at: object = None  # replaced when the model may have changed

    def __init__(self, model: Any, device: Device) -> None:
        self.model, self.device = model, device

    def start(self, key: BatchKey, inputs: list[HostArray]) -> Any:
        """The model's result, whose tensors the device may still be computing."""
        # Copies, since a model that writes to its inputs and then raises would spoil the second try.
        return call(self.model, key[0], [array.copy() for array in inputs])

    def starts_at_once(self, key: BatchKey, size: int) -> bool:
        """Whether `start` will only hand work to a GPU."""
        return False

    def output_shapes(self, key: BatchKey, shapes: Shapes) -> Shapes | None:
        """Those that the last batch would have given with rows of these shapes, if that is known without a run."""
        return None

    def branches_alike(self, key: BatchKey, padded: Shapes, others: Iterable[Shapes]) -> bool:
        """False if the last batch is known to have branched on a size otherwise than rows of those shapes would."""
        return True


class JitRunner(Runner):
    def __init__(self, jitted: Jitted, device: Device) -> None:
        super().__init__(copy.copy(jitted), device)  # with the same plans
        self.model._on_state, self._rows = refuse_writing_plan, 0

    def start(self, key: BatchKey, inputs: list[HostArray]) -> Any:
        self._rows = len(inputs[0])
        return super().start(key, inputs)

    def branches_alike(self, key: BatchKey, padded: Shapes, others: Iterable[Shapes]) -> bool:
        return bool(self.model._holds_for(_with_rows(self._rows, shapes) for shapes in others))


def _with_rows(rows: int, shapes: Shapes) -> Shapes:
    return tuple((rows, *shape) for shape in shapes)


class BundleRunner(Runner):
    compiles_late = False

    def __init__(self, bundle: Any, device: Device, axes: Axes) -> None:
        super().__init__(bundle._on_device(device), device)
        self._axes, self._rows = axes, next(filter(None, bundle.batch_sizes))

    def start(self, key: BatchKey, inputs: list[HostArray]) -> Any:
        return call(self.model, key[0], inputs)

    def output_shapes(self, key: BatchKey, shapes: Shapes) -> Shapes | None:
        return tuple(shape[1:] for shape in self.model._output_shapes(self._in_order(key, shapes)))

    def branches_alike(self, key: BatchKey, padded: Shapes, others: Iterable[Shapes]) -> bool:
        return bool(self.model._share_a_plan(self._in_order(key, shapes) for shapes in (padded, *others)))

    def _in_order(self, key: BatchKey, shapes: Shapes) -> Shapes:
        by_name = dict(zip(self._axes.names_in(key), _with_rows(self._rows, shapes), strict=True))
        return tuple(by_name[name] for name in self._axes.names)


class ModuleRunner(Runner):
    """In eval mode and without gradients, which other users of the module do not notice."""

    def __init__(self, module: Module, device: Device, replays: bool, axes: Axes) -> None:
        super().__init__(_on(device, module), device)
        self._context, self._axes, self._rows = contextvars.Context(), axes, 0
        # A `jit` for each key, since the sizes of a few keys would push each other's plans out of one.
        self._by_form = functools.lru_cache(MAX_KEYS)(functools.partial(_plans, self.model, replays, axes))

    def _plans(self, key: BatchKey) -> tuple[Replayed, set[int]]:
        """With the numbers of rows that have run."""
        return self._by_form(self._axes.form(key))

    def _for_inference(self) -> contextvars.Context:
        with self.device, local_modes(), no_grad():
            self.model.eval()
            return contextvars.copy_context()

    def start(self, key: BatchKey, inputs: list[HostArray]) -> Any:
        if self.edited_at is not edits.mark:  # a new layer would be in train mode
            self.edited_at, self._context = edits.mark, untraced(self._for_inference)
            self._uploaded = self._context.run(self.model._input_converter)
        self._context.run(current_scope.set, current_scope.get())
        return self._context.run(self._start, key, inputs)

    def _start(self, key: BatchKey, inputs: list[HostArray]) -> Any:
        labels = (*range(len(inputs) - len(key[0])), *key[0])
        tensors = list(map(self._uploaded, labels, inputs))
        replayed, planned = self._plans(key)
        result = call(replayed, key[0], tensors)
        self._rows = len(inputs[0])
        planned.add(self._rows)
        return result

    def starts_at_once(self, key: BatchKey, size: int) -> bool:
        replayed, planned = self._plans(key)
        return replayed.replays and not self.device._queue.driver.is_host and size in planned

    def output_shapes(self, key: BatchKey, shapes: Shapes) -> Shapes | None:
        found = self._plans(key)[0].result_shapes(_with_rows(self._rows, shapes))
        return None if found is None else tuple(shape[1:] for shape in found)

    def branches_alike(self, key: BatchKey, padded: Shapes, others: Iterable[Shapes]) -> bool:
        return self._plans(key)[0].holds_for(_with_rows(self._rows, shapes) for shapes in others)


def _plans(module: Module, replays: bool, axes: Axes, key: BatchKey) -> tuple[Replayed, set[int]]:
    rows = {0: axes.rows} if axes.rows else {}
    shapes = {name: rows | dims for name, dims in zip(axes.names_in(key), axes.dims_in(key), strict=True)}
    function = without_state(module, list(shapes))
    return Replayed(function, replays, "nn.Serving", shapes if any(shapes.values()) else None), set()


def _on(device: Device, module: Module) -> Module:
    """The module itself if its weights are there, and otherwise a copy."""
    if all(item.device is device for item in (*module.parameters(), *module.buffers())):
        return module
    copies: dict[int, Any] = {}
    duplicate = copy.deepcopy(module, copies)
    for item in copies.values():  # also the tensors that are neither parameters nor buffers
        if isinstance(item, Tensor):
            item._bind(tensor(item, device=device)._node)
    return duplicate


def runner_for(model: Any, device: Device, replays: bool, axes: Axes) -> Runner:
    if isinstance(model, Model):
        return ModuleRunner(model.module, device, replays and model._jit, axes)
    if isinstance(model, Module):
        return ModuleRunner(model, device, replays, axes)
    if isinstance(model, Jitted):
        return JitRunner(model, device)
    return BundleRunner(model, device, axes) if is_bundle(model) else Runner(model, device)
