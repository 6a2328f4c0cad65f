"""Finds a model's inputs and their dims, from a bundle, a `cb.jit` function or `dynamic_shapes=`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from cubepy.errors import ArgumentError, DTypeError, ShapeError
from cubepy.nn.serving.axes import Axes
from cubepy.nn.serving.stateless import require_stateless
from cubepy.nn.training.model import Model
from cubepy.runtime.sizes.dims import Dim
from cubepy.tensors.jit.dynamic_shapes import DynamicShapes, parameter_names
from cubepy.tensors.jit.jitted import Jitted


def is_bundle(model: Any) -> bool:
    """Bundles belong to a later layer."""
    return hasattr(model, "_on_device")


def axes_of(model: Any, dynamic_shapes: Any, padding: Mapping[str, Any] | None) -> Axes:
    if isinstance(model, Model):
        model = model.module
    if isinstance(model, type) or not callable(model):
        found = f"the class {model.__name__}" if isinstance(model, type) else f"a {type(model).__name__}"
        raise DTypeError(f"Serving takes a compiled model, a module, a loaded bundle or a function, not {found}")
    if is_bundle(model):
        if dynamic_shapes is not None:
            raise ArgumentError("a bundle has the dims that it was exported with, so leave out `dynamic_shapes=`")
        return _axes_of_bundle(model, padding)
    if isinstance(model, Jitted):
        if dynamic_shapes is None and model._shapes is not None:
            dynamic_shapes = model._shapes._given
        model = model._function
    by_position = [name for name in parameter_names(model)[0] if not name.startswith("*")]
    return Axes(by_position, _by_name(model, by_position, dynamic_shapes), padding)


def batch_sizes_of(model: Any) -> Sequence[int] | None:
    """The numbers of rows that a bundle or an imported model takes, if not any."""
    model = model.module if isinstance(model, Model) else model._function if isinstance(model, Jitted) else model
    if is_bundle(model):
        sizes: Sequence[int] = model.batch_sizes
        return sizes
    rows = {shape[0] for shape in getattr(model, "input_shapes", ()) if shape}
    if len(rows) == 1 and type(size := rows.pop()) is int and size > 0:
        return [size]
    dim = model._row_dim() if hasattr(model, "_row_dim") else None
    return None if dim is None else dim.sizes


def _axes_of_bundle(bundle: Any, padding: Mapping[str, Any] | None) -> Axes:
    require_stateless(bundle)
    dims = {
        spec.name: {axis: bundle.dims[size] for axis, size in enumerate(spec.shape) if isinstance(size, str)}
        for spec in bundle.inputs
    }
    axes = Axes(list(dims), dims, padding)
    for spec in (*bundle.inputs, *bundle.outputs):
        if axes.rows and spec.shape[:1] != (axes.rows.name,):
            raise ShapeError(f"axis 0 of each input and output must be the rows, `{axes.rows.name}`, unlike in {spec}")
    return axes


def _by_name(model: Any, names: Sequence[str], dynamic_shapes: Any) -> dict[str, dict[int, Dim]]:
    """From any of the forms that `cb.jit` takes for arrays."""
    if dynamic_shapes is None:
        return {}
    DynamicShapes(model, dynamic_shapes)  # which checks it
    if not isinstance(dynamic_shapes, Mapping):
        if len(dynamic_shapes) > len(names):
            raise ArgumentError(f"dynamic_shapes has {len(dynamic_shapes)} entries, for {len(names)} named inputs")
        dynamic_shapes = dict(zip(names, dynamic_shapes, strict=False))
    found: dict[str, dict[int, Dim]] = {}
    for name, axes in dynamic_shapes.items():
        if hasattr(model, "input_shapes") and name not in names:
            raise ArgumentError(f"dynamic_shapes names {name!r}, and the inputs are {', '.join(names)}")
        by_axis = dict(enumerate(axes)) if isinstance(axes, list | tuple) else {} if axes is None else axes
        if not isinstance(by_axis, Mapping) or not all(
            type(k) is int and isinstance(by_axis[k], Dim | None) for k in by_axis
        ):
            raise DTypeError(f"`{name}` is one array, so dynamic_shapes gives its dims by axis, not as {axes!r}")
        found[name] = {axis: dim for axis, dim in by_axis.items() if dim is not None}
    return found
