"""A bundle, an ONNX file or a PyTorch program, loaded, warmed up and described."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from cubepy.deploy.bundle import Bundle, load
from cubepy.errors import ArgumentError, BoundsError, KernelAssertionError, ShapeError
from cubepy.importers.onnx import load_onnx
from cubepy.importers.torch import load_torch
from cubepy.nn.serving.axes import doubling, padding_as
from cubepy.nn.serving.serving import Serving
from cubepy.nn.serving.stateless import require_stateless
from cubepy.runtime.device import Device
from cubepy.runtime.sizes.dims import Dim
from cubepy.serve.signature import ANY_SIZE, DATATYPES, Signature, TensorSpec, datatype_of

_IMPORTERS: dict[str, tuple[Any, str]] = {".onnx": (load_onnx, "onnx_onnxv1"), ".pt2": (load_torch, "pytorch_export")}
_WIDER = {"INT32": "INT64", "UINT32": "UINT64"}  # export narrows these, and tokenizers still give them


def _spec(name: str, shape: Iterable[int | str | None] | None, dtype: Any) -> TensorSpec:
    sizes = None if shape is None else tuple(size if isinstance(size, int) else ANY_SIZE for size in shape)
    return TensorSpec(name, datatype_of(dtype), sizes)


def _entry_of(path: Path, device: Device, entry: str | None) -> Bundle:
    require_stateless(bundle := load(path, device))
    if entry is None and len(bundle.entries) > 1:
        raise ArgumentError(
            f"{path} has several entries: {', '.join(bundle.entries)}. Choose one with --entry, or on Ray pass a "
            "function that loads the bundle and returns one."
        )
    return bundle if entry is None else bundle[entry]


def _read(path: Path, device: Device, entry: str | None) -> tuple[Any, Signature]:
    if path.suffix.lower() not in _IMPORTERS:
        bundle = _entry_of(path, device, entry)
        inputs, outputs = (tuple(_spec(*spec) for spec in specs) for specs in (bundle.inputs, bundle.outputs))
        inputs = tuple(spec._replace(wider=_WIDER.get(spec.datatype)) for spec in inputs)
        return bundle, Signature("cubepy_bundle", inputs, outputs)
    if entry is not None:
        raise ArgumentError(f"only a bundle has entries, and {path} is none")
    importer, platform = _IMPORTERS[path.suffix.lower()]
    module = importer(path, device=device)
    if None in (dtypes := module.input_dtypes + module.output_dtypes):
        name = (module.input_names + module.output_names)[dtypes.index(None)]
        raise ArgumentError(f"{path} does not declare `{name}` as a tensor of some type")
    inputs = tuple(map(_spec, module.input_names, module.input_shapes, module.input_dtypes))
    outputs = tuple(map(_spec, module.output_names, module.output_shapes, module.output_dtypes))
    return module, Signature(platform, inputs, outputs)


def _fixed_rows(path: Path, signature: Signature) -> int | None:
    """The size of axis 0, if the file gives one."""
    if not signature.inputs:
        raise ArgumentError(f"{path} has no inputs")
    rows = next((spec.shape[0] for spec in signature.inputs if spec.shape), ANY_SIZE)
    for specs, allowed in ((signature.inputs, {rows}), (signature.outputs, {rows, ANY_SIZE})):
        for name, _, shape, _ in specs:
            if shape is not None and not (shape and shape[0] in allowed):
                raise ShapeError(
                    f"{path} cannot be served in batches: axis 0 of each input and output must be the rows, "
                    f"{'of any number' if rows == ANY_SIZE else f'here {rows}'}, but `{name}` has shape {list(shape)}"
                )
    return None if rows == ANY_SIZE else rows


def _with_any_rows(specs: Iterable[TensorSpec]) -> tuple[TensorSpec, ...]:
    return tuple(spec._replace(shape=spec.shape and (ANY_SIZE, *spec.shape[1:])) for spec in specs)


def _warm_up(serving: Serving, inputs: Iterable[TensorSpec]) -> None:
    """Only if each axis has a known size, or bounds."""
    example = []
    for spec in inputs:
        if spec.shape is None:
            return
        sizes = {
            axis % len(spec.shape): doubling(dim.sizes)[0]
            for axis, dim in serving._axes.dims.get(spec.name, {}).items()
        }
        if ANY_SIZE in (shape := [sizes.get(axis, size) for axis, size in enumerate(spec.shape[1:], 1)]):
            return
        example.append(np.zeros((1, *shape), DATATYPES[spec.datatype]))
    with contextlib.suppress(BoundsError, KernelAssertionError):  # a model may refuse zeros
        serving.warm_up(*example)


def _require_fit(padding: Any, inputs: Iterable[TensorSpec]) -> None:
    """Now, since otherwise every request would be refused."""
    for spec in inputs:
        if isinstance(padding, Mapping) and spec.name in padding:
            padding_as(spec.name, padding[spec.name], DATATYPES[spec.datatype])


def _named_axes(path: Path, module: Any, dims: Mapping[str, Dim]) -> dict[str, dict[int, Dim]]:
    shapes = {name: shape or () for name, shape in zip(module.input_names, module.input_shapes, strict=True)}
    names = dict.fromkeys(size for shape in shapes.values() for size in shape if isinstance(size, str))
    if unknown := [name for name in dims if name not in names]:
        raise ArgumentError(
            f"no input of {path} has an axis named `{unknown[0]}`. It names {', '.join(names) or 'none'}."
        )
    return {name: {k: dims[size] for k, size in enumerate(shape) if size in dims} for name, shape in shapes.items()}


def serve_file(
    path: Path,
    devices: list[Device],
    batch_size: int | None,
    entry: str | None = None,
    dims: Mapping[str, Dim] | None = None,
    **options: Any,
) -> tuple[Serving, Signature]:
    """`dims` gives bounds to the axes that an imported model names."""
    model, signature = _read(path, devices[0], entry)
    if dims:
        if isinstance(model, Bundle):
            raise ArgumentError(f"{path} has the dims that it was exported with, so leave out --dim")
        options["dynamic_shapes"] = _named_axes(path, model, dims)
    if (rows := _fixed_rows(path, signature)) is not None and not isinstance(model, Bundle):
        if batch_size is not None and batch_size < rows:
            raise ArgumentError(f"{path} takes batches of exactly {rows} rows, not of {batch_size}")
        batch_size, options["pad_to"] = rows, [rows]
    _require_fit(options.get("padding"), signature.inputs)
    serving = Serving(model, batch_size, devices=devices, **options)
    try:
        _warm_up(serving, signature.inputs)
    except BaseException:
        serving.close()
        raise
    return serving, Signature(signature.platform, _with_any_rows(signature.inputs), _with_any_rows(signature.outputs))
