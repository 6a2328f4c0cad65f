"""Counts the work that a block does, so that a test of cost needs no clock."""

import contextlib
import types

import pytest

import cubepy as cb
from cubepy.runtime.pool import Pool
from cubepy.runtime.profiling.timeline import Timeline
from cubepy.runtime.program import COPY


@contextlib.contextmanager
def traffic():
    """The bytes that it allocates or copies on the current device, and the cubes that it launches, in replays too."""
    counted, take, record = types.SimpleNamespace(bytes=0, cubes=0), Pool.take, Timeline.record

    def taken(pool, size):
        counted.bytes += size
        return take(pool, size)

    def recorded(timeline, program, command, metadata):
        counted.bytes += command.cubes * (program is COPY)
        counted.cubes += command.cubes * (program is not COPY)
        record(timeline, program, command, metadata)

    cb.device().sync()
    with pytest.MonkeyPatch.context() as patch, cb.profile():
        patch.setattr(Pool, "take", taken)
        patch.setattr(Timeline, "record", recorded)
        yield counted
        cb.device().sync()
