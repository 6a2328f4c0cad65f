"""`cb.deploy.export`: a model to one file."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from cubepy.deploy.bundle import OWN_NOTES
from cubepy.deploy.destination import planning_device
from cubepy.deploy.entries import Function, functions_of, port_names, require_text
from cubepy.deploy.format import reader, writer
from cubepy.deploy.format.contents import Contents
from cubepy.deploy.format.source import Source
from cubepy.deploy.limits import require_loadable
from cubepy.deploy.linking import Unlinked, UnlinkedEntry, link
from cubepy.deploy.planning import Planner
from cubepy.deploy.playback import Playback
from cubepy.dsl.types import HostArray
from cubepy.errors import ArgumentError, BoundsError, DeviceError, DTypeError, KernelAssertionError, LaunchError
from cubepy.nn.files import PathName, as_path, replace_file
from cubepy.nn.inference import Evaluating, Result
from cubepy.quantize.choosing import Quantization, require_widths
from cubepy.quantize.report import Deviation, ExportReport, deviations
from cubepy.quantize.splitting import with_splits
from cubepy.quantize.uses import find_weights, named_tensors
from cubepy.runtime.device import device as find_device
from cubepy.runtime.profiles import find_profile
from cubepy.runtime.profiling.metadata import metadata_in
from cubepy.runtime.queue import Queue

_MAX_INTERPRETED_WORK = 10**9  # flops and twice the bytes, which `cpu` interprets in about five seconds


def export(
    model: Any,
    example_inputs: Any,
    path: PathName,
    *,
    weights: str = "f32",
    profile: str = "portable",
    dynamic_shapes: Any = None,
    widths: Mapping[str, str] | None = None,
    batch_sizes: Iterable[int] | Mapping[str, Iterable[int]] | None = None,
    input_names: Sequence[str] | Mapping[str, Sequence[str]] | None = None,
    output_names: Sequence[str] | Mapping[str, Sequence[str]] | None = None,
    metadata: Mapping[str, str] | None = None,
) -> ExportReport:
    """Write a module or a function as a bundle, in eval mode, for the shapes of `example_inputs`.

    Those are an array, a tuple of arrays, or a dict of them by keyword. `dynamic_shapes` lets axes vary, as for
    `cb.jit`, and `batch_sizes` adds plans for other sizes of axis 0. Kernels are held to `profile`, whatever the device
    here. `metadata` is text to carry along. `weights` and `widths` are as for `quantize`.

    A dict of functions gives a bundle with several entries. The examples, the sizes and the names are then dicts
    with the same keys. A tensor that any of them writes is the bundle's state, and is left as it was here.
    """
    limit = find_profile(profile).limits.max_array_bytes
    as_path(path, "a bundle")
    require_widths(weights, widths := {} if widths is None else widths)
    notes = _notes({} if metadata is None else metadata)
    notes |= {f"{OWN_NOTES}profile": profile, f"{OWN_NOTES}weights": weights}
    functions = functions_of(
        model,
        example_inputs,
        dynamic_shapes=dynamic_shapes,
        batch_sizes=batch_sizes,
        input_names=input_names,
        output_names=output_names,
    )
    inferences = {each.name: each.inference for each in functions}
    found, packed, originals = find_weights(inferences)
    expected = [_expected(*pair) for pair in zip(functions, originals, strict=True)]
    names = [port_names("output", x.given_output_names, y.names) for x, y in zip(functions, originals, strict=True)]
    # Weights are rounded on `cpu`, so that the file is the same whatever GPU is here.
    smaller, cpu = found if weights != "f32" or widths else {}, find_device("cpu")
    quantization = Quantization(list(inferences.values()), smaller, originals, weights, widths, limit, cpu)
    substitutes = with_splits(quantization.substitutes, found.values(), packed, limit)

    written = [handle for original in originals for handle, _ in original.written]
    variants, state = Planner(planning_device(profile), substitutes, written).plan(functions, names)
    entries = [UnlinkedEntry(x.name, y.form, x.dims, z) for x, y, z in zip(functions, originals, variants, strict=True)]
    linked = link(entries, notes, state)
    require_loadable(linked, entries, profile, named_tensors(inferences), found, quantization.widths)
    parts = writer.encode(linked)
    contents = reader.decode(file := Source.of(*parts))

    trial, errors, ran_bundle = _Trial(contents), dict[str, Deviation](), True
    for number, function in enumerate(functions):
        if (outputs := trial.outputs(number, function, variants[number][0])) is None:
            result, _ = function.inference.run(Evaluating(quantization.substitutes))
            outputs, ran_bundle = [x.numpy() for x in result.tensors], False
        labels = [f"{function.name}.{name}" if function.name else name for name in names[number]]
        errors |= deviations(labels, outputs, expected[number])
    replace_file(path, parts)
    sizes = file.size, sum(len(buffer.data) for buffer in contents.buffers), contents.memory
    return ExportReport(*sizes, len(contents.kernels), quantization.widths, errors, ran_bundle)


def _expected(function: Function, result: Result) -> list[HostArray]:
    try:
        return function.inference.own_outputs(result)
    except (BoundsError, KernelAssertionError) as error:
        if function.name:
            error.args = (
                f"the entry `{function.name}` fails on its example: {error}\nEach example runs alone, on the state "
                "that the bundle will start with. If it needs another entry first, call that one before you export.",
            )
        raise


class _Trial:
    """Runs each entry on its example, as the first call after loading."""

    def __init__(self, contents: Contents) -> None:
        self._contents, self._loaded = contents, dict[Queue, Playback]()

    def outputs(self, entry: int, function: Function, unlinked: Unlinked) -> list[HostArray] | None:
        """From the model's GPU if it can, or else from `cpu` if that is quick."""
        own, inputs = function.inference.device._queue, [x.numpy() for x in function.inference.example]
        stated = [metadata_in(each.scalars) for each in unlinked.plan.dispatches if each.cubes]
        work = sum(x.flops + 2 * x.bytes for x in stated)
        queues = [] if own.runs_numpy else [own]
        for queue in queues + [find_device("cpu")._queue] * (work <= _MAX_INTERPRETED_WORK):
            with contextlib.suppress(DeviceError, LaunchError):  # it lacks what the profile allows, or cut a loop short
                playback = self._loaded[queue] = self._loaded.get(queue) or Playback(self._contents, queue)
                playback.reset()
                playback.seed(0)
                return playback.run(entry, inputs)
        return None


def _notes(metadata: Mapping[str, str]) -> dict[str, str]:
    if not isinstance(metadata, Mapping):
        raise DTypeError(f"metadata is a dict of strings, not a {type(metadata).__name__}")
    for key, text in metadata.items():
        require_text("a key of metadata", key)
        require_text(f"metadata[{key!r}]", text)
        if key.startswith(OWN_NOTES):
            raise ArgumentError(f"keys of metadata that start with {OWN_NOTES!r} are reserved, as {key!r} is")
    return dict(metadata)
