"""The names that a Python function mentions, from its source."""

from __future__ import annotations

import ast
import symtable
import weakref
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import NamedTuple

from cubepy.dsl.source import Definition, find_definition, find_source, nested_code

_ADDING = ("append", "appendleft", "add", "extend")


class Mentions(NamedTuple):
    globals: frozenset[str]
    attributes: frozenset[str]  # with its strings, which `getattr` may be given
    read: frozenset[str]  # all but the names that it only assigns, counts up or appends to
    imports: frozenset[str]
    bare_calls: frozenset[str]  # what it calls with no arguments but None


_known: weakref.WeakKeyDictionary[CodeType, Mentions] = weakref.WeakKeyDictionary()


def mentions(function: FunctionType) -> Mentions:
    code = function.__code__
    if code not in _known:
        source = find_source(function)
        definition = source and find_definition(source, code)
        _known[code] = _in_source(definition, code) if definition else _at_most(code)
    return _known[code]


def _at_most(code: CodeType) -> Mentions:
    """With no source, any name may be of any kind."""
    codes = [code, *nested_code(code)]
    names = frozenset(name for each in codes for name in each.co_names)
    strings = {constant for each in codes for constant in each.co_consts if isinstance(constant, str)}
    imports = names.intersection(name for each in codes for name in each.co_varnames)
    return Mentions(names, names | strings, names.union(strings, code.co_freevars), imports, names)


def _in_source(definition: Definition, code: CodeType) -> Mentions:
    body = definition.body if isinstance(definition.body, list) else [definition.body]
    nodes = [node for statement in body for node in ast.walk(statement)]
    written = set(filter(None, map(_written, nodes)))
    variables = {node: node.id for node in nodes if isinstance(node, ast.Name)}
    attributes: dict[ast.AST, str] = {node: node.attr for node in nodes if isinstance(node, ast.Attribute)}
    attributes |= {node: node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)}
    attributes |= {node: node.name for node in nodes if isinstance(node, ast.alias)}
    imports = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    imports += [node.module for node in nodes if isinstance(node, ast.ImportFrom) and node.module]
    # Within a function of its own, its free variables are not taken for globals.
    text = ast.unparse(definition).replace("\n", "\n ")
    outer = f"def outer({', '.join(code.co_freevars)}):\n {text}"
    table = symtable.symtable(outer, "<source>", "exec").get_children()[-1]
    return Mentions(
        frozenset(_globals(table)).intersection(variables.values()),
        frozenset(attributes.values()).union(_mangled(code)),
        frozenset(name for node, name in (variables | attributes).items() if node not in written).union(_mangled(code)),
        frozenset(imports),
        frozenset(
            ast.unparse(node.func).rpartition(".")[2] for node in nodes if isinstance(node, ast.Call) and _is_bare(node)
        ),
    )


def _is_bare(call: ast.Call) -> bool:
    arguments = (*call.args, *(keyword.value for keyword in call.keywords))
    return all(isinstance(each, ast.Constant) and each.value is None for each in arguments)


def _written(node: ast.AST) -> ast.AST | None:
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr in _ADDING:
        node = node.func.value
    elif not isinstance(getattr(node, "ctx", None), ast.Store):
        return None
    while isinstance(node, ast.Subscript):
        node = node.value
    return node


def _globals(table: symtable.SymbolTable) -> Iterator[str]:
    for child in table.get_children():
        yield from (symbol.get_name() for symbol in child.get_symbols() if symbol.is_global())
        yield from _globals(child)


def _mangled(code: CodeType) -> list[str]:
    """`self.__name`, as Python stores it."""
    return [name for each in (code, *nested_code(code)) for name in each.co_names if "__" in name[1:-2]]
