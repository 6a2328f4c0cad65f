"""What the rig compiles. A case is a profile, and a function that launches kernels on the current device."""

import functools
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np

import cubepy as cb
from cubepy.dsl.tiles.machine import FragmentLayout
from cubepy.nn import functional as F
from cubepy.nn.weights import gguf
from examples import tiles
from tests.backends.samples import SAMPLES
from tests.deploy import models
from tests.golden.kernels import LAUNCHES
from tests.vendor_rig import maxima


def _gradient(of, function):
    def gradient(*operands):
        operands = [cb.tensor(x.numpy(), x.dtype, requires_grad=k == of) for k, x in enumerate(operands)]
        return function(*operands).sum().backward()[operands[of]]

    return gradient


_convolve = functools.partial(F.conv2d, padding=1)
_CONVOLVED = (8, 64, 56, 56), (64, 64, 3, 3)

# Each is an op and the shapes of its operands.
_OPS = {
    "matmul": (cb.matmul, (2048, 2048), (2048, 2048)),
    "conv": (_convolve, *_CONVOLVED),
    "conv-input-gradient": (_gradient(0, _convolve), *_CONVOLVED),
    "conv-weight-gradient": (_gradient(1, _convolve), *_CONVOLVED),
    "attention64": (F.scaled_dot_product_attention, *[(1, 8, 1024, 64)] * 3),
    "attention128": (F.scaled_dot_product_attention, *[(1, 8, 1024, 128)] * 3),
    "gemv": (F.linear, (1, 4096), (4096, 4096)),
    "gemv-columns": (cb.matmul, (1, 4096), (4096, 4096)),
    "row-sum": (lambda x: x.sum(axis=-1), (1024, 1024)),
    "softmax": (lambda x: F.softmax(x, -1), (1024, 1024)),
    "layer-norm": (lambda x, w, b: F.layer_norm(x, 1024, w, b), (1024, 1024), (1024,), (1024,)),
}
_DTYPES = {"f32": cb.f32, "f16": cb.f16}


def _run_op(dtype, op, *shapes):
    op(*(cb.tensor(np.zeros(shape, dtype.dtype), dtype) for shape in shapes)).numpy()


# Each is a format, the rows of the input, and whether a norm comes first.
_PACKED = {
    **{f"{name}-{rows}": (name, rows, False) for name in ("Q4_0", "Q6_K") for rows in (1, 4, 8, 512)},
    **{f"{name}-1": (name, 1, False) for name in ("Q8_0", "Q5_K")},
    "Q4_K-norm": ("Q4_K", 1, True),
}


def _run_packed(name, rows, has_norm):
    depth, (_, block, size, _) = 1024 if has_norm else 4096, gguf.FORMATS[name]
    columns = 512 if has_norm else 4096
    data, x = np.zeros(columns * depth // block * size, np.uint8), cb.tensor(np.zeros((rows, depth), np.float16))
    weight = cb.nn.PackedWeight.from_gguf(data, name, (columns, depth), dtype=cb.f16)
    F.linear(F.rms_norm(x, depth) if has_norm else x, weight()).numpy()


def _launch(launcher, *arguments):
    launcher(*(cb.tensor(x) if isinstance(x, np.ndarray) else x for x in arguments))


def _assumed_layout(driver, kinds, k):
    """Nothing executes, so no probe can. On AMD's and Intel's GPUs the lanes hold neighbouring sums."""
    lanes, size = driver.limits.plane_size, kinds[k].rows * kinds[k].columns
    return FragmentLayout.inferred(kinds[k], [range(lane, size, lanes) for lane in range(lanes)]) if k else None


def _with_tiles(run, *arguments):
    with mock.patch("cubepy.runtime.launch.tiles._probe", _assumed_layout):
        run(*arguments)


def _launch_in_bf16(launcher, *arguments):
    launcher(*(cb.tensor(x, cb.bf16) if isinstance(x, np.ndarray) else x for x in arguments))


def _train_attention(dtype, features, dropout_p):
    operands = [cb.tensor(np.zeros((1, 8, 1024, features)), dtype, requires_grad=True) for _ in range(3)]
    grads = F.scaled_dot_product_attention(*operands, dropout_p=dropout_p, is_causal=True).sum().backward()
    cb.realize(*(grads[x] for x in operands))


def _load_exported(profile, model, *example):
    with tempfile.TemporaryDirectory() as folder, cb.device("cpu") as cpu:
        cb.deploy.export(model(), example, path := Path(folder, "model.cube"), profile=profile)
        cpu.sync()
        cb.deploy.load(path, "vulkan")


def _attention():
    return lambda x: F.scaled_dot_product_attention(x, x, x)


def _maxima():
    def model(x):
        for kernel in maxima.KERNELS.values():
            kernel[1, maxima.UNITS](x := x.copy())
        return x

    return model


# Not every GPU has f64, or fragments of these shapes.
_KERNELS = {
    name.replace(" ", "-"): launch
    for name, launch in (SAMPLES | LAUNCHES).items()
    if name not in ("live f64", "fragments", "tile_product")
}
_BUNDLES = {
    "small": (models.small, *models.small_inputs(2).values()),
    "attention": (_attention, np.zeros((1, 4, 256, 64), np.float32)),
}

_ROWS, _ROW, _HEADS = np.zeros((64, 1024), np.float32), np.zeros(1024, np.float32), np.zeros((2, 256, 64), np.float16)
_TILES = {
    "softmax": (tiles.softmax.tiles(64), _ROWS, _ROWS, 1024),
    "layer-norm": (tiles.layer_norm.tiles(64), _ROWS, _ROW, _ROW, _ROWS, 1024),
    **{
        f"matmul-{name}": (tiles.matmul.tiles(4, 4), *[np.zeros((256, 256), dtype.dtype)] * 3, 64, 64, 16)
        for name, dtype in _DTYPES.items()
    },
    "attention": (tiles.attend.tiles(2, 4), *[_HEADS] * 4, 64),
}
# Features, and the rate of dropout.
_TRAINED = {"attention64": (64, 0), "attention128": (128, 0), "attention256": (256, 0), "dropout64": (64, 0.1)}

CASES = {
    **{f"tiles/{name}": (None, functools.partial(_with_tiles, _launch, *launch)) for name, launch in _TILES.items()},
    **{
        f"training/{name}/{dtype}-{profile or 'native'}": (
            profile,
            functools.partial(_with_tiles, _train_attention, _DTYPES[dtype], *settings),
        )
        for profile in (None, "portable")
        for name, settings in _TRAINED.items()
        for dtype in _DTYPES
    },
    **{
        f"{name}/{dtype}/{profile or 'native'}": (profile, functools.partial(_run_op, _DTYPES[dtype], *op))
        for profile in (None, "portable", "mobile")
        for name, op in _OPS.items()
        for dtype in _DTYPES
    },
    **{
        f"packed/{name}/{profile or 'native'}": (profile, functools.partial(_run_packed, *case))
        for profile in (None, "mobile")
        for name, case in _PACKED.items()
    },
    **{
        f"bf16/{name}": (None, functools.partial(_run_op, cb.bf16, *op))
        for name, op in _OPS.items()
        if name.startswith(("matmul", "conv", "attention"))
    },
    "bf16/tiles-matmul": (None, functools.partial(_with_tiles, _launch_in_bf16, *_TILES["matmul-f16"])),
    **{
        f"bf16/training-{name}": (None, functools.partial(_with_tiles, _train_attention, cb.bf16, *settings))
        for name, settings in _TRAINED.items()
    },
    **{f"language/{name}": (None, functools.partial(_launch, *launch)) for name, launch in _KERNELS.items()},
    **{
        f"maxima/{name}": (None, functools.partial(_launch, kernel[1, maxima.UNITS], np.zeros(1024, np.int32)))
        for name, kernel in maxima.KERNELS.items()
    },
    **{
        f"bundle/{name}/{profile}": (None, functools.partial(_load_exported, profile, *model))
        for name, model in _BUNDLES.items()
        for profile in ("portable", "mobile")
    },
    "bundle/maxima/portable": (None, functools.partial(_load_exported, "portable", _maxima, np.zeros(1024, np.int32))),
}
# Those of training take minutes, and few of the GPUs have matrix units for bf16, so they must be named.
USUAL = tuple(name for name in CASES if not name.startswith(("training/", "bf16/")))
# For a GPU under qemu, unless cases are named.
SAMPLE = (
    "matmul/f32/native", "matmul/f16/mobile", "conv/f32/portable", "attention64/f16/native", "gemv/f16/native",
    "softmax/f32/native", "language/histogram", "maxima/range",
)  # fmt: skip
