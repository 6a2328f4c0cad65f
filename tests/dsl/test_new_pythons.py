"""What Python has gained since 3.11: deferred annotations, and syntax that a kernel must refuse."""

import dataclasses
import sys
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pytest

import cubepy as cb
from cubepy import Array, f32
from tests.dsl import modules

if TYPE_CHECKING:
    from cubepy import u8


def since(minor):
    reason = f"not tested: newer syntax. To get it, use Python 3.{minor}."
    return pytest.mark.skipif(sys.version_info < (3, minor), reason=reason)


def result_of(kernel, *arguments):
    kernel.forall(1)(out := np.zeros(1, np.float32), *arguments)
    return out[0]


def test_an_annotation_keeps_the_value_that_a_loop_gave_it(cpu):
    kernels = []
    for dtype in (cb.u8, cb.i32):

        @cb.kernel
        def add(out, start: dtype):
            out[0] = start + 100

        kernels.append(add)
    assert [result_of(kernel, 200) for kernel in kernels] == [44, 300]


@since(14)
def test_an_annotation_may_name_a_later_class(cpu):
    kernels = []
    for dtype in (cb.u8, cb.i32):

        @cb.kernel
        def add(out, start: dtype, step: Step):  # noqa: F821
            out[0] = start + step.size

        kernels.append(add)

    class Step(NamedTuple):
        size: cb.u8

    assert [result_of(kernel, 200, Step(100)) for kernel in kernels] == [44, 300]


@since(14)
def test_a_method_may_name_its_own_class(cpu):
    vec2 = cb.vector_type(f32, 2)

    @dataclasses.dataclass(frozen=True)
    class Point:
        at: vec2

        @cb.func
        def moved(self, by: vec2, other: Point) -> Point:  # noqa: F821
            return Point(self.at + by + other.at)

    @cb.kernel
    def kernel(out, point: Point):
        out[0] = point.moved((10, 20), point).at[1]

    assert result_of(kernel, Point((1, 2))) == 24


@since(14)
def test_a_parameter_whose_type_only_type_checkers_see(cpu):
    @cb.kernel
    def kernel(out: Array[u8]):
        pass

    with pytest.raises(cb.CompileError, match=r"(?s)`Array\[u8\]` cannot be evaluated.*TYPE_CHECKING"):
        result_of(kernel)


@since(14)
@pytest.mark.parametrize("is_dataclass", [False, True])
def test_a_field_whose_type_only_type_checkers_see(cpu, is_dataclass):
    vec2 = cb.vector_type(f32, 2)

    class AsTuple(NamedTuple):
        at: vec2
        level: u8

    @dataclasses.dataclass(frozen=True)
    class AsDataclass:
        at: vec2
        level: u8

    pixel = AsDataclass if is_dataclass else AsTuple

    @cb.kernel
    def kernel(out, given):
        made = dataclasses.replace(pixel((10, 20), 0), level=300)
        out[0] = (given.at + made.at)[1] + made.level

    assert result_of(kernel, pixel((1, 2), 3)) == 322


dtype = f32  # a function's own `dtype` hides it


def test_a_variable_is_annotated_with_a_local_that_is_part_of_the_cache_key(device):
    def kernel_for(element):
        dtype, vectors = cb.i32, tuple[cb.vector_type(element, 2), ...]

        @cb.kernel
        def kernel(out):
            start: dtype = 1000
            pairs: vectors = ((1, 200),)
            out[0] = start + (pairs[0] + pairs[0])[1]

        return kernel

    assert [result_of(kernel_for(element)) for element in (f32, cb.u8)] == [1400, 1144]


def test_a_global_never_stands_for_a_local_that_python_has_dropped(cpu):
    def outer(dtype):
        def inner():
            @cb.kernel
            def annotated(out):
                start: dtype = 200
                out[0] = start + 100

            return annotated

        return inner

    if sys.version_info < (3, 14):
        assert result_of(outer(cb.u8)()) == 44
    else:
        with pytest.raises(cb.CompileError, match=r"(?s)`dtype` is not defined.*write `dtype\(...\)` instead"):
            result_of(outer(cb.u8)())


@pytest.mark.parametrize(
    ("line", "what"),
    [
        pytest.param("type Small = cb.u8", "this statement", marks=since(12)),
        pytest.param('print(t"{out[0]}")', "this expression", marks=since(14)),
        pytest.param("out[0] = sum(*pair for pair in ((1, 2), (3, 4)))", "this expression", marks=since(15)),
    ],
)
def test_newer_syntax_is_refused(cpu, line, what):
    kernel = modules.run_cell(f"@cb.kernel\ndef kernel(out):\n    {line}\n", {"cb": cb})["kernel"]
    with pytest.raises(cb.CompileError, match=f":3: a kernel cannot use {what}"):
        result_of(kernel)
