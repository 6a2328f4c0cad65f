"""The trials of `cb.autotune`: runs of a function that change no tensor."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from cubepy.dsl.foreign import HOST_ARRAYS, as_numpy, copy_of, is_bf16
from cubepy.dsl.types import BF16, F32, ScalarType, find_dtype
from cubepy.errors import DTypeError
from cubepy.runtime.queue import Queue
from cubepy.runtime.replay.capture import capturing
from cubepy.runtime.sizes.symbols import planning, substituted
from cubepy.runtime.tuning.trials import Outputs, random_buffer
from cubepy.tensors import trees
from cubepy.tensors.autodiff.backward import recording
from cubepy.tensors.graph import Node
from cubepy.tensors.jit import functionalization
from cubepy.tensors.schedule.execution import download, realise
from cubepy.tensors.tensor import Tensor


class _Aside(functionalization.FunctionalMode):
    """Keeps a trial from changing the tensors that it reaches, and from using up random numbers."""

    def numbers(self, queue: Queue | None, dtype: Any, count: int, produce: functionalization.Producer) -> list[Node]:
        return functionalization.constants(queue, dtype, [dtype.dtype.type(1).item() for _ in range(count)])


class AutotuneTrial:
    """Runs a function on copies of its arguments. Under `cb.jit` those have no values, and get random ones."""

    def __init__(self, function: Callable[..., Any], reference: Any, call: trees.Tree, arrays: list[Any]) -> None:
        self._symbols = planning.get()
        self._function, self._reference, self._call = function, reference, self._as_traced(call)
        self.has_values = capturing.get() is None
        self._places = [id(x) for x in arrays]  # an array that is given twice has one copy
        self._given = {id(x): x._node if isinstance(x, Tensor) else x for x in arrays}

    def _as_traced(self, value: Any) -> Any:
        return value if self._symbols is None else substituted(value, self._symbols.as_traced)

    @functools.cached_property
    def _originals(self) -> dict[int, Any]:
        if self.has_values:
            realise([x for x in self._given.values() if isinstance(x, Node)])
            return self._given
        generator = np.random.default_rng(0)

        def made_up(like: Node) -> Node:
            shape = self._as_traced(like.shape)
            return Node(like.queue, shape, like.dtype, random_buffer(like.queue, generator, like.dtype, shape))

        return {place: made_up(x) if isinstance(x, Node) else x for place, x in self._given.items()}

    def __call__(self, candidate: Any) -> Callable[[], Outputs]:
        recording.set(False)  # in the autotuner's own context
        originals, aside = self._originals, _Aside()
        with aside.active():
            copies = {place: _copy(x) for place, x in originals.items()}
            args, keywords = trees.unflatten(self._call, (copies[place] for place in self._places))
            if candidate is self._reference:
                result = self._reference(*args, **keywords)
            else:
                result = self._function(*args, **keywords | candidate)
            found = list(copies.values())
            trees.flatten(result, found, also=(np.number, int, float, *HOST_ARRAYS))
            written = sorted((place, each.now._own_node) for place, each in aside.reached.items() if each.is_written)
            outputs = [x._node if isinstance(x, Tensor) else x for x in found] + [node for _, node in written]
        realise([x for x in outputs if isinstance(x, Node)])
        return lambda: [_read(x) for x in outputs]


def _copy(original: Any) -> Any:
    if not isinstance(original, Node):
        return copy_of(original)
    assert original.buffer is not None
    queue = original.queue
    return Tensor._of(Node(queue, original.shape, original.dtype, queue.duplicate(original.buffer)))


def _read(output: Any) -> tuple[Any, ScalarType]:
    if isinstance(output, Node):
        return download(output), output.dtype
    values = np.asarray(as_numpy(output))
    if is_bf16(output):
        return values, BF16
    dtype = F32 if type(output) is float else find_dtype(values.dtype)  # a Python float most likely came from an f32
    if dtype is None:
        raise DTypeError(f"cb.autotune cannot compare arrays of {values.dtype}")
    return values, dtype
