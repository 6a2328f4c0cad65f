"""`Resize` picks ONNX Runtime's pixels, where the size is rounded down and where a source is on a border."""

import itertools

import numpy as np
import pytest

import cubepy as cb
from tests.importers.onnx.models import assert_matches_runtime, floats, model

SCALES = [(0.6, 1.2), (1 / 3, 2.7), (1.1, 1.3), (2 / 3, 2.05), (1.1, 1.01)]
MODES = [f'mode="{mode}"' for mode in ("linear", "cubic")]
MODES += [f'nearest_mode="{mode}"' for mode in ("floor", "ceil", "round_prefer_floor", "round_prefer_ceil")]


@pytest.mark.parametrize(
    "transformation", ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "asymmetric", "align_corners"]
)
def test_each_mode_and_scale(transformation, cpu):
    for mode, scales, shape in itertools.product(MODES, SCALES, [(7, 10), (26, 50)]):
        node = f'y = Resize <{mode}, coordinate_transformation_mode="{transformation}">'
        sizes = np.multiply(shape, scales).astype(np.int64)
        for inputs, given in [("x,,s", np.float32([1, 1, *scales])), ("x,,,s", np.int64([1, 1, *sizes]))]:
            source = model(f"(float[1,1,h,w] x) => (y) {{ {node} ({inputs}) }}", 19, s=given)
            assert_matches_runtime(source, floats(1, 1, *shape), tolerance=1e-4)


@pytest.mark.parametrize("mode", ['mode="nearest"', 'mode="linear", antialias=1', 'mode="cubic"'])
@pytest.mark.parametrize("inputs", ["x,,scales", "x,,,sizes"])
def test_variable_sizes(mode, inputs, cpu):
    given = {"scales": np.float32([2, 1.5]), "sizes": np.int64([3, 46])}
    source = model(f"(float[1,1,4,w] x) => (y) {{ y = Resize <{mode}, axes=[2,3]> ({inputs}) }}", 19, **given)
    fast = cb.jit(cb.deploy.load_onnx(source), dynamic_shapes=[{3: cb.Dim("w", max=99)}])
    for width in (14, 1, 99, 26):
        assert_matches_runtime(source, floats(1, 1, 4, width), net=fast, tolerance=1e-4)
    assert len(fast._executables) == 1
