"""Writes docs/reference/api.md from the public names, their signatures and the first sentences of their docstrings."""

import dataclasses
import importlib
import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

PAGE = Path(__file__).resolve().parents[1] / "docs" / "reference" / "api.md"
INTRODUCTION = """# API reference

Every public name. `help()` gives the rest of a docstring and the types, and the page that a heading links to explains
how the parts work together. A tensor function with no summary is NumPy's of that name.
`python scripts/api_reference.py` writes this page.
"""
MODULES = {
    "cubepy.nn": "../training/nn.md",
    "cubepy.nn.functional": "../training/layers.md",
    "cubepy.nn.init": "../training/layers.md#initialisers",
    "cubepy.nn.data": "../training/training.md#data",
    "cubepy.nn.optim": "../training/training.md#optimizers",
    "cubepy.nn.optim.lr_scheduler": "../training/training.md#schedules",
    "cubepy.deploy": "../deployment/export.md",
    "cubepy.llm": "../deployment/language-models.md",
    "cubepy.serve": "../deployment/serving.md",
}
# Classes that users do not call.
UNCALLED = [
    "Array",
    "Bundle",
    "BundledModel",
    "Const",
    "Dataset",
    "Device",
    "ExportReport",
    "Gradients",
    "Kernel",
    "LanguageModel",
    "Model",
    "Profile",
    "Tensor",
]
# The root's names, by where they are defined. The first match counts.
ROOT_SECTIONS = {
    "cubepy.errors": ("Errors", None),
    "cubepy.dsl.mathematics": ("Math, in kernels and on tensors", "../kernels/math.md"),
    "cubepy.dsl": ("Kernels", "../kernels/language.md"),
    "cubepy.runtime": ("Devices, launches and profiling", "../start/devices.md"),
    "": ("Tensors", "../tensors/ops.md"),
}


def _shown(default: Any) -> str:
    return default.__name__ if inspect.isroutine(default) or inspect.isclass(default) else repr(default)


def _arguments(function: Any) -> str:
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except ValueError:  # a class that inherits a built-in's constructor
        return ""
    bare = [
        p.replace(annotation=p.empty, default=p.empty if p.default is p.empty else _Text(_shown(p.default)))
        for p in parameters
        if p.name not in ("self", "cls", "unused")
    ]
    return str(inspect.Signature(bare))


class _Text(str):
    __repr__ = str.__str__


def _summary(thing: Any) -> str:
    text = " ".join((thing.__doc__ or "").strip().partition("\n\n")[0].split())
    is_made_up = dataclasses.is_dataclass(thing) or hasattr(thing, "_fields")
    return "" if is_made_up and text.startswith(f"{thing.__name__}(") else re.split(r"(?<=\.) (?=[A-Z`])", text)[0]


def _row(call: str, summary: str) -> str:
    return "| " + " | ".join(cell.replace("|", r"\|") for cell in (f"`{call}`", summary)) + " |"


def _members(cls: type, public: set[type]) -> dict[str, Any]:
    """Its own, and those from private bases. An override of a public base's member is listed there."""
    listed = [base for base in cls.__mro__[1:] if base in public or not base.__module__.startswith("cubepy")]
    own = {name: member for base in cls.__mro__[::-1] if base not in listed for name, member in vars(base).items()}
    return {
        name: getattr(cls, name)
        for name in own
        if not name.startswith("_") and hasattr(cls, name) and not any(hasattr(base, name) for base in listed)
    }


def _rows(name: str, thing: Any, public: set[type]) -> Iterator[str]:
    if not inspect.isclass(thing):
        yield _row(name + _arguments(thing), _summary(thing))
        return
    is_uncalled = issubclass(thing, BaseException) or name in UNCALLED
    yield _row(name if is_uncalled else name + _arguments(thing), _summary(thing))
    if hasattr(thing, "forward") and _arguments(thing.forward) not in (
        "(input)",
        "(input, target)",
        "(*args, **kwargs)",
    ):
        yield _row(f"{name}.forward{_arguments(thing.forward)}", _summary(thing.forward))
    for member_name, member in _members(thing, public).items():
        if isinstance(member, property):
            yield _row(f"{name}.{member_name}", _summary(member))
        elif inspect.isroutine(member):
            yield _row(f"{name}.{member_name}{_arguments(member)}", _summary(member))


def _section(title: str, link: str | None, things: dict[str, Any], public: set[type]) -> str:
    heading = f"\n## [{title}]({link})\n" if link else f"\n## {title}\n"
    calls = {name: thing for name, thing in things.items() if hasattr(thing, "__name__") and callable(thing)}
    values = ", ".join(f"`{name}`" for name in things if name not in calls)
    rows = [row for name in sorted(calls, key=str.lower) for row in _rows(name, calls[name], public)]
    table = "\n".join(["", "| Name | Summary |", "| --- | --- |", *rows, ""])
    return heading + table + f"\nValues: {values}.\n" * bool(values)


def _public(module_name: str) -> dict[str, Any]:
    module = importlib.import_module(module_name)
    return {name: thing for name in module.__all__ if not inspect.ismodule(thing := getattr(module, name))}


def page() -> str:
    root, others = _public("cubepy"), {name: _public(name) for name in MODULES}
    public = {thing for things in (root, *others.values()) for thing in things.values() if inspect.isclass(thing)}
    text = INTRODUCTION
    for prefix, (title, link) in ROOT_SECTIONS.items():
        chosen = [name for name, thing in root.items() if getattr(thing, "__module__", "").startswith(prefix)]
        text += _section(f"`cubepy`: {title}", link, {name: root.pop(name) for name in chosen}, public)
    return text + "".join(_section(f"`{name}`", MODULES[name], things, public) for name, things in others.items())


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
