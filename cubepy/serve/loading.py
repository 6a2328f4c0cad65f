"""A bundle, an ONNX file or a PyTorch program, loaded, warmed up and described."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from cubepy.deploy.bundle import load
from cubepy.errors import ArgumentError, BoundsError, KernelAssertionError, ShapeError
from cubepy.importers.onnx import load_onnx
from cubepy.importers.torch import load_torch
from cubepy.nn.serving.serving import Serving
from cubepy.runtime.device import Device
from cubepy.serve.signature import ANY_SIZE, DATATYPES, Signature, TensorSpec, datatype_of

_IMPORTERS: dict[str, tuple[Any, str]] = {".onnx": (load_onnx, "onnx_onnxv1"), ".pt2": (load_torch, "pytorch_export")}


def _spec(name: str, shape: Iterable[int | str | None] | None, dtype: Any) -> TensorSpec:
    sizes = None if shape is None else tuple(size if isinstance(size, int) else ANY_SIZE for size in shape)
    return TensorSpec(name, datatype_of(dtype), sizes)


def _read(path: Path, device: Device) -> tuple[Any, Signature]:
    if path.suffix.lower() not in _IMPORTERS:
        bundle = load(path, device)
        inputs, outputs = (tuple(_spec(*spec) for spec in specs) for specs in (bundle.inputs, bundle.outputs))
        return bundle, Signature("cubepy_bundle", inputs, outputs)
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
        for name, _, shape in specs:
            if shape is not None and not (shape and shape[0] in allowed):
                raise ShapeError(
                    f"{path} cannot be served in batches: axis 0 of each input and output must be the rows, "
                    f"{'of any number' if rows == ANY_SIZE else f'here {rows}'}, but `{name}` has shape {list(shape)}"
                )
    return None if rows == ANY_SIZE else rows


def _with_any_rows(specs: Iterable[TensorSpec]) -> tuple[TensorSpec, ...]:
    return tuple(spec._replace(shape=spec.shape and (ANY_SIZE, *spec.shape[1:])) for spec in specs)


def _warm_up(serving: Serving, inputs: Iterable[TensorSpec]) -> None:
    """Only if the shapes are known."""
    example = []
    for spec in inputs:
        if spec.shape is None or ANY_SIZE in spec.shape[1:]:
            return
        example.append(np.zeros((1, *spec.shape[1:]), DATATYPES[spec.datatype]))
    with contextlib.suppress(BoundsError, KernelAssertionError):  # a model may refuse zeros
        serving.warm_up(*example)


def serve_file(path: Path, devices: list[Device], batch_size: int | None, **options: Any) -> tuple[Serving, Signature]:
    model, signature = _read(path, devices[0])
    if (rows := _fixed_rows(path, signature)) is not None and not hasattr(model, "batch_sizes"):
        if batch_size is not None and batch_size < rows:
            raise ArgumentError(f"{path} takes batches of exactly {rows} rows, not of {batch_size}")
        batch_size, options["pad_to"] = rows, [rows]
    serving = Serving(model, batch_size, devices=devices, **options)
    try:
        _warm_up(serving, signature.inputs)
    except BaseException:
        serving.close()
        raise
    return serving, Signature(signature.platform, _with_any_rows(signature.inputs), _with_any_rows(signature.outputs))
