"""Runs the Python file that a command names."""

from __future__ import annotations

import contextlib
import itertools
import sys
import types
from pathlib import Path
from typing import Any

from cubepy.errors import ArgumentError


def names_in(file: str) -> dict[str, Any]:
    """Its globals. What it prints goes to the standard error."""
    path = Path(file).resolve()
    try:
        code = compile(Path(file).read_bytes(), str(path), "exec", dont_inherit=True)
    except (SyntaxError, ValueError) as error:
        raise ArgumentError(f"Python cannot read {file}: {error}. Is it valid Python, saved as UTF-8?") from None
    # Not as `__main__`, so that a script's own work stays undone.
    module = sys.modules["cubepy_script"] = types.ModuleType("cubepy_script")
    module.__file__ = str(path)
    packages = list(itertools.takewhile(lambda folder: (folder / "__init__.py").is_file(), path.parents))
    module.__package__ = ".".join(folder.name for folder in reversed(packages))
    sys.path[:0] = [str(path.parent), *(str(folder.parent) for folder in packages[-1:])]
    try:
        with contextlib.redirect_stdout(sys.stderr):
            exec(code, vars(module))
    except SystemExit:
        raise ArgumentError(
            f'{file} exits when it is imported. Put its own work under `if __name__ == "__main__":`.'
        ) from None
    return vars(module)
