"""Trains a network to straighten a picture, through a sampling kernel with no hand-written gradient, and exports it.

Writes straighten.cube, and straighten.png with crooked pictures above what the bundle makes of them.
"""

import math

import numpy as np
from PIL import Image
from skimage import data

import cubepy as cb
from cubepy import Array, f32, nn, vec2

SIDE = 48


@cb.kernel
def sample(images: Array[f32], points: Array[vec2], out: Array[f32]) -> None:
    """Bilinear interpolation at a row and a column for each pixel. Outside the image is zero."""
    n, i, j = cb.index()
    y, x = points[n, i, j]
    top, left, total = math.floor(y), math.floor(x), 0.0
    for row, down in ((top, top + 1 - y), (top + 1, y - top)):
        for column, across in ((left, left + 1 - x), (left + 1, x - left)):
            if 0 <= row < images.shape[1] and 0 <= column < images.shape[2]:
                total += down * across * images[n, row, column]
    out[n, i, j] = total


def warp(images: cb.Tensor, moves: cb.Tensor) -> cb.Tensor:
    """Each move is an angle and two shifts, in radians and half sides."""
    half = (SIDE - 1) / 2
    x = cb.linspace(-1, 1, SIDE)
    y, (angle, down, across) = x[:, None], (moves[:, k, None, None] for k in range(3))
    rows, columns = y * cb.cos(angle) + x * cb.sin(angle) + down, x * cb.cos(angle) - y * cb.sin(angle) + across
    out = cb.zeros(images.shape)
    sample.forall(*images.shape)(images, (cb.stack([rows, columns], axis=-1) + 1) * half, out)
    return out


class Straightener(nn.Module):
    def __init__(self) -> None:
        self.hidden, self.head = nn.Linear(SIDE * SIDE, 32), nn.Linear(32, 3)

    def forward(self, images: cb.Tensor) -> cb.Tensor:
        features = cb.tanh(self.hidden(images.reshape(-1, SIDE * SIDE) - 0.4))
        return warp(images, 0.5 * self.head(features))


def main() -> None:
    # Stefan van der Walt's photograph of Chelsea the cat, which comes with scikit-image.
    photograph = Image.fromarray(data.chelsea()[:, 90:390]).convert("L").resize((SIDE, SIDE))
    upright = np.tile(np.asarray(photograph, np.float32) / 255, (264, 1, 1))
    moves = np.random.default_rng(0).uniform(-1, 1, (len(upright), 3)) * (0.5, 0.15, 0.15)
    crooked = warp(cb.tensor(upright), cb.tensor(moves)).numpy()

    cb.seed(0)
    network = Straightener()
    nn.compile(network, "mse", "adam").fit(crooked[8:], upright[8:], epochs=12, batch_size=32, verbose=False)
    cb.deploy.export(network, crooked[:8], "straighten.cube")
    straight = cb.deploy.load("straighten.cube")(crooked[:8])

    picture = np.block([list(crooked[:8]), list(straight)])
    Image.fromarray((255 * picture.clip(0, 1)).astype(np.uint8)).save("straighten.png")
    before, after = (np.abs(each - upright[:8])[:, 12:-12, 12:-12].mean() for each in (crooked[:8], straight))
    print(f"the error on new pictures fell from {before:.3f} to {after:.3f}; wrote straighten.cube and straighten.png")


if __name__ == "__main__":
    main()
