"""Gives each weight a width: the one that was asked for, or a wider one if the outputs suffer from that."""

from __future__ import annotations

import fnmatch
import math
from collections.abc import Iterable, Mapping, Sequence

from cubepy.dsl.types import HostArray
from cubepy.errors import ArgumentError, DTypeError
from cubepy.nn.inference import Evaluating, Inference, Result
from cubepy.nn.module import Module
from cubepy.quantize.report import deviation
from cubepy.quantize.storage import BITS, quantized
from cubepy.quantize.uses import Weight
from cubepy.runtime.device import Device

TOLERANCE = 0.01  # the relative error of an output, beyond which weights are widened
SPARE_BITS = 1.5  # for each element on average, to widen them with
_MAX_ERROR = 10.0  # the error that stands for a NaN, or for anything worse


def require_widths(weights: object, widths: object) -> None:
    if not isinstance(widths, Mapping) or not all(isinstance(pattern, str) for pattern in widths):
        raise DTypeError(f'widths maps names of weights to widths, as in {{"fc.*": "f16"}}, and is not {widths!r}')
    for width in (weights, *widths.values()):
        if not isinstance(width, str) or width not in BITS:
            raise ArgumentError(f"weights can be {', '.join(map(repr, reversed(BITS)))}, not {width!r}")


def _pinned(names: Iterable[str], widths: Mapping[str, str]) -> dict[str, str]:
    """Of the patterns that match a name, the last counts."""
    names, pinned = list(names), dict[str, str]()
    for pattern, width in widths.items():
        if not (matches := [pattern] if pattern in names else [n for n in names if fnmatch.fnmatchcase(n, pattern)]):
            listed = ", ".join(names[:20]) + ", ..." * (len(names) > 20)
            raise ArgumentError(f"{pattern!r} matches none of the weights that can be smaller: {listed or 'none'}")
        pinned |= dict.fromkeys(matches, width)
    return pinned


def _measured(results: Iterable[Result]) -> list[HostArray]:
    """A call that returns nothing is judged by what it writes."""
    return [x.numpy() for result in results for x in result.tensors or [value for _, value in result.written]]


class Quantization:
    """`widths` holds each weight's by name, and `substitutes` what stands in for it by id."""

    def __init__(
        self,
        inferences: Sequence[Inference],
        found: Mapping[str, Weight],
        originals: Sequence[Result],
        asked: str,
        widths: Mapping[str, str],
        max_bytes: float = math.inf,
        device: Device | None = None,
    ) -> None:
        """No weight is widened beyond `max_bytes`. Each is rounded on `device`, or else on its own."""
        self._device = device
        self._inferences, self._found, self._original = inferences, found, _measured(originals) if found else []
        self.widths: dict[str, str] = {}
        self.substitutes: dict[int, Module] = {}
        pinned = _pinned(found, widths)
        for name, weight in found.items():
            least = BITS[pinned.get(name, asked)]
            self._set_width(name, next(width for width in weight.widths if BITS[width] >= least))
        free = [name for name in found if name not in pinned and self.widths[name] != "f32"]
        if free and self._error(free) > TOLERANCE:
            self._widen_the_sensitive(free, max_bytes)

    def _set_width(self, name: str, width: str) -> None:
        weight, self.widths[name] = self._found[name], width
        self.substitutes.pop(id(weight.tensor), None)
        if width != "f32":
            self.substitutes[id(weight.tensor)] = quantized(weight.tensor, width, weight.is_transposed, self._device)

    def _error(self, names: Iterable[str]) -> float:
        """That of the worst output, when only these weights are quantized."""
        owners = (id(self._found[name].tensor) for name in names)
        substitutes = {owner: self.substitutes[owner] for owner in owners}
        outputs = _measured(each.run(Evaluating(substitutes))[0] for each in self._inferences)
        errors = [deviation(x, y).relative for x, y in zip(outputs, self._original, strict=True)]
        return max(error if error < _MAX_ERROR else _MAX_ERROR for error in errors)

    def _widen_the_sensitive(self, names: list[str], max_bytes: float) -> None:
        """First those that remove the most error for each byte. Errors are taken to add as squares."""
        found = self._found
        wider = {name: found[name].widths[found[name].widths.index(self.widths[name]) + 1] for name in names}
        costs = {name: found[name].bytes(wider[name]) - found[name].bytes(self.widths[name]) for name in names}
        spare = sum(found[name].tensor.size for name in names) * SPARE_BITS / 8
        squares = {name: self._error([name]) ** 2 for name in names}
        remaining = sum(squares.values())
        error_floor = remaining / len(names) / 10  # one example can miss a weight, as zeros miss the first layer's
        for name in sorted(names, key=lambda name: -(squares[name] + error_floor) / costs[name]):
            fits = costs[name] <= spare and found[name].bytes(wider[name]) <= max_bytes
            if fits and math.sqrt(max(remaining, 0)) > TOLERANCE:
                self._set_width(name, wider[name])
                spare, remaining = spare - costs[name], remaining - squares[name]
