"""Interprets a program over lazy tensors, so that fusion, gradients, `cb.jit` and export see only ordinary ops.

Sizes are read from the tensors at hand, and are plain arithmetic from there on.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from cubepy.dsl.types import BOOL, F32, I32, I64, ScalarType, widened
from cubepy.errors import CubeError, TorchError
from cubepy.importers import narrowing
from cubepy.importers.torch.dtypes import Place, is_wide
from cubepy.importers.torch.graph import Check, Constant, Kind, Program, Slot, Step
from cubepy.tensors import Tensor
from cubepy.tensors.autodiff.backward import Opaque, recording
from cubepy.tensors.ops import bounds, creation, overflow, views


def run(program: Program, inputs: Sequence[Any], place: Place) -> list[Any]:
    """From a tensor or a number for each of the graph's placeholders, its outputs. An int64 may be i32 in both."""
    values = dict(zip(program.inputs, inputs, strict=True))
    # What no half has a part in is never rounded: a position would multiply the error in a frequency.
    halved = {slot for slot, x in values.items() if isinstance(x, Tensor) and x.dtype is place.half}
    checks: list[Check] = []
    token = overflow.advice.set("Use a wider dtype in the model." if place.has_i64 else narrowing.NARROWED)
    try:
        with place.device:
            for step in program.steps:
                if halved and not halved.isdisjoint(step.reads()):
                    halved.add(step.slot)
                values[step.slot] = _run_step(step, values, place, place.half if step.slot in halved else None)
                if type(check := values[step.slot]) is Check:
                    checks.append(check)
                for slot in step.last_reads:
                    del values[slot]
            return _mapped(lambda x: functools.reduce(_checked, checks, x), _filled(program.outputs, values, place))
    finally:
        overflow.advice.reset(token)


def _checked(x: Tensor, check: Check) -> Tensor:
    return overflow.checked(x, views.broadcast_to(check.holds, x.shape), check.problem)


def _filled(argument: Any, values: dict[int, Any], place: Place) -> Any:
    kind = type(argument)
    if kind is Slot:
        return values[argument.number]
    if kind is list or kind is tuple:
        return [_filled(item, values, place) for item in argument]
    return place.tensor(argument) if kind is Constant else argument


def _mapped(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    if isinstance(value, Tensor):
        return function(value)
    return [_mapped(function, item) for item in value] if isinstance(value, list | tuple) else value


def _run_step(step: Step, values: dict[int, Any], place: Place, half: ScalarType | None) -> Any:
    args = _filled(step.args, values, place)
    keywords = {name: _filled(value, values, place) for name, value in step.keywords.items()}
    ends_gradient = step.has_no_gradient and any(getattr(each, "requires_grad", False) for each in args)
    if step.is_detached:
        args = _mapped(Tensor.detach, args)
    try:
        result = _result(step, args, keywords, place, half)
        if step.dtype is None:
            return result
        if not isinstance(result, Tensor):
            raise TorchError(f"it must give a tensor, not a {type(result).__name__}")
        if ends_gradient and recording.get():
            problem = (
                f"{step.name} in {step.user} writes a tracked tensor under torch.no_grad(), so gradients end there"
            )
            result = Tensor._of(result._node, Opaque(problem))
        if half and step.dtype is F32 and (step.is_rounded or result.dtype is half):
            return result if result.dtype is half else result.astype(half)
        return place.converted(result, step.dtype)
    except CubeError as error:
        error.args = (f"{step.name} in {step.user}: {error}",)
        raise
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        shapes = ", ".join(str(getattr(each, "shape", each)) for each in args)
        raise TorchError(f"{step.name} in {step.user} failed on {shapes}: {type(error).__name__}: {error}") from error


def _result(step: Step, args: list[Any], keywords: dict[str, Any], place: Place, half: ScalarType | None) -> Any:
    op = step.op
    if op.keywords:
        if "dtype" in op.keywords and step.first_dtype is not None:
            keywords["dtype"] = half if half and step.is_rounded and op.operands else place.held(step.first_dtype)
        if "place" in op.keywords:
            keywords["place"] = place
    if op.kind is Kind.ELEMENTWISE:
        return _elementwise(step, args, keywords, place)
    if op.kind is Kind.COMPUTES:
        args = _mapped(lambda x: x.astype(F32) if x.dtype.is_half else x, args)
    elif op.kind is Kind.PRODUCT and half:
        for k in op.operands:
            args[k] = _mapped(lambda x: x.astype(half) if x.dtype is F32 else x, args[k])
    return op.function(*args, **keywords)


def _elementwise(step: Step, args: list[Any], keywords: dict[str, Any], place: Place) -> Any:
    op, declared = step.op, step.promoted
    assert declared is not None
    conditions, operands = args[: op.conditions], args[op.conditions :]
    if declared is I64:
        is_large = any(is_wide(each) or getattr(each, "dtype", None) is I64 for each in operands)
        dtype = I64 if is_large and place.has_i64 else I32
    else:
        dtype = place.held(declared)
        dtype = widened(dtype) if dtype.is_half and step.dtype is not BOOL else dtype
        dtype = I32 if dtype is BOOL and op.wraps else dtype
    if not any(isinstance(each, Tensor) for each in operands):
        operands[0] = creation.full((), operands[0], dtype)

    def compute(*given: Any) -> Any:
        return op.function(*conditions, *given, **keywords)

    def converted(dtype: ScalarType) -> Any:
        return _mapped(lambda x: x if x.dtype is dtype else x.astype(dtype), operands)

    result = compute(*converted(dtype))
    if not (op.wraps and declared is I64 and dtype is I32 and bounds.may_wrap(result)):
        return result
    if place.has_i64:
        return compute(*converted(I64))
    message = f"the result of {step.name} does not fit in i32. {narrowing.NARROWED}"
    return narrowing.checked(result, compute, operands, message)
