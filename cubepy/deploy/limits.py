"""Holds a bundle's buffers to its profile. Kernels and temporaries were held to it as they were planned."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from cubepy.deploy.format.contents import ALIGNMENT, Contents, aligned
from cubepy.deploy.linking import UnlinkedEntry
from cubepy.errors import ExportError
from cubepy.quantize.uses import Weight
from cubepy.runtime.profiles import find_profile
from cubepy.tensors.tensor import Tensor

# A player stages all of a run's inputs in one buffer, and all its outputs in another.
_MAX_UPLOAD_BYTES = 1 << 30  # the allocation that Vulkan guarantees
_MAX_DOWNLOAD_BYTES = (256 << 20) - ALIGNMENT  # WebGPU's default for a buffer, less the faults


def require_loadable(
    contents: Contents,
    entries: Sequence[UnlinkedEntry],
    profile: str,
    held: Mapping[str, Tensor],
    weights: Mapping[str, Weight],
    widths: Mapping[str, str],
) -> None:
    limit, allows = find_profile(profile).limits.max_array_bytes, f"and the {profile} profile allows"
    if (largest := max(buffer.size for buffer in contents.buffers)) > limit:
        name, advice = _oversized(limit, held, weights, widths)
        raise ExportError(f"{name} is too large: a buffer takes {largest:,} bytes, {allows} {limit:,}. {advice}")
    for variant in (each for entry in entries for each in entry.variants):
        plan, (batch_size, *_) = variant.plan, (variant.inputs and variant.inputs[0].shape) or (1,)
        ends = ("inputs", plan.inputs, _MAX_UPLOAD_BYTES), ("outputs", plan.outputs, _MAX_DOWNLOAD_BYTES)
        for what, values, most in ends:
            if (total := sum(aligned(plan.sizes[value], 4) for value in values)) > most:
                raise ExportError(
                    f"at batch size {batch_size} the {what} take {total:,} bytes in all, {allows} {most:,}. "
                    f"Use a smaller batch, or fewer {what}."
                )


def _oversized(
    limit: int, held: Mapping[str, Tensor], weights: Mapping[str, Weight], widths: Mapping[str, str]
) -> tuple[str, str]:
    """What is too large, and the way out."""
    split = "Split it into several tensors."
    large = {name: weight for name, weight in weights.items() if weight.bytes(widths.get(name, "f32")) > limit}
    fitting = {name: width for name, weight in large.items() for width in weight.widths if weight.bytes(width) <= limit}
    if hopeless := [name for name in large if name not in fitting]:
        return f"`{hopeless[0]}`", split
    if large:
        return f"`{next(iter(large))}`", f"Store it in fewer bits, with widths={fitting}."
    names = [f"`{name}`" for name, each in held.items() if name not in weights and each.size * each.dtype.size > limit]
    return next(iter(names), "a tensor that the model reads"), split
