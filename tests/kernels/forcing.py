"""Makes the library use one kernel, where it would choose by size."""

import contextlib

import pytest

from cubepy.kernels.heuristics import matmul as heuristics
from cubepy.tensors.schedule import execution
from tests import rigs

REGISTER_TILINGS = list(heuristics.REGISTER_TILINGS)


def slow(*values, **options):
    """A case whose fragments take a software driver seconds to compile."""
    return pytest.param(*values, marks=pytest.mark.slow, **options)


def for_hardware(*values, **options):
    """One that it takes most of a minute over."""
    return pytest.param(*values, marks=pytest.mark.exhaustive, **options)


def forget_schedules():
    execution._schedule.cache_clear()


@contextlib.contextmanager
def patched(*target_and_value):
    forget_schedules()
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(*target_and_value)
            yield
    finally:
        forget_schedules()


def multiplying_by(method, splits=1):
    return patched(heuristics, "choices", lambda *_, **__: [heuristics.Choice(method, splits)])


def fragment_tilings(device):
    offered = list(heuristics.fragment_tilings(device.limits))
    if not offered:
        rigs.lacking("matrix fragments", "use a GPU with matrix units, or Mesa 26's software driver")
    return offered
