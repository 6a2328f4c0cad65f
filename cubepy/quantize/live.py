"""`cb.deploy.quantize`: a module with smaller weights, which runs like any other."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping
from typing import Any

from cubepy.errors import DTypeError
from cubepy.nn.inference import Evaluating, Inference
from cubepy.nn.module import Module
from cubepy.nn.stored import StoredWeight
from cubepy.quantize.choosing import Quantization, require_widths
from cubepy.quantize.report import QuantizeReport, deviations
from cubepy.quantize.uses import find_weights


def _replaceable(model: Module) -> set[int]:
    """The ids of what modules hold as attributes, and none holds in a list or a dict."""

    def inside(item: Any) -> Iterator[int]:
        if isinstance(item, dict | list | tuple):
            for child in item.values() if isinstance(item, dict) else item:
                yield id(child)
                yield from inside(child)

    attributes = [value for module in model.modules() for value in vars(module).values()]
    return set(map(id, attributes)).difference(*map(inside, attributes))


def _bytes(model: Module) -> int:
    return sum(each.size * each.dtype.size for each in (*model.parameters(), *model.buffers()))


def quantize(
    model: Any, example_inputs: Any, weights: str = "int8", *, widths: Mapping[str, str] | None = None
) -> tuple[Any, QuantizeReport]:
    """A copy of a module whose large weights are "f16", "int8" or "int4", and a report. The module is left as it is.

    Those to which the outputs on `example_inputs` are sensitive stay wider. `widths` sets some by name or pattern.
    """
    require_widths(weights, widths := {} if widths is None else widths)
    inference = Inference(model, example_inputs)
    if not isinstance(module := inference.model, Module):
        raise DTypeError(f"quantize takes a module, not a {type(model).__name__}. `export` takes functions too.")
    found, _, (original,) = find_weights({"": inference})
    replaceable = _replaceable(module)
    found = {name: weight for name, weight in found.items() if id(weight.tensor) in replaceable}
    quantization = Quantization([inference], found, [original], weights, widths)
    quantized = inference.model = copy.deepcopy(module, dict(quantization.substitutes))
    for each in list(quantized.modules()):
        for name, value in list(vars(each).items()):
            if isinstance(value, StoredWeight):
                setattr(each, name, value)  # from now on it reads as a tensor
    outputs = [x.numpy() for x in inference.run(Evaluating({}))[0].tensors]
    errors = deviations(original.names, outputs, [x.numpy() for x in original.tensors])
    return quantized, QuantizeReport(_bytes(module), _bytes(quantized), quantization.widths, errors)
