"""Each case breaks the emitter in one way, and names a test of the shared suite that must then fail on `metal`."""

import re

import numpy as np
import pytest

import cubepy as cb
from cubepy.backends import msl
from tests import metal_rig
from tests.dsl import test_atomics, test_driver_algebra, test_dtypes, test_fragments, test_planes, test_shared_memory


def exchange(device, rng):
    test_shared_memory.test_units_exchange_values_of_every_dtype(device, rng, cb.f32)


def operators(device, rng):
    test_dtypes.test_integer_operators_wrap_floor_and_mask(device, cb.i32, rng)


def atomics(device, rng):
    test_atomics.test_rivals_act_as_if_they_took_turns(device, rng, cb.i32, True)


def ballot(device, rng):
    test_planes.test_a_ballot_has_one_bit_per_lane(device=device, rng=rng, units=128)


def product(device, rng):
    test_fragments.test_every_listed_product(device=device, rng=rng, transposed=True)


WRONG = AssertionError, ""
# What is replaced in the text, with what, the test, and how that fails.
BREAKAGES = {
    "dropped barrier": (r"threadgroup_barrier\(.*\);", "", exchange, WRONG),
    "barrier without its fence": ("mem_threadgroup", "mem_none", exchange, (cb.DeviceError, "does not order")),
    "shared array made private": ("threadgroup float", "float", exchange, WRONG),
    "helper in the wrong space": (r"\(threadgroup atomic", "(device atomic", atomics, (cb.DeviceError, "no matching")),
    "output made constant": (r"\n    device ", "\n    constant ", exchange, (cb.DeviceError, "read-only")),
    "swapped subtraction": (r"(uint\(\w+\)) - (uint\(\w+\))", r"\2 - \1", operators, WRONG),
    "swapped factors": ("result, a, b", "result, b, a", product, WRONG),
    "signed addition": (r"uint\((\w+)\) \+ uint\((\w+)\)", r"\1 + \2", operators, (cb.DeviceError, "signed overflow")),
    "weak exchange tried once": ("found != expected", "true", atomics, WRONG),
    "ballot left unmasked": (r" & \(~0ul >> .*\);", ";", ballot, WRONG),
    "transposition ignored": (r"ulong2\(0ul\), transposed", "ulong2(0ul), false", product, WRONG),
}


@pytest.mark.parametrize("name", BREAKAGES)
def test_the_suite_notices(name, empty_cache, monkeypatch):
    pattern, replacement, test, (failure, message) = BREAKAGES[name]
    emit, changes = msl.emit, []

    def emit_broken(module, target):
        text, count = re.subn(pattern, replacement, emit(module, target).decode())
        changes.append(count)
        return text.encode()

    monkeypatch.setattr(msl, "emit", emit_broken)
    with metal_rig.open_device() as device, pytest.raises(failure, match=message or None):
        test(device, np.random.default_rng(0))
    assert any(changes)


def test_fast_math_breaks_code_that_was_not_lowered_for_it():
    with metal_rig.open_with_fast_math(withstands=False) as device, pytest.raises(AssertionError, match="not equal"):
        test_driver_algebra.test_terms_do_not_cancel_before_they_are_rounded(device)
