"""The winners found so far, for each device and driver: in memory, in the cache, and in files to ship.

A file is JSON, `{"format": "cubepy tuning", "version": 1, "devices": {device: {problem: winner}}}`. A winner only
names one of the candidates that the program itself offers, so a file cannot make it run anything else.
"""

from __future__ import annotations

import hashlib
import json
import math
import threading
from pathlib import Path
from typing import NamedTuple

from cubepy.errors import ArgumentError
from cubepy.runtime import cache
from cubepy.runtime.stream import Destination

_FORMAT, _VERSION = "cubepy tuning", 1
MAX_FILE_BYTES = 64 << 20


class Winner(NamedTuple):
    candidate: str
    seconds: float
    is_final: bool  # false if time ran out before all had been tried


Table = dict[str, dict[str, Winner]]

_lock = threading.RLock()
_known: Table = {}
_shipped: Table = {}


def _device_of(queue: Destination) -> str:
    return f"{queue.label}, {queue.identity}"


def _path_for(device: str) -> Path:
    return cache.cache_folder() / (hashlib.sha256(device.encode()).hexdigest() + cache.TUNING_SUFFIX)


def _cached(path: Path) -> Table:
    try:
        return read(path)
    except (OSError, ArgumentError):
        return {}


def find(queue: Destination, problem: str) -> Winner | None:
    device = _device_of(queue)
    if device not in _known:
        with _lock:
            _known.setdefault(device, _cached(_path_for(device)).get(device, {}))
    return _shipped.get(device, {}).get(problem) or _known[device].get(problem)


def remember(queue: Destination, problem: str, winner: Winner) -> None:
    device = _device_of(queue)
    path = _path_for(device)
    with _lock:
        _shipped.get(device, {}).pop(problem, None)
        # Read again, for what other processes have found meanwhile.
        _known[device] = _known.get(device, {}) | _cached(path).get(device, {}) | {problem: winner}
        cache.write(path, encode({device: _known[device]}))


def everything() -> Table:
    found: Table = {}
    with _lock:
        for table in (*map(_cached, sorted(cache.entries(cache.TUNING_SUFFIX))), _known, _shipped):
            for device, winners in table.items():
                found[device] = found.get(device, {}) | winners
    return {device: winners for device, winners in found.items() if winners}


def adopt(table: Table) -> None:
    with _lock:
        for device, winners in table.items():
            _shipped[device] = _shipped.get(device, {}) | winners


def encode(table: Table) -> bytes:
    devices = {device: {problem: w._asdict() for problem, w in winners.items()} for device, winners in table.items()}
    return json.dumps({"format": _FORMAT, "version": _VERSION, "devices": devices}, indent=1, sort_keys=True).encode()


def read(path: Path) -> Table:
    with path.open("rb") as file:
        data = file.read(MAX_FILE_BYTES + 1)
    if len(data) > MAX_FILE_BYTES:
        raise ArgumentError(f"{path} is not a tuning file: it is larger than {MAX_FILE_BYTES:,} bytes")
    try:
        whole = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise ArgumentError(f"{path} is not a tuning file, which is JSON: {error}") from None
    if not isinstance(whole, dict) or whole.get("format") != _FORMAT:
        raise ArgumentError(f"{path} is not a tuning file. cb.save_tuning writes those.")
    if whole.get("version") != _VERSION:
        raise ArgumentError(
            f"{path} has format version {whole.get('version')!r}, and this cubepy reads {_VERSION}. Upgrade cubepy."
        )
    try:
        return {
            device: {problem: _winner(fields) for problem, fields in winners.items()}
            for device, winners in whole["devices"].items()
        }
    except (AttributeError, KeyError, TypeError, OverflowError):
        raise ArgumentError(f"{path} is a damaged tuning file. Write it again with cb.save_tuning.") from None


def _winner(fields: dict[str, object]) -> Winner:
    candidate, seconds, is_final = (fields[name] for name in Winner._fields)
    if not (isinstance(candidate, str) and isinstance(seconds, int | float) and math.isfinite(seconds)):
        raise TypeError
    return Winner(candidate, seconds, is_final is True)
