"""Fits a scene of blobs to an image, by the gradient of the kernel that renders it. Writes ray_marcher.png."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

import cubepy as cb
from cubepy import Array, f32, nn, vec3

EYE, LIGHT, SKY = vec3(0, 0, 4), cb.normalize(vec3(-1, 1, 1)), vec3(1, 1, 1)
BLEND, HAZE = 0.1, 0.05  # the distances over which spheres merge, and over which an outline fades


class Sphere(NamedTuple):
    centre: vec3
    radius: f32
    colour: vec3


@cb.func
def surface(scene: Array[Sphere], point: vec3) -> tuple[f32, vec3, vec3]:
    """The distance to the blobs, and their normal and colour there."""
    total, normal, colour = 1e-30, vec3(0), vec3(0)
    for sphere in scene:
        weight = math.exp((sphere.radius - float(cb.vector_norm(point - sphere.centre))) / BLEND)
        total += weight
        normal += weight * cb.normalize(point - sphere.centre)
        colour += weight * sphere.colour
    return -BLEND * math.log(total), cb.normalize(normal), colour / total


@cb.kernel
def march(scene: Array[Sphere], image: Array[vec3]) -> None:
    row, column = cb.index()
    ray = cb.normalize(vec3((column + 0.5) / image.shape[1] - 0.5, 0.5 - (row + 0.5) / image.shape[0], -1.2))
    depth, nearest, nearest_depth = 2.0, math.inf, 0.0
    for _ in range(32):
        distance = surface(scene, EYE + depth * ray)[0]
        if distance < nearest:
            nearest, nearest_depth = distance, depth
        if distance < 1e-3 or depth > 5:
            break
        depth += distance
    _, normal, colour = surface(scene, EYE + nearest_depth * ray)
    cover = math.exp(-((nearest / HAZE) ** 2))  # a hard outline would have no gradient
    image[row, column] = cover * colour * (0.6 + 0.4 * normal @ LIGHT) + (1 - cover) * SKY


def render(scene: Any, side: int) -> cb.Tensor:
    image = cb.zeros((side, side, 3))
    march.forall(side, side)(scene, image)
    return image


def spheres(*fields: Any) -> Any:
    """A `Sphere` of tensors is an array of spheres."""
    return Sphere._make(cb.tensor(field, requires_grad=True) for field in fields)


WANTED = (
    [[-0.6, -0.4, 0], [0.55, -0.3, 0.2], [0, 0.55, 0]],
    [0.6, 0.45, 0.5],
    [[1, 0.2, 0.1], [1, 0.8, 0], [0.1, 0.4, 1]],
)
GUESS = [[-0.9, 0, 0], [0.4, -0.9, 0], [0.5, 0.7, 0]], [0.3] * 3, [[0.5] * 3] * 3


def fit(target: cb.Tensor, rounds: int) -> tuple[Any, list[float]]:
    """The scene, and the error of its image in each round."""
    scene = spheres(*GUESS)
    optimizer = nn.optim.Adam(list(scene), lr=0.03)

    @cb.jit
    def step() -> cb.Tensor:
        loss = ((render(scene, len(target)) - target) ** 2).mean()
        optimizer.step(loss.backward())
        return loss

    return scene, [float(step()) ** 0.5 for _ in range(rounds)]


def main() -> None:
    scene, errors = fit(render(spheres(*WANTED), 48).detach(), 200)
    print(f"the error fell from {errors[0]:.3f} to {errors[-1]:.3f}")
    images = [render(each, 160).numpy() for each in (spheres(*GUESS), scene, spheres(*WANTED))]
    Image.fromarray((np.hstack(images).clip(0, 1) * 255).astype(np.uint8)).save("ray_marcher.png")
    print("wrote ray_marcher.png")


if __name__ == "__main__":
    main()
