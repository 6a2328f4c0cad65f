"""Replaces a file atomically, through a hidden draft beside it, and removes the drafts of processes that died.

A draft is alive while its writer holds a lock, which the system lets go of however the process ends. On Windows the
lock is a second file that the writer keeps open, since an open file can be neither deleted nor renamed there.
"""

from __future__ import annotations

import contextlib
import os
import re
import secrets
import shutil
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

if sys.platform != "win32":
    import fcntl

_DRAFT_NAME = re.compile(r"\.[0-9a-f]{8}\.[0-9a-f]{16}\.(partial|lock)")
_ATTEMPTS = 8
_UNLOCKED_LIFE_S = 24 * 3600  # on a file system without locks, only its age shows that a draft is dead
_NAMES_PER_SAVE = 1000  # a larger folder is not listed at every save, or filling it would take quadratic time
_saves_until_sweep: dict[Path, int] = {}


def replace(path: Path, parts: Sequence[Any], *, is_cache: bool = False) -> None:
    """Whenever the process dies, the file is the old one or the new one.

    A user's file keeps its mode and its links, and reaches the disk. A cache's entry is private, and may be lost.
    """
    target = path if is_cache else Path(os.path.realpath(path))
    if target.exists() and not (target.is_file() or target.is_dir()):
        raise OSError("it is a device or a pipe, which saving would replace with a file")
    _sweep_if_due(target.parent)
    for attempts_left in reversed(range(_ATTEMPTS)):
        try:
            return _replace_once(target, parts, is_cache)
        except FileNotFoundError:
            # Another process may have swept it just before it was locked.
            if not attempts_left or not target.parent.is_dir():
                raise


def write_output(path: Path, data: bytes) -> None:
    """As `replace`, but a pipe or a device, such as /dev/stdout, is written to."""
    if path.exists() and not path.is_file():
        path.write_bytes(data)
    else:
        replace(path, [data])


def _replace_once(target: Path, parts: Sequence[Any], is_cache: bool) -> None:
    draft = target.parent / f".{secrets.token_hex(4)}.{secrets.token_hex(8)}.partial"
    try:
        with _locked(draft, 0o600 if is_cache else 0o666) as file:
            if not is_cache and target.is_file() and sys.platform != "win32":
                shutil.copymode(target, draft)
            file.writelines(parts)
            file.flush()
            if not is_cache:
                os.fsync(file.fileno())
            _rename(file, target)
    except BaseException:
        with contextlib.suppress(OSError):
            draft.unlink()
        raise


@contextlib.contextmanager
def _locked(draft: Path, mode: int) -> Iterator[BinaryIO]:
    if sys.platform == "win32":
        try:
            with open(draft.with_suffix(".lock"), "xb"), open(draft, "xb") as file:
                yield file
        finally:
            with contextlib.suppress(OSError):
                draft.with_suffix(".lock").unlink()
    else:
        with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            with contextlib.suppress(OSError):  # not every file system has locks
                fcntl.flock(file, fcntl.LOCK_EX)
            yield file


def _rename(draft: BinaryIO, target: Path) -> None:
    if sys.platform == "win32":
        draft.close()
        # Windows refuses while another process reads or replaces the target, so wait for that up to two seconds.
        for attempt in range(_ATTEMPTS):
            with contextlib.suppress(PermissionError):
                return os.replace(draft.name, target)
            time.sleep(0.008 * 2**attempt)
    os.replace(draft.name, target)


def _sweep_if_due(folder: Path) -> None:
    saves = _saves_until_sweep.pop(folder, 0) or 1 + sweep(folder) // _NAMES_PER_SAVE
    if saves > 1:
        _saves_until_sweep[folder] = saves - 1


def sweep(folder: Path) -> int:
    """Remove dead drafts, whichever file they were for: it may never be saved again. Gives the number of names seen."""
    try:
        names = os.listdir(folder)
    except OSError:
        return 0
    for name in filter(_DRAFT_NAME.fullmatch, names):
        with contextlib.suppress(OSError):
            _remove_if_dead(folder / name)
    return len(names)


def _remove_if_dead(draft: Path) -> None:
    if sys.platform == "win32":
        draft.with_suffix(".lock").unlink(missing_ok=True)
    else:
        with open(draft, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK)) as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except OSError as error:
                if isinstance(error, BlockingIOError) or time.time() - draft.stat().st_mtime < _UNLOCKED_LIFE_S:
                    return
    draft.unlink()
