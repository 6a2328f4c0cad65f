"""Reads users' files, and replaces them atomically, with errors that name the path."""

from __future__ import annotations

import os
import reprlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from cubepy.errors import DTypeError, RecordAccessError, RecordNotFoundError
from cubepy.runtime import drafts

PathName = str | os.PathLike[str]


def access_error(action: str, path: PathName, error: OSError) -> RecordAccessError:
    kind = RecordNotFoundError if isinstance(error, FileNotFoundError) else RecordAccessError
    return kind(f"cannot {action} {os.fspath(path)}: {error.strerror or error}")


def as_path(path: object, what: str = "a record") -> Path:
    if not isinstance(path, str | bytes | os.PathLike) or "\0" in os.fsdecode(path):
        raise DTypeError(f"{what} is named by a path, not by {reprlib.repr(path)}")
    return Path(os.fsdecode(path))


def replace_file(path: PathName, parts: Iterable[Any]) -> None:
    """Whenever the process dies, the file is the old one or the new one."""
    try:
        drafts.replace(as_path(path), list(parts))
    except OSError as error:
        raise access_error("write", path, error) from error


def remove_drafts(path: PathName) -> None:
    """Those that killed processes left beside this file."""
    drafts.sweep(Path(os.path.realpath(as_path(path))).parent)


def read_bytes(path: PathName) -> bytes:
    try:
        return as_path(path).read_bytes()
    except OSError as error:
        raise access_error("read", path, error) from error
