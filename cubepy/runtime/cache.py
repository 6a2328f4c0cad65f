"""Compiled shaders on disk, so that the next process compiles none of them again.

An entry is a SHA-256 of the rest, a line of JSON, the shader's code and the driver's own data.
The cache is only ever an aid: one that is damaged or cannot be written is a miss.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import json
import os
import re
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from cubepy.backends.shader import Shader
from cubepy.runtime import drafts

MAX_BYTES = 512 << 20
SHADER_SUFFIX = ".shader"
TUNING_SUFFIX = ".tuning"
# The folder may be any that the user names, so nothing else is ever deleted. Older releases' drafts have the numbers.
_OUR_NAME = re.compile(r"[0-9a-f]{64}(\.\d+\.\d+)?\.\w+")
_PACKAGE = Path(__file__).parents[1]
_IMPORTED_AT = time.time()


def cache_folder() -> Path:
    if chosen := os.environ.get("CUBEPY_CACHE_DIR"):
        return Path(chosen).expanduser()
    import platformdirs

    return platformdirs.user_cache_path("cubepy", appauthor=False)


@functools.cache
def _compiler_digest() -> bytes:
    """The package's own source, so that any edit or upgrade leaves old entries behind."""
    digest = hashlib.sha256(f"{sys.version_info[:2]} {np.__version__}".encode())
    changes = []
    for folder, subfolders, names in os.walk(_PACKAGE):
        subfolders[:] = sorted(set(subfolders) - {"__pycache__"})
        for name in sorted(names):
            if name.endswith((".py", ".pyc")):
                path = Path(folder, name)
                digest.update(name.encode() + path.read_bytes())
                changes.append(path.stat().st_mtime)
    # In a zip file, or after an upgrade under a running process, the files do not tell what code is running.
    if not changes or any(_IMPORTED_AT < change <= time.time() for change in changes):
        digest.update(os.urandom(16))
    return digest.digest()


def key_for(description: str) -> str:
    return hashlib.sha256(_compiler_digest() + description.encode(errors="backslashreplace")).hexdigest()


def _is_trusted(status: os.stat_result) -> bool:
    """Shader code runs with our rights, so take none that another user may have written."""
    return not hasattr(os, "geteuid") or (status.st_uid in (os.geteuid(), 0) and not status.st_mode & 0o022)


def path_for(key: str) -> Path:
    return cache_folder() / (key + SHADER_SUFFIX)


def load(path: Path) -> tuple[Shader, bytes] | None:
    try:
        with open(path, "rb") as file:
            entry = file.read() if _is_trusted(os.fstat(file.fileno())) else b""
    except OSError:
        return None
    with contextlib.suppress(OSError):
        os.utime(path)  # trimming goes by it
    if entry[:32] != _checksum(path.stem, entry[32:]):
        return None
    header, _, payload = entry[32:].partition(b"\n")
    metadata = json.loads(header)
    return Shader.restore(metadata, payload[: metadata["code_bytes"]]), payload[metadata["code_bytes"] :]


def store(path: Path, shader: Shader, driver_data: bytes) -> None:
    header = json.dumps({**shader.metadata(), "code_bytes": len(shader.code)})
    body = header.encode() + b"\n" + shader.code + driver_data
    write(path, _checksum(path.stem, body) + body)
    # No process knows what the others have stored. So the key, which is as good as random, picks the stores that look
    # at the whole folder: some sixteen, while the eighth that a look leaves free is filled again.
    if int(path.stem[:8], 16) * (MAX_BYTES // 128) < len(body) << 32:
        trim(MAX_BYTES - MAX_BYTES // 8)


def write(path: Path, data: bytes) -> None:
    """An entry, if the cache can take it."""
    with contextlib.suppress(OSError):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        drafts.replace(path, [data], is_cache=True)


def _scan(suffix: str) -> Iterator[tuple[str, os.stat_result]]:
    with contextlib.suppress(OSError), os.scandir(cache_folder()) as files:
        for file in files:
            if file.name.endswith(suffix) and _OUR_NAME.fullmatch(file.name):
                with contextlib.suppress(OSError):  # another process may have just deleted it
                    yield file.name, file.stat()


def entries(suffix: str) -> dict[Path, os.stat_result]:
    folder = cache_folder()
    return {folder / name: status for name, status in _scan(suffix)}


def trim(limit: int) -> None:
    """Delete the shaders that have gone unused the longest, until the rest fit in `limit` bytes."""
    # A list of them all would take megabytes, and most looks find that they fit.
    if sum(status.st_size for _, status in _scan(SHADER_SUFFIX)) <= limit:
        return
    for _, size, name in sorted((-status.st_mtime, status.st_size, name) for name, status in _scan(SHADER_SUFFIX)):
        limit -= size
        if limit < 0:
            with contextlib.suppress(OSError):
                (cache_folder() / name).unlink()


def _checksum(key: str, body: bytes) -> bytes:
    return hashlib.sha256(key.encode() + body).digest()
