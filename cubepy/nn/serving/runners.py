"""How each kind of model runs a batch on one device."""

from __future__ import annotations

import contextvars
import copy
import functools
from collections.abc import Callable
from typing import Any

from cubepy.dsl.types import HostArray
from cubepy.errors import DTypeError
from cubepy.nn.foreign import imported
from cubepy.nn.module import Module, local_modes
from cubepy.nn.replaying import Replayed
from cubepy.nn.serving.arrays import BatchKey, call
from cubepy.nn.training.model import Model
from cubepy.runtime.device import Device
from cubepy.runtime.faults.taints import current_scope
from cubepy.runtime.replay.capture import untraced
from cubepy.tensors import Tensor
from cubepy.tensors.autodiff.backward import no_grad
from cubepy.tensors.jit.guards import edits
from cubepy.tensors.ops.creation import tensor

MAX_KEYS = 16  # of batches, for which a module keeps its plans


class Runner:
    """For any callable on NumPy arrays."""

    sizes: tuple[int, ...] | None = None  # the only numbers of rows that the model takes

    def __init__(self, model: Any, device: Device) -> None:
        self.model, self.device = model, device

    def start(self, key: BatchKey, inputs: list[HostArray]) -> Any:
        """The model's result, whose tensors the device may still be computing."""
        # Copies, since a model that writes to its inputs and then raises would spoil the second try.
        return call(self.model, key[0], [array.copy() for array in inputs])

    def starts_at_once(self, key: BatchKey, size: int) -> bool:
        """Whether `start` will only hand work to a GPU."""
        return False


class ModuleRunner(Runner):
    """In eval mode and without gradients, which other users of the module do not notice."""

    def __init__(self, module: Module, device: Device, replays: bool) -> None:
        super().__init__(_on(device, module), device)
        self._context, self._edited_at = contextvars.Context(), object()
        # A `jit` for each key, since the sizes of a few keys would push each other's plans out of one.
        self._plans: Callable[[BatchKey], tuple[Replayed, set[int]]] = functools.lru_cache(MAX_KEYS)(
            lambda key, module=self.model: (Replayed(module, replays, "nn.Serving"), set())
        )

    def _for_inference(self) -> contextvars.Context:
        with self.device, local_modes(), no_grad():
            self.model.eval()
            return contextvars.copy_context()

    def start(self, key: BatchKey, inputs: list[HostArray]) -> Any:
        if self._edited_at is not edits.mark:  # a new layer would be in train mode
            self._edited_at, self._context = edits.mark, untraced(self._for_inference)
            self._uploaded = self._context.run(self.model._input_converter)
        self._context.run(current_scope.set, current_scope.get())
        return self._context.run(self._start, key, inputs)

    def _start(self, key: BatchKey, inputs: list[HostArray]) -> Any:
        labels = (*range(len(inputs) - len(key[0])), *key[0])
        tensors = list(map(self._uploaded, labels, inputs))
        replayed, planned = self._plans(key)
        result = call(replayed, key[0], tensors)
        planned.add(len(inputs[0]))
        return result

    def starts_at_once(self, key: BatchKey, size: int) -> bool:
        replayed, planned = self._plans(key)
        return replayed.replays and not self.device._queue.driver.is_host and size in planned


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


def runner_for(model: Any, device: Device, replays: bool) -> Runner:
    model = imported(model, device)
    if isinstance(model, Model):
        return ModuleRunner(model.module, device, replays and model._jit)
    if isinstance(model, Module):
        return ModuleRunner(model, device, replays)
    if hasattr(model, "_on_device"):  # a bundle, which belongs to a later layer
        runner = Runner(model._on_device(device), device)
        runner.sizes = model.batch_sizes
        return runner
    if isinstance(model, type) or not callable(model):
        found = f"the class {model.__name__}" if isinstance(model, type) else f"a {type(model).__name__}"
        raise DTypeError(f"Serving takes a compiled model, a module, a loaded bundle or a function, not {found}")
    return Runner(model, device)
