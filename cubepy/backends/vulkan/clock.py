"""The GPU's own clock, read through timestamp queries."""

from __future__ import annotations

from cubepy.backends.driver import MAX_TIMED, Span
from cubepy.backends.vulkan.api import VK, Functions, ffi


class Clock:
    def __init__(self, device: Functions, tick_nanoseconds: float, bits: int) -> None:
        self._device, self._tick, self._mask = device, tick_nanoseconds * 1e-9, (1 << bits) - 1
        self._pool = device.create("QueryPool", queryType=VK.QUERY_TYPE_TIMESTAMP, queryCount=2 * MAX_TIMED)
        self._stamps = 0
        self._origin: int | None = None  # ticks are counted from here, which keeps them exact as floats

    def stamp(self, commands: int) -> None:
        """Note the time at which all earlier commands have finished."""
        if not self._stamps:
            self._device.CmdResetQueryPool(commands, self._pool, 0, 2 * MAX_TIMED)
        self._device.CmdWriteTimestamp(commands, VK.PIPELINE_STAGE_BOTTOM_OF_PIPE_BIT, self._pool, self._stamps)
        self._stamps += 1

    def spans(self) -> list[Span]:
        """From each pair of stamps since the last call. Their commands must have finished."""
        count, self._stamps = self._stamps, 0
        if not count:
            return []
        ticks = ffi.new("uint64_t[]", count)
        flags = VK.QUERY_RESULT_64_BIT | VK.QUERY_RESULT_WAIT_BIT
        self._device.GetQueryPoolResults(self._device.owner, self._pool, 0, count, 8 * count, ticks, 8, flags)
        origin = self._origin = ticks[0] if self._origin is None else self._origin
        seconds = [((tick - origin) & self._mask) * self._tick for tick in ticks]
        return list(zip(seconds[::2], seconds[1::2], strict=False))
