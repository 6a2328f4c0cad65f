"""Finds the Python state that a function can reach, and guards it.

From the function it follows globals, closures, containers, and those attributes whose names any of the user's code
so far mentions. It errs towards guarding too much, which costs only a new plan. Of the library's own objects, it
follows the public attributes that hold tensors, modules or functions, and those that a class lists as `_guarded`.
"""

from __future__ import annotations

import array
import builtins
import contextlib
import enum
import logging
import numbers
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from contextvars import ContextVar
from functools import cached_property, partial
from types import BuiltinFunctionType, FunctionType, MemberDescriptorType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from cubepy.dsl import foreign
from cubepy.errors import DTypeError
from cubepy.tensors.handle import Handle
from cubepy.tensors.jit import guards
from cubepy.tensors.jit.guards import MISSING, Guard, Guards, Watched
from cubepy.tensors.jit.mentions import mentions

_DATA = (numbers.Number, str, bytes, type(None), range, slice, np.generic, np.dtype, enum.Enum)
_INERT = (*_DATA, Handle, logging.Logger, type(threading.Lock()), type(threading.RLock()))
_CONTAINERS = (list, dict, set, deque, bytearray, array.array, tuple, frozenset)
# Their functions give the same for the same arguments, or do nothing that a result could depend on.
_PURE_PACKAGES = frozenset(
    {"abc", "argparse", "bisect", "builtins", "cmath", "collections", "contextlib", "copy", "cubepy", "dataclasses"}
    | {"decimal", "einops", "enum", "fractions", "functools", "heapq", "itertools", "logging", "math", "numbers"}
    | {"numpy", "operator", "re", "statistics", "string", "types", "typing", "warnings"}
)
_IMPURE = ("open", "input", "eval", "exec", "globals", "__import__", "load", "loadtxt", "fromfile", "genfromtxt")
_TORCH_DRAWS = ("torch.rand", "torch.normal", "torch.bernoulli", "torch.multinomial", "torch.poisson")
_ENTROPY = ("secrets.", "uuid.", "random.SystemRandom", "posix.urandom", "nt.urandom")
_SEEDED = ("numpy.random.", "random.")  # which are random only if they are given no seed
_REFLECTION = frozenset({"getattr", "hasattr", "setattr", "vars", "__dict__", "attrgetter", "asdict", "astuple"})
_CONSTRUCTORS = ("__init__", "__post_init__")
_IRRELEVANT = ("__new__", "__repr__", "__str__", "__eq__", "__hash__", "__annotate_func__")
# Beyond this many items, or 256 times as many bytes, to compare what no module holds would cost more than a replay.
_MAX_ITEMS = 4096

Wants = Callable[[str, Any], bool]


def _package(module_name: object) -> str:
    return str(module_name).partition(".")[0].lstrip("_")


def _is_ours(cls: type) -> bool:
    return _package(cls.__module__) == "cubepy"


def _layers_of(cls: type) -> list[type]:
    """The library's classes that it extends, other than `Module`. Their code reads attributes and calls methods."""
    return [base for base in cls.__mro__ if _is_ours(base) and Watched not in (base, *base.__bases__)]


def _leaves(value: Any, depth: int = 0) -> Iterator[Any]:
    if isinstance(value, _CONTAINERS) and depth < 8:
        for item in value.values() if isinstance(value, dict) else value:
            yield from _leaves(item, depth + 1)
    else:
        yield value


def _is_data(value: Any) -> bool:
    return value is MISSING or all(isinstance(leaf, (*_DATA, np.ndarray)) for leaf in _leaves(value))


def _holds_weights(value: Any) -> bool:
    return any(isinstance(leaf, Watched | Handle) for leaf in _leaves(value))


class Reach:
    """`unseen` names something that may change unnoticed, and `erratic` something that differs in every call.

    Unless it `is_exact`, a count or a log that the code only adds to is left unguarded.
    """

    def __init__(
        self, function: Any, arguments: Iterable[Any], is_exact: bool = False, skipped: Iterable[Any] = ()
    ) -> None:
        self.unseen = self._erratic = ""
        self._seeded: dict[str, str] = {}
        self._bare_calls: set[str] = set()
        self._guards, self._is_exact, self._reflects = Guards(), is_exact, False
        self._attributes, self._read = {"forward"}, {"forward"}
        self._packages = {_package(getattr(function, "__module__", None))}  # the user's, even if they are installed
        self._visited: dict[Any, Any] = {id(each): each for each in skipped}
        self._waiting: deque[tuple[Any, str, bool]] = deque()  # each with its name, and whether a module holds it
        self._namespaces: list[Callable[[], None]] = []  # each guards those of its entries that are wanted by now
        self._objects: list[tuple[Any, set[str]]] = []  # with the attributes that each had
        self._passed_over: list[Callable[[], Any]] = []  # each reads what is mentioned and has no guard
        self._has_blind_spot = False  # an object whose contents cannot be listed
        self.add(function, *arguments)

    @property
    def erratic(self) -> str:
        return self._erratic or next((self._seeded[name] for name in self._seeded if name in self._bare_calls), "")

    @property
    def visited(self) -> list[Any]:
        """The objects that it has come to, until `finish`."""
        return list(self._visited.values())

    def add(self, *roots: Any) -> None:
        self._waiting.extend((root, type(root).__name__, False) for root in roots)
        while self._waiting:
            known = len(self._attributes), len(self._read), self._reflects
            while self._waiting:
                self._visit(*self._waiting.popleft())
            if known != (len(self._attributes), len(self._read), self._reflects):
                for look_again in self._namespaces:
                    look_again()

    def took_no_tensor(self, returned: Iterable[Any]) -> bool:
        """Whether the function has surely stored none, in Python state or in these objects that it returned."""
        if self.unseen or self._has_blind_spot or self.finish().failed():
            return False
        others = [value for value in returned if not isinstance(value, type)]
        return _is_data(others) and all(_is_data(read()) for read in self._passed_over)

    def finish(self) -> Guards:
        """To be called once the function has run."""
        for holder, had in self._objects:
            space, is_marked = vars(holder), isinstance(holder, Watched) and _is_ours(type(holder))
            unguarded = getattr(type(holder), "_unguarded", "")
            for name in space.keys() - had - {unguarded}:
                if not self._is_tally(name, space[name], self._read):
                    self._guards.bindings.append(guards.on_entry(space, name)._replace(value=MISSING))
            size = guards.on_size(type(holder).__name__, space, unguarded)
            (self._guards.marked if is_marked else self._guards.bindings).append(size)
        self._objects, self._namespaces, self._passed_over, self._visited = [], [], [], {}
        return self._guards

    def _visit(self, value: Any, name: str, in_module: bool) -> None:
        if isinstance(value, _INERT) or value is MISSING or id(value) in self._visited:
            return
        self._visited[id(value)] = value
        parts: Iterable[Any] = ()
        if isinstance(value, FunctionType):
            self._function(value)
        elif isinstance(value, ModuleType):
            self._python_module(value)
        elif isinstance(value, type):
            self._class(value, is_called=True)
        elif isinstance(value, MethodType):
            parts = value.__self__, value.__func__ if self._is_users(value.__func__.__module__) else None
        elif isinstance(value, BuiltinFunctionType) and not isinstance(value.__self__, ModuleType | None):
            parts = (value.__self__,)
        elif isinstance(value, partial):
            parts = value.func, *value.args, *value.keywords.values()
        elif isinstance(value, property | cached_property):
            parts = (value.fget, value.fset) if isinstance(value, property) else (value.func,)
        elif isinstance(value, weakref.ref):
            parts = (value(),)
        elif isinstance(value, np.ndarray) and value.dtype.hasobject:
            parts = self._items(guards.on_objects(name, value)) if self._is_small(value.size, name, in_module) else ()
        elif isinstance(value, np.ndarray):
            self._array(value, name, in_module)
        elif isinstance(value, foreign.TorchTensor):
            with contextlib.suppress(DTypeError):  # then no op takes it either
                self._array(foreign.stored(value), name, in_module)
        elif isinstance(value, ContextVar):
            self._bind(guards.on_context(value))
        elif isinstance(value, Guard):  # an imported model's, on what its own code reads
            self._guards.contents.append(value._replace(value=value.read()))
        elif isinstance(value, _CONTAINERS):
            parts = self._container(value, name, in_module)
        elif generator := guards.on_generator(name, value):
            self._guards.generators.append(generator)
        else:
            self._object(value, name)
        self._waiting.extend((part, name, in_module) for part in parts)

    def _is_users(self, module_name: object) -> bool:
        package, path = _package(module_name), getattr(sys.modules.get(str(module_name)), "__file__", None) or ""
        is_compiled = path.endswith((".so", ".pyd")) or package.startswith("cython_")
        if package in _PURE_PACKAGES or package in sys.stdlib_module_names or is_compiled:
            return False
        return package in self._packages or not ("site-packages" in path or "dist-packages" in path)

    def _foreign(self, module_name: object, name: str) -> None:
        """Code that is not looked into."""
        package, described = _package(module_name), f"{module_name}.{name}"
        if described.startswith(_TORCH_DRAWS):
            self._waiting.append((sys.modules["torch"].default_generator, name, False))
        if described.lstrip("_").startswith(_ENTROPY):
            self._erratic = f"`{described}`"
        elif described.lstrip("_").startswith(_SEEDED):
            self.unseen = self._seeded[name] = f"`{described}`"
        elif package not in _PURE_PACKAGES or (name in _IMPURE and package in ("builtins", "numpy")):
            self.unseen = self.unseen or f"`{described}`"

    def _is_tally(self, name: str, value: Any, read: Container[str]) -> bool:
        return not self._is_exact and name not in read and _is_data(value)

    def _is_named(self, name: str, value: Any) -> bool:
        return name in self._attributes

    def _bind(self, guard: Guard, in_module: bool = False) -> None:
        self._guards.bindings.append(guard)
        self._waiting.append((guard.value, guard.name, in_module))

    def _namespace(self, space: Mapping[str, Any], wants: Wants, take: Callable[[str], None]) -> None:
        left, taken = dict(space), set()

        def look() -> None:
            for name, value in list(left.items()):
                if wants(name, value) and not (name in self._attributes and self._is_tally(name, value, self._read)):
                    del left[name]
                    taken.add(name)
                    take(name)

        self._passed_over.append(lambda: [space.get(name) for name in self._attributes - taken])
        self._namespaces.append(look)
        look()

    def _function(self, function: FunctionType) -> None:
        space, cells = function.__globals__, zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        if not self._is_users(module_name := space.get("__name__")):
            self._foreign(module_name, function.__name__)
            self._waiting.append((getattr(function, "__wrapped__", None), function.__name__, False))
            registered = getattr(function, "registry", {})  # by `singledispatch`
            self._waiting.extend((each, function.__name__, False) for each in registered.values())
            if _package(module_name) == "cubepy":
                self._waiting.extend((guards.cell_value(cell), name, False) for name, cell in cells)
            return
        found = mentions(function)
        self._attributes |= found.attributes
        self._read |= found.read
        self._bare_calls |= found.bare_calls
        self._reflects |= not _REFLECTION.isdisjoint(found.globals | found.attributes)
        defaults = *(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()
        self._waiting.extend((value, function.__name__, False) for value in defaults)
        for name in found.imports:
            self._waiting.extend((sys.modules.get(each), name, False) for each in (name, _package(name)))
            if name not in sys.modules:
                self._foreign(name, "*")
        outer = [guards.on_attribute(name, cell, "cell_contents") for name, cell in cells if name != "__class__"]
        for name in found.globals:
            if name in space or not hasattr(builtins, name):
                outer.append(guards.on_entry(space, name))
            else:
                self._foreign("builtins", name)
        for guard in outer:
            if self._is_tally(guard.name, guard.value, found.read):
                self._passed_over.append(guard.read)
            else:
                self._bind(guard)
        self._entries(vars(function))

    def _entries(self, space: dict[str, Any]) -> None:
        self._namespace(space, self._is_named, lambda name: self._bind(guards.on_entry(space, name)))

    def _python_module(self, module: ModuleType) -> None:
        if module is np:  # which imports `random` only when it is asked for
            names = dict.fromkeys(("random", *_IMPURE), np)
            self._namespace(names, self._is_named, lambda n: self._waiting.append((getattr(np, n, None), n, False)))
        elif module.__name__ == "numpy.random" or _package(module.__name__) not in _PURE_PACKAGES:
            self._entries(vars(module))

    def _class(self, cls: type, is_called: bool) -> None:
        layers = _layers_of(cls)

        def wants(name: str, value: Any) -> bool:
            if name in _CONSTRUCTORS:
                return is_called and not (name == "__init__" and hasattr(cls, "__dataclass_fields__"))
            if name.startswith("__"):
                return isinstance(value, FunctionType) and name not in _IRRELEVANT
            is_override = any(name in vars(layer) for layer in layers)
            return name in self._attributes or is_override or (self._reflects and _is_data(value))

        for base in cls.__mro__:
            if not self._is_users(base.__module__):
                self._foreign(base.__module__, base.__name__)
            elif (base, is_called) not in self._visited:
                self._visited[base, is_called] = base
                self._namespace(vars(base), wants, partial(self._bind_attribute, base))

    def _bind_attribute(self, holder: Any, name: str) -> None:
        self._bind(guards.on_attribute(name, holder, name))

    def _object(self, value: Any, name: str) -> None:
        cls = type(value)
        if isinstance(value, Watched):
            self._packages.add(_package(cls.__module__))
        is_users = self._is_users(cls.__module__)
        self._has_blind_spot |= not (is_users or _is_ours(cls) or cls is SimpleNamespace)
        if isinstance(value, Iterator):
            self._erratic = f"the iterator `{name}`"
        if not is_users and (wrapped := getattr(value, "__wrapped__", None)) is not None:
            self._waiting.append((wrapped, name, False))
        elif callable(value) and not is_users:
            self._foreign(getattr(value, "__module__", None) or cls.__module__, getattr(value, "__name__", name))
        else:
            self._class(cls, is_called=False)
        if isinstance(getattr(value, "__dict__", None), dict):
            self._attributes_of(value)
        for base in cls.__mro__ if is_users else ():
            slots = {key: each for key, each in vars(base).items() if type(each) is MemberDescriptorType}
            self._namespace(slots, self._may_be_read, partial(self._bind_attribute, value))

    def _may_be_read(self, name: str, value: Any) -> bool:
        return name in self._attributes or self._reflects

    def _attributes_of(self, holder: Any) -> None:
        cls, space, is_module = type(holder), vars(holder), isinstance(holder, Watched)
        guarded = [name for base in cls.__mro__ for name in vars(base).get("_guarded", ())]
        unguarded = getattr(cls, "_unguarded", "")
        is_ours, is_layer = _is_ours(cls), bool(_layers_of(cls))

        def wants(name: str, value: Any) -> bool:
            if name in guarded or name == unguarded:
                return name in guarded
            if is_module:
                return is_layer or self._may_be_read(name, value) or _holds_weights(value)
            if is_layer and not self._is_named(name, value):
                return name[0] != "_" and (callable(value) or isinstance(value, Handle))
            return self._may_be_read(name, value)

        def take(name: str) -> None:
            guard = guards.on_entry(space, name)
            (self._guards.marked if is_ours and is_module else self._guards.bindings).append(guard)
            if not is_ours or name[0] != "_" or name in guarded or isinstance(guard.value, Watched):
                self._waiting.append((guard.value, name, is_module))

        self._namespace(space, wants, take)
        if is_module or not is_layer:
            self._objects.append((holder, set(space)))

    def _is_small(self, items: int, name: str, in_module: bool) -> bool:
        if items > _MAX_ITEMS and not in_module:
            self.unseen = self.unseen or f"the large `{name}`"
        return items <= _MAX_ITEMS or in_module

    def _container(self, container: Any, name: str, in_module: bool) -> Iterable[Any]:
        if self._is_users(type(container).__module__):
            self._object(container, name)
        if not self._is_small(len(container), name, in_module):
            return ()
        if isinstance(container, tuple | frozenset):
            return container
        return self._items(guards.on_items(name, container))

    def _items(self, guard: Guard) -> Iterable[Any]:
        self._guards.contents.append(guard)
        return tuple(guard.value)

    def _array(self, data: Any, name: str, in_module: bool) -> None:
        owner = data.base if isinstance(data.base, np.ndarray) else data
        if owner.flags.writeable and self._is_small(data.nbytes // 256, name, in_module):
            self._guards.contents.append(guards.on_array(name, data if data.flags.writeable else owner))
