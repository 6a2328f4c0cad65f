"""Calls a model as its bundle will run it: in eval mode, with no gradients, and leaving its state as it was."""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from cubepy.dsl.deferred import signature_of
from cubepy.dsl.foreign import HOST_ARRAYS, as_numpy
from cubepy.dsl.types import U32, HostArray
from cubepy.errors import DTypeError, ExportError, GradientError
from cubepy.nn.foreign import imported
from cubepy.nn.module import Module
from cubepy.nn.training.model import Model
from cubepy.runtime.device import Device, device
from cubepy.runtime.queue import Queue
from cubepy.tensors import trees
from cubepy.tensors.autodiff.backward import no_grad
from cubepy.tensors.graph import Node
from cubepy.tensors.handle import Handle
from cubepy.tensors.jit.functionalization import FunctionalMode, Producer, Snapshot, constants
from cubepy.tensors.jit.reach import Reach
from cubepy.tensors.ops.creation import tensor
from cubepy.tensors.ops.randomness import generator
from cubepy.tensors.tensor import Tensor

# By the id of a weight, a function that makes what stands in for it.
Substitutes = Mapping[int, Callable[[], Tensor]]


class Result(NamedTuple):
    form: str  # "array", "tuple" or "dict"
    names: tuple[str, ...]
    tensors: tuple[Tensor, ...]
    written: tuple[tuple[Tensor, Tensor], ...] = ()  # each tensor from outside that the call wrote, and its new value


class Evaluating(FunctionalMode):
    def __init__(self, substitutes: Substitutes) -> None:
        super().__init__()
        self._substitutes, self.draw_count = substitutes, 0

    def first_sight(self, handle: Handle) -> Snapshot:
        make = self._substitutes.get(id(handle))
        return super().first_sight(handle) if make is None else Snapshot(make()._node)

    def setting(self, key: Hashable, read: Producer) -> Any:
        is_mode = isinstance(key, tuple) and key[1:] == ("training",)  # of a module that a plain function calls
        return False if is_mode else super().setting(key, read)

    def numbers(self, queue: Queue | None, dtype: Any, count: int, produce: Producer) -> list[Node]:
        if queue is None or produce != generator.draw:
            raise ExportError(
                "the model calls cb.seed, or steps an optimizer or a schedule, which a bundle cannot do. "
                "A loaded bundle has a `seed` method."
            )
        words = self.draw(queue)
        self.draw_count += 1
        return words

    def draw(self, queue: Queue) -> list[Node]:
        """As after `cb.seed(0)`, so that calls can be compared, and the user's own draws stay as they were."""
        return constants(queue, U32, (0, 0, self.draw_count))

    def finish(self) -> None:
        """Called once the model has returned."""


class Inference:
    """A model with its example inputs."""

    def __init__(self, model: Any, example_inputs: Any) -> None:
        self.model = model.module if isinstance(model, Model) else imported(model)
        if not callable(self.model):
            raise DTypeError(f"the model must be a module or a function, not a {type(model).__name__}")
        self._keywords = tuple(example_inputs) if isinstance(example_inputs, Mapping) else ()
        given = example_inputs.values() if isinstance(example_inputs, Mapping) else example_inputs
        given = list(given) if isinstance(example_inputs, Mapping | tuple | list) else [given]
        for value in given:
            if not isinstance(value, (Tensor, np.generic, *HOST_ARRAYS)):
                raise DTypeError(
                    f"an example input is a NumPy array or a tensor, not a {type(value).__name__}. "
                    "Give other arguments with functools.partial."
                )
        self.device = self._device(given)
        self.example = [tensor(value, device=self.device) for value in given]
        self._wide = {id(x): np.array(as_numpy(g)) for x, g in zip(self.example, given, strict=True) if _is_wide(g)}
        self.input_names = self._keywords or self._positional_names(len(given))
        try:
            self._signature().bind(*() if self._keywords else given, **dict.fromkeys(self._keywords))
        except TypeError as error:
            raise DTypeError(f"the model cannot take these inputs: {error}") from None

    @property
    def call_tree(self) -> trees.Tree:
        """Of its positional and its keyword arguments."""
        by_keyword = dict(zip(self._keywords, self.example, strict=False))
        return trees.flatten((() if by_keyword else tuple(self.example), by_keyword), [])

    def _signature(self) -> inspect.Signature:
        try:
            return signature_of(self.model.forward if isinstance(self.model, Module) else self.model)
        except ValueError:
            return signature_of(lambda *args, **keywords: None)

    def order_as_declared(self) -> None:
        """Puts inputs that were given by keyword in the order of the model's parameters. Any others come last."""
        if self._keywords:
            declared = [*getattr(self.model, "input_names", ()), *self._signature().parameters, *self._keywords]
            by_name = dict(zip(self._keywords, self.example, strict=True))
            self._keywords = self.input_names = tuple(sorted(by_name, key=declared.index))
            self.example = [by_name[name] for name in self._keywords]

    def _device(self, given: Sequence[Any]) -> Device:
        own = [*self.model.parameters(), *self.model.buffers()] if isinstance(self.model, Module) else []
        return device(next((x.device for x in (*own, *given) if isinstance(x, Tensor)), None))

    def _positional_names(self, count: int) -> tuple[str, ...]:
        if len(declared := tuple(getattr(self.model, "input_names", ()))) >= count:
            return declared[:count]
        parameters = self._signature().parameters.values()
        names = tuple(p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD))
        return names[:count] if len(names) >= count else _numbered("input", count)

    def call(self, inputs: Sequence[Tensor], mode: Evaluating) -> tuple[Result, list[Any]]:
        """The result, and the tensors from outside that the model read."""
        with no_grad(), mode.active():
            try:
                result = self._result(returned := self._returned(inputs))
            except GradientError as error:
                raise ExportError(
                    f"the model is run for inference, within no_grad(), where backward() fails: {error}. "
                    "A bundle cannot train, but it can return what cb.grad gives."
                ) from error
            mode.finish()
        written = [each for each in mode.reached.values() if each.is_written]
        if not (result.tensors or written):
            raise ExportError(
                f"the model must return tensors or write one in place, and it returned a {type(returned).__name__}"
            )
        for handle, (old, _), now in written:
            if (new := now._own_node).shape != old.shape or new.dtype != old.dtype:
                raise ExportError(f"the model changes the shape or the dtype of a tensor that has {handle.shape}")
        result = result._replace(written=tuple((each.handle, Tensor._of(each.now._own_node)) for each in written))
        state = [reached.handle for reached in mode.reached.values()]
        return result, [handle for handle in state if not any(handle is x for x in inputs)]

    @contextlib.contextmanager
    def restoring(self) -> Iterator[Reach]:
        """What calls in this block change in the model's Python state is put back."""
        reach = Reach(self.model, (), is_exact=True)
        try:
            yield reach
        finally:
            reach.finish().restore()

    def _returned(self, inputs: Sequence[Any]) -> Any:
        if isinstance(self.model, Module):
            self.model.eval()
        own = [x.copy() for x in inputs]  # which the model may write
        return self.model(**dict(zip(self._keywords, own, strict=True))) if self._keywords else self.model(*own)

    def own_outputs(self, result: Result) -> list[HostArray]:
        """What the user's own call gives. That is `result`, unless the model takes 64-bit arrays as they are."""
        outputs: list[Any] = []
        if self._wide:
            # A model that takes only tensors may fail in any way.
            with self.restoring(), contextlib.suppress(Exception), self.device, no_grad(), Evaluating({}).active():
                found: list[Any] = []
                returned = self._returned([self._wide.get(id(x), x) for x in self.example])
                trees.flatten(returned, found, also=(np.ndarray, np.generic))
                outputs = [np.asarray(x) for x in found]
        is_alike = [x.shape for x in outputs] == [x.shape for x in result.tensors]
        return outputs if is_alike else [x.numpy() for x in result.tensors]

    def run(self, mode: Evaluating) -> tuple[Result, list[Any]]:
        """`call`, on the example."""
        with self.device, self.restoring():
            return self.call(self.example, mode)

    def _result(self, returned: Any) -> Result:
        found: list[Tensor] = []
        names = tuple(_paths(trees.flatten(returned, found), ""))
        tensors = tuple(x.copy() for x in found)  # of what the mode shows, should one be a weight
        if isinstance(returned, dict) or dataclasses.is_dataclass(returned):
            return Result("dict", names, tensors)
        if not hasattr(returned, "_fields"):
            declared = tuple(getattr(self.model, "output_names", ()))
            names = declared if len(declared) == len(found) else _numbered("output", len(found))
        return Result("array" if isinstance(returned, Tensor | None) else "tuple", names, tensors)


def _is_wide(given: Any) -> bool:
    return not isinstance(given, Tensor) and as_numpy(given).dtype.itemsize == 8


def result_names(tree: trees.Tree, count: int) -> tuple[str, ...]:
    """Of the `count` tensors in a result: by their keys and fields, or else by number."""
    is_named = tree is not None and (tree[0] is not trees.OTHER and (tree[1] or hasattr(tree[0], "_fields")))
    return tuple(_paths(tree, "")) if is_named else _numbered("output", count)


def _numbered(stem: str, count: int) -> tuple[str, ...]:
    return (stem,) if count == 1 else tuple(f"{stem}_{k}" for k in range(count))


def _paths(tree: trees.Tree, path: str) -> list[str]:
    """Each tensor's keys, fields and positions, joined by dots."""
    if tree is None:
        return [path]
    kind, labels, branches = tree
    if not isinstance(kind, type) and labels[1] is not None:
        raise ExportError(f"a bundle returns only tensors, and the model returned a {labels[0].__name__}")
    keys = getattr(kind, "_fields", None) or labels or range(len(branches))
    named = list(zip(keys, branches, strict=False))
    if kind in trees.HOLDERS:  # such as a cache, which has settings too
        named = [(key, branch) for key, branch in named if branch is None or branch[0] is not trees.OTHER]
    return [name for key, branch in named for name in _paths(branch, f"{path}.{key}" if path else str(key))]
