"""A tensor with no axes as a kernel's scalar."""

import math
from typing import NamedTuple

import numpy as np
import pytest

import cubepy as cb
from cubepy import Array, f32, i32
from cubepy.runtime.queue import Queue


class Options(NamedTuple):
    count: i32
    offset: f32


@cb.kernel
def affine(x: Array[f32], factor: f32, options: Options, free):
    for _ in range(options.count):
        x[cb.UNIT_POS] *= factor
        cb.sync_cube()  # so the count must be known to be the same for all units
    x[cb.UNIT_POS] += options.offset + math.sqrt(free) * free


def apply(x, factor, count):
    affine[1, 2](x := x.copy(), factor, Options(count, count), factor * factor)
    return x


def expected(factor, count):
    return [factor**count + count + factor**3] * 2


def test_it_is_not_read_back(device, monkeypatch):
    arguments = cb.ones(2), cb.ones(3).sum(), cb.tensor(2)
    with monkeypatch.context() as patch:
        patch.setattr(Queue, "finish", None)
        result = apply(*arguments)
    assert result.tolist() == pytest.approx(expected(3, 2))


def test_a_replay_and_a_bundle_follow_its_value(device, tmp_path):
    factor, plans = cb.tensor(1.0), set()
    planned = cb.jit(lambda x, count: apply(x, factor, count))
    cb.deploy.export(apply, (np.ones(2), np.array(1.0), np.array(1)), tmp_path / "m.cube")
    bundle = cb.deploy.load(tmp_path / "m.cube")
    for count in range(3):
        factor += 1
        assert planned(cb.ones(2), np.array(count)).tolist() == pytest.approx(expected(count + 2, count))
        assert bundle(np.ones(2), count + 2, count) == pytest.approx(expected(count + 2, count))
        plans.add(planned.plan)
    assert len(plans) == 1


def test_without_an_annotation_it_is_still_an_array(device):
    @cb.kernel
    def kernel(total, seen):
        total[()] = total + total.size
        cb.atomic_add(total, (), 10)
        seen.flat[0] = total * 2

    total, seen = cb.tensor(1), np.zeros((), np.int32)
    kernel.forall(1)(total, seen)
    assert (total.item(), seen) == (12, 24)


def test_an_update_that_might_be_meant_to_write_it_is_refused(cpu):
    @cb.kernel
    def kernel(total):
        total += 1

    with pytest.raises(cb.CompileError, match=r"assign to `total\[\(\)\]`"):
        kernel.forall(1)(cb.tensor(1))


@pytest.mark.parametrize(("dtype", "good", "bad"), [(cb.u8, 255, 256), (cb.u32, 7, -1), (cb.f16, math.inf, 1e5)])
def test_it_must_fit_as_a_number_must(device, dtype, good, bad):
    @cb.kernel
    def kernel(out, value: dtype):
        out[0] = value

    kernel.forall(1)(out := np.zeros(1, "f"), cb.tensor(good))
    assert out[0] == good
    for value in (bad, cb.tensor(bad)):
        with pytest.raises(cb.CubeError, match=f"which does not fit in {dtype}"):
            kernel.forall(1)(out, value)


def test_a_float_is_no_integer_and_an_axis_is_no_scalar(cpu):
    with pytest.raises(cb.LaunchError, match=r"`count` .* must be of type i32, not a tensor of f32"):
        apply(cb.ones(2), 1.0, cb.tensor(1.5))
    with pytest.raises(cb.LaunchError, match="pass one element, with no axes"):
        apply(cb.ones(2), cb.ones(1), 1)
