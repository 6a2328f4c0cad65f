"""`t[i] = row` with no graph between. Loops of it are common, and a node and its schedule cost more than the launch."""

from __future__ import annotations

import functools
import math
from typing import Any

from cubepy.dsl.location import user_line
from cubepy.dsl.types import I32, ScalarType
from cubepy.kernels.formula import reading
from cubepy.kernels.layout import Layout, Shape, View
from cubepy.kernels.updates import overwrite
from cubepy.runtime.arrays import Dense
from cubepy.runtime.launch.arguments import LateScalar
from cubepy.runtime.profiling.metadata import profiles
from cubepy.runtime.queue import Queue
from cubepy.runtime.replay.capture import capturing
from cubepy.tensors.graph import Node, can_donate
from cubepy.tensors.handle import Handle, active_mode
from cubepy.tensors.ops import creation, views
from cubepy.tensors.schedule.execution import realise
from cubepy.tensors.schedule.tasks import Prepared, Recorder, prepared


@functools.lru_cache(maxsize=64)
def _launch(queue: Queue, shape: Shape, dtype: ScalarType, is_number: bool) -> tuple[Prepared, int]:
    """With the length of a row. Its buffers are the tensor's and the row's, and its numbers an offset and a value."""
    recorder, length = Recorder(queue, [0, 0]), math.prod(shape[1:])
    region = Layout.dense((length,))
    values = reading(View(Dense(recorder, 1, dtype, (length,)), region))
    values = values._replace(views=(), scalars=(LateScalar(dtype, 1),)) if is_number else values
    overwrite(Dense(recorder, 0, dtype, (math.prod(shape),)), values, region, LateScalar(I32, 0))
    return prepared(*recorder.plan.dispatches), length


def write_row(target: Handle, index: int, value: Any) -> bool:
    """Returns False, having written nothing, if there is more to do than that. The caller holds the queue's lock."""
    if active_mode.get() or capturing.get() or target._own_vertex or (target._own_alias and target._own_alias.is_view):
        return False
    queue, shape, dtype = target._own_node.queue, target._own_node.shape, target._own_node.dtype
    if queue.runs_numpy or not shape or 0 in shape or not -shape[0] <= index < shape[0]:
        return False
    if type(value) in (int, float):
        buffer, number = None, creation.constant_node(queue, (), dtype, creation.as_fill(value, dtype)).number
    elif isinstance(value, Handle) and (row := value._own_node).buffer and not value._own_vertex:
        buffer, number = row.buffer, None
        if (row.queue, row.shape, row.dtype) != (queue, shape[1:], dtype):
            return False
    else:
        return False
    if target._own_node.buffer is None:
        realise([target._own_node])
    if not can_donate([target._own_node]):
        return False
    (program, pick, scalars, cubes, late), length = _launch(queue, shape, dtype, buffer is None)
    scalars, numbers, own = scalars.copy(), (index % shape[0] * length, number), target._own_node.buffer
    for position, place in late:
        scalars[position] = numbers[place]
    if profiles:
        scalars[-1] = scalars[-1]._replace(ops=views.OVERWRITE.name, line=user_line())
    target._bind(Node(queue, shape, dtype, own))
    queue.dispatch(program, pick([own, buffer]), scalars, cubes)
    return True
