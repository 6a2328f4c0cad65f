"""How a call that waits for its own result is timed, the same for every contender."""

import statistics
import time

WARM_UP, BUDGET = 0.4, 0.4  # seconds. An idle H200 takes a quarter of one to raise its clock.
FEWEST, MOST, RUN = 5, 2000, 25


def seconds(call):
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def warm_up(call):
    """Returns how many calls to time."""
    times = [seconds(call), seconds(call)]
    while sum(times[1:]) < WARM_UP:
        times.append(seconds(call))
    return max(FEWEST, min(MOST, round(BUDGET / times[-1])))


def median_seconds(call):
    return statistics.median(seconds(call) for _ in range(warm_up(call)))


def alternating(calls, count):
    """The median seconds of each. They take turns in short runs, since the host's speed changes as time goes by."""
    times = [[] for _ in calls]
    for _ in range(-(-count // RUN)):
        for own, call in zip(times, calls, strict=True):
            own += [seconds(call) for _ in range(min(count, RUN))]
    return list(map(statistics.median, times))
