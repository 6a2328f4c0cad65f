"""The module that `load_onnx` gives."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx

from cubepy.dsl.types import F32, F64, ScalarType, convert, widened
from cubepy.errors import DTypeError
from cubepy.importers.onnx import halves, integers, weights
from cubepy.importers.onnx.files import read_tensor
from cubepy.importers.onnx.graph import Graph, Op, Program
from cubepy.importers.onnx.inputs import Dimensions, Input, dimensions, innermost, named_axes
from cubepy.importers.onnx.narrow_codes import limit_quantizers
from cubepy.importers.onnx.packed_tables import packed_tables
from cubepy.importers.onnx.patterns import replace_patterns
from cubepy.importers.onnx.running import run_program
from cubepy.importers.onnx.shape_dependence import find_shape_dependence
from cubepy.importers.onnx.translation import Translator, as_text, true_inputs
from cubepy.importers.onnx.values import CODES, DTYPES, HOST_DTYPES, Place, Value, Wide
from cubepy.nn.conversion import InputConverter
from cubepy.nn.module import Module, Parameter
from cubepy.runtime.device import Device, current_device
from cubepy.runtime.device import device as find_device
from cubepy.runtime.sizes.dims import Dim
from cubepy.tensors import Tensor


def _user_ops(ops: Any) -> dict[str, Op]:
    if not isinstance(ops, Mapping) or not all(isinstance(name, str) and callable(ops[name]) for name in ops):
        raise DTypeError(f'ops maps names to functions, as in {{"com.acme.Softcap": softcap}}, and is not {ops!r}')
    return {name: Op.of_user(function) for name, function in ops.items()}


def _check_declared(translator: Translator, declared: onnx.TypeProto, is_input: bool) -> None:
    kind = innermost(declared).WhichOneof("value")
    if kind not in ("tensor_type", None):
        translator.unsupported[f"the type {kind.removesuffix('_type').replace('_', ' ')}"] += 1
    elif (code := innermost(declared).tensor_type.elem_type) or is_input:
        translator.check_type(code)


def _described(
    declared: Sequence[onnx.ValueInfoProto],
) -> tuple[tuple[str, ...], tuple[Dimensions | None, ...], tuple[ScalarType | None, ...]]:
    """Names, shapes and dtypes. The last two are None where they are not declared, or the value is no tensor."""
    dtypes = tuple(DTYPES.get(each.type.tensor_type.elem_type) for each in declared)
    names = tuple(as_text(each.name) for each in declared)
    return names, tuple(dimensions(each.type) for each in declared), dtypes


def _computed_with(graph: Graph) -> set[int]:
    """The values that something reads other than a cast to float. A double that is not among them needs no f64."""
    readers = (node for node in graph.all_nodes() if (node.op.name, node.attributes.get("to")) != ("Cast", CODES[F32]))
    return set(graph.outputs).union(*(node.reads() for node in readers))


def _as_result(value: Value) -> Value:
    """A handle of its own, which the caller may write."""
    return [_as_result(item) for item in value] if isinstance(value, list) else None if value is None else value.copy()


class OnnxModule(Module):
    """Call it with its inputs in order or by name. It gives a tensor, or a tuple if the model has several outputs.

    Its weights have the initializers' names. It runs as the file says, in train mode and in eval mode alike.
    """

    _rounds_inputs = True

    _guarded = ("_ops",)

    def __init__(
        self,
        model: onnx.ModelProto,
        path: Path | None,
        ops: Mapping[str, Callable[..., Any]],
        device: Device | str | None,
    ) -> None:
        read = functools.partial(read_tensor, model=path)
        translator = Translator(read, _user_ops(ops), model.functions)
        graph, declared = translator.model(model), true_inputs(model.graph)
        uses = weights.find_uses(graph)
        stored = {slot: each for slot, each in translator.stored.items() if slot in graph.captures}
        codes = {slot: weights.element_type(each, uses[slot]) for slot, each in stored.items()}
        in_file = {slot: weights.type_in_file(each) for slot, each in stored.items()}
        for code in (*codes.values(), *limit_quantizers(graph, in_file)):
            translator.check_type(code)
        for each in (*declared, *model.graph.output):
            _check_declared(translator, each.type, is_input=each in declared)
        translator.require_support()
        for slot, each in packed_tables(graph, stored, uses, read):
            stored[slot], codes[slot] = each, onnx.TensorProto.UINT8

        self._ops = tuple(ops.values())
        shape_values, place = find_shape_dependence(graph), Place(find_device(device))
        self.input_names, self.input_shapes, self.input_dtypes = _described(declared)
        self.output_names, self.output_shapes, self.output_dtypes = _described(model.graph.output)
        self._program = Program(graph, {})
        self._weights: dict[int, tuple[weights.Path, ScalarType]] = {}  # by slot, with the dtype in the file
        self._device = None if device is None else place.device
        computed_with = _computed_with(graph)
        for slot, each in stored.items():
            dtype = DTYPES[codes[slot]]
            values = read(each.data).astype(HOST_DTYPES[dtype], copy=False)
            if dtype is F64 and slot not in computed_with:
                dtype, values = F32, convert(values, F32)
            weight = None if slot in shape_values.known else weights.as_weight(each, values, uses[slot], place)
            if weight is None:
                self._program.constants[slot] = values
            else:
                self._weights[slot] = weights.attach(self, each, weight), dtype
        replace_patterns(graph, self._program.constants)

        own, multiplied = self._own(), halves.mark_rounded(graph)
        angles = halves.find_angles(graph, (slot for slot in own if weights.is_matrix(own[slot])))
        buffers = {slot for slot in own if not isinstance(own[slot], Parameter)}  # such as masks, which may not fit
        floats = {slot for slot in own if self._weights[slot][1] is F32}
        self._halved, self._unrounded = floats - angles - buffers, angles | (buffers & multiplied)
        cast = {slot for slot in graph.inputs if all(op == "Cast" for op, _ in uses[slot])}
        self._inputs = tuple(
            Input.of(
                as_text(each.name),
                each.type,
                decides_shape=slot in shape_values.inputs,
                is_multiplied=slot in multiplied,
                is_computed_with=slot in computed_with,
                stays_wide=slot in angles | shape_values.inputs | cast,
            )
            for each, slot in zip(declared, graph.inputs, strict=True)
        )
        given = [(slot, each.dtype) for slot, each in zip(graph.inputs, self._inputs, strict=True)]
        integers.mark_32_bit(graph, [*given, *((slot, DTYPES[code]) for slot, code in codes.items())])

    def forward(self, /, *inputs: Any, **named: Any) -> Any:
        given = dict(zip(self.input_names, inputs, strict=False))
        if len(inputs) > len(given) or any(name in given or name not in self.input_names for name in named):
            found = f"{len(inputs)} by position" + "".join(f" and `{name}`" for name in named)
            raise DTypeError(f"this model's inputs are {', '.join(self.input_names) or 'none'}, and it got {found}")
        given |= named
        own = self._own()
        place = self._place(own, given)
        for slot, weight in own.items():
            declared = self._weights[slot][1]
            if place.half and declared is F32 and slot not in self._unrounded:
                own[slot] = weight if weight.dtype is place.half else Wide(weight.astype(F32), place.half)
            elif weight.dtype is not (dtype := place.held(declared)):
                own[slot] = weight.astype(dtype)
        accepted = [each.accepted(given.get(each.name), place) for each in self._inputs]
        results = [_as_result(place.tensor(each)) for each in run_program(self._program, own, accepted, place)]
        return results[0] if len(results) == 1 else tuple(results)

    def dynamic_shapes(self, /, **bounds: int | tuple[int, int] | Dim) -> dict[str, dict[int, Dim]]:
        """What `cb.jit` and export take as `dynamic_shapes`, from bounds for the axes that the file names.

        Each is the largest size, a pair of the smallest and the largest, or a `cb.Dim`. Other axes stay fixed.
        """
        return named_axes(self._inputs, bounds)

    def _own(self) -> dict[int, Any]:
        return {slot: functools.reduce(getattr, path, self) for slot, (path, _) in self._weights.items()}

    def _never_halved(self) -> list[Tensor]:
        return [x for slot, x in self._own().items() if self._weights[slot][1] is F32 and slot not in self._halved]

    def _input_converter(self) -> InputConverter:
        place, otherwise = self._place(self._own(), {}), super()._input_converter()
        inputs = {key: each for position, each in enumerate(self._inputs) for key in (position, each.name)}

        def convert(key: int | str, data: Any) -> Tensor:
            value = inputs[key].accepted(data, place) if key in inputs else otherwise(key, data)
            return value.tensor if isinstance(value, Wide) else value

        return convert

    def _place(self, own: Mapping[int, Tensor], given: Mapping[str, Any]) -> Place:
        """It follows the weights, which `to` and mixed precision change without telling the module."""
        devices = (each.device for each in (*own.values(), *given.values()) if isinstance(each, Tensor))
        dtype = next((weight.dtype for slot, weight in own.items() if slot in self._halved), F32)
        device = next(devices, None) or self._device or current_device()
        return Place(device, widened(dtype), dtype if dtype.is_half else None)

    def extra_repr(self) -> str:
        return f"{', '.join(self.input_names)} -> {', '.join(self.output_names)}"
