"""Learns to throw a hanging cloth so that it lands flat on a table: a gradient through 100 steps. Writes cloth.png."""

from __future__ import annotations

import numpy as np
from PIL import Image, ImageDraw

import cubepy as cb
from cubepy import Array, f32, nn, vec3

SIDE, STEPS, DT = 9, 100, 0.01
STIFFNESS, DRAG, GRAVITY = 600.0, 0.5, vec3(0, -9.8, 0)

ROWS, COLUMNS = np.divmod(np.arange(SIDE * SIDE), SIDE)
HANGING = np.stack([0 * ROWS, 1.5 - ROWS / (SIDE - 1), COLUMNS / (SIDE - 1)], axis=1)
TABLE = np.stack([3.5 - ROWS / (SIDE - 1), 0 * ROWS + 0.5, COLUMNS / (SIDE - 1)], axis=1)
GAPS = np.linalg.norm(HANGING[:, None] - HANGING, axis=2)
EDGES = np.argwhere(np.triu(GAPS < 1.5 / (SIDE - 1), 1))  # between neighbours, diagonal ones too


@cb.kernel
def pull(points: Array[vec3], edges: Array[int], rest: Array[f32], forces: Array[vec3]) -> None:
    i = cb.index()
    span = points[edges[i, 1]] - points[edges[i, 0]]
    force = STIFFNESS * (cb.vector_norm(span) - rest[i]) * cb.normalize(span)
    cb.atomic_add(forces, edges[i, 0], force)
    cb.atomic_sub(forces, edges[i, 1], force)


@cb.kernel
def advance(points: Array[vec3], velocities: Array[vec3], forces: Array[vec3]) -> None:
    i = cb.index()
    velocities[i] += (forces[i] + GRAVITY - DRAG * velocities[i]) * DT
    points[i] += velocities[i] * DT


def simulate(first_velocity: cb.Tensor, steps: int = STEPS) -> list[cb.Tensor]:
    """The points at each step."""
    edges, rest = cb.tensor(EDGES), cb.tensor(GAPS[EDGES[:, 0], EDGES[:, 1]])
    path, velocities = [cb.tensor(HANGING)], first_velocity.copy()
    for _ in range(steps):
        points, forces = path[-1].copy(), cb.zeros_like(velocities)
        pull.forall(len(edges))(points, edges, rest, forces)
        advance.forall(len(points))(points, velocities, forces)
        path.append(points)
    return path


def learn(rounds: int) -> tuple[cb.Tensor, list[float]]:
    """The first velocity of each point, and how far the cloth was from the table in each round."""
    velocity, table = cb.tensor(np.zeros_like(HANGING), requires_grad=True), cb.tensor(TABLE)
    optimizer = nn.optim.SGD([velocity], lr=15)

    @cb.jit
    def step() -> cb.Tensor:
        loss = ((simulate(velocity)[-1] - table) ** 2).sum(1).mean()
        optimizer.step(loss.backward())
        return loss

    return velocity, [float(step()) ** 0.5 for _ in range(rounds)]


def main() -> None:
    velocity, misses = learn(30)
    print(f"the cloth missed by {misses[0]:.2f} m, and now misses by {misses[-1]:.2f} m")
    picture = Image.new("RGB", (1200, 700), "white")
    pen, view = ImageDraw.Draw(picture), np.array([[270, 0], [0, -270], [140, -70]])
    pen.polygon((TABLE[[0, SIDE - 1, -1, -SIDE]] @ view + (50, 760)).ravel().tolist(), "#f2d7a0")
    for k, points in enumerate(simulate(velocity.detach())[::25]):
        for edge in points.numpy()[EDGES] @ view + (50, 760):
            pen.line(edge.ravel().tolist(), (170 - 38 * k, 190 - 30 * k, 220 - 15 * k), 2)
    picture.reduce(2).save("cloth.png")
    print("wrote cloth.png")


if __name__ == "__main__":
    main()
