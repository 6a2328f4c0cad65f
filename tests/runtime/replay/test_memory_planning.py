"""How a plan's temporaries share buffers."""

import itertools
import sys

from cubepy.runtime.replay.memory import share_buffers
from cubepy.runtime.replay.plan import Dispatch


def steps_using(slots):
    return [[Dispatch(None, tuple(each), [], 1)] for each in slots]


def test_values_that_are_alive_together_never_share(rng):
    for _ in range(50):
        uses, sizes = rng.integers(0, 40, (30, 2)).tolist(), rng.integers(0, 1000, 40).tolist()
        homes, capacities = share_buffers(steps_using(uses), sizes, apart={0, 1})
        assert set(homes) == set(itertools.chain(*uses)) - {0, 1}
        assert all(sizes[slot] <= capacities[home] for slot, home in homes.items())
        times = {slot: [k for k, used in enumerate(uses) if slot in used] for slot in homes}
        for a, b in itertools.combinations(homes, 2):
            assert homes[a] != homes[b] or times[a][-1] < times[b][0] or times[b][-1] < times[a][0]


def test_small_values_that_live_long_do_not_take_the_large_buffers():
    """As in a training step, where each layer's statistics wait for the backward pass."""
    large, small = range(10), range(10, 20)
    uses = [*([slot] for pair in zip(large, small, strict=True) for slot in pair), small]
    _, capacities = share_buffers(steps_using(uses), [1000] * 10 + [1] * 10, apart=())
    assert sum(capacities) <= 1010


def test_the_work_is_about_linear_in_the_steps_of_a_backward_pass():
    def lines_run(steps):
        uses = [*([k, k + 1] for k in range(steps)), *([k, 2 * steps - k] for k in reversed(range(steps)))]
        count, earlier = itertools.count(), sys.gettrace()

        def trace(*_):
            next(count)
            return trace

        sys.settrace(trace)
        try:
            share_buffers(steps_using(uses), [8192] * (2 * steps + 1), apart=())
        finally:
            sys.settrace(earlier)
        return next(count)

    assert lines_run(1000) < 15 * lines_run(100)
