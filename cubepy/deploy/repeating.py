"""A bundle holds no Python state, so export refuses a model whose work depends on what an earlier call left there."""

from __future__ import annotations

from collections.abc import Sequence
from numbers import Number

from cubepy.errors import ExportError
from cubepy.runtime.replay.capture import INPUT_BITS
from cubepy.tensors.jit.functionalization import Snapshot
from cubepy.tensors.jit.guards import Guards, same
from cubepy.tensors.jit.tracing import Trace, slot_of

_ADVICE = "Keep it in a tensor that exists before export, and write that in place, as in `self.total[...] = value`."
CHANGES_STATE = f"the model changes its own state in Python when it is called, which a bundle cannot do. {_ADVICE}"
_VARIES = (
    "the model does different work in each call: it changes its own state in Python, or uses a clock or random "
    f"numbers that are not cubepy's. Pass such a value in as an input. If it is state: {_ADVICE}"
)


def has_counted(guards: Guards) -> bool:
    """Whether a number has changed. After a repeated call that is a counter, which may matter only much later."""
    bindings = set(map(id, guards.bindings))
    for guard in guards.failed():
        old, new = guard.value, guard.read()
        # Items that were only added, as to a log, are no counters.
        is_container = isinstance(old, tuple) and isinstance(new, tuple) and len(old) == len(new)
        pairs = zip(old, new, strict=True) if is_container else [(old, new)] * (id(guard) in bindings)
        if any(isinstance(before, Number) and not same(before, after) for before, after in pairs):
            return True
    return False


def require_repeatable(first: Trace, second: Trace, third: Trace) -> set[int]:
    """A first call may fill a cache from shapes and weights. It may also leave tensors that no later call reads.

    Returns the ids of the tensors that the cache came from, which no entry may write.
    """
    read, count, suspects = set(map(id, second.state)), len(first.positions), 0
    for handle, value in zip(first.kept, first.kept_values, strict=True):
        if id(handle) in read:
            if second.reached[id(handle)].is_written:
                raise ExportError(CHANGES_STATE)
            taint = value.node.buffer and value.node.buffer.taint
            suspects |= taint.suspects if taint else 0

    def is_source(value: Snapshot) -> bool:
        return bool(suspects >> INPUT_BITS + slot_of(value) & 1)

    if has_counted(second.guards) or any(map(is_source, first.before[:count])):
        raise ExportError(CHANGES_STATE)
    is_first_alike = _fingerprint(first) == _fingerprint(third) or not read.isdisjoint(map(id, first.kept))
    if _fingerprint(second) != _fingerprint(third) or not is_first_alike or _written(first) != _written(third):
        raise ExportError(_VARIES)
    return {id(handle) for handle, value in zip(first.state, first.before[count:], strict=True) if is_source(value)}


def require_unaffected(name: str, other: str, counts: bool, alone: Sequence[Trace], after_other: Trace) -> None:
    """The other entry may replace a cache, so that this one works as in its first call."""
    if counts or _fingerprint(after_other) not in map(_fingerprint, alone):
        raise ExportError(f"`{name}` reads Python state that `{other}` changes, which a bundle cannot hold. {_ADVICE}")


def _written(trace: Trace) -> set[int]:
    return {key for key, reached in trace.reached.items() if reached.is_written}


def _fingerprint(trace: Trace) -> object:
    plan, ends = trace.capture.plan, list(map(slot_of, (*trace.results, *trace.after)))
    constants = [data.tobytes() for data in plan.constants.values()]
    return repr(plan.dispatches), constants, list(map(id, trace.state)), ends
