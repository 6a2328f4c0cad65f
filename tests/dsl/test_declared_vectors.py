"""Whatever is annotated as a vector is one, so `+` adds its lanes and does not join two tuples."""

from __future__ import annotations

import dataclasses
import math
import sys
import weakref
from collections.abc import Sequence
from typing import Annotated, Any, Final, Generic, NamedTuple, TypeVar

import numpy as np
import pytest

import cubepy as cb
from cubepy import Array, Const, f32

T = TypeVar("T")
vec3, ivec2 = cb.vector_type(f32, 3), cb.vector_type(cb.i32, 2)
V, TWICE = (1.0, 2.0, 3.0), [2, 4, 6]


class Body(NamedTuple):
    pos: vec3
    vel: vec3 = (10, 20, 30)


@dataclasses.dataclass(frozen=True)
class Box(Generic[T]):
    item: T


@dataclasses.dataclass(frozen=True)
class VectorBox(Box[vec3]):
    pass


@dataclasses.dataclass(frozen=True)
class World:
    body: Body
    bodies: tuple[Body, ...]
    corners: tuple[int, tuple[vec3, ...]]
    listed: Sequence[vec3]
    maybe: vec3 | None
    either: float | vec3
    noted: Final[Annotated[vec3, "metres"]]
    fixed: Const[vec3]
    boxed: Box[vec3]
    inherited: VectorBox
    nothing: vec3 | None = None


WORLD = World(Body(V), (Body(V),), (1, (V, V)), (V,), V, V, V, V, Box(V), VectorBox(V))


@cb.func
def store_twice(out, row, v):
    twice = v + v
    for lane in cb.unroll(range(3)):
        out[row, lane] = twice[lane]


@cb.func
def survey(out, w):
    assert w.nothing is None
    nested = (w.body.pos, w.bodies[0].pos, w.corners[1][1], w.listed[0], w.boxed.item, w.inherited.item)
    for row, v in enumerate((*nested, w.maybe, w.either, w.noted, w.fixed)):
        store_twice(out, row, v)


@cb.kernel
def annotated(out: Array[f32], world: World):
    survey(out, world)


@cb.kernel
def inferred(out, world):
    survey(out, world)


@cb.kernel
def constant(out, world: Const[World]):
    survey(out, world)


@cb.kernel
def captured(out, world):
    survey(out, WORLD)


@cb.kernel
def built(out, world):
    v = (out[0, 0] + 1, 2, 3.0)
    survey(out, World(Body(v), (Body(V)._replace(pos=v),), (1, (v, v)), (v,), v, v, v, V, Box(v), VectorBox(v)))


@pytest.mark.parametrize("kernel", [annotated, inferred, constant, captured, built], ids=lambda k: k.__name__)
def test_a_field_is_a_vector_however_nested(device, kernel):
    kernel.forall(1)(out := np.zeros((10, 3), "f"), WORLD)
    assert out.tolist() == [TWICE] * 10


@cb.func
def takes(v: vec3 = V):
    return v


@cb.func
def gives() -> tuple[vec3, int]:
    return V, 1


@cb.func
def spreads(*vs: vec3):
    return vs[1]


@cb.func
def folded(v: Const[vec3]):
    return v


def test_parameters_results_and_locals(device):
    @cb.kernel
    def kernel(out, a: vec3, b: tuple[vec3, vec3], c: Const[vec3], d: vec3 | None, e: Box[vec3]):
        local: vec3 = V
        pair: tuple[vec3, ...] = (V, V)
        spelt: cb.vector_type(f32, 3) = V
        helped = (takes(V), takes(), gives()[0], spreads(V, V), folded(c))
        for row, v in enumerate((a, b[1], c, d, e.item, local, pair[1], spelt, *helped)):
            store_twice(out, row, v)

    kernel.forall(1)(out := np.zeros((13, 3), "f"), V, (V, V), V, V, Box(V))
    assert out.tolist() == [TWICE] * 13


@cb.kernel
def advance(out, body: Body):
    store_twice(out, 0, body.pos)


@pytest.mark.parametrize("form", [list, np.array, cb.tensor, lambda v: tuple(map(cb.tensor, v))])
def test_lanes_may_come_in_any_sequence_and_follow_a_replay(device, form):
    def run(body):
        advance.forall(1)(out := cb.zeros((1, 3)), body)
        return out

    planned = cb.jit(run)
    for v in (V, (4, 5, 6), (7.0, 8.0, 9.0)):
        assert run(Body(form(v))).tolist() == planned(Body(form(v))).tolist() == [[2 * x for x in v]]


def test_what_a_tuple_could_do_a_vector_field_can(device):
    class Grid(NamedTuple):
        size: ivec2

    table, grid = (Body(V), Body((4, 5, 6))), Grid((2, 3))

    @cb.kernel
    def kernel(out, body: Body, k: cb.i32):
        out[0] = table[k].pos[2]
        out[1] = (body == table[0]) + 2 * (body == table[1])
        out[2] = math.dist(body.pos, body.vel)
        out[3] = len(body.pos) + sum(k for k in range(grid.size[1]))
        out[4] = (body.pos[1:] + body.vel[:2])[1]
        for _ in range(k + 1):
            body = body._replace(pos=body.pos + body.vel)
        out[5] = body.pos.z

    kernel.forall(1)(out := np.zeros(6, "f"), Body(V), 1)
    assert out == pytest.approx([6, 1, math.dist(V, (10, 20, 30)), 6, 23, 63])


def test_an_elementwise_function_and_its_gradient(device):
    @cb.elementwise
    def height(body: Body):
        return (body.pos + body.vel * body.pos)[1]

    x = cb.tensor([1.0, 2.0], requires_grad=True)
    y = height(Body((0, x, 0)))
    assert (y.tolist(), y.sum().backward()[x].tolist()) == ([21, 42], [21, 21])


def made_in_a_function(dtype):
    triple = cb.vector_type(dtype, 3)

    class Local(NamedTuple):
        pos: triple

    @cb.kernel
    def kernel(out, body: Const[Local]):
        store_twice(out, 0, body.pos)

    return kernel, Local


def test_a_postponed_annotation_names_a_local_and_is_part_of_the_cache_key(device):
    for dtype, expected in ((f32, 400), (cb.u8, 144)):
        kernel, cls = made_in_a_function(dtype)
        kernel.forall(1)(out := np.zeros((1, 3), "f"), cls((200, 0, 0)))
        assert out[0, 0] == expected


def test_a_tuple_whose_annotation_is_unknown_is_refused(cpu):
    class Lost(NamedTuple):
        pos: Unknown  # noqa: F821

    @cb.kernel
    def kernel(out, lost: Any):
        out[0] = lost.pos

    kernel.forall(1)(out := np.zeros(1, "f"), Lost(2.0))
    assert out[0] == 2
    with pytest.raises(cb.CompileError, match="`Unknown` of field `pos` of `Lost` cannot be evaluated"):
        kernel.forall(1)(out, Lost(V))


def test_wrong_lanes_are_named(cpu):
    @cb.kernel
    def short(out):
        store_twice(out, 0, Body((1, 2)).pos)

    out = np.zeros((1, 3), "f")
    with pytest.raises(cb.LaunchError, match=r"field `pos` of argument `body` .* vector of 3 numbers, not of 2"):
        advance.forall(1)(out, Body((1, 2)))
    with pytest.raises(cb.CompileError, match="field `pos` of `Body` is annotated f32x3, but is a tuple of 2"):
        short.forall(1)(out)


@pytest.mark.skipif(sys.version_info < (3, 12), reason="not tested: type parameters. To get them, use Python 3.12.")
def test_generic_and_recursive_aliases(cpu):
    scope = {"vec3": vec3}
    exec("type Pair[T] = tuple[T, T]\ntype Tree = vec3 | tuple[Tree, ...]", scope)
    pair_of, tree_type = scope["Pair"], scope["Tree"]

    @cb.kernel
    def kernel(out, pair: pair_of[vec3], tree: Box[tree_type]):
        store_twice(out, 0, pair[1])
        store_twice(out, 1, tree.item[0][1])

    kernel.forall(1)(out := np.zeros((2, 3), "f"), (V, V), Box(((V, V),)))
    assert out.tolist() == [TWICE] * 2


def test_a_local_struct_keeps_no_other_local_alive(cpu):
    def define():
        pos = np.zeros(3)

        class Local(NamedTuple):
            pos: vec3

        cb.func(lambda: 0)
        return Local, weakref.ref(pos)

    kept = define()
    assert kept[1]() is None
