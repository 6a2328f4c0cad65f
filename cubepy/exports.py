"""Computes a public module's `__all__`, so that each name is listed once.

Type checkers go by the definitions and by `from module import name as name`. Hide the result from them: they would
take an `__all__` that they cannot read for an empty one.
"""

from collections.abc import Mapping
from types import ModuleType
from typing import Any


def reexported_names(namespace: Mapping[str, Any]) -> list[str]:
    """All but private names and modules, since importing a submodule also binds its name in the package."""
    return [name for name, value in namespace.items() if name[0] != "_" and not isinstance(value, ModuleType)]


def defined_names(namespace: Mapping[str, Any]) -> list[str]:
    """The public functions and classes that are not imported."""
    own = namespace["__name__"]
    return [name for name in reexported_names(namespace) if getattr(namespace[name], "__module__", None) == own]
