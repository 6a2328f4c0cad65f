"""Places in Python source, and the messages that point at them."""

from __future__ import annotations

import os
import sys
import types
import unicodedata
from dataclasses import dataclass

import numpy as np

from cubepy.errors import CompileError

_PACKAGE_FOLDER = os.path.dirname(os.path.dirname(os.path.abspath(__file__))) + os.sep
_NUMPY_FOLDER = os.path.dirname(np.__file__) + os.sep
_STANDARD_FOLDER = os.path.dirname(os.__file__)


def is_library_file(path: str) -> bool:
    return path.startswith(_PACKAGE_FOLDER)


def user_line() -> str:
    """The innermost call that is in none of cubepy, NumPy and Python's own library, as `path:line`."""
    frame: types.FrameType | None = sys._getframe(1)
    while frame is not None:
        path = frame.f_code.co_filename
        if not (
            path.startswith((_PACKAGE_FOLDER, _NUMPY_FOLDER, "<frozen")) or os.path.dirname(path) == _STANDARD_FOLDER
        ):
            return f"{path}:{frame.f_lineno}"
        frame = frame.f_back
    return ""


@dataclass(slots=True, eq=False)
class Location:
    """A span of one line. Columns count UTF-8 bytes, as `ast` does."""

    path: str
    line: int
    start: int
    end: int
    text: str
    caller: Location | None = None

    @property
    def short(self) -> str:
        return f"{os.path.basename(self.path)}:{self.line}"

    def in_user_code(self) -> Location:
        """The innermost place outside cubepy's own helpers, if there is one."""
        place: Location | None = self
        while place is not None and is_library_file(place.path):
            place = place.caller
        return place or self

    def excerpt(self) -> str:
        """The line, with carets under the span."""
        encoded = self.text.rstrip().encode()
        before = encoded[: self.start].decode(errors="replace").lstrip()
        span = encoded[self.start : self.end].decode(errors="replace")
        return f"    {self.text.strip()}\n    {' ' * _width(before)}{'^' * max(1, _width(span))}"

    def explain(self, problem: str, advice: str = "") -> str:
        """`problem`, the source, the calls that led there, and `advice`."""
        place = self.in_user_code()
        lines = [f"{place.short}: {problem}", place.excerpt()]
        caller = place.caller
        while caller is not None:
            lines.append(f"  called from {caller.short}: {caller.text.strip()}")
            caller = caller.caller
        return "\n".join([*lines, advice] if advice else lines)

    def error(self, problem: str, advice: str) -> CompileError:
        return CompileError(self.explain(problem, advice))


def _width(text: str) -> int:
    """Terminal columns: wide characters take two and combining marks none."""
    return sum(0 if unicodedata.combining(c) else 2 if unicodedata.east_asian_width(c) in "WF" else 1 for c in text)
