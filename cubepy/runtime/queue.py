"""A device's ordered queue: the one door to its driver, safe under threads."""

from __future__ import annotations

import contextlib
import operator
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from cubepy.backends.driver import RESTART, Command, Driver
from cubepy.backends.shader import Shader
from cubepy.dsl.ir.nodes import TOKEN_PARAMETER
from cubepy.dsl.types import HostArray
from cubepy.errors import DeviceError, OutOfMemoryError
from cubepy.runtime.compiling import Specialisation, device_program
from cubepy.runtime.faults.reports import Reports
from cubepy.runtime.faults.taints import Taint, merged, own_faults, spread
from cubepy.runtime.flush_thread import FlushThread
from cubepy.runtime.pool import Buffer, MemoryUsage, Pool
from cubepy.runtime.profiling.metadata import LaunchMetadata, metadata_in
from cubepy.runtime.profiling.timeline import TimedDispatch, Timeline
from cubepy.runtime.program import COPY, Program
from cubepy.runtime.replay.capture import capturing, untraced
from cubepy.runtime.replay.plan import Dispatch
from cubepy.runtime.stream import Destination
from cubepy.runtime.watchdog import MAX_SECONDS

# A submission costs the host tens of microseconds, so those asked for in a burst are merged. The interval between them
# starts short, so that the GPU is not kept waiting, and grows.
_SHORTEST_INTERVAL, _LONGEST_INTERVAL = 100e-6, 1.6e-3
_GROWTH = 1.25
_MAX_FETCHED = 4
_BRIEF_COPY = 1 << 20  # bytes, too few to be worth an estimate
_ALLOCATION, _TAINT = operator.attrgetter("allocation"), operator.attrgetter("taint")


class Recording(NamedTuple):
    parts: list[tuple[Any, float]]  # the driver's own recordings, each with its seconds, which fit a submission
    held: list[Any]  # what must live as long
    described: list[tuple[Program, Command, LaunchMetadata]]  # each command with its program, for a profile


class Queue(Destination):
    def __init__(self, driver: Driver, label: str, tasks_max: int, memory_limit: int | None, audits: bool) -> None:
        super().__init__(label, driver.identity, driver.target, driver.limits)
        self.driver, self.audits, self.runs_numpy = driver, audits, driver.is_host
        self._submitted_at, self._interval = 0.0, _SHORTEST_INTERVAL
        self._flush_thread: FlushThread | None = None
        self._tasks_max = tasks_max
        self._tasks, self._seconds = 0, 0.0  # of the work that has not been submitted
        self.was_read = False  # since the last replay
        self.pool = Pool(driver, memory_limit, lambda: self._guarded(self.driver.wait))
        self.faults_anywhere = audits or driver.target.has_loop_faults
        self.reports = Reports(driver, self._guarded, self.pool.allocate)
        self.timeline: Timeline | None = None  # while a profile runs
        self._poisons = False
        # Once queued work may have been lost, nothing that is read can be trusted.
        self._failure: str | None = None

    def after_fork(self) -> None:
        self.lock = threading.RLock()
        if not self.driver.is_host:
            self._failure = (
                f'it was opened before process {os.getpid()} was forked. Use the "spawn" start method of '
                "multiprocessing, or open it only in the child"
            )

    def _usable(self) -> None:
        if self._failure is not None:
            raise DeviceError(f"{self.label} cannot be used: {self._failure}")

    def _guarded(self, action: Any, *args: Any) -> Any:
        """Run a call that queues work or waits for it."""
        with self.lock:
            if self._failure is not None:
                self._usable()
            try:
                return action(*args)
            except BaseException as error:
                self._judge(error)
                raise

    def _judge(self, error: BaseException) -> None:
        """Refuse all further use if work may have been lost. The host runs its work at once, and so loses none."""
        is_memory = isinstance(error, OutOfMemoryError)
        if self.driver.has_lost_work or (isinstance(error, DeviceError) and not is_memory and not self.driver.is_host):
            reason = str(error).removesuffix(RESTART).rstrip(". ") or type(error).__name__
            self._failure = self._failure or f"queued work was lost when {reason}. {RESTART}"
        elif is_memory:
            self.pool.release_idle()  # so that another try finds room

    def allocate(self, size: int) -> Any:
        if capturing.get() is not None or size > self.limits.max_array_bytes:
            return super().allocate(size)
        with self.lock:
            if self._failure is not None:
                self._usable()
            buffer = self.pool.take(size)
            if self._poisons:
                self.write(buffer, np.full(buffer.size, 0xFF, np.uint8))
            return buffer

    def program(self, kernel: Specialisation) -> Program:
        if self._tasks:  # the device gets on with them meanwhile. Each batch holds its pipelines, so few stay alive.
            self.submit()
        return device_program(kernel, self.driver, self.label, self.compile)

    def compile(self, shader: Shader, saved: bytes) -> tuple[Any, bytes]:
        with contextlib.nullcontext() if self.driver.compiles_in_parallel else self.lock:
            self._usable()
            return self.driver.compile(shader, saved)

    def upload(self, data: HostArray) -> Any:
        if (capture := capturing.get()) is not None:
            return capture.constant(self, untraced(self.upload, data))
        buffer = self.allocate(data.nbytes)
        self.write(buffer, data)
        return buffer

    def write(self, buffer: Buffer, data: HostArray, offset: int = 0) -> None:
        if data.size:
            dense = data if data.flags.c_contiguous else self.with_room(data.nbytes, np.ascontiguousarray, data)
            self._guarded(self._task, self.driver.write, buffer.allocation, dense.reshape(-1).view(np.uint8), offset)

    def with_room(self, size: int, action: Callable[..., Any], *args: Any) -> Any:
        """For work on the host that needs `size` bytes, which the pool may be holding."""
        with self.lock:
            return self.pool.with_room(size, action, *args)

    def copy(self, source: Buffer, destination: Buffer, size: int) -> None:
        if capturing.get() is not None:
            super().copy(source, destination, size)
            return
        if size > _BRIEF_COPY:
            self._guarded(self._make_time, 2 * size * self.pace.byte)
        if size and (timeline := self.timeline) is not None:
            command = Command(None, (source.allocation, destination.allocation), b"", size)
            self._guarded(self._task, timeline.record, COPY, command, LaunchMetadata())
        elif size:
            self._guarded(self._task, self.driver.copy, source.allocation, destination.allocation, size)

    def dispatch(self, program: Program, buffers: Sequence[Buffer], scalars: list[Any], cubes: Any) -> Taint | None:
        if (capture := capturing.get()) is not None:
            return capture.dispatch(self, program, buffers, scalars, cubes)
        own = None
        held: list[Any] = []
        with self.lock:  # `_guarded`, `_make_time` and `_task`, written out: this is every launch's path
            if program.reports:
                scalars[TOKEN_PARAMETER], own = self.reports.for_launch(program.sender)
            if own or any(map(_TAINT, buffers)):
                spread(program, buffers, own)
            pipeline, allocations, packed = self._prepare(program, [*map(_ALLOCATION, buffers)], scalars, held)
            if scalars and type(work := scalars[-1]) is LaunchMetadata:
                seconds = work.flops * self.pace.flop + work.bytes * self.pace.byte
            else:
                seconds = cubes * self.pace.cube if type(cubes) is int else sum(cubes.sizes) * self.pace.byte
            try:
                if self._seconds + seconds > MAX_SECONDS:
                    self._submit()
                self._seconds += seconds
                if self.timeline is None:
                    record: Any = self.driver.record if type(cubes) is int else self.driver.record_raw
                    record(pipeline, allocations, packed, cubes)
                else:
                    self.timeline.record(program, Command(pipeline, allocations, packed, cubes), metadata_in(scalars))
                self._tasks += 1
                if self._tasks >= self._tasks_max:
                    self._submit()
            except BaseException as error:
                self._judge(error)
                raise
        return own

    def _prepare(
        self, program: Program, allocations: list[Any], scalars: list[Any], held: list[Any]
    ) -> tuple[Any, list[Any], bytes]:
        """A command's pipeline, allocations and scalars. What must live as long as it is added to `held`."""
        if self._failure is not None:
            self._usable()
        pipeline = program.pipeline or program.awaited_pipeline()
        if program.reports:
            allocations = [*allocations, self.reports.allocation]
        if not program.spills:
            return pipeline, allocations, program.pack(scalars)
        held.append(self.upload(np.frombuffer(program.pack(scalars), np.uint8)))
        return pipeline, [*allocations, held[-1].allocation], b""

    def prerecord(self, dispatches: Sequence[Dispatch], allocations: Any, held: list[Any]) -> Recording:
        """`allocations[k]` is that of a plan's buffer `k`."""
        held, described = [*held], []
        with self.lock:
            for program, buffers, scalars, cubes, _ in dispatches:
                prepared = self._prepare(program, [allocations[k] for k in buffers], scalars, held)
                described.append((program, Command(*prepared, cubes), metadata_in(scalars)))
        parts: list[list[Command]] = [[]]
        totals = [0.0]
        for program, command, work in described:
            seconds = 2 * command.cubes * self.pace.byte if program is COPY else self.pace.seconds(work)
            if totals[-1] + seconds > MAX_SECONDS and parts[-1]:
                parts.append([])
                totals.append(0.0)
            parts[-1].append(command)
            totals[-1] += seconds
        recorded = [self._guarded(self.driver.prerecord, part) for part in parts]
        return Recording([*zip(recorded, totals, strict=True)], held, described)

    def replay(self, recording: Recording) -> None:
        with self.lock:
            if self.timeline is None:
                for recorded, seconds in recording.parts:
                    self._guarded(self._make_time, seconds)
                    self._guarded(self._task, self.driver.replay, recorded)
            else:
                for step in recording.described:
                    self._guarded(self._make_time, self.pace.seconds(step[2]))
                    self._guarded(self.timeline.record, *step)
                self._tasks += 1

    def start_timing(self) -> int:
        """Returns how many dispatches the timeline has already, for another profile."""
        with self.lock:
            timeline = self.timeline or Timeline(self.driver)
            count = len(self._guarded(timeline.dispatches))
            timeline.readers += 1
            self.timeline = timeline
            return count

    def stop_timing(self) -> list[TimedDispatch]:
        with self.lock:
            timeline = self.timeline
            assert timeline is not None
            timeline.readers -= 1
            self.timeline = timeline if timeline.readers else None
            return [] if self._failure else list(self._guarded(timeline.dispatches))

    @contextlib.contextmanager
    def autotune_trial(self) -> Iterator[None]:
        """Work in this block is in no profile, and its faults are kept apart from those of other work."""
        with self.lock, own_faults():
            if (timeline := self.timeline) is not None:
                self._guarded(timeline.dispatches)
            try:
                self.timeline = None
                yield
            finally:
                self.timeline = timeline

    def look(self) -> None:
        """Wait for all work, so that every fault is known."""
        self._guarded(self.reports.collect, [])

    @contextlib.contextmanager
    def poisoning(self) -> Iterator[None]:
        """New buffers in this block are full of NaN, or -1."""
        with self.lock:
            before, self._poisons = self._poisons, True
            try:
                yield
            finally:
                self._poisons = before

    def _make_time(self, seconds: float) -> None:
        """Before more work: submit what is queued, if both together would take too long."""
        if self._seconds + seconds > MAX_SECONDS:
            self._submit()
        self._seconds += seconds

    def _task(self, action: Any, *args: Any) -> None:
        action(*args)
        self._tasks += 1
        if self._tasks >= self._tasks_max:
            self._submit()

    def _submit(self) -> None:
        had_tasks, self._tasks, self._seconds = self._tasks, 0, 0.0
        self.driver.submit()
        if had_tasks:  # or an idle device would hold its next work back
            self._submitted_at = time.perf_counter()

    def submit(self) -> None:
        self._guarded(self._submit)

    def _submit_for_reading(self, expected: list[tuple[Any, int]]) -> None:
        self._tasks, self._seconds = 0, 0.0
        self.driver.submit_for_reading(self.reports.with_records(expected))
        self._submitted_at = time.perf_counter()

    def submit_if_awaited(self) -> None:
        """At once for a program that has just read results, whose device is therefore idle."""
        if self.was_read:
            self.submit()

    def submit_soon(self, results: Sequence[tuple[Buffer, int]] | None = None) -> None:
        """At once, or within a few milliseconds if a submission has just been made.

        A program that has just read results will most likely read these too, so they come back unasked.
        """
        if self.was_read and results is not None:
            self.was_read = False
            if 0 < len(results) <= _MAX_FETCHED:
                self._guarded(self._submit_for_reading, [(buffer.allocation, size) for buffer, size in results if size])
                return
        if (since := time.perf_counter() - self._submitted_at) > self._interval:
            is_burst = since < self._interval + _LONGEST_INTERVAL
            self._interval = min(_GROWTH * self._interval, _LONGEST_INTERVAL) if is_burst else _SHORTEST_INTERVAL
            self.submit()
        elif not self.driver.is_host:
            if self._flush_thread is None:
                self._flush_thread = FlushThread(self._submit_if_forgotten)
            self._flush_thread.call()

    def _submit_if_forgotten(self) -> bool:
        """Whether nothing is left waiting."""
        if time.perf_counter() - self._submitted_at < _LONGEST_INTERVAL:
            return False  # the burst goes on, and taking the lock would slow it
        self.submit()
        return True

    def finish(self, reads: Sequence[tuple[Buffer, HostArray]] = ()) -> None:
        """Wait for all work, and fill each contiguous array. Raises a fault of those values or of the caller."""
        if (capture := capturing.get()) is not None:
            capture.refuse_reading()
        requests = [(buffer.allocation, array.reshape(-1).view(np.uint8)) for buffer, array in reads if array.size]
        with self.lock:
            self._tasks, self._seconds, self._submitted_at, self.was_read = 0, 0.0, 0.0, bool(requests)
            self._guarded(self.reports.collect, requests)
            if not reads:
                self.reports.adopt_tasks()
            taint = merged([buffer.taint for buffer, _ in reads])
            if fault := (taint and taint.fault) or self.reports.untold():
                self.reports.raise_fault(fault)

    def memory_usage(self) -> MemoryUsage:
        with self.lock:
            return self.pool.usage()
