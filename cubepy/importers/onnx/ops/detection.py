"""The ops of object detectors. How much each loops depends on its boxes, so they are kernels."""

from __future__ import annotations

from typing import Any

from cubepy.dsl import mathematics as m
from cubepy.dsl.annotations import Array, Const, f32, i32
from cubepy.dsl.function import func
from cubepy.dsl.intrinsics import index
from cubepy.dsl.types import F32, I32
from cubepy.errors import ShapeError
from cubepy.importers.onnx.ops.indexing import true_positions
from cubepy.importers.onnx.registry import Call, one_of, op, scalar
from cubepy.runtime.launch.kernel import kernel
from cubepy.tensors import Tensor
from cubepy.tensors.ops import creation, gathering, joining, sorting

_MAX_SAMPLES = 1 << 12  # along each axis of a bin, so that an infinite box cannot hang the device


@func
def _overlap(boxes: Any, image: int, a: int, b: int) -> Any:
    """The intersection over the union."""
    shared, first, second = 1.0, 1.0, 1.0
    for axis in range(2):
        low_a, high_a = boxes[image, a, axis], boxes[image, a, axis + 2]
        low_b, high_b = boxes[image, b, axis], boxes[image, b, axis + 2]
        shared *= max(min(high_a, high_b) - max(low_a, low_b), 0.0)
        first *= high_a - low_a
        second *= high_b - low_b
    return shared / (first + second - shared) if shared > 0 else 0.0


@kernel
def suppress(kept: Array[i32], boxes: Array[f32], order: Array[i32], candidates: Array[i32], limit: Array[f32]) -> None:
    image, label = index()
    count = 0
    for rank in range(candidates[image, label]):
        box, rival = order[image, label, rank], 0
        while rival < count and not _overlap(boxes, image, box, kept[image, label, rival]) > limit[0]:
            rival += 1
        if rival == count:
            kept[image, label, count] = box
            count += 1
            if count == kept.shape[2]:
                break


@op("NonMaxSuppression")
def non_max_suppression(
    boxes: Tensor,
    scores: Tensor,
    most: Const[Any] = None,
    iou_threshold: Tensor | None = None,
    score_threshold: Tensor | None = None,
    *,
    center_point_box: int,
    call: Call,
) -> Tensor:
    if scores.ndim != 3 or boxes.shape != (len(scores), scores.shape[2], 4):
        raise ShapeError(f"boxes of shape {boxes.shape} do not fit scores of shape {scores.shape}")
    (images, labels, count), boxes = scores.shape, boxes.detach().astype(F32)
    kept = creation.full((images, labels, max(min(scalar(most) or 0, count), 0)), -1)
    if not kept.size:
        return call.as_indices(creation.zeros((0, 3), I32))
    a, b = boxes[..., :2], boxes[..., 2:]
    a, b = (a - b / 2, a + b / 2) if center_point_box else (a, b)
    is_candidate = ~m.isnan(scores) if score_threshold is None else scores > score_threshold.reshape(())
    order = sorting.argsort(m.where(is_candidate, scores, -float("inf")), descending=True)
    limit = creation.zeros(1) if iou_threshold is None else iou_threshold.detach().astype(F32).reshape(1)
    corners = joining.concat([m.minimum(a, b), m.maximum(a, b)], -1)
    suppress.forall(images, labels)(kept, corners, order, is_candidate.sum(-1), limit)
    found = true_positions(kept >= 0)
    pairs = found // kept.shape[2]
    return call.as_indices(joining.stack([pairs // labels, pairs % labels, gathering.take(kept, found)], 1))


@func
def _neighbours(at: float, length: int) -> Any:
    """The elements on either side of a coordinate, and the weight of the second."""
    inside = min(max(at, 0.0), length - 1)
    return int(inside), min(int(inside) + 1, length - 1), inside - int(inside)


@kernel
def align_regions(
    out: Array[f32], x: Array[f32], regions: Array[f32], images: Array[i32], samples: i32, takes_max: Const[bool]
) -> None:
    region, channel, row, column = index()
    image, height, width = images[region], x.shape[2], x.shape[3]
    bin_width, bin_height = regions[region, 2] / out.shape[3], regions[region, 3] / out.shape[2]
    rows = samples if samples > 0 else min(int(m.ceil(bin_height)), _MAX_SAMPLES)
    columns = samples if samples > 0 else min(int(m.ceil(bin_width)), _MAX_SAMPLES)
    result = 0.0
    for i in range(rows):
        for j in range(columns):
            y_at = regions[region, 1] + row * bin_height + (i + 0.5) * bin_height / rows
            x_at = regions[region, 0] + column * bin_width + (j + 0.5) * bin_width / columns
            value = 0.0
            if image >= 0 and -1 <= y_at <= height and -1 <= x_at <= width:
                top, bottom, down = _neighbours(y_at, height)
                left, right, across = _neighbours(x_at, width)
                a = (1 - down) * (1 - across) * x[image, channel, top, left]
                b = (1 - down) * across * x[image, channel, top, right]
                c = down * (1 - across) * x[image, channel, bottom, left]
                d = down * across * x[image, channel, bottom, right]
                value = max(a, b, c, d) if takes_max else a + b + c + d
            result = (value if i == j == 0 else max(result, value)) if takes_max else result + value
    out[region, channel, row, column] = result if takes_max else result / max(rows * columns, 1)


@op("RoiAlign")
def roi_align(
    x: Tensor,
    rois: Tensor,
    batch_indices: Tensor,
    *,
    mode: str,
    output_height: int,
    output_width: int,
    sampling_ratio: int,
    spatial_scale: float,
    coordinate_transformation_mode: str = "output_half_pixel",
) -> Tensor:
    if x.ndim != 4 or rois.shape != (batch_indices.size, 4):
        raise ShapeError(
            f"regions of shape {rois.shape} and {batch_indices.shape} do not fit images of shape {x.shape}"
        )
    one_of("coordinate_transformation_mode", coordinate_transformation_mode, "half_pixel", "output_half_pixel")
    is_centred = coordinate_transformation_mode == "half_pixel"
    corners = rois.detach().astype(F32) * spatial_scale - 0.5 * is_centred
    sizes = corners[:, 2:] - corners[:, :2]
    regions = joining.concat([corners[:, :2], sizes if is_centred else m.maximum(sizes, 1)], 1)
    images = gathering.as_positions(x._node.queue, batch_indices, len(x), "batch index", lowest=0)
    out = creation.zeros((len(rois), x.shape[1], output_height, output_width))
    takes_max = one_of("mode", mode.lower(), "avg", "max") == "max"
    align_regions.forall(*out.shape)(out, x.astype(F32), regions, images, sampling_ratio, takes_max)
    return out.astype(x.dtype)
