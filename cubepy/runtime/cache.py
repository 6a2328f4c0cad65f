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
import sys
import threading
import time
from pathlib import Path

import numpy as np

from cubepy.backends.shader import Shader

MAX_BYTES = 512 << 20
_SUFFIX = ".shader"
TUNING_SUFFIX = ".tuning"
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


def load(key: str) -> tuple[Shader, bytes] | None:
    path = cache_folder() / (key + _SUFFIX)
    try:
        entry = path.read_bytes()
    except OSError:
        return None
    if entry[:32] != _checksum(key, entry[32:]):
        return None
    header, _, payload = entry[32:].partition(b"\n")
    metadata = json.loads(header)
    return Shader.restore(metadata, payload[: metadata["code_bytes"]]), payload[metadata["code_bytes"] :]


def store(key: str, shader: Shader, driver_data: bytes) -> None:
    header = json.dumps({**shader.metadata(), "code_bytes": len(shader.code)})
    body = header.encode() + b"\n" + shader.code + driver_data
    write(cache_folder() / (key + _SUFFIX), _checksum(key, body) + body)
    if key.startswith("00"):  # one store in 256 pays for a look at the whole folder
        with contextlib.suppress(OSError):
            trim(cache_folder(), MAX_BYTES)


def write(path: Path, data: bytes) -> None:
    """An entry, if the cache can take it."""
    with contextlib.suppress(OSError):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        replace(path, data, mode=0o600)


def replace(path: Path, data: bytes, mode: int) -> None:
    """Readers see the old file or the new one, never a part."""
    draft = path.with_name(f"{path.stem}.{os.getpid()}.{threading.get_ident()}{path.suffix}")
    try:
        with open(draft, "wb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            file.write(data)
        os.replace(draft, path)
    except BaseException:
        with contextlib.suppress(OSError):
            draft.unlink()
        raise


def entries(suffix: str) -> list[Path]:
    return sorted(cache_folder().glob("*" + suffix))


def trim(folder: Path, limit: int) -> None:
    """Delete the oldest entries until the rest fit in `limit` bytes."""
    entries = sorted(((path.stat(), path) for path in folder.glob("*" + _SUFFIX)), key=lambda entry: -entry[0].st_mtime)
    for status, path in entries:
        limit -= status.st_size
        if limit < 0:
            path.unlink(missing_ok=True)


def _checksum(key: str, body: bytes) -> bytes:
    return hashlib.sha256(key.encode() + body).digest()
