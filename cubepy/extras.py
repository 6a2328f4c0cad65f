"""What to say when an optional package is missing."""

from __future__ import annotations

import importlib

from cubepy.errors import MissingExtraError

_DISTRIBUTION = "cubepy-gpu"


def how_to_install(extra: str) -> str:
    """Once cubepy is installed, from wherever, pip takes its name for that copy and fetches only the extra."""
    from importlib import metadata

    try:
        metadata.distribution(_DISTRIBUTION)
    except metadata.PackageNotFoundError:
        return f'pip install ".[{extra}]", in cubepy\'s folder'
    return f'pip install "{_DISTRIBUTION}[{extra}]"'


def require_extra(extra: str, user: str, *modules: str) -> None:
    try:
        for module in modules:
            importlib.import_module(module)
    except ImportError as error:
        raise MissingExtraError(f"{user} needs the `{extra}` extra ({error}). Run: {how_to_install(extra)}") from None
