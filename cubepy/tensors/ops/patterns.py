"""The shape patterns of `einsum` and `rearrange`: one grammar, and errors that point into the text."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from cubepy.errors import DTypeError, ShapeError

ELLIPSIS, UNIT = "...", "1"

_GRAMMAR = r"""
    start: term ("," term)* ["->" term]
    term: (_axis | group)*
    group: OPEN _axis* CLOSE
    _axis: NAME | ELLIPSIS | UNIT

    NAME: /[^\W\d]\w*/
    UNIT: /1(?!\w)/
    ELLIPSIS: "..."
    OPEN: "("
    CLOSE: ")"
    %ignore /\s/
"""


class Axis(NamedTuple):
    """A name, `...` or `1`."""

    name: str
    start: int
    end: int


class Group(NamedTuple):
    """Axes in parentheses."""

    axes: tuple[Axis, ...]
    start: int
    end: int


Term = tuple[Axis | Group, ...]


class Pattern(NamedTuple):
    text: str
    inputs: tuple[Term, ...]
    output: Term | None

    def error(self, problem: str, parts: Sequence[Axis | Group] = ()) -> ShapeError:
        """With carets from the first of `parts` to the last, or under all of the text."""
        start, end = (parts[0].start, parts[-1].end) if parts else (0, len(self.text))
        return _error(self.text, problem, start, end)


def _error(text: str, problem: str, start: int, end: int) -> ShapeError:
    line = "".join(" " if character.isspace() else character for character in text)
    return ShapeError(f"{problem}\n    {line}\n    {' ' * start}{'^' * max(end - start, 1)}")


@functools.cache
def _parser() -> Any:
    import lark  # here, to keep `import cubepy` quick

    return lark.Lark(_GRAMMAR, parser="lalr", lexer="basic")


def _part(node: Any) -> Any:
    if isinstance(node, str):
        token: Any = node
        return Axis(str(token), token.start_pos, token.end_pos)
    opening, *axes, closing = node.children
    return Group(tuple(map(_part, axes)), opening.start_pos, closing.end_pos)


def parse(name: str, text: object) -> Pattern:
    if not isinstance(text, str):
        raise DTypeError(f"{name}'s pattern must be a string, not a {type(text).__name__}")
    return _parsed(name, text)


@functools.lru_cache(maxsize=512)
def _parsed(name: str, text: str) -> Pattern:
    from lark import UnexpectedCharacters, UnexpectedToken

    try:
        *inputs, output = _parser().parse(text).children
    except UnexpectedCharacters as error:
        at = error.pos_in_stream or 0
        raise _error(text, f"{name}'s pattern cannot have `{text[at]}` here", at, at + 1) from None
    except UnexpectedToken as error:
        token, before = error.token, text if error.token.type == "$END" else text[: error.token.start_pos]
        if before.count("(") > before.count(")") and token != "(":
            at = before.rindex("(")
            raise _error(text, f"this `(` of {name}'s pattern is not closed", at, at + 1) from None
        raise _error(text, f"{name}'s pattern cannot have `{token}` here", token.start_pos, token.end_pos) from None
    terms = tuple(tuple(map(_part, term.children)) for term in inputs)
    return Pattern(text, terms, None if output is None else tuple(map(_part, output.children)))
