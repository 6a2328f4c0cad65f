"""`cubepy emit`: a kernel's shader."""

from __future__ import annotations

import argparse
import ast
import inspect
import re
import sys
import typing
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from cubepy.cli.scripts import names_in
from cubepy.dsl.annotations import Array
from cubepy.dsl.classes import field_names, is_struct_class
from cubepy.dsl.fields import field_annotations
from cubepy.dsl.types import F32, SCALAR_TYPES, MatrixType, ScalarType, VectorType, find_dtype
from cubepy.errors import ArgumentError
from cubepy.runtime import drafts
from cubepy.runtime.arrays import Dense
from cubepy.runtime.launch.arguments import element_annotation
from cubepy.runtime.launch.kernel import EMIT_TARGETS, Kernel, emit_shader
from cubepy.runtime.profiles import PROFILES

_ARRAY = re.compile(r"(\w+)\[\s*((?::\s*,?\s*)*)\]")


def add_to(commands: Any) -> None:
    emit = commands.add_parser(
        "emit",
        help="print a kernel's shader",
        description="Run a Python file, and print the shader of one of its kernels.",
    )
    emit.add_argument("kernel", metavar="FILE.py:KERNEL")
    emit.add_argument("--target", required=True, choices=EMIT_TARGETS)
    launch = emit.add_mutually_exclusive_group()
    launch.add_argument("--forall", type=int, metavar="AXES", help="for a forall over this many axes (default: 1)")
    launch.add_argument("--tiles", type=int, metavar="AXES", help="for a tiles launch over this many axes")
    launch.add_argument("--cube", type=_cube, metavar="X[,Y[,Z]]", help="for a [count, dim] launch with this cube size")
    emit.add_argument(
        "--arg",
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="a constant such as width=128, or an array's type such as x=f16[:,:] (default: one axis, and f32)",
    )
    emit.add_argument("--profile", choices=PROFILES, help="use only what this profile guarantees")
    emit.add_argument("--output", "-o", type=Path, metavar="FILE", help="write it here instead")
    emit.set_defaults(run=_emit)


def _cube(text: str) -> tuple[int, ...]:
    return tuple(map(int, text.split(",")))


def _load(where: str) -> tuple[Kernel, dict[str, Any]]:
    file, _, name = where.rpartition(":")
    if not name.isidentifier() or not file:
        raise ArgumentError(f"name the kernel as FILE.py:KERNEL, not as {where!r}")
    names = names_in(file)
    kernels = {key: value for key, value in names.items() if isinstance(value, Kernel)}
    if name not in kernels:
        raise ArgumentError(f"{file} has no kernel `{name}`. It has {', '.join(kernels) or 'none'}.")
    return kernels[name], names


def _array(dtype: ScalarType, rank: int, item: tuple[int, ...] = ()) -> Dense:
    nowhere: Any = None  # only its type matters
    return Dense(nowhere, nowhere, dtype, (1,) * rank + item)


def _array_of(element: Any) -> Any:
    """With one axis."""
    if is_struct_class(element):
        return element(**{name: _array_of(field_annotations(element).get(name)) for name in field_names(element)})
    if isinstance(element, VectorType | MatrixType):
        return _array(element.element, 1, element.shape)
    return _array(find_dtype(element) or F32, 1)


def _value(text: str, names: dict[str, Any], element: Any) -> Any:
    if (array := _ARRAY.fullmatch(text)) and array[1] in SCALAR_TYPES:
        item = element.shape if isinstance(element, VectorType | MatrixType) else ()
        return _array(SCALAR_TYPES[array[1]], array[2].count(":") - len(item), item)
    if text in names or text in SCALAR_TYPES:
        return names.get(text, SCALAR_TYPES.get(text))
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        raise ArgumentError(
            f"{text!r} is not a Python literal, a name in the file or a type such as f32[:,:]"
        ) from None


def _arguments(kernel: Kernel, given: Sequence[str], names: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    function = kernel._definition.function
    parameters, values = function._signature.parameters, {}
    for name, equals, text in (item.partition("=") for item in given):
        if name not in parameters or not equals:
            raise ArgumentError(f"--arg takes NAME=VALUE, where NAME is one of {', '.join(parameters)}")
        values[name] = _value(text.strip(), names, element_annotation(function._annotations.get(name)))
    for name, parameter in parameters.items():
        annotation = function._annotations.get(name)
        if name in values or parameter.default is not parameter.empty:
            values.setdefault(name, parameter.default)
        elif annotation is Array or typing.get_origin(annotation) is Array:
            values[name] = _array_of(element_annotation(annotation))
        elif annotation is not None and (dtype := find_dtype(annotation)) is not None:
            values[name] = np.zeros((), dtype.dtype).item()
        elif isinstance(annotation, VectorType | MatrixType):
            values[name] = annotation(0)
        else:
            raise ArgumentError(f"the shader depends on `{name}`. Give it with --arg {name}=VALUE.")
    by_position = [name for name, p in parameters.items() if p.kind is inspect.Parameter.POSITIONAL_ONLY]
    return [values.pop(name) for name in by_position], values


def _emit(options: argparse.Namespace) -> None:
    if options.target == "spirv" and options.output is None and sys.stdout.isatty():
        raise ArgumentError("SPIR-V is binary. Give --output FILE, or pipe it to spirv-dis.")
    style, axes = ("forall", options.forall) if options.tiles is None else ("tiles", options.tiles)
    if axes is not None and not 1 <= axes <= 32:
        raise ArgumentError(f"--{style} is the number of axes, from 1 to 32, not {axes}")
    if options.output and options.output.suffix.lower() == ".py":
        raise ArgumentError(f"a shader would replace {options.output}. Give it a name that does not end in .py.")
    kernel, names = _load(options.kernel)
    launcher = kernel[1, options.cube] if options.cube else getattr(kernel, style)(*[1] * (axes or 1))
    code = emit_shader(launcher, options.target, *_arguments(kernel, options.arg, names), options.profile)
    if options.output is None:
        sys.stdout.buffer.write(code)
    else:
        drafts.write_output(options.output, code)
