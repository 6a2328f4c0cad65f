"""Describes the public API, one name a line. `python -m tests.public_api` writes it to public_api.txt."""

import argparse
import functools
import importlib
import inspect
import itertools
import re
import types
from pathlib import Path

from cubepy import cli
from cubepy.importers.onnx.module import OnnxModule

PIN = Path(__file__).with_suffix(".txt")
ROOTS = ("cubepy", "cubepy.nn", "cubepy.deploy", "cubepy.llm", "cubepy.serve")
# Users get instances of these from the library, so their constructors are its own business.
NOT_CONSTRUCTED = ("BundledModel", "Device", "Gradients", "Kernel", "LanguageModel", "Profile", "Tensor")
CONSTRUCTING = ("__init__", "__post_init__", "__init_subclass__")


class _Shown(str):
    __repr__ = str.__str__


def signature(function):
    """Without annotations, whose spelling differs between versions of Python."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # a built-in's own
        return ""
    bare = []
    for each in parameters:
        default = _Shown(re.sub(r" at 0x\w+", "", repr(each.default)))
        bare.append(each.replace(annotation=each.empty, default=each.empty if each.default is each.empty else default))
    return str(inspect.Signature(bare))


def is_ours(thing):
    return getattr(thing, "__module__", "").partition(".")[0] == "cubepy"


DOCUMENTED = {"Plan": ("kernels", "memory")}  # of classes whose other members are for the package itself


def _members(cls, public):
    """Those that it does not have from a public base, which is described by itself."""
    told = {base for other in cls.__mro__[1:] if other in public for base in other.__mro__}
    found = {}
    for base in reversed([base for base in cls.__mro__ if is_ours(base) and base not in told]):
        found |= dict.fromkeys(vars(base).get("__annotations__", ())) | dict(vars(base))
    return {name: found[name] for name in DOCUMENTED.get(cls.__name__, found)}


def describe_class(name, cls, public, is_callable):
    bases = [base.__name__ for base in cls.__mro__[1:] if base in public or base.__module__ == "builtins"]
    constructor = cls.__new__ if hasattr(cls, "_fields") else cls.__init__
    yield name + (signature(constructor) if is_callable and isinstance(constructor, types.FunctionType) else "")
    yield from (f"{name} is a {base}" for base in bases if base not in ("object", "BaseException"))
    for member, value in _members(cls, public).items():
        function = getattr(value, "__func__", value)
        is_function = isinstance(function, types.FunctionType)
        is_written = is_function and function.__code__.co_filename.startswith(str(Path(cli.__file__).parents[1]))
        is_operator = is_written and member.endswith("__") and member not in CONSTRUCTING
        if is_operator or not member.startswith("_"):
            yield f"{name}.{member}{signature(function) if is_function else ''}"


def describe_command(name, parser):
    yield name
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for command, its_parser in action.choices.items():
                yield from describe_command(f"{name} {command}", its_parser)
        elif action.dest != "help":
            for spelling in action.option_strings or [action.dest.upper()]:
                yield from (f"{name} {spelling} {choice}".strip() for choice in action.choices or [""])


def _returned(value):
    """Our classes that a function, or the public members of a class, are annotated to give."""
    members = [m for k, m in _members(value, ()).items() if k[0] != "_"] if isinstance(value, type) else [value]
    for function in (inspect.unwrap(getattr(member, "fget", member)) for member in members):
        if isinstance(function, types.FunctionType):
            names = re.findall(r"\w+", str(function.__annotations__.get("return")))
            yield from (cls for cls in map(function.__globals__.get, names) if isinstance(cls, type) and is_ours(cls))


def _exports(name, module):
    for member in module.__all__:
        value = getattr(module, member)
        if not isinstance(value, types.ModuleType):
            yield f"{name}.{member}", value
        elif value.__name__ not in ROOTS:
            yield from _exports(f"{name}.{member}", value)


@functools.cache
def describe():
    exports = {name: value for root in ROOTS for name, value in _exports(root, importlib.import_module(root))}
    public = {value for value in exports.values() if isinstance(value, type)}
    lines = set(describe_command("$ cubepy", cli._parser()))
    for name, value in exports.items():
        if isinstance(value, type) and is_ours(value):
            lines.update(describe_class(name, value, public, value.__name__ not in NOT_CONSTRUCTED))
        else:
            lines.add(name + (signature(value) if callable(value) and not isinstance(value, type) else ""))
    unnamed = [OnnxModule]  # whose annotation is not imported at run time
    for value in itertools.chain(exports.values(), unnamed):
        unnamed += (cls for cls in _returned(value) if cls not in public and cls not in unnamed)
    for cls in unnamed:
        lines.update(describe_class(f"<{cls.__name__}>", cls, public, is_callable=False))
    return sorted(lines)


if __name__ == "__main__":
    PIN.write_text("".join(f"{line}\n" for line in describe()), encoding="utf-8")
