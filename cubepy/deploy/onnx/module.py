"""The module that `load_onnx` gives."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx

from cubepy.deploy.onnx import weights
from cubepy.deploy.onnx.files import read_tensor
from cubepy.deploy.onnx.graph import Program
from cubepy.deploy.onnx.inputs import Dimensions, Input, dimensions, innermost
from cubepy.deploy.onnx.ops.registry import Op
from cubepy.deploy.onnx.patterns import replace_patterns
from cubepy.deploy.onnx.running import run_program
from cubepy.deploy.onnx.steering import find_steering
from cubepy.deploy.onnx.translation import Translator, as_text, true_inputs
from cubepy.deploy.onnx.values import DTYPES, HOST_DTYPES, Place, Value
from cubepy.dsl.types import F32, ScalarType
from cubepy.errors import DTypeError
from cubepy.nn.module import Module, Parameter
from cubepy.runtime.device import Device, current_device
from cubepy.runtime.device import device as find_device
from cubepy.tensors import Tensor


def _user_ops(ops: Any) -> dict[str, Op]:
    if not isinstance(ops, Mapping) or not all(isinstance(name, str) and callable(ops[name]) for name in ops):
        raise DTypeError(f'ops maps names to functions, as in {{"com.acme.Softcap": softcap}}, and is not {ops!r}')
    return {name: Op.of_user(function) for name, function in ops.items()}


def _note_declared(translator: Translator, declared: onnx.TypeProto, is_input: bool) -> None:
    kind = innermost(declared).WhichOneof("value")
    if kind not in ("tensor_type", None):
        translator.unsupported[f"the type {kind.removesuffix('_type').replace('_', ' ')}"] += 1
    elif (code := innermost(declared).tensor_type.elem_type) or is_input:
        translator.note_type(code)


def _described(
    declared: Sequence[onnx.ValueInfoProto],
) -> tuple[tuple[str, ...], tuple[Dimensions | None, ...], tuple[ScalarType | None, ...]]:
    """Names, shapes and dtypes. The last two are None where they are not declared, or the value is no tensor."""
    dtypes = tuple(DTYPES.get(each.type.tensor_type.elem_type) for each in declared)
    names = tuple(as_text(each.name) for each in declared)
    return names, tuple(dimensions(each.type) for each in declared), dtypes


def _as_result(value: Value) -> Value:
    """A handle of its own, which the caller may write."""
    return [_as_result(item) for item in value] if isinstance(value, list) else None if value is None else value.copy()


class OnnxModule(Module):
    """Call it with its inputs in order or by name. It gives a tensor, or a tuple if the model has several outputs.

    Its weights have the initializers' names. It runs as the file says, in train mode and in eval mode alike.
    """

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
        for code in codes.values():
            translator.note_type(code)
        for each in (*declared, *model.graph.output):
            _note_declared(translator, each.type, is_input=each in declared)
        translator.require_support()

        self._ops = tuple(ops.values())
        steering, place = find_steering(graph), Place(find_device(device))
        self.input_names, self.input_shapes, self.input_dtypes = _described(declared)
        self.output_names, self.output_shapes, self.output_dtypes = _described(model.graph.output)
        self._inputs = tuple(
            Input.of(as_text(each.name), each.type, slot in steering.inputs)
            for each, slot in zip(declared, graph.inputs, strict=True)
        )
        self._program = Program(graph, {})
        self._weights: dict[int, tuple[weights.Path, ScalarType]] = {}  # by slot, with the dtype in the file
        self._device = None if device is None else place.device
        for slot, each in stored.items():
            dtype = DTYPES[codes[slot]]
            values = read(each.data).astype(HOST_DTYPES[dtype], copy=False)
            weight = None if slot in steering.known else weights.as_weight(each, values, uses[slot], place)
            if weight is None:
                self._program.constants[slot] = values
            else:
                self._weights[slot] = weights.attach(self, each, weight), dtype
        replace_patterns(graph, self._program.constants)

    def forward(self, /, *inputs: Any, **named: Any) -> Any:
        given = dict(zip(self.input_names, inputs, strict=False))
        if len(inputs) > len(given) or any(name in given or name not in self.input_names for name in named):
            found = f"{len(inputs)} by position" + "".join(f" and `{name}`" for name in named)
            raise DTypeError(f"this model's inputs are {', '.join(self.input_names) or 'none'}, and it got {found}")
        given |= named
        own: dict[int, Any] = {slot: functools.reduce(getattr, path, self) for slot, (path, _) in self._weights.items()}
        place = self._place(own, given)
        for slot, weight in own.items():
            if weight.dtype is not (dtype := place.held(self._weights[slot][1])):
                own[slot] = weight.astype(dtype)
        accepted = [each.accepted(given.get(each.name), place) for each in self._inputs]
        results = [_as_result(place.tensor(each)) for each in run_program(self._program, own, accepted, place)]
        return results[0] if len(results) == 1 else tuple(results)

    def _place(self, own: Mapping[int, Tensor], given: Mapping[str, Any]) -> Place:
        """It follows the weights, which `to` and mixed precision change without telling the module."""
        devices = (each.device for each in (*own.values(), *given.values()) if isinstance(each, Tensor))
        trained = (each for slot, each in own.items() if isinstance(each, Parameter) and self._weights[slot][1] is F32)
        return Place(next(devices, None) or self._device or current_device(), next((p.dtype for p in trained), F32))

    def extra_repr(self) -> str:
        return f"{', '.join(self.input_names)} -> {', '.join(self.output_names)}"
