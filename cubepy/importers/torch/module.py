"""The module that `load_torch` gives."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

import numpy as np
import torch

from cubepy.dsl.types import F32, I64, ScalarType
from cubepy.errors import ExportError, ShapeError, TorchError, UnsupportedTorchError
from cubepy.importers.torch import hidden_state, inputs, weights
from cubepy.importers.torch.dtypes import Place
from cubepy.importers.torch.exported import Given, Trace, Weight
from cubepy.importers.torch.graph import Constant
from cubepy.importers.torch.inputs import Inputs
from cubepy.importers.torch.modes import Modes
from cubepy.importers.torch.ops.control import without_gradient
from cubepy.importers.torch.overlaps import overlapping
from cubepy.importers.torch.running import run
from cubepy.importers.torch.traces import Traces
from cubepy.importers.torch.tracing import Tracer
from cubepy.importers.torch.translation import UserOps
from cubepy.importers.torch.weights import CHANGE_FIRST, SEPARATE
from cubepy.nn.conversion import InputConverter
from cubepy.nn.inference import result_names
from cubepy.nn.module import Module, Parameter
from cubepy.runtime.device import Device, current_device
from cubepy.runtime.device import device as find_device
from cubepy.runtime.sizes.dims import Dim
from cubepy.tensors import Tensor, trees
from cubepy.tensors.autodiff.backward import no_grad
from cubepy.tensors.ops import overflow


class TorchModule(weights.Container):
    """Call it as PyTorch's module is called, with tensors or arrays. Its weights have PyTorch's names."""

    _rounds_inputs = True
    _guarded = (*Module._guarded, "_ops", "_traces")
    _settings: frozenset[str] = frozenset()  # the names of the original's attributes

    def __init__(
        self, stored: Iterable[weights.Stored], ops: UserOps, device: Device | str | None, module: Any = None
    ) -> None:
        stored = list(stored)
        tracer = None if module is None else Tracer(module, ops)
        self._ops, self._traces = tuple(ops.values()), Traces(tracer)
        self._device = None if device is None else find_device(device)
        self._inputs: Inputs | None = None
        self._only_mode: bool | None = None
        self.input_names: tuple[str, ...] = tracer.positional if tracer else ()
        self.output_names: tuple[str, ...] = ()
        if module is not None:
            weights.mirror(self, module)
        self._dtypes = weights.attach(self, stored, Place(find_device(device)))
        self._parts = [name for name, _ in (self if module is None else module).named_modules()]
        self._shapes = {name: weights.find(self, name).shape for name in self._dtypes}
        learned = (name for name in self._dtypes if isinstance(weights.find(self, name), Parameter))
        floats = [name for name in (*learned, *self._dtypes) if self._dtypes[name].is_float]
        self._float = self._dtypes[floats[0]] if floats else F32  # the model's own
        self._telltales = [name for name in floats if self._dtypes[name] is self._float]
        self._untrainable, self._views = weights.untrainable(stored), {}
        if module is not None:
            held = hidden_state.attributes(module).items()
            tensors = ((name, x) for name, own in held for x in own if isinstance(x, torch.Tensor))
            self._views = {name: other for (name, _), (other, _) in overlapping(tensors)}
            own = {*dir(module), *module._parameters, *module._buffers} - {*dir(torch.nn.Module), *dir(self)}
            self._settings = frozenset(name for name in own if not name.startswith("_"))

    def train(self, mode: bool = True) -> Self:
        """As the model's own `train` or `eval` does, which may leave a part of it in the other mode."""
        super().train(mode)
        if (tracer := self._traces.tracer) is not None:
            for name, own in zip(self._parts, tracer.modes_after(bool(mode)), strict=True):
                if own != mode:
                    (weights.find(self, name) if name else self).training = own
        return self

    def _is_in_graph(self, name: str) -> bool:
        return name in self._settings

    def _keep(self, trace: Trace, mode: bool | None) -> None:
        """Makes it an exported program, which cannot be traced again."""
        self._traces, self._only_mode = Traces(None, trace), mode
        self.train(bool(mode))
        self._describe(Inputs(trace.arguments, trace.dtypes, trace.shapes), trace)

    def _declare(self, args: Sequence[Any], kwargs: Mapping[str, Any], dynamic_shapes: Any) -> None:
        """Fixes its inputs, and traces it now, so that what is unsupported is refused now."""
        assert self._traces.tracer is not None
        arguments, leaves = inputs.flattened(self._traces.tracer.named(args, kwargs))
        dtypes, shapes = [inputs.dtype_for(x, self._float) for x in leaves], [tuple(x.shape) for x in leaves]
        declared = Inputs(arguments, dtypes, inputs.declared_shapes(arguments, shapes, dynamic_shapes))
        declared.require_shapes(shapes, inputs.leaf_names(arguments))
        self._describe(declared, self._traces.holding_for(self._modes(), self._tracked, declared, shapes))

    def _describe(self, declared: Inputs, trace: Trace) -> None:
        """As an ONNX model describes itself. Shapes and dtypes are None for what is no tensor."""
        self._inputs, self.input_names = declared, tuple(declared.arguments)
        shapes = (tuple(own.name if isinstance(own, Dim) else own for own in shape) for shape in declared.shapes)
        leaves = dict(
            zip(inputs.leaf_names(declared.arguments), zip(shapes, declared.dtypes, strict=True), strict=True)
        )
        self.input_shapes = tuple(leaves.get(name, (None, None))[0] for name in self.input_names)
        self.input_dtypes = tuple(leaves.get(name, (None, None))[1] for name in self.input_names)
        count = len(trace.result_shapes)
        try:
            names = result_names(trace.results, count)
        except ExportError:  # it returns more than tensors
            names = result_names(None, count)
        self.output_names = names
        self.output_shapes, self.output_dtypes = tuple(trace.result_shapes), tuple(trace.result_dtypes)

    def _row_dim(self) -> Dim | None:
        """That of axis 0, whose bounds `nn.Serving` keeps to."""
        dims = self._inputs.dims() if self._inputs else {}
        return next((dim for (_, axis), dim in dims.items() if axis == 0), None)

    def _modes(self) -> Modes:
        parts = [self]
        for name in self._parts[1:]:
            parts.append(weights.find(self, name))
            if not isinstance(parts[-1], weights.Weights):
                raise TorchError(f"`{name}` was replaced, and the model's graph was not. {CHANGE_FIRST}")
        if self._traces.tracer is not None:
            return tuple(part.training for part in parts)
        if self._only_mode is not None and self.training != self._only_mode:
            own, other = ("train", "eval") if self._only_mode else ("eval", "train")
            raise TorchError(
                f"this program was exported in {own} mode, and cannot run in {other} mode. Export the module after "
                f".{other}(), or pass the module itself to load_torch, which then has both modes."
            )
        return ()

    def _tracked(self, given: Sequence[Tensor] = ()) -> frozenset[int | str]:
        assert self._traces.tracer is not None
        own = ((name, weights.find(self, name)) for name in self._traces.tracer.parameters)
        named: list[tuple[int | str, Any]] = [*enumerate(given), *own]
        return frozenset(key for key, x in named if getattr(x, "requires_grad", False))

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        if (declared := self._inputs) is not None:
            given, leaves = declared.leaves(args, kwargs)
        else:
            assert self._traces.tracer is not None
            arguments, leaves = inputs.flattened(given := self._traces.tracer.named(args, kwargs))
            declared = Inputs(arguments, [inputs.dtype_for(x, self._float) for x in leaves], ())
        place, names = self._place(leaves), inputs.leaf_names(declared.arguments)
        tensors = [inputs.accepted(*each, place) for each in zip(leaves, declared.dtypes, names, strict=True)]
        shapes = [x.shape for x in tensors]
        if declared is self._inputs:
            declared.require_shapes(shapes, names)
        trace = self._traces.holding_for(self._modes(), lambda: self._tracked(tensors), declared, shapes)
        for name in (each.name for each in trace.written if isinstance(each, Weight) and each.name in self._views):
            raise UnsupportedTorchError(
                f"the model writes `{name}`, which shares memory with `{self._views[name]}`. {SEPARATE}"
            )
        outputs = run(trace.program, [self._value(source, tensors, place) for source in trace.sources], place)
        outputs = [x.copy() if isinstance(x, Tensor) else x for x in outputs]  # handles of their own
        for target, value in zip(trace.written, outputs, strict=False):
            if isinstance(target, Given):
                _write(leaves[target.number], value)
            else:
                _write(weights.find(self, target.name), value.detach())
        pairs = zip(outputs[len(trace.written) :], trace.result_dtypes, strict=True)
        result = trees.unflatten(trace.results, (x.astype(place.held(I64)) if own is I64 else x for x, own in pairs))
        if trace.changed:
            result, changed = result
            for name in trace.changed:
                _refill(given[name], changed[name])
        return result

    def _value(self, source: Any, tensors: Sequence[Tensor], place: Place) -> Any:
        if isinstance(source, Given):
            return tensors[source.number]
        if not isinstance(source, Weight):
            return place.tensor(source) if isinstance(source, Constant) else source
        weight, declared = weights.find(self, source.name), self._dtypes[source.name]
        if getattr(weight, "shape", None) != self._shapes[source.name]:
            raise ShapeError(
                f"the model's graph needs `{source.name}` of shape {self._shapes[source.name]}. {CHANGE_FIRST}"
            )
        if source.name in self._untrainable:
            weight = without_gradient(weight, self._untrainable[source.name])
        return weight if declared is F32 and weight.dtype is place.half else place.converted(weight, declared)

    def _place(self, given: Sequence[Any]) -> Place:
        """It follows the weights, which `to` and mixed precision change without telling the module."""
        own = [weights.find(self, name) for name in self._telltales[:1] or list(self._dtypes)[:1]]
        devices = (each.device for each in (*own, *given) if isinstance(each, Tensor))
        device = next(devices, None) or self._device or current_device()
        dtype: ScalarType = own[0].dtype if self._telltales else F32
        if self._float is F32 and dtype.is_half:
            return Place(device, half=dtype)
        return Place(device, self._float, dtype)

    def _never_halved(self) -> list[Tensor]:
        """Buffers, such as masks and frequencies, which may not survive it."""
        return [x for name, x in self.named_buffers() if self._dtypes.get(name) is F32]

    def _input_converter(self) -> InputConverter:
        place, declared, otherwise = self._place(()), self._inputs, super()._input_converter()
        names = {key: name for position, name in enumerate(self.input_names) for key in (position, name)}
        dtypes = dict(zip(inputs.leaf_names(declared.arguments), declared.dtypes, strict=True)) if declared else {}

        def convert(key: int | str, data: Any) -> Tensor:
            name = names.get(key, str(key))
            if declared is None:
                return inputs.accepted(data, inputs.dtype_for(data, self._float), name, place)
            return inputs.accepted(data, dtypes[name], name, place) if name in dtypes else otherwise(key, data)

        return convert

    def extra_repr(self) -> str:
        return ", ".join(self.input_names)


def _write(target: Any, value: Tensor) -> None:
    if isinstance(target, torch.Tensor):
        target.detach().copy_(torch.from_numpy(value.numpy()))
    elif isinstance(target, np.ndarray):
        target[...] = value.numpy()
    elif isinstance(target, Tensor):
        _assign(target, value)


def _assign(target: Tensor, value: Tensor) -> None:
    if value.dtype is I64 and target.dtype is not I64:
        value = overflow.narrowed(value, target.dtype, f"a number that the model stores does not fit in {target.dtype}")
    if isinstance(target, Parameter):
        with no_grad():
            target[...] = value
    else:
        target._assign(overflow.converted(value, target.dtype))


def _refill(given: Any, changed: Any) -> None:
    """Does to the caller's object, such as a cache, what the model did to its copy."""
    if isinstance(given, list):
        given[:] = changed
    elif isinstance(given, dict):
        given.clear()
        given.update(changed)
    elif isinstance(given, tuple):
        for pair in zip(given, changed, strict=True):
            if isinstance(pair[0], list | dict | tuple) or type(pair[0]) in trees.HOLDERS:
                _refill(*pair)
    else:
        vars(given).update(vars(changed))
