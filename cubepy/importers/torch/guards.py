"""The conditions on its inputs' sizes under which a traced graph is right."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from types import CodeType, SimpleNamespace
from typing import Any, NamedTuple

import sympy
from torch.utils._sympy.printers import PythonPrinter
from torch.utils._sympy.solve import try_solve

from cubepy.errors import UnsupportedTorchError
from cubepy.importers.torch.ops.sizes import ARITHMETIC
from cubepy.kernels.layout import Shape
from cubepy.runtime.sizes.symbols import maximum, minimum

_FUNCTIONS = SimpleNamespace(**ARITHMETIC)
_NAMES = {"math": _FUNCTIONS, "torch": _FUNCTIONS, "inf": math.inf, "max": maximum, "min": minimum}


class Guard(NamedTuple):
    text: str  # a Python expression, of a list `shapes`
    code: CodeType

    def holds(self, shapes: Sequence[Shape]) -> bool:
        return bool(eval(self.code, {**_NAMES, "shapes": shapes}))

    def in_words(self, names: Sequence[str]) -> str:
        return re.sub(r"shapes\[(\d+)\]", lambda found: f"{names[int(found[1])]}.shape", self.text)


def _guard(text: str) -> Guard:
    return Guard(text, compile(text, __file__, "eval"))  # so that errors look further for the user's line


def of_shapes(examples: Sequence[Any], ranges: Mapping[Any, Any], tries_ones: bool) -> list[Guard]:
    """Fixed sizes, ranges, and sizes that follow from others."""
    sizes = {
        f"shapes[{k}][{axis}]": sympy.Integer(size) if isinstance(size, int) else size.node.expr
        for k, example in enumerate(examples)
        for axis, size in enumerate(example.shape)
    }
    texts, known = [], dict[Any, Any]()
    for place, size in sorted(sizes.items(), key=lambda pair: not pair[1].is_Symbol):
        unknown = size.free_symbols - known.keys()
        if len(unknown) == 1:
            symbol, own = unknown.pop(), sympy.Symbol(place, integer=True)
            if solved := try_solve(sympy.Eq(size.xreplace(known), own), symbol):
                known[symbol] = solved[1]
            if (factor := size.coeff(symbol)).is_Integer and factor > 1:
                rest = PythonPrinter().doprint((size - factor * symbol).xreplace(known))
                texts.append(f"({place} - ({rest})) % {factor} == 0")
        elif not unknown:
            texts.append(f"{place} == {PythonPrinter().doprint(size.xreplace(known))}")
        if size in ranges:
            # As in PyTorch, a least size of 2 may only say that the tracer did not try 0 and 1.
            texts += [f"{place} >= {ranges[size].lower}"] if ranges[size].lower > (0 if tries_ones else 2) else []
            texts += [f"{place} <= {ranges[size].upper}"] if ranges[size].upper.is_Integer else []
    return list(map(_guard, texts))


def of_code(conditions: Iterable[str], paths: Sequence[str]) -> list[Guard]:
    """From the tracer's own, which name each input by a path such as `L['x'][0]`."""
    texts = []
    for text in dict.fromkeys(conditions):
        for k, path in enumerate(paths):
            starred = re.sub(r"^L\['(\w+)_(\d+)'\]", r"L['\1'][\2]", path)  # one of `*args`
            for spelling in (path, starred, f"L['kwargs']{path[1:]}"):
                text = text.replace(f"{spelling}.size()", f"shapes[{k}]")
        if ".stride()" in text or ".storage_offset()" in text:  # which nothing here depends on
            continue
        if "L[" in text:
            raise UnsupportedTorchError(f"the model was exported under a condition that cannot be checked: {text}")
        texts.append(text)
    return list(map(_guard, texts))
