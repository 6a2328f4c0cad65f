"""Keeps embedding tables of the types int4 and uint4 at two codes to a byte, though no tensor has such a dtype."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from onnx import TensorProto, numpy_helper

from cubepy.dsl.types import HostArray
from cubepy.importers.onnx.graph import Graph
from cubepy.importers.onnx.translation import Stored
from cubepy.importers.onnx.weights import GATHER_PACKED, Use


def _in_bytes(codes: HostArray, is_signed: bool) -> HostArray:
    """Unsigned, so that 8 stands for a signed 0, as it does by default among bytes."""
    unsigned = (codes.astype(np.int8) + 8 * is_signed).astype(np.uint8)
    even = np.pad(unsigned, [(0, 0)] * (codes.ndim - 1) + [(0, codes.shape[-1] % 2)])
    packed: HostArray = even[..., ::2] | even[..., 1::2] << 4
    return packed


def packed_tables(
    graph: Graph, stored: Mapping[int, Stored], uses: Mapping[int, list[Use]], read: Callable[[Any], HostArray]
) -> Iterator[tuple[int, Stored]]:
    """The data and zero points of each GatherBlockQuantized that means the same with them as uint8."""
    for node in graph.all_nodes():
        slots = [slot for slot in node.inputs[::3] if slot] if node.op.name == GATHER_PACKED else []
        if not slots or not all(slot in stored and len(uses[slot]) == 1 for slot in slots):
            continue
        kinds, shape = [getattr(stored[slot].data, "data_type", 0) for slot in slots], stored[slots[0]].data.dims
        is_signed = set(kinds) == {TensorProto.INT4}
        takes_rows = len(shape) > 1 and shape[-1] % 2 == 0 and node.attributes.get("gather_axis", 0) == 0
        if takes_rows and node.attributes.get("bits", 4) == 4 and (is_signed or kinds == [TensorProto.UINT4] * 2):
            for slot in slots:
                data = numpy_helper.from_array(_in_bytes(read(stored[slot].data), is_signed))
                yield slot, stored[slot]._replace(data=data)
