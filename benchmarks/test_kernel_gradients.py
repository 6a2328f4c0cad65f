"""The backward kernels that the compiler writes, beside hand-written ones; and a simulation beside PyTorch eager."""

import math

import numpy as np
import pytest

import cubepy as cb
from benchmarks.results import OURS, Row, Target
from cubepy import Array, f32, i32, vec2, vec3
from examples.straighten import sample
from tests.tensors.autodiff.test_kernel_stencils import laplacian

pytestmark = pytest.mark.parametrize("gpu", ["vulkan"], indirect=True)


@cb.kernel
def pull(points: Array[vec3], edges: Array[i32], forces: Array[vec3]) -> None:
    start, end = edges[cb.index(), 0], edges[cb.index(), 1]
    span = points[end] - points[start]
    force = span * (1 - cb.rsqrt(span @ span))
    cb.atomic_add(forces, start, force)
    cb.atomic_sub(forces, end, force)


@cb.kernel
def pull_back(points: Array[vec3], edges: Array[i32], grad: Array[vec3], d_points: Array[vec3]) -> None:
    start, end = edges[cb.index(), 0], edges[cb.index(), 1]
    span, d_force = points[end] - points[start], grad[start] - grad[end]
    inverse = cb.rsqrt(span @ span)
    d_span = d_force * (1 - inverse) + span * (span @ d_force * inverse * inverse * inverse)
    cb.atomic_add(d_points, end, d_span)
    cb.atomic_sub(d_points, start, d_span)


@cb.kernel
def sample_back(
    images: Array[f32], points: Array[vec2], grad: Array[f32], d_images: Array[f32], d_points: Array[vec2]
) -> None:
    n, i, j = cb.index()
    y, x = points[n, i, j]
    top, left, g, d_point = math.floor(y), math.floor(x), grad[n, i, j], vec2(0)
    for row, down, d_down in ((top, top + 1 - y, -1), (top + 1, y - top, 1)):
        for column, across, d_across in ((left, left + 1 - x, -1), (left + 1, x - left, 1)):
            if 0 <= row < images.shape[1] and 0 <= column < images.shape[2]:
                cb.atomic_add(d_images, (n, row, column), g * down * across)
                d_point += g * images[n, row, column] * vec2(d_down * across, down * d_across)
    d_points[n, i, j] = d_point


def lattice(side):
    """The points of a crumpled sheet, and its edges."""
    numbers, rng = np.arange(side * side).reshape(side, side), np.random.default_rng(0)
    flat = np.stack([numbers // side, numbers % side, 0 * numbers], -1).reshape(-1, 3) - (side / 2, side / 2, 0)
    edges = [np.stack([each[:-1], each[1:]], -1).reshape(-1, 2) for each in (numbers, numbers.T)]
    return (flat + rng.uniform(-0.2, 0.2, flat.shape)).astype(np.float32), np.concatenate(edges).astype(np.int32)


def stencil_case(small):
    shape = (40, 40) if small else (4096, 4096)

    def backward(grad, u):  # it is its own transpose, so by hand it needs no atomic
        laplacian.forall(*shape)(grad, d_u := cb.zeros(shape))
        return (d_u,)

    return laplacian.forall(*shape), [cb.normal(shape)], shape, backward


def spring_case(small):
    points, edges = map(cb.tensor, lattice(12 if small else 708))  # a million edges

    def backward(grad, points):
        pull_back.forall(len(edges))(points, edges, grad, d_points := cb.zeros(points.shape))
        return (d_points,)

    return lambda points, out: pull.forall(len(edges))(points, edges, out), [points], points.shape, backward


def sampler_case(small):
    shape = (2, 16, 16) if small else (16, 512, 512)
    points = np.moveaxis(np.indices(shape)[1:], 0, -1) + np.random.default_rng(0).uniform(-2, 2, (*shape, 2))

    def backward(grad, images, points):
        parts = cb.zeros(images.shape), cb.zeros(points.shape)
        sample_back.forall(*shape)(images, points, grad, *parts)
        return parts

    return sample.forall(*shape), [cb.normal(shape), cb.tensor(points)], shape, backward


CASES = {"5-point stencil": stencil_case, "springs": spring_case, "bilinear sampler": sampler_case}


@pytest.mark.parametrize("name", CASES)
def test_backward_pass(gpu, benchmark, report, small, name):
    """By the GPU's clock, since Python takes several times as long as these kernels and would hide any difference."""
    launch, inputs, shape, backward = CASES[name](small)

    def forward(*inputs):
        launch(*inputs, out := cb.zeros(shape))
        return out

    by_hand = cb.custom_op(forward)
    by_hand.backward(lambda grad, result, *inputs: backward(grad, *inputs))
    inputs, weights = [cb.tensor(x, requires_grad=True) for x in inputs], cb.normal(shape)
    cb.realize(weights)

    def passed_back(loss):
        grads = loss.backward()
        cb.realize(*(parts := [grads[x] for x in inputs]))
        return parts

    ours, theirs = ((function(*inputs) * weights).sum() for function in (forward, by_hand))
    for found, expected in zip(passed_back(ours), passed_back(theirs), strict=True):
        assert abs(found - expected).max().item() < 1e-5 * abs(expected).max().item()

    def on_device(loss):
        with cb.profile() as profile:
            passed_back(loss)
        return profile.time

    rounds = benchmark.pedantic(lambda: [(on_device(ours), on_device(theirs)) for _ in range(1 if small else 50)])
    costs = dict(zip((OURS, "by hand"), np.median(rounds, axis=0).tolist(), strict=True))
    report(Row(f"backward pass, {name}", costs, [Target(("by hand",), 1 / 1.3)], "µs"))


def test_simulation(compare, gpu, small, any_torch, torch):
    (start, pairs), steps, rate = lattice(6 if small else 64), 3 if small else 100, 0.02
    points, edges = cb.tensor(start), cb.tensor(pairs)

    def spread(velocities):
        moved = points
        for _ in range(steps):
            pull.forall(len(pairs))(moved, edges, forces := cb.zeros(moved.shape))
            velocities = velocities + rate * forces
            moved = moved + rate * velocities
        return (moved[:, 2] ** 2).sum()

    replayed, velocities = cb.jit(cb.grad(spread)), cb.zeros(start.shape)
    peer = ("PyTorch eager", None, None)
    if any_torch is not None:
        where = "cpu" if torch is None else "cuda"
        their_points, (first, second) = any_torch.tensor(start, device=where), any_torch.tensor(pairs.T, device=where)

        def theirs():
            speeds = given = any_torch.zeros_like(their_points, requires_grad=True)
            moved = their_points
            for _ in range(steps):
                span = moved.index_select(0, second) - moved.index_select(0, first)
                force = span * (1 - (span * span).sum(1, keepdim=True).rsqrt())
                speeds = speeds.index_add(0, first, force, alpha=rate).index_add(0, second, force, alpha=-rate)
                moved = moved + rate * speeds
            return any_torch.autograd.grad((moved[:, 2] ** 2).sum(), given)[0]

        expected = theirs().cpu().numpy()
        assert np.abs(replayed(velocities).numpy() - expected).max() < 1e-3 * np.abs(expected).max()
        peer = peer if torch is None else ("PyTorch eager", theirs, torch.cuda.synchronize)
    name = f"{steps} steps of {len(pairs):,} springs, and their gradient"
    compare(name, lambda: replayed(velocities), peer, repeats=5, unit="ms", target=5)
