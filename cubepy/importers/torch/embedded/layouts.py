"""Results get the strides and the shared memory that PyTorch traced, since the code after them counts on those."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch._prims_common import is_non_overlapping_and_dense_or_false
from torch.fx.experimental.symbolic_shapes import statically_known_true

from cubepy.importers.torch.embedded.buckets import expression, formula
from cubepy.importers.torch.embedded.transfers import downloaded
from cubepy.tensors import Tensor
from cubepy.tensors.ops import views


class Layout:
    def __init__(self, example: Any, known: set[str]) -> None:
        """`known` has the names of the symbols whose values a call knows beforehand."""
        self._dtype, steps = example.dtype, [example.storage_offset(), *example.stride()]
        hints = [getattr(getattr(step, "node", None), "hint", step) for step in steps[1:]]
        axes = list(range(example.ndim))
        self._order = axes if None in hints else sorted(axes, key=lambda axis: -hints[axis])
        self._back = None if self._order == axes else [self._order.index(axis) for axis in axes]
        is_known = all(str(symbol) in known for step in steps for symbol in expression(step).free_symbols)
        self.steps = list(map(formula, steps)) if is_known else []  # its offset, and then its strides
        self.is_dense = is_non_overlapping_and_dense_or_false(example) and statically_known_true(steps[0] == 0)
        self.storage = example.untyped_storage()._cdata

    def arranged(self, x: Tensor) -> Tensor:
        """With its axes in the order of memory. That is done on the device, where it is quick."""
        return x if self._back is None else views.permute_dims(x, self._order)

    def fetched(self, arranged: Tensor) -> Any:
        result = downloaded(arranged, self._dtype)
        return result if self._back is None else result.permute(self._back).detach()  # no view, to autograd


def view_groups(layouts: Mapping[int, Layout], shares: bool) -> list[dict[int, Layout]]:
    """The results that are not simply the whole of a storage of their own, by storage."""
    groups: dict[int, dict[int, Layout]] = {}
    for k, layout in layouts.items():
        if layout.steps:
            groups.setdefault(layout.storage if shares else k, {})[k] = layout
    return [group for group in groups.values() if len(group) > 1 or not all(each.is_dense for each in group.values())]


def make_views(results: list[Any], group: Mapping[int, Layout], sizes: Mapping[str, Any]) -> None:
    """Moves these results into one storage."""
    steps = {k: [step(sizes) for step in layout.steps] for k, layout in group.items() if results[k].numel()}
    ends = [
        (offset + sum((n - 1) * stride for n, stride in zip(results[k].shape, strides, strict=True)) + 1)
        * results[k].element_size()
        for k, (offset, *strides) in steps.items()
    ]
    storage = torch.zeros(max(ends, default=0), dtype=torch.uint8, device="cpu").untyped_storage()
    for k, (offset, *strides) in steps.items():
        values, once = results[k], tuple(slice(None if stride else 1) for stride in strides)
        results[k] = values.new_empty(0).set_(storage, offset, values.shape, strides)
        results[k][once] = values[once]
