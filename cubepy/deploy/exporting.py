"""`cb.deploy.export`: a model to one file."""

from __future__ import annotations

import contextlib
import numbers
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from cubepy.deploy.bundle import OWN_NOTES
from cubepy.deploy.destination import planning_device
from cubepy.deploy.format import reader, writer
from cubepy.deploy.format.contents import Contents
from cubepy.deploy.format.source import Source
from cubepy.deploy.limits import require_loadable
from cubepy.deploy.linking import Unlinked, UnlinkedEntry, link
from cubepy.deploy.planning import plan_variant
from cubepy.deploy.playback import Playback
from cubepy.dsl.types import HostArray
from cubepy.errors import ArgumentError, DeviceError, DTypeError, LaunchError
from cubepy.nn.files import PathName, as_path, replace_file
from cubepy.nn.inference import Evaluating, Inference
from cubepy.quantize.choosing import Quantization, require_widths
from cubepy.quantize.report import ExportReport, deviations
from cubepy.quantize.uses import find_weights
from cubepy.runtime.device import device as find_device
from cubepy.runtime.profiles import find_profile
from cubepy.runtime.profiling.metadata import metadata_in

Shapes = list[tuple[int, ...]]

_MAX_INTERPRETED_WORK = 10**9  # flops and twice the bytes, which `cpu` interprets in about five seconds


def export(
    model: Any,
    example_inputs: Any,
    path: PathName,
    *,
    weights: str = "f32",
    profile: str = "portable",
    widths: Mapping[str, str] | None = None,
    batch_sizes: Iterable[int] | None = None,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
    metadata: Mapping[str, str] | None = None,
) -> ExportReport:
    """Write a module or a function as a bundle, in eval mode, for the shapes of `example_inputs`.

    Those are an array, a tuple of arrays, or a dict of them by keyword. `batch_sizes` adds plans for other sizes of
    axis 0. Kernels are held to `profile`, whatever the device here. `metadata` is text to carry along.
    `weights` and `widths` are as for `quantize`.
    """
    limit = find_profile(profile).limits.max_array_bytes
    as_path(path, "a bundle")
    given_names = _as_names("input", input_names), _as_names("output", output_names)
    require_widths(weights, widths := {} if widths is None else widths)
    inference = Inference(model, example_inputs)
    if input_names is None:  # which follow the example's own order
        inference.order_as_declared()
    batches = _batches([x.shape for x in inference.example], () if batch_sizes is None else batch_sizes)
    notes = _notes({} if metadata is None else metadata)
    found, original = find_weights(inference)
    names = _names("input", given_names[0], inference.input_names), _names("output", given_names[1], original.names)
    notes |= {f"{OWN_NOTES}profile": profile, f"{OWN_NOTES}weights": weights}

    quantization = Quantization(
        inference, found if weights != "f32" or widths else {}, original, weights, widths, limit
    )
    substitutes, device = quantization.substitutes, planning_device(profile)
    variants = [plan_variant(inference, shapes, names, substitutes, device) for shapes in batches.values()]
    linked = link([UnlinkedEntry("", original.form, (), variants)], notes)
    require_loadable(linked, variants, profile, inference.model, found, quantization.widths)
    parts = writer.encode(linked)
    contents = reader.decode(file := Source.of(*parts))
    played = _played(contents, inference, variants[0])
    outputs = played or [x.numpy() for x in inference.run(Evaluating(substitutes))[0].tensors]
    errors = deviations(names[1], outputs, inference.own_outputs(original))
    replace_file(path, parts)
    sizes = file.size, sum(len(buffer.data) for buffer in contents.buffers), contents.memory
    return ExportReport(*sizes, len(contents.kernels), quantization.widths, errors, played is not None)


def _played(contents: Contents, inference: Inference, unlinked: Unlinked) -> list[HostArray] | None:
    """The bundle's outputs on the example: from the model's GPU if it can, or else from `cpu` if that is quick."""
    own, inputs = inference.device._queue, [x.numpy() for x in inference.example]
    work = sum(x.flops + 2 * x.bytes for x in (metadata_in(each.scalars) for each in unlinked.plan.dispatches))
    queues = [] if own.runs_numpy else [own]
    for queue in queues + [find_device("cpu")._queue] * (work <= _MAX_INTERPRETED_WORK):
        with contextlib.suppress(DeviceError, LaunchError):  # it lacks what the profile allows, or cut a loop short
            return Playback(contents, queue).run(0, inputs)
    return None


def _listed(given: Any) -> list[Any] | None:
    try:
        return None if isinstance(given, bytes) else list(given)
    except TypeError:
        return None


def _batches(shapes: Shapes, batch_sizes: Iterable[int]) -> dict[int, Shapes]:
    """The shapes for each batch size, the example's first. An input is batched if its axis 0 is the first input's."""
    sizes = _listed(batch_sizes)
    if sizes is None or not all(isinstance(size, numbers.Integral) and 0 < int(size) < 1 << 31 for size in sizes):
        raise ArgumentError(f"batch_sizes is a list of positive integers, not {batch_sizes!r}")
    if not (shapes and shapes[0]):
        if sizes:
            raise ArgumentError("batch_sizes are sizes of the first input's axis 0, and there is no such axis")
        return {1: shapes}
    own = shapes[0][0]
    return {
        size: [(size, *shape[1:]) if shape[:1] == (own,) else shape for shape in shapes]
        for size in (own, *map(int, sizes))
    }


def _require_text(what: str, text: object) -> None:
    if not isinstance(text, str):
        raise DTypeError(f"{what} must be a string, not a {type(text).__name__}")
    if "\0" in text or text.encode(errors="replace").decode() != text:
        raise ArgumentError(f"{what} cannot hold a NUL or a lone surrogate")


def _as_names(what: str, given: Sequence[str] | None) -> tuple[str, ...] | None:
    if given is None:
        return None
    names = [given] if isinstance(given, str) else _listed(given)
    if names is None or (isinstance(given, set | frozenset) and len(names) > 1):  # which has no order
        raise DTypeError(f"{what}_names is a list of strings, not a {type(given).__name__}")
    return tuple(names)


def _names(what: str, given: tuple[str, ...] | None, default: tuple[str, ...]) -> tuple[str, ...]:
    names = default if given is None else given
    for name in names:
        _require_text(f"an {what}'s name", name)
    if not len(set(names) - {""}) == len(names) == len(default):
        raise ArgumentError(f"the model has {len(default)} {what}s, which need distinct names, not {list(names)}")
    return names


def _notes(metadata: Mapping[str, str]) -> dict[str, str]:
    if not isinstance(metadata, Mapping):
        raise DTypeError(f"metadata is a dict of strings, not a {type(metadata).__name__}")
    for key, text in metadata.items():
        _require_text("a key of metadata", key)
        _require_text(f"metadata[{key!r}]", text)
        if key.startswith(OWN_NOTES):
            raise ArgumentError(f"keys of metadata that start with {OWN_NOTES!r} are reserved, as {key!r} is")
    return dict(metadata)
