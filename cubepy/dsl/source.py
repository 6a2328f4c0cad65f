"""Finds the text of a function, wherever Python ran it, and makes sure that it is the text that ran."""

from __future__ import annotations
import __future__

import ast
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
        # pytest rewrites a function that asserts, which then equals no text.
        is_checked = source.in_doubt and not any(name.startswith("@py") for name in code.co_varnames)
        if found and is_checked and not _compiles_to(text, code):
            return None
    except (SyntaxError, ValueError):
        return None
    return found[-1] if found else None


def enclosing_variables(source: Source, code: CodeType) -> set[str]:
    """The names of all variables of the functions around `code`, whether it captures them or not."""
    functions = nested_code(_compile("".join(source.lines), 0))
    around = (each for each in functions if code.co_qualname.startswith(f"{each.co_qualname}.<locals>."))
    return {name for each in around for name in (*each.co_varnames, *each.co_cellvars)}


def _compiles_to(text: str, code: CodeType) -> bool:
    """By the equality of code objects, which covers their instructions, constants, names and columns."""
    wanted, flags = _comparable(code), code.co_flags & __future__.annotations.compiler_flag
    # An editor may have run one statement alone, and Python compiles calls differently without the imports above.
    parts = [text, *(ast.Module([node], []) for node in _compile(text, ast.PyCF_ONLY_AST).body if _spans(node, code))]
    candidates = (each for part in parts for each in nested_code(_compile(part, flags)))
    return any(each.co_firstlineno == code.co_firstlineno and _comparable(each) == wanted for each in candidates)


def _comparable(code: CodeType) -> CodeType:
    """Without NaN among its constants, which would equal no other."""
    constants = (_comparable(c) if isinstance(c, CodeType) else c if c == c else "nan" for c in code.co_consts)
    return code.replace(co_consts=tuple(constants))


@functools.lru_cache(maxsize=32)
def _compile(source: str | ast.Module, flags: int) -> Any:
    with warnings.catch_warnings(action="ignore"):  # Python gave them when it ran the text
        return compile(source, "<source>", "exec", flags | ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)


def _first_line(node: Any) -> int:
    return int(min(part.lineno for part in (node, *getattr(node, "decorator_list", ()))))


def _spans(node: Any, code: CodeType) -> bool:
    return not hasattr(node, "lineno") or _first_line(node) <= code.co_firstlineno <= node.end_lineno


def _spanning(module: ast.Module, code: CodeType) -> Iterator[Any]:
    """The nodes that include the first line of `code`, outer ones first."""
    pending: list[Any] = [module]
    while pending:
        node = pending.pop()
        if _spans(node, code):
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
        *_, alone = nested_code(compile(ast.Expression(node), "<source>", "eval"))
        return alone.replace(co_flags=code.co_flags) == code
    within = [span for span in spans if start <= (span[0], span[2]) and (span[1], span[3]) <= end]
    whole = [span for span in spans if (span[0], span[2]) == (node.lineno, node.col_offset)]
    return bool(within) and len(within) + len(whole) == len(spans)


def nested_code(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from nested_code(constant)
