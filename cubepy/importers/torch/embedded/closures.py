"""What a function reads besides its arguments, as it was in a forward pass. The backward pass runs it again on that.

A graph carries a *token* between the two: a tensor with the state's number, whose storage keeps the state alive.
"""

from __future__ import annotations

import contextlib
import itertools
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from cubepy.errors import GradientError
from cubepy.importers.torch.embedded.wrapped import Wrapped
from cubepy.tensors import trees
from cubepy.tensors.jit.guards import Guards
from cubepy.tensors.jit.reach import Reach


@dataclass
class _State:
    number: int
    guards: Guards
    nodes: dict[int, tuple[weakref.ref[Any], Any]]  # of tensors, by their ids
    modes: dict[int, tuple[weakref.ref[Any], bool]]  # of modules


_held = weakref.WeakKeyDictionary[Any, _State]()  # by a token's storage


def _same(a: dict[int, Any], b: dict[int, Any]) -> bool:
    return a.keys() == b.keys() and all(a[key][0]() is b[key][0]() and a[key][1] is b[key][1] for key in a)


class Closure:
    def __init__(self, wrapped: Wrapped, call: trees.Tree) -> None:
        self._wrapped, self._call, self._erratic = wrapped, call, ""
        self._states, self._numbers = weakref.WeakValueDictionary[int, _State](), itertools.count()
        self._latest: _State | None = None
        self._last_used = self._outdated = -1  # autograd's node count at the last call, and before a change

    def watch(self) -> Callable[[bool], Any]:
        """Call it before the function runs. What it gives makes the token afterwards, when the tensors are known."""
        if self._latest is None or self._latest.guards.failed():
            reach = Reach(self._wrapped.function, [*trees.others(self._call), *self._wrapped.modules_seen.values()])
            self._erratic, guards = reach.erratic, reach.finish()
        else:
            guards = self._latest.guards
        return lambda is_alone: self._token(guards, is_alone)

    def _token(self, guards: Guards, is_alone: bool) -> Any:
        """Unless it `is_alone`, other calls in its graph shared the moment of `watch`."""
        if not is_alone and (changed := guards.failed()):
            raise GradientError(
                f"a cb.to_torch layer changes `{changed[0].name}`, which `{self._wrapped.name}` reads, so the backward "
                "pass of this graph cannot repeat it. Change that outside the layer, or make it a buffer of a module."
            )
        nodes, modes = self._outside()
        state = self._latest
        if state is None or state.guards is not guards or not (_same(state.nodes, nodes) and _same(state.modes, modes)):
            state = self._latest = _State(next(self._numbers), guards, nodes, modes)
            self._states[state.number], self._outdated = state, self._last_used
        self._last_used = torch.autograd._get_sequence_nr()
        token = torch.tensor(state.number, dtype=torch.int32, device="cpu")
        _held[token.untyped_storage()] = state
        return token

    def _outside(self) -> tuple[dict[int, Any], dict[int, Any]]:
        return (
            {key: (weakref.ref(x), x._own_node) for key, x in self._wrapped.tensors_seen.items()},
            {key: (weakref.ref(each), each.training) for key, each in self._wrapped.modules_seen.items()},
        )

    def require_repeatable(self) -> None:
        """A backward pass that runs the forward one again has no token from it."""
        if (node := torch._C._current_autograd_node()) is None or (state := self._latest) is None:
            return
        is_latest = not state.guards.failed() and all(map(_same, (state.nodes, state.modes), self._outside()))
        if self._erratic or not is_latest or node._sequence_nr() < self._outdated:
            raise GradientError(
                f"torch.utils.checkpoint or torch.cond runs `{self._wrapped.name}` again for its gradient, and "
                f"{self._erratic or 'what it reads from outside'} has changed since the forward pass. Pass that as "
                "an argument, or call backward() before you change it."
            )

    @contextlib.contextmanager
    def as_at(self, token: Any) -> Iterator[None]:
        name = self._wrapped.name
        if self._erratic:
            raise GradientError(
                f"`{name}` uses {self._erratic}, so a compiled backward pass cannot repeat it. Pass it the value."
            )
        if (state := self._states.get(int(token))) is None:
            raise GradientError(
                f"what `{name}` reads from outside has changed since this forward pass, and hooks on saved tensors "
                "have let go of the old values. Pass those as arguments, or call backward() before you change them."
            )
        with state.guards.as_before(), contextlib.ExitStack() as undo:
            for reference, node in state.nodes.values():
                if (x := reference()) is not None and x._own_node is not node:
                    undo.callback(x._move, x._own_node)
                    x._move(node)
            for reference, mode in state.modes.values():
                if (module := reference()) is not None and module.training != mode:
                    undo.callback(setattr, module, "training", not mode)
                    module.training = mode
            yield
