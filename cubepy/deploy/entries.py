"""Checks what `export` is given for each of a bundle's functions."""

from __future__ import annotations

import numbers
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from cubepy.errors import ArgumentError, DTypeError
from cubepy.nn.foreign import imported_together
from cubepy.nn.inference import Inference
from cubepy.nn.module import Module
from cubepy.runtime.sizes.dims import Dim
from cubepy.tensors.jit.dynamic_shapes import DynamicShapes, Pattern

Shapes = list[Pattern]


class Function(NamedTuple):
    name: str
    inference: Inference
    batches: list[Shapes]  # the shapes of the inputs for each plan, the example's first
    dims: tuple[Dim, ...]
    sizes: tuple[int, ...]  # that they have in the example
    input_names: tuple[str, ...]
    given_output_names: tuple[str, ...] | None


def functions_of(model: Any, example_inputs: Any, **options: Any) -> list[Function]:
    """With a dict of functions, the examples and each option are dicts by the same names."""
    if not isinstance(model, Mapping) or isinstance(model, Module):
        return [_function("", model, example_inputs, **options)]
    for name in model:
        require_text("an entry's name", name)
    if not model or "" in model:
        raise ArgumentError("a dict of functions needs at least one, and each needs a name")
    by_entry: dict[str, Any] = {option: {} if given is None else given for option, given in options.items()}
    for option, given in {"example_inputs": example_inputs, **by_entry}.items():
        if not isinstance(given, Mapping):
            raise DTypeError(
                f"with a dict of functions, {option} is a dict by the same names, as in {{{next(iter(model))!r}: ...}}"
            )
        if unknown := [name for name in given if name not in model]:
            raise ArgumentError(f"{option} has {unknown[0]!r}, and the entries are {', '.join(model)}")
    if missing := [name for name in model if name not in example_inputs]:
        raise ArgumentError(f"example_inputs lacks {missing[0]!r}. Give () for an entry that has no inputs.")
    return [
        _function(name, each, example_inputs[name], **{option: given.get(name) for option, given in by_entry.items()})
        for name, each in imported_together(model).items()
    ]


def _function(
    name: str,
    model: Any,
    example_inputs: Any,
    batch_sizes: Iterable[int] | None,
    dynamic_shapes: Any,
    input_names: Sequence[str] | None,
    output_names: Sequence[str] | None,
) -> Function:
    given_names = _as_names("input", input_names), _as_names("output", output_names)
    inference = Inference(model, example_inputs)
    axes = DynamicShapes(inference.model, {} if dynamic_shapes is None else dynamic_shapes)
    patterns, dims, sizes = axes.bind(inference.call_tree, tuple(x.shape for x in inference.example))
    by_input = dict(zip(inference.input_names, patterns, strict=True))
    if input_names is None:  # which follow the example's own order
        inference.order_as_declared()
    batches = _batches([by_input[name] for name in inference.input_names], () if batch_sizes is None else batch_sizes)
    inputs = port_names("input", given_names[0], inference.input_names)
    return Function(name, inference, list(batches.values()), dims, sizes, inputs, given_names[1])


def _listed(given: Any) -> list[Any] | None:
    try:
        return None if isinstance(given, bytes) else list(given)
    except TypeError:
        return None


def _batches(shapes: Shapes, batch_sizes: Iterable[int]) -> dict[int | Dim, Shapes]:
    """The shapes for each batch size, the example's first. An input is batched if its axis 0 is the first input's."""
    sizes = _listed(batch_sizes)
    if sizes is None or not all(isinstance(size, numbers.Integral) and 0 < int(size) < 1 << 31 for size in sizes):
        raise ArgumentError(f"batch_sizes is a list of positive integers, not {batch_sizes!r}")
    if not (shapes and shapes[0]):
        if sizes:
            raise ArgumentError("batch_sizes are sizes of the first input's axis 0, and there is no such axis")
        return {1: shapes}
    own = shapes[0][0]
    if sizes and isinstance(own, Dim):
        raise ArgumentError(f"axis 0 is the dim `{own.name}`, which covers every batch size. Leave batch_sizes out.")
    return {
        size: [(size, *shape[1:]) if shape[:1] == (own,) else shape for shape in shapes]
        for size in (own, *map(int, sizes))
    }


def require_text(what: str, text: object) -> None:
    if not isinstance(text, str):
        raise DTypeError(f"{what} must be a string, not a {type(text).__name__}")
    if "\0" in text or text.encode(errors="replace").decode() != text:
        raise ArgumentError(f"{what} cannot hold a NUL or a lone surrogate")


def _as_names(what: str, given: Sequence[str] | None) -> tuple[str, ...] | None:
    if given is None:
        return None
    names = [given] if isinstance(given, str) else _listed(given)
    if names is None or (isinstance(given, set | frozenset) and len(names) > 1):  # which has no order
        raise DTypeError(f"{what}_names is a list of strings, not a {type(given).__name__}")
    return tuple(names)


def port_names(what: str, given: tuple[str, ...] | None, default: tuple[str, ...]) -> tuple[str, ...]:
    names = default if given is None else given
    for name in names:
        require_text(f"an {what}'s name", name)
    if not len(set(names) - {""}) == len(names) == len(default):
        raise ArgumentError(f"the model has {len(default)} {what}s, which need distinct names, not {list(names)}")
    return names
