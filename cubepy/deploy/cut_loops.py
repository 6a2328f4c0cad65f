"""On a driver that cuts loops short, a bundle's kernels are made to notice as they load. Other devices pay nothing."""

from __future__ import annotations

from cubepy.backends.spirv import cut_loops as spirv
from cubepy.backends.wgsl import cut_loops as wgsl
from cubepy.deploy.format.contents import CUT_LOOPS_WORD, FAULT_BUFFER, Code, Contents, Variant
from cubepy.errors import BundleError

_WATCHERS = {"spirv": spirv.watch_loops, "wgsl": wgsl.watch_loops}


def watching_loops(contents: Contents, language: str) -> Contents:
    """Each kernel with a loop gets the test, and the fault buffer if it lacks that."""
    kernels = list(contents.kernels)
    uses = {x.kernel: x.buffers for entry in contents.entries for variant in entry.variants for x in variant.steps}
    for number, buffers in uses.items():
        kernel, binding = kernels[number], (*buffers, FAULT_BUFFER).index(FAULT_BUFFER)
        code, is_bound = kernel.codes[language], FAULT_BUFFER in buffers
        try:
            watched = _WATCHERS[language](code.inflated(), binding, is_bound, CUT_LOOPS_WORD, number + 1)
        except (ValueError, IndexError, StopIteration):
            raise BundleError(f"the bundle is malformed: cubepy did not write the code of `{kernel.name}`") from None
        if watched is not None:
            written = kernel.written if is_bound else (*kernel.written, True)
            kernels[number] = kernel._replace(written=written, codes={language: Code.of(code.entry_point, watched)})

    def bound(variant: Variant) -> Variant:
        steps = (
            x._replace(buffers=(*x.buffers, FAULT_BUFFER)[: len(kernels[x.kernel].written)]) for x in variant.steps
        )
        return variant._replace(steps=tuple(steps))

    entries = tuple(entry._replace(variants=tuple(map(bound, entry.variants))) for entry in contents.entries)
    return contents._replace(kernels=tuple(kernels), entries=entries)
