"""The module that `load_torch` gives."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from cubepy.dsl.types import F32, I64, ScalarType
from cubepy.errors import DTypeError, ShapeError, TorchError
from cubepy.importers.torch import inputs, weights
from cubepy.importers.torch.dtypes import Place
from cubepy.importers.torch.exported import Given, Trace, Weight
from cubepy.importers.torch.graph import Constant
from cubepy.importers.torch.inputs import Inputs
from cubepy.importers.torch.running import run
from cubepy.importers.torch.tracing import Modes, Tracer
from cubepy.importers.torch.translation import UserOps
from cubepy.kernels.layout import Shape
from cubepy.nn.conversion import InputConverter
from cubepy.nn.module import Parameter
from cubepy.runtime.device import Device, current_device
from cubepy.runtime.device import device as find_device
from cubepy.runtime.sizes.dims import Dim
from cubepy.tensors import Tensor, trees
from cubepy.tensors.autodiff.backward import no_grad
from cubepy.tensors.ops import overflow

_MAX_TRACES = 64


class _Traces:
    """Those made so far, each with its modes. It is no container, so that nothing looks for weights in it."""

    def __init__(self) -> None:
        self.made: list[tuple[Modes, Trace]] = []


class TorchModule(weights.Weights):
    """Call it as PyTorch's module is called, with tensors or arrays. Its weights have PyTorch's names."""

    _rounds_inputs = True
    _guarded = (*getattr(weights.Weights, "_guarded", ()), "_ops")

    def __init__(
        self, stored: Iterable[weights.Stored], ops: UserOps, device: Device | str | None, module: Any = None
    ) -> None:
        self._ops, self._traces = tuple(ops.values()), _Traces()
        self._device = None if device is None else find_device(device)
        self._tracer = None if module is None else Tracer(module, ops)
        self._inputs: Inputs | None = None
        self._only_mode: bool | None = None
        self._parts = [""] if module is None else [name for name, _ in module.named_modules()]
        self.input_names: tuple[str, ...] = self._tracer.positional if self._tracer else ()
        if module is not None:
            weights.mirror(self, module)
        self._dtypes = weights.attach(self, stored, Place(find_device(device)))
        learned = (name for name in self._dtypes if isinstance(weights.find(self, name), Parameter))
        floats = [name for name in (*learned, *self._dtypes) if self._dtypes[name].is_float]
        self._float = self._dtypes[floats[0]] if floats else F32  # the model's own
        self._telltales = [name for name in floats if self._dtypes[name] is self._float]

    def _keep(self, trace: Trace, mode: bool | None) -> None:
        """Makes it an exported program, which cannot be traced again."""
        self._traces.made.append(((), trace))
        self._only_mode = mode
        self.train(bool(mode))
        self._describe(Inputs(trace.arguments, trace.dtypes, trace.shapes), trace)

    def _declare(self, args: Sequence[Any], kwargs: Mapping[str, Any], dynamic_shapes: Any) -> None:
        """Fixes its inputs, and traces it now, so that what is unsupported is refused now."""
        assert self._tracer is not None
        arguments, leaves = inputs.flattened(self._tracer.named(args, kwargs))
        dtypes, shapes = [inputs.dtype_for(x, self._float) for x in leaves], [tuple(x.shape) for x in leaves]
        declared = Inputs(arguments, dtypes, inputs.declared_shapes(arguments, shapes, dynamic_shapes))
        declared.require_shapes(shapes, inputs.leaf_names(arguments))
        self._inputs = declared
        # A trace for a size of 1 would serve no other.
        larger = [
            tuple(_at_least_two(own, size) if isinstance(own, Dim) else size for own, size in zip(*pair, strict=True))
            for pair in zip(declared.shapes, shapes, strict=True)
        ]
        try:
            trace = self._trace(declared, larger)
        except TorchError:
            if larger == shapes:
                raise
            trace = self._trace(declared, shapes)
        self._describe(declared, trace)

    def _describe(self, declared: Inputs, trace: Trace) -> None:
        """As an ONNX model describes itself. Shapes and dtypes are None for what is no tensor."""
        self._inputs, self.input_names = declared, tuple(declared.arguments)
        shapes = (tuple(own.name if isinstance(own, Dim) else own for own in shape) for shape in declared.shapes)
        leaves = dict(
            zip(inputs.leaf_names(declared.arguments), zip(shapes, declared.dtypes, strict=True), strict=True)
        )
        self.input_shapes = tuple(leaves.get(name, (None, None))[0] for name in self.input_names)
        self.input_dtypes = tuple(leaves.get(name, (None, None))[1] for name in self.input_names)
        self.output_shapes, self.output_dtypes = tuple(trace.result_shapes), tuple(trace.result_dtypes)

    def _modes(self) -> Modes:
        if self._tracer is not None:
            return tuple(weights.find(self, name).training for name in self._parts)
        if self._only_mode is not None and self.training != self._only_mode:
            own, other = ("train", "eval") if self._only_mode else ("eval", "train")
            raise TorchError(
                f"this program was exported in {own} mode, and cannot run in {other} mode. Export the module after "
                f".{other}(), or pass the module itself to load_torch, which then has both modes."
            )
        return ()

    def _trace(self, declared: Inputs, shapes: Sequence[Shape]) -> Trace:
        """One that holds for these shapes. It is made now if there is none."""
        modes, ranks = self._modes(), list(map(len, shapes))
        alike = [
            trace
            for own, trace in self._traces.made
            if (own, trace.dtypes, list(map(len, trace.shapes))) == (modes, declared.dtypes, ranks)
            and list(trace.arguments.items()) == list(declared.arguments.items())
        ]
        failed = None
        for trace in alike:
            if (failed := next((guard for guard in trace.guards if not guard.holds(shapes)), None)) is None:
                return trace
        if self._tracer is None:
            assert failed is not None
            names = inputs.leaf_names(declared.arguments)
            found = ", ".join(f"`{name}` has shape {shape}" for name, shape in zip(names, shapes, strict=True))
            raise ShapeError(f"this program was exported for inputs with {failed.in_words(names)}, and {found}")
        dims = _varying(alike, shapes) if self._inputs is None else declared.dims()
        trace = self._tracer.trace(modes, declared.arguments, declared.dtypes, shapes, dims)
        self._traces.made = [*self._traces.made[1 - _MAX_TRACES :], (modes, trace)]
        return trace

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        if (declared := self._inputs) is not None:
            given, leaves = declared.leaves(args, kwargs)
        else:
            assert self._tracer is not None
            arguments, leaves = inputs.flattened(given := self._tracer.named(args, kwargs))
            declared = Inputs(arguments, [inputs.dtype_for(x, self._float) for x in leaves], ())
        place, names = self._place(leaves), inputs.leaf_names(declared.arguments)
        tensors = [inputs.accepted(*each, place) for each in zip(leaves, declared.dtypes, names, strict=True)]
        shapes = [x.shape for x in tensors]
        if declared is self._inputs:
            declared.require_shapes(shapes, names)
        trace = self._trace(declared, shapes)
        targets = [
            leaves[each.number] if isinstance(each, Given) else weights.find(self, each.name) for each in trace.written
        ]
        for each, target in zip(trace.written, targets, strict=True):
            if isinstance(each, Given) and not isinstance(target, Tensor):
                raise DTypeError(f"this model writes its input `{names[each.number]}`. Pass it as a cb.tensor.")

        outputs = run(trace.program, [self._value(source, tensors, place) for source in trace.sources], place)
        outputs = [x.copy() if isinstance(x, Tensor) else x for x in outputs]  # handles of their own
        for each, target, value in zip(trace.written, targets, outputs, strict=False):
            _write(target, value if isinstance(each, Given) else value.detach())
        pairs = zip(outputs[len(targets) :], trace.result_dtypes, strict=True)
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


def _at_least_two(dim: Dim, size: int) -> int:
    return size if size > 1 else next((other for other in dim.sizes[:3] if other > 1), size)


def _varying(earlier: Sequence[Trace], shapes: Sequence[Shape]) -> list[dict[int, Dim]]:
    """The axes that have had another size before."""
    return [
        {
            axis: inputs.any_size(f"{k}.{axis}")
            for axis, size in enumerate(shape)
            if any(trace.shapes[k][axis] != size for trace in earlier)
        }
        for k, shape in enumerate(shapes)
    ]


def _write(target: Tensor, value: Tensor) -> None:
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
