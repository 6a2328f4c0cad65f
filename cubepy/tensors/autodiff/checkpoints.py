"""Gradients by running a function again, so that nothing within it need be kept: `cb.checkpoint`."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from cubepy.errors import DTypeError, GradientError
from cubepy.runtime.device import Device, chosen_device
from cubepy.tensors import trees, writes
from cubepy.tensors.aliases import require_independent
from cubepy.tensors.autodiff.backward import Joint, Outlet, Vertex, backpropagate, grad_mode, recording
from cubepy.tensors.graph import Node
from cubepy.tensors.handle import Handle
from cubepy.tensors.jit.functionalization import FunctionalMode, Producer, Snapshot, write_setting
from cubepy.tensors.jit.guards import Guards
from cubepy.tensors.jit.reach import Reach
from cubepy.tensors.schedule.execution import realise
from cubepy.tensors.tensor import Tensor


@dataclass
class Recomputation:
    """All that is needed to run a function again as it ran once. Its outputs are its results, then `written`."""

    function: Callable[..., Any]
    call: trees.Tree
    arguments: Sequence[Tensor]
    handles: dict[int, tuple[Handle, Snapshot]]
    settings: dict[Hashable, Any]
    draws: list[list[Node]]
    written: Sequence[Handle]
    shapes: Sequence[Any]  # of the outputs
    device: Device | None
    guards: Guards

    def joint(self) -> Joint:
        parents = tuple(dict.fromkeys(filter(None, (before.vertex for _, before in self.handles.values()))))
        return Joint(parents, functools.partial(self._backward, parents))

    def _backward(self, parents: tuple[Vertex, ...], grads: dict[int, Tensor], wanted: list[bool]) -> list[Any]:
        outputs = self._again()
        if [node.shape for node, _ in outputs] != list(self.shapes):
            raise GradientError("the function gave other results when it was run again for its gradient")
        seeds: dict[Vertex, Tensor] = {}
        for number, grad in grads.items():
            if (vertex := outputs[number][1]) is not None:
                seeds[vertex] = seeds[vertex] + grad if vertex in seeds else grad
        found = backpropagate(seeds, ends=set(parents))
        parts = [found.get(parent) if is_wanted else None for parent, is_wanted in zip(parents, wanted, strict=True)]
        del outputs, seeds, found
        # Now, so that what was recomputed is gone before the next function's turn.
        realise([part._node for part in parts if part is not None])
        return parts

    def _again(self) -> list[tuple[Node, Vertex | None]]:
        args, keywords = trees.unflatten(self.call, iter(self.arguments))
        results: list[Any] = []
        with self.guards.as_before(), _Past(self).active(), grad_mode(True), self.device or contextlib.nullcontext():
            trees.flatten(self.function(*args, **keywords), results)
            return [(output._node, output._vertex) for output in (*results, *self.written)]


class _Past(FunctionalMode):
    def __init__(self, run: Recomputation) -> None:
        super().__init__()
        self._run, self._draws = run, iter(run.draws)

    def first_sight(self, handle: Handle) -> Snapshot:
        if id(handle) not in self._run.handles:
            before = super().first_sight(handle)
            if before.vertex is not None:
                raise GradientError("the function used another tracked tensor when it was run again for its gradient")
            return before
        return self._run.handles[id(handle)][1]

    def setting(self, key: Hashable, read: Producer) -> Any:
        return self._run.settings[key] if key in self._run.settings else super().setting(key, read)

    def numbers(self, queue: Any, dtype: Any, count: int, produce: Producer) -> list[Node]:
        drawn = next(self._draws, None)
        if drawn is None or len(drawn) != count:
            raise GradientError("the function drew other random numbers when it was run again for its gradient")
        return drawn


def checkpoint(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, but keeping none of its intermediate values: the backward pass runs it again to get them.

    It then sees the tensors, random numbers and Python state of the first run, and its writes are not repeated.
    """
    if not callable(function):
        raise DTypeError(f"checkpoint takes a function or a module, not a {type(function).__name__}")

    @functools.wraps(function, updated=())
    def checkpointed(*args: Any, **keywords: Any) -> Any:
        if not recording.get():
            return function(*args, **keywords)
        arguments: list[Tensor] = []
        results: list[Tensor] = []
        call = trees.with_arrays_copied(trees.flatten((args, keywords), arguments))
        reach = Reach(function, trees.others(call))
        if reach.erratic:  # a second run would differ
            return function(*args, **keywords)
        mode = FunctionalMode(reach)
        with mode.active():
            tree = trees.flatten(function(*args, **keywords), results)
            written = [reached for reached in mode.reached.values() if reached.is_written]
            outputs = [(x._node, x._vertex) for x in (*results, *(reached.handle for reached in written))]
        used = [reached.handle for reached in mode.reached.values()]
        require_independent("a function under cb.checkpoint", [reached.handle for reached in written], used)
        joint = Recomputation(
            function,
            call,
            arguments,
            {key: (reached.handle, reached.before) for key, reached in mode.reached.items()},
            {key: value for key, (_, value) in mode.settings_read.items()},
            mode.draws,
            [reached.handle for reached in written],
            [node.shape for node, _ in outputs],
            chosen_device(),
            reach.finish(),
        ).joint()
        vertices = [
            v if v is None or v.is_leaf or v in joint.parents else Outlet(joint, k) for k, (_, v) in enumerate(outputs)
        ]
        for number, reached in enumerate(written, len(results)):
            reached.handle._follow(vertices[number])
            reached.handle._bind(outputs[number][0])
            writes.update_bases(reached.handle)
        for key, (write, value) in mode.settings_written.items():
            write_setting(key, write, value)
        for result, vertex in zip(results, vertices, strict=False):
            if id(result) not in mode.reached:
                result._follow(vertex)
        return trees.unflatten(tree, iter(results))

    return checkpointed
