"""Plans a function for an H100 and runs nothing, so that the costs of a full-sized model can be counted."""

import contextlib
from dataclasses import replace
from typing import NamedTuple

import cubepy as cb
from cubepy.backends.shader import build_shader
from cubepy.nn import module, precision
from cubepy.runtime import cache
from cubepy.runtime.pool import size_class
from cubepy.runtime.profiling.metadata import metadata_in
from cubepy.runtime.program import COPY, Program
from cubepy.runtime.replay.barrier_schedule import in_levels
from cubepy.runtime.replay.memory import share_buffers
from cubepy.tensors import trees
from cubepy.tensors.jit.tracing import Trace, slot_of
from tests import rigs
from tests.kernels.forcing import patched
from tests.kernels.test_other_gpus import H100


class Costs(NamedTuple):
    kernels: list[tuple[str, int]]  # each dispatch's name, and the bytes of the arrays that it reads and writes
    state: int  # bytes that are held between calls
    results: int  # bytes that each call gives, new values of the state among them
    temporaries: int

    @property
    def moved(self):
        return sum(size for _, size in self.kernels)


@contextlib.contextmanager
def planning(limits=H100):
    """Makes a device current that writes shaders and compiles none."""
    with rigs.open_device("vulkan"), cb.device("vulkan", memory_limit=1 << 42) as device:  # with a queue of its own
        queue = device._queue

        def program(source):
            path = source.cache_path(queue.target, "dry run")
            if not (cached := cache.load(path)):
                cache.store(path, *(cached := (build_shader(source.module, queue.target), b"")))
            return Program(cached[0], None, is_direct=source.is_direct)

        with (
            patched(queue, "limits", replace(limits, max_array_bytes=1 << 32)),
            patched(queue, "program", program),
            patched(module, "realise", lambda nodes: None),  # so weights get no values,
            patched(precision, "_is_rounded", lambda *_: True),  # and none is looked at
        ):
            yield


def costs(function, *arguments):
    trace = Trace(function, trees.flatten((arguments, {}), []), arguments, ())
    plan, given = trace.capture.plan, set(map(slot_of, trace.before))
    results = set(map(slot_of, (*trace.results, *trace.after))) - given
    _, blocks = share_buffers(in_levels(plan), plan.sizes, {*given, *results, *plan.constants})
    kernels = [
        (f"{each.program}: {each.label}", 2 * each.cubes if each.program is COPY else metadata_in(each.scalars).bytes)
        for each in plan.dispatches
    ]
    held = ([plan.sizes[slot] for slot in given], [plan.sizes[slot] for slot in results], blocks)
    return Costs(kernels, *(sum(map(size_class, sizes)) for sizes in held))
