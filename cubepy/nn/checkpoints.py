"""All that training needs to go on, in one record, so that its parts are always from the same step."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from cubepy.dsl.foreign import as_numpy
from cubepy.dsl.types import HostArray
from cubepy.errors import ArgumentError, DTypeError, RecordError
from cubepy.nn import records
from cubepy.nn.files import PathName
from cubepy.tensors import Tensor
from cubepy.tensors.ops.randomness import generator

_STATE_KEY, _ARRAY = "cubepy_checkpoint", "$array"


def _packed(name: str, value: Any, arrays: dict[str, HostArray]) -> Any:
    """`value` as JSON's types, with its arrays moved to `arrays`."""
    if isinstance(value := as_numpy(value), Tensor | np.ndarray):
        while name in arrays:  # "a.b" within "c", and "b" within "c.a"
            name += "_"
        arrays[name] = np.asarray(value)
        return {_ARRAY: name}
    if isinstance(value, Mapping):
        packed = {str(key): _packed(f"{name}.{key}", item, arrays) for key, item in value.items()}
        if len(packed) < len(value) or _ARRAY in packed:
            raise ArgumentError(
                f"the keys of {name} are saved as text, so they must differ as text, and not be {_ARRAY}"
            )
        return packed
    if isinstance(value, list | tuple):
        return [_packed(f"{name}.{k}", item, arrays) for k, item in enumerate(value)]
    if isinstance(value, np.generic):
        return value.item()
    if not isinstance(value, str | int | float | None):
        raise DTypeError(f"a checkpoint holds arrays, numbers, strings, lists and dicts, and {name} is {value!r}")
    return value


def save_checkpoint(path: PathName, /, **parts: Any) -> None:
    """Write the random state and each part: an object with a `state_dict`, or plain data such as an epoch's number."""
    arrays: dict[str, HostArray] = {}
    states = {name: part.state_dict() if hasattr(part, "state_dict") else part for name, part in parts.items()}
    packed = {name: _packed(name, state, arrays) for name, state in states.items()}
    records.write(path, arrays, metadata={_STATE_KEY: json.dumps({"random": generator.position(), "parts": packed})})


def load_checkpoint(path: PathName, /, **parts: Any) -> dict[str, Any]:
    """Restore the random state and these objects, and return the other parts. If any does not fit, none changes."""
    for name, part in parts.items():
        if not hasattr(part, "load_state_dict"):
            raise DTypeError(f"`{name}` has no load_state_dict. Leave it out, and take its value from the result.")
    (arrays, metadata), file = records.read_file(path), os.fspath(path)
    if _STATE_KEY not in metadata:
        raise RecordError(f"{file} holds weights only, and is no checkpoint. Read it with `module.load(path)`.")
    try:
        saved = json.loads(metadata[_STATE_KEY], object_hook=lambda x: arrays[x[_ARRAY]] if _ARRAY in x else x)
        states, (seed, draws) = dict(saved["parts"]), map(int, saved["random"])
    except (ValueError, KeyError, TypeError) as error:
        raise RecordError(f"{file} is a damaged checkpoint ({error!r})") from None
    if missing := [name for name in parts if name not in states]:
        raise RecordError(f"{file} has no {' and no '.join(missing)}, only {', '.join(states)}")
    earlier: dict[str, Any] = {}
    for name, part in parts.items():
        before = part.state_dict()
        try:
            part.load_state_dict(states.pop(name))
        except BaseException as error:
            for loaded, state in reversed(earlier.items()):  # a schedule's state has its optimizer's rates
                parts[loaded].load_state_dict(state)
            if not isinstance(error, ValueError | KeyError | TypeError | OverflowError):
                raise
            problem = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise RecordError(f"{file}: its {name} does not fit: {problem}") from None
        earlier[name] = before
    generator.restart(seed, draws)
    return states
