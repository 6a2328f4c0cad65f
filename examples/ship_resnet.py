"""ResNet-18 with two ops of its own, as a bundle of under 10 MB for the demo page.

Run it from a clone's root, as `python -m examples.ship_resnet [FILE]`.
"""

import json
import sys
from pathlib import Path
from typing import Any

import numpy as np

import cubepy as cb
from cubepy import Array, f32, nn
from examples import resnet

UNITS = 128  # the most that the portable profile allows


@cb.elementwise
def standardized(value: f32, mean: f32, std: f32) -> f32:
    return (min(max(value, 0.0), 1.0) - mean) / std


@cb.kernel
def subtract_row_mean(x: Array[f32]) -> None:
    """A cube for each row."""
    row, sums = cb.CUBE_POS, cb.shared(f32, UNITS)
    sums[cb.UNIT_POS] = 0.0
    for column in range(cb.UNIT_POS, x.shape[1], UNITS):
        sums[cb.UNIT_POS] += x[row, column]
    cb.sync_cube()
    total = 0.0
    for unit in range(UNITS):
        total += sums[unit]
    for column in range(cb.UNIT_POS, x.shape[1], UNITS):
        x[row, column] -= total / x.shape[1]


class Classifier(nn.Module):
    """From pixels between 0 and 1, of shape `(batch, 3, 224, 224)`, to logits with a mean of 0."""

    def __init__(self) -> None:
        self.network = resnet.pretrained()

    def forward(self, pixels: cb.Tensor) -> Any:
        mean, std = (cb.tensor(each).reshape(3, 1, 1) for each in (resnet.MEAN, resnet.STD))
        logits = self.network(standardized(pixels, mean, std))
        subtract_row_mean[len(logits), UNITS](logits)
        return logits


def pixels_of(photograph: Any) -> Any:
    """A batch of one, from an array of bytes."""
    from PIL import Image, ImageOps

    return np.asarray(ImageOps.fit(Image.fromarray(photograph), (224, 224)), np.float32).transpose(2, 0, 1)[None] / 255


def export(path: str | Path) -> cb.deploy.ExportReport:
    from huggingface_hub import hf_hub_download
    from skimage import data

    names = json.loads(Path(hf_hub_download(resnet.CLASS_NAMES, "config.json")).read_bytes())["id2label"]
    metadata = {"labels": "\n".join(names[str(k)] for k in range(len(names))), "mean": "0, 0, 0", "std": "1, 1, 1"}
    return cb.deploy.export(Classifier(), pixels_of(data.chelsea()), path, weights="int4", metadata=metadata)


if __name__ == "__main__":
    print(export(sys.argv[1] if sys.argv[1:] else "model.cube"))
