"""Modules that hold other modules."""

from __future__ import annotations

import numbers
from collections.abc import ItemsView, Iterable, Iterator, KeysView, Mapping, ValuesView
from typing import Any, Self

from cubepy.errors import ArgumentError, BoundsError, DTypeError
from cubepy.nn.module import Module


class _Container(Module):
    def _layers(self) -> dict[str, Module]:
        return {name: member for name, member in vars(self).items() if isinstance(member, Module)}

    def _require_module(self, name: object, module: Any) -> None:
        if not isinstance(module, Module):
            advice = " Unpack a list with `*`." * (isinstance(module, Iterable) and isinstance(self, Sequential))
            if callable(module):
                advice = " Call the class to make one." if isinstance(module, type) else " Wrap it in a Module."
            raise DTypeError(f"item {name} of a {type(self).__name__} must be a module, not {module!r}.{advice}")

    def _add(self, name: str, module: Module) -> None:
        self._require_module(name, module)
        if hasattr(self, name):
            kind = type(self).__name__
            raise ArgumentError(f"a {kind} already has an attribute {name!r}. Give that module another name.")
        setattr(self, name, module)

    def __len__(self) -> int:
        return len(self._layers())


class _Ordered(_Container):
    """Modules in order."""

    def __iter__(self) -> Iterator[Module]:
        return iter(self._layers().values())

    def _name_at(self, index: Any) -> str:
        kind = type(self).__name__
        if not isinstance(index, numbers.Integral):
            raise DTypeError(f"a {kind} is indexed with an integer or a slice, not {index!r}")
        if not -len(self) <= int(index) < len(self):
            raise BoundsError(f"index {index} is out of range for a {kind} of {len(self)} modules")
        return list(self._layers())[index]

    def __setitem__(self, index: int, module: Module) -> None:
        self._require_module(index, module)
        setattr(self, self._name_at(index), module)

    def append(self, module: Module) -> Self:
        number = len(self)
        while hasattr(self, str(number)):  # a slice keeps its modules' names
            number += 1
        self._add(str(number), module)
        return self

    def extend(self, modules: Iterable[Module]) -> Self:
        if not isinstance(modules, Iterable):
            raise DTypeError(f"a {type(self).__name__} takes a list of modules, not a {type(modules).__name__}")
        for module in modules:
            self.append(module)
        return self


class Sequential(_Ordered):
    """Feeds each module's output to the next. They are named "0", "1", ..., or by a dict's keys."""

    def __init__(self, *modules: Module | Mapping[str, Module]) -> None:
        first = modules[0] if len(modules) == 1 else None
        named: Iterable[tuple[object, Any]] = first.items() if isinstance(first, Mapping) else enumerate(modules)
        for name, module in named:
            self._add(str(name), module)

    def forward(self, input: Any) -> Any:
        for module in self:
            input = module(input)
        return input

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return Sequential(dict(list(self._layers().items())[index]))
        return getattr(self, self._name_at(index))


class ModuleList(_Ordered):
    """A list of modules, named "0", "1", ..."""

    def __init__(self, modules: Iterable[Module] | None = None) -> None:
        self.extend(() if modules is None else modules)

    def __getitem__(self, index: int | slice) -> Any:
        return ModuleList(list(self)[index]) if isinstance(index, slice) else getattr(self, self._name_at(index))


class ModuleDict(_Container):
    """A dict of modules, each of which is also an attribute."""

    def __init__(self, modules: Mapping[str, Module] | Iterable[tuple[str, Module]] | None = None) -> None:
        self.update(() if modules is None else modules)

    def update(self, modules: Mapping[str, Module] | Iterable[tuple[str, Module]]) -> None:
        for name, module in (modules if isinstance(modules, ModuleDict) else dict(modules)).items():
            self[name] = module

    def __setitem__(self, name: str, module: Module) -> None:
        self._require_module(name, module)
        if name not in self:
            self._require_free(name)
        setattr(self, name, module)

    def __getitem__(self, name: str) -> Any:
        return self._layers()[name]

    def __delitem__(self, name: str) -> None:
        if name not in self:
            raise KeyError(name)
        delattr(self, name)

    def __contains__(self, name: object) -> bool:
        return name in self._layers()

    def __iter__(self) -> Iterator[str]:
        return iter(self._layers())

    def keys(self) -> KeysView[str]:
        return self._layers().keys()

    def values(self) -> ValuesView[Module]:
        return self._layers().values()

    def items(self) -> ItemsView[str, Module]:
        return self._layers().items()
