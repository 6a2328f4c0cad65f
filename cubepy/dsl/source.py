"""Finds the text of a function, wherever Python ran it, and makes sure that it is the text that ran."""

from __future__ import annotations

import ast
import dis
import functools
import inspect
import linecache
import os
import sys
import time
import warnings
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any, NamedTuple

_IMPORTED_AT = time.time()
_COMMAND = "<string>"  # the file name of `python -c`, and of every `exec`
# These vary with how the code around a function was compiled, or say nothing of its text.
_INCIDENTAL = ("NOP", "PUSH_NULL", "EXTENDED_ARG")

Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda


class Source(NamedTuple):
    """A whole file or cell. It is `in_doubt` if a function may have been compiled from other text."""

    lines: list[str]
    in_doubt: bool = False


def find_source(function: FunctionType) -> Source | None:
    path = function.__code__.co_filename
    linecache.checkcache(path)
    lines = linecache.getlines(path, function.__globals__) or _typed_lines(function)
    return Source(lines, path == _COMMAND or _was_edited(path)) if lines else None


def _typed_lines(function: FunctionType) -> list[str]:
    try:
        return inspect.findsource(function)[0]
    except (OSError, TypeError):
        # Before Python 3.13, only the command line remembers the text of `python -c`.
        launched = sys.orig_argv[: len(sys.orig_argv) - len(sys.argv) + 1]
        if function.__code__.co_filename == _COMMAND and len(launched) > 1 and launched[-2].endswith("c"):
            return [line + "\n" for line in launched[-1].split("\n")]
        return []


def _was_edited(path: str) -> bool:
    entry: Any = linecache.cache.get(path, ())
    if len(entry) < 4 or entry[1] is None:  # a cell or an archive: no editor reaches it
        return False
    try:
        status = os.stat(entry[3])
    except OSError:
        return True
    return max(status.st_mtime, status.st_ctime) >= _IMPORTED_AT


def find_definition(source: Source, code: CodeType) -> Definition | None:
    """The node that `code` was compiled from, if `source` has it."""
    text = "".join(source.lines)
    try:
        found = [node for node in _spanning(_compile(text, ast.PyCF_ONLY_AST), code) if _defines(node, code)]
        # Import hooks change bytecode too, so it is compared only where the text is in doubt.
        if found and source.in_doubt and not any(name.startswith("@py") for name in code.co_varnames):
            twins = (c for c in nested_code(_compile(text, 0)) if c.co_firstlineno == code.co_firstlineno)
            if _fingerprint(code) not in map(_fingerprint, twins):
                return None
    except (SyntaxError, ValueError):
        return None
    return found[-1] if found else None


@functools.lru_cache(maxsize=32)
def _compile(text: str, flags: int) -> Any:
    with warnings.catch_warnings(action="ignore"):  # Python gave them when it ran the text
        return compile(text, "<source>", "exec", flags | ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)


def _first_line(node: Any) -> int:
    return int(min(part.lineno for part in (node, *getattr(node, "decorator_list", ()))))


def _spanning(module: ast.Module, code: CodeType) -> Iterator[Any]:
    """The nodes that include the first line of `code`, outer ones first."""
    pending: list[Any] = [module]
    while pending:
        node = pending.pop()
        if not hasattr(node, "lineno") or _first_line(node) <= code.co_firstlineno <= node.end_lineno:
            yield node
            pending += ast.iter_child_nodes(node)


def _defines(node: Any, code: CodeType) -> bool:
    if not isinstance(node, Definition) or _first_line(node) != code.co_firstlineno:
        return False
    if not isinstance(node, ast.Lambda):
        return node.name == code.co_name
    if code.co_name != "<lambda>":
        return False
    # A line may hold several lambdas, so go by where the instructions come from.
    start, end = (node.body.lineno, node.body.col_offset), (node.body.end_lineno, node.body.end_col_offset)
    spans: list[Any] = [span for span in code.co_positions() if span[3]]
    if not spans:  # Python 3.12 gives none to a lambda that returns a constant, but any with the same code will do
        twin = [c for c in compile(ast.Expression(node), "<source>", "eval").co_consts if isinstance(c, CodeType)][-1]
        return (twin.co_code, repr(twin.co_consts), twin.co_varnames) == (
            code.co_code,
            repr(code.co_consts),
            code.co_varnames,
        )
    within = [span for span in spans if start <= (span[0], span[2]) and (span[1], span[3]) <= end]
    whole = [span for span in spans if (span[0], span[2]) == (node.lineno, node.col_offset)]
    return bool(within) and len(within) + len(whole) == len(spans)


def nested_code(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from nested_code(constant)


def _fingerprint(code: CodeType) -> list[Any]:
    steps: list[Any] = [code.co_name, code.co_varnames]
    for step in dis.get_instructions(code):
        if step.opname not in _INCIDENTAL:
            operand = None if step.opcode in dis.hasjrel else step.argval
            operand = _fingerprint(operand) if isinstance(operand, CodeType) else operand
            name = step.opname.replace("LOAD_METHOD", "LOAD_ATTR")
            steps.append((name, operand if operand == operand else "nan", step.positions))
    return steps
