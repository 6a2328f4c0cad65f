"""`cubepy export`: a model as a bundle."""

from __future__ import annotations

import argparse
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from cubepy.cli import arrays, dims
from cubepy.cli.scripts import names_in
from cubepy.cli.terminal import shown_lines
from cubepy.dsl.types import HostArray
from cubepy.errors import ArgumentError
from cubepy.nn.foreign import imported, is_pytorch_model
from cubepy.runtime.device import device
from cubepy.runtime.profiles import PROFILES


def _sizes(text: str) -> list[int]:
    try:
        return [int(size) for size in text.split(",")]
    except ValueError:
        raise argparse.ArgumentTypeError(f"it takes integers with commas between them, not {text}") from None


def add_to(commands: Any) -> None:
    parser = commands.add_parser("export", help="write a model as a bundle", description="Write a model as a bundle.")
    parser.set_defaults(run=_export)
    default, add = " (default: %(default)s)", parser.add_argument
    add(
        "model", metavar="MODEL", help="FILE.onnx, FILE.pt2, FILE.py:NAME, or FILE.py:NAME() to call NAME for the model"
    )
    add("inputs", nargs="*", metavar="INPUT", help=f"examples: {arrays.HELP}. ONNX and .pt2 may need none.")
    add("--output", "-o", type=Path, metavar="FILE", help="(default: the model's name with .cube, in this folder)")
    add("--weights", choices=("f32", "f16", "int8", "int4"), default="f32", help="how to store them" + default)
    add("--width", action="append", default=[], metavar="PATTERN=WIDTH", help="that of some weights, as in 'fc.*=f16'")
    add("--profile", choices=PROFILES, default="portable", help="what kernels may use" + default)
    add("--batch-sizes", type=_sizes, default=[], metavar="N,N", help="further sizes of axis 0")
    add("--dim", action="append", default=[], metavar="NAME=[MIN..]MAX", help=dims.HELP)
    add("--axis", action="append", default=[], metavar="INPUT:AXIS=NAME", help="an axis of an example that is that dim")
    add("--metadata", action="append", default=[], metavar="KEY=TEXT", help="text to carry; KEY=@FILE reads it")
    add("--device", help="the one on which errors are measured")


def _pairs(option: str, words: Iterable[str]) -> dict[str, str]:
    for word in words:
        if "=" not in word:
            raise ArgumentError(f"{option} takes two parts joined by =, not {word!r}")
    return dict(word.split("=", 1) for word in words)


def _text(given: str) -> str:
    if not given.startswith("@"):
        return given
    try:
        return Path(given[1:]).read_text(encoding="utf-8-sig")
    except UnicodeError:
        raise ArgumentError(f"{given[1:]} is not UTF-8 text. Save it as that.") from None


def _load(where: str) -> tuple[Any, Path]:
    """The model, and its file."""
    from cubepy.deploy import load_onnx, load_torch

    file, _, name = where.rpartition(":")
    if not (file and name.removesuffix("()").isidentifier()):
        if where.lower().endswith(".py"):
            raise ArgumentError(f"name the model as {where}:NAME")
        return (load_torch if where.lower().endswith(".pt2") else load_onnx)(where), Path(where)
    names, is_called, name = names_in(file), name.endswith("()"), name.removesuffix("()")
    if not (callable(names.get(name)) or is_pytorch_model(names.get(name))):
        raise ArgumentError(f"{file} has no module or function `{name}`")
    if isinstance(names[name], type) and not is_called:
        raise ArgumentError(f"`{name}` is a class. Name a model with its weights, or a function that returns one.")
    return imported(names[name]() if is_called else names[name]), Path(file)


def _declared(name: str, shape: Any, dtype: Any, batch_size: int, sizes: dict[str, int]) -> HostArray:
    shape = shape and tuple(sizes.get(size, size) for size in shape)
    if dtype is None or shape is None or not all(isinstance(size, int) for size in shape[1:]):
        axes = "any" if shape is None else ",".join(str(size or "?") for size in shape)
        raise ArgumentError(
            f"the sizes of `{name}` may vary ({axes}). Give it as {name}=FILE.npy or {name}={dtype}[...], or "
            "bound its named axes with --dim NAME=MAX."
        )
    return arrays.dummy(dtype, tuple(size if isinstance(size, int) else batch_size for size in shape))


def _example(model: Any, words: Iterable[str], bounds: dims.Bounds) -> Any:
    unnamed, named = arrays.parse(bounds.sized(words))
    if not hasattr(model, "input_shapes"):
        if bool(unnamed) == bool(named):
            raise ArgumentError(f"give the model's example inputs, all with names or all without: {arrays.HELP}")
        return unnamed or named
    names, given = model.input_names, [*unnamed, *named.values()]
    if len(unnamed) > len(names) or not set(named).issubset(names[len(unnamed) :]):
        raise ArgumentError(f"the model's inputs are {', '.join(names) or 'none'}. Give each at most once.")
    named |= zip(names, unnamed, strict=False)
    batch_size = next((len(array) for array in given if array.ndim), 1)
    sizes = bounds.declare(dict(zip(names, model.input_shapes, strict=True)), named)
    bounds.require_used()
    for name, shape, dtype in zip(names, model.input_shapes, model.input_dtypes, strict=True):
        if name not in named:
            named[name] = _declared(name, shape, dtype, batch_size, sizes)
    return {name: named[name] for name in names}


def _export(options: argparse.Namespace) -> None:
    from cubepy.deploy import export

    widths = _pairs("--width", options.width)
    bounds = dims.Bounds(_pairs("--dim", options.dim), _pairs("--axis", options.axis))
    metadata = {key: _text(given) for key, given in _pairs("--metadata", options.metadata).items()}
    with device(options.device):
        model, file = _load(options.model)
        output = options.output or Path(f"{file.stem}.cube")
        if output.suffix.lower() in (".onnx", ".pt2", ".py", ".npy", ".npz", ".safetensors"):
            raise ArgumentError(f"a bundle would replace {output}. Give it a name that ends in .cube.")
        settings = {name: getattr(options, name) for name in ("weights", "profile", "batch_sizes")}
        example = _example(model, options.inputs, bounds)
        settings["dynamic_shapes"] = bounds.dynamic_shapes(example)
        report = export(model, example, output, widths=widths, metadata=metadata, **settings)
    print(shown_lines(f"wrote {output}\n{report}"))
