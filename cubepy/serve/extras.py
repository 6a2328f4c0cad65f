"""What to say when an optional package is missing."""

from __future__ import annotations

import importlib

from cubepy.errors import MissingExtraError


def require_extra(extra: str, user: str, *modules: str) -> None:
    try:
        for module in modules:
            importlib.import_module(module)
    except ImportError as error:
        raise MissingExtraError(
            f'{user} needs the `{extra}` extra ({error}). In cubepy\'s folder, run: pip install ".[{extra}]"'
        ) from None
