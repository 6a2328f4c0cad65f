"""`rearrange`: a reshape, a permutation and a reshape, spelt as a pattern."""

from __future__ import annotations

import math

from cubepy.errors import ArgumentError
from cubepy.tensors.ops import checks
from cubepy.tensors.ops.patterns import ELLIPSIS, UNIT, Axis, Group, Pattern, Term, parse
from cubepy.tensors.tensor import Tensor


def _named_axes(pattern: Pattern, term: Term) -> dict[str, Axis]:
    named: dict[str, Axis] = {}
    for part in term:
        for axis in part.axes if isinstance(part, Group) else (part,):
            if axis.name in named:
                raise pattern.error(f"rearrange's pattern has `{axis.name}` twice on one side", [axis])
            if axis.name != UNIT:
                named[axis.name] = axis
    return named


def _require_same_axes(pattern: Pattern, left: Term, right: Term, given: dict[str, int]) -> None:
    before, after = _named_axes(pattern, left), _named_axes(pattern, right)
    for name, axis in (before | after).items():
        if name not in before or name not in after:
            raise pattern.error(f"rearrange's pattern has `{name}` on one side only", [axis])
    for part in left:
        if isinstance(part, Group) and before.get(ELLIPSIS) in part.axes:
            raise pattern.error("rearrange cannot split an axis into `...`", [before[ELLIPSIS]])
    for name in given:
        if name not in before:
            raise ArgumentError(f"rearrange got a length for `{name}`, which is not in the pattern {pattern.text!r}")


def _groups(term: Term, spare: int) -> list[tuple[list[str], Axis | Group]]:
    """For each axis of the tensor, the names that make it up, and where they are written."""
    groups: list[tuple[list[str], Axis | Group]] = []
    unnamed = [f"{ELLIPSIS}{k}" for k in range(spare)]
    for part in term:
        axes = part.axes if isinstance(part, Group) else (part,)
        names = [name for a in axes for name in (unnamed if a.name == ELLIPSIS else [a.name]) if name != UNIT]
        is_bare_ellipsis = isinstance(part, Axis) and part.name == ELLIPSIS
        groups += [([name], part) for name in names] if is_bare_ellipsis else [(names, part)]
    return groups


def rearrange(x: Tensor, pattern: str, /, **lengths: int) -> Tensor:
    """Split, reorder and merge axes as in einops: `rearrange(x, "b t (h d) -> b h t d", h=8)`."""
    checks.require_tensor("rearrange", x)
    parsed = parse("rearrange", pattern)
    if len(parsed.inputs) != 1 or parsed.output is None:
        raise parsed.error("rearrange's pattern must be one list of axes, `->`, and another")
    left, right = parsed.inputs[0], parsed.output
    sizes = {name: checks.as_integer(f"the length of `{name}`", size, 0) for name, size in lengths.items()}
    _require_same_axes(parsed, left, right, sizes)
    spare = max(x.ndim - len(left) + 1, 0)
    sources = _groups(left, spare)
    if len(sources) != x.ndim:
        raise parsed.error(f"rearrange got shape {x.shape} for {len(sources)} axes", left)
    for (names, part), length in zip(sources, x.shape, strict=True):
        unknown = [name for name in names if name not in sizes]
        known = math.prod(sizes.get(name, 1) for name in names)
        if len(unknown) > 1 or (unknown and not known and not length):
            raise parsed.error(f"rearrange cannot work out `{unknown[0]}`. Pass its length as {unknown[0]}=.", [part])
        if (not known or length % known) if unknown else length != known:
            wanted = f"a multiple of {known}" if unknown else known
            raise parsed.error(f"this axis of shape {x.shape} has length {length}, which is not {wanted}", [part])
        sizes |= dict.fromkeys(unknown, length // known)
    order, targets = [name for names, _ in sources for name in names], [names for names, _ in _groups(right, spare)]
    split = x.reshape([sizes[name] for name in order])
    moved = split.transpose([order.index(name) for names in targets for name in names])
    return moved.reshape([math.prod(sizes[name] for name in names) for names in targets])
