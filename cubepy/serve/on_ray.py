"""Adapters for Ray Serve and Ray Data. Ray places the replicas and routes the work; each one batches for itself."""

from __future__ import annotations

import contextlib
import ctypes
import os
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from cubepy.errors import ArgumentError, DeviceError, DTypeError
from cubepy.extras import require_extra
from cubepy.serve.limits import Limits
from cubepy.serve.signature import Signature, model_name

if TYPE_CHECKING:
    from cubepy.nn.serving.serving import Serving
    from cubepy.runtime.device import Device

Source = str | os.PathLike[str] | Callable[[], Any]
_BATCHES_PER_REPLICA = 4  # what Ray may send at once; its own default of 5 requests would never fill a batch
# The runtimes whose numbers Ray uses: their libraries, their functions' prefix, and the variables that hide GPUs.
_RUNTIMES = (
    (("libcuda.so.1", "nvcuda.dll"), "cu", ("CUDA_VISIBLE_DEVICES",)),
    (("libamdhip64.so", "/opt/rocm/lib/libamdhip64.so"), "hip", ("HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")),
)


def _checked(model: Source) -> Path | Callable[[], Any]:
    from cubepy.nn.module import Module

    if isinstance(model, str | os.PathLike):
        return Path(model).absolute()
    if isinstance(model, Module) or hasattr(model, "batch_sizes") or not callable(model):
        raise DTypeError(
            f"a {type(model).__name__} cannot travel to another process. Pass the path of a .cube or .onnx file, "
            "or a function without arguments that builds the model there."
        )
    return model


def _pci_address(assigned: str) -> str | None:
    """Of the GPU that CUDA or ROCm knows by that number or UUID, such as "0000:3b:00.0"."""
    for libraries, prefix, variables in _RUNTIMES:
        visible = next((os.environ[name].split(",") for name in variables if name in os.environ), [])
        number = visible.index(assigned) if assigned in visible else int(assigned) if assigned.isdecimal() else -1
        for library in libraries:
            with contextlib.suppress(OSError):
                runtime, address = ctypes.CDLL(library), ctypes.create_string_buffer(32)
                if not (runtime[f"{prefix}Init"](0) or runtime[f"{prefix}DeviceGetPCIBusId"](address, 32, number)):
                    return address.value.decode()
    return None


def _device(name: str | None) -> Device:
    """Ray hides other actors' GPUs only from their vendor's runtime, and Vulkan lists them in another order."""
    from cubepy.runtime.device import adapters_of, device

    ray = sys.modules.get("ray")
    assigned = ray.get_gpu_ids() if ray is not None and ray.is_initialized() else []
    if name is not None or not assigned or sys.platform == "darwin":  # a Mac has one GPU, and no Vulkan
        return device(name)
    if (address := _pci_address(str(assigned[0]))) is not None:
        wanted = tuple(int(part, 16) for part in re.split("[:.]", address))
        for number, adapter in enumerate(adapters_of("vulkan")):
            if adapter.pci_address == wanted:
                return device(f"vulkan:{number}")
        raise DeviceError(
            f"Ray assigned the GPU at PCI address {address}, and Vulkan lists none there. Install its Vulkan driver, "
            "or name a device with `device=`."
        )
    if not str(assigned[0]).isdecimal():
        raise DeviceError(f"Ray assigned the GPU {assigned[0]}, which is not a number. Name one with `device=`.")
    return device(f"vulkan:{assigned[0]}")


def _start(
    model: Path | Callable[[], Any], device: str | None, batch_size: int | None, options: Mapping[str, Any]
) -> tuple[Serving, Signature | None]:
    from cubepy.nn.serving.serving import Serving
    from cubepy.serve.loading import serve_file

    with _device(device) as chosen:
        if isinstance(model, Path):
            return serve_file(model, [chosen], batch_size, **options)
        if not isinstance(built := model(), Serving):
            return Serving(built, batch_size, **options), None
        if options.get("dynamic_shapes") or options.get("padding"):
            raise ArgumentError("the function builds its own Serving, so pass `dynamic_shapes` and `padding` to that")
        return built, None


class _Replica:
    def __init__(self, name: str, *arguments: Any) -> None:
        from cubepy.serve.endpoint import Endpoint

        self._serving, signature = _start(*arguments)
        self._endpoint = signature and Endpoint(name, self._serving, signature, Limits())

    async def __call__(self, *inputs: Any, **named: Any) -> Any:
        from starlette.requests import Request
        from starlette.responses import JSONResponse

        if not (inputs and isinstance(inputs[0], Request)):
            return await self._serving.run_async(*inputs, **named)
        if self._endpoint is None:
            message = "only a .cube or .onnx file names its inputs for HTTP. Call this model through its handle."
            return JSONResponse({"error": message}, 404)
        return await self._endpoint.respond(inputs[0])

    def check_health(self) -> None:
        """Ray replaces a replica that raises here."""
        if (failure := self._serving._device_failure()) is not None:
            raise DeviceError(failure)


def ray_deployment(
    model: Source,
    *,
    name: str | None = None,
    device: str | None = None,
    batch_size: int | None = None,
    batch_timeout_ms: float = 2.0,
    dynamic_shapes: Any = None,
    padding: Mapping[str, Any] | None = None,
    **options: Any,
) -> Any:
    """An application for `ray.serve.run`, whose replicas each hold an `nn.Serving`.

    `model` is the path of a bundle or an ONNX file that every node can read, or a function that builds a model or a
    `Serving`. `options`, such as `num_replicas` and `ray_actor_options`, go to `ray.serve.deployment`.
    """
    from cubepy.nn.arguments import as_count, as_seconds
    from cubepy.nn.serving.serving import DEFAULT_BATCH_SIZE

    source = _checked(model)
    name = model_name(name, source if isinstance(source, Path) else Path("model"))
    as_seconds("batch_timeout_ms", batch_timeout_ms)  # here, since Ray would start a failing replica several times
    rows = DEFAULT_BATCH_SIZE if batch_size is None else as_count("batch_size", batch_size)
    options.setdefault("max_ongoing_requests", _BATCHES_PER_REPLICA * rows)
    require_extra("ray", "ray_deployment", "ray.serve")
    from ray import serve

    deployment: Any = serve.deployment(name=name, **options)(_Replica)
    batching = {"batch_timeout_ms": batch_timeout_ms, "dynamic_shapes": dynamic_shapes, "padding": padding}
    return deployment.bind(name, source, device, batch_size, batching)


def _column_names(role: str, names: str | Sequence[str] | None) -> list[str] | None:
    listed = [names] if isinstance(names, str) else names
    if listed is not None and not (isinstance(listed, list | tuple) and all(isinstance(name, str) for name in listed)):
        raise DTypeError(f"{role} takes a list of column names, not {names!r}")
    return None if listed is None else list(listed)


class RayPredictor:
    """For `Dataset.map_batches`: adds the model's outputs to each batch, as columns.

    `model` is as for `ray_deployment`. `inputs` names the columns that it takes, in order, and `outputs` those that it
    adds. Both default to the names in the model's file. `batch_size` is the most rows that the device gets at once.
    With `padding`, as for `nn.Serving`, the rows of a column may differ in length.
    """

    def __init__(
        self,
        model: Source,
        *,
        inputs: str | Sequence[str] | None = None,
        outputs: str | Sequence[str] | None = None,
        device: str | None = None,
        batch_size: int | None = None,
        dynamic_shapes: Any = None,
        padding: Mapping[str, Any] | None = None,
    ) -> None:
        self._inputs, self._outputs = _column_names("inputs", inputs), _column_names("outputs", outputs)
        batching = {"batch_timeout_ms": 0, "dynamic_shapes": dynamic_shapes, "padding": padding}
        self._serving, signature = _start(_checked(model), device, batch_size, batching)
        if signature is not None:
            self._inputs = self._inputs or [spec.name for spec in signature.inputs]
            self._outputs = self._outputs or [spec.name for spec in signature.outputs]

    def __call__(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        if not isinstance(batch, Mapping):
            raise DTypeError(f'RayPredictor needs batch_format="numpy", and got a {type(batch).__name__}')
        inputs = self._inputs or list(batch)
        if not set(inputs) <= set(batch) or (self._inputs is None and len(inputs) != 1):
            wanted = f"the model takes {', '.join(inputs)}, but " * bool(self._inputs)
            raise ArgumentError(f"{wanted}the columns are {', '.join(batch)}. Choose among them with `inputs=`.")
        columns = {name: _stacked(batch[name]) for name in inputs}
        if not (ragged := [name for name in inputs if _holds_rows(columns[name])]):
            added = self._named(self._serving.run(*map(columns.get, inputs)))
        elif self._serving._axes.has_padding:
            added = self._row_by_row([columns[name] for name in inputs])
        else:
            raise ArgumentError(
                f"the rows of column `{ragged[0]}` differ in shape. Pad them to one, or pass `padding=`."
            )
        if taken := [name for name in added if name in batch]:
            raise ArgumentError(f"there is already a column `{taken[0]}`. Name the new ones with `outputs=`.")
        return {**batch, **added}

    def _row_by_row(self, columns: Sequence[Any]) -> dict[str, Any]:
        """Each row is a request, so that the `Serving` groups them by length."""
        answers: list[dict[str, Any]] = []
        rows, at_once = list(zip(*columns, strict=True)), self._serving._queue.limit
        for start in range(0, len(rows), at_once):
            futures = [
                self._serving.submit(*(np.asarray(_stacked(x))[None] for x in row))
                for row in rows[start : start + at_once]
            ]
            answers += [self._named(future.result()) for future in futures]
        return {name: _stacked(np.fromiter((each[name][0] for each in answers), object)) for name in answers[0]}

    def _named(self, result: Any) -> dict[str, Any]:
        if isinstance(result, dict):
            columns = result
        elif isinstance(result, tuple | list):
            columns = {f"output_{k}": column for k, column in enumerate(result)}
        else:
            columns = {"output": result}
        if self._outputs is None:
            return columns
        if len(set(self._outputs)) != len(columns) or len(self._outputs) != len(columns):
            raise ArgumentError(f"outputs must be {len(columns)} different names, not {self._outputs}")
        return dict(zip(self._outputs, columns.values(), strict=True))


def _holds_rows(column: Any) -> bool:
    """A column of lists, as Parquet and JSON hold vectors, arrives as an array of arrays."""
    is_objects = isinstance(column, np.ndarray) and column.dtype == object and column.ndim and len(column)
    return bool(is_objects) and isinstance(column[0], np.ndarray | np.generic | list)


def _stacked(column: Any) -> Any:
    """As one array, unless its rows differ in shape."""
    if _holds_rows(column):
        with contextlib.suppress(ValueError):
            if not any(map(_holds_rows, rows := list(map(_stacked, column)))):
                return np.stack(rows)
    return column
