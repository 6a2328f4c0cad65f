"""ONNX's own node tests, through its backend runner. Each passes, or is refused by name.

`cpu` runs all. GPUs run a seeded sample, or all with `--all-onnx`. With `-s` it prints the counts.
"""

import collections
import random
import re
import warnings

import numpy as np
import onnx
import pytest
from onnx import TensorProto
from onnx.backend.base import Backend, BackendRep
from onnx.backend.test import BackendTest
from onnx.backend.test.loader import load_model_tests
from onnx.reference import ReferenceEvaluator

import cubepy as cb
from cubepy.errors import UnsupportedOnnxError

SAMPLE = 40
EVERYDAY_TYPES = {getattr(TensorProto, name) for name in "FLOAT FLOAT16 INT8 UINT8 INT32 INT64 BOOL".split()}  # noqa: SIM905
# The cases of everyday types that are refused, and what the error names.
REFUSED = {
    "adagrad": "Adagrad",
    "adam": "Adam",
    "momentum|nesterov_momentum": "Momentum",
    "ai_onnx_ml": "ai.onnx.ml.",
    "dequantizepacked": "DequantizePacked",
    "image_decoder": "ImageDecoder",
    "tfidfvectorizer": "TfIdfVectorizer",
    "scan_sum$": "Scan as opset 8 defines it",
    "bernoulli_seed|training_dropout(_default)?(_mask)?$": "`seed`",
    "averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True": "`count_include_pad` with `dilations`",
}
# Their stored answers are draws from NumPy's global generator, which no backend can repeat.
RANDOM = re.compile(r"test_bernoulli(_double)?(_expanded)?$")
# Their stored answers are further from the exact ones than their own tolerance, so the exact ones take their place.
MISROUNDED = re.compile(r"test_(dft_inverse(_opset19)?|attention_4d_causal_fp16(_expanded)?)$")


def on_host(value):
    if isinstance(value, cb.Tensor):
        is_bf16 = value.dtype is cb.bf16
        return value.numpy().astype(onnx.helper.tensor_dtype_to_np_dtype(16)) if is_bf16 else value.numpy()
    return None if value is None else [on_host(item) for item in value]


class Loaded(BackendRep):
    def __init__(self, model):
        self.net = cb.deploy.load_onnx(model)

    def run(self, inputs, **options):
        results = self.net(*inputs)
        return on_host(results if isinstance(results, tuple) else [results])


class Cubepy(Backend):
    """Its one device, to the runner `CPU`, is the current one."""

    @classmethod
    def prepare(cls, model, device="CPU", **options):
        return Loaded(model)

    @classmethod
    def supports_device(cls, device):
        return device == "CPU"


class Runner(BackendTest):
    @classmethod
    def assert_similar_outputs(cls, ref_outputs, outputs, *args, **options):
        """ONNX's takes the length of each tensor in a sequence, and so fails on scalars there."""
        for expected, found in zip(ref_outputs, outputs, strict=True):
            pair = (expected, found) if isinstance(expected, list) else ([expected], [found])
            BackendTest.assert_similar_outputs(*pair, *args, **options)


def is_everyday(case):
    graph = case.model.graph
    return all(value.type.tensor_type.elem_type in EVERYDAY_TYPES for value in (*graph.input, *graph.output))


def exact_answers(case, cases):
    """From ONNX's reference evaluator in float64."""
    model, (inputs, stored) = cases[case.name.removesuffix("_expanded")].model, case.data_sets[0]
    wide = [each.astype(np.float64) if each.dtype.kind == "f" else each for each in inputs]
    answers = ReferenceEvaluator(model).run(
        None, {x.name: each for x, each in zip(model.graph.input, wide, strict=True)}
    )
    return [answer.astype(like.dtype) for answer, like in zip(answers, stored, strict=True)]


@pytest.fixture(scope="module")
def cases():
    with warnings.catch_warnings(action="ignore"):  # of the overflows that ONNX makes on purpose
        return {case.name: case for case in load_model_tests(kind="node") if not RANDOM.match(case.name)}


@pytest.fixture(scope="module")
def runner(cases):
    return Runner(Cubepy, __name__).test_cases["OnnxBackendNodeModelTest"]


def outcome(case, cases, runner):
    try:
        if MISROUNDED.match(case.name):
            found = Loaded(case.model).run(case.data_sets[0][0])
            Runner.assert_similar_outputs(exact_answers(case, cases), found, case.rtol, case.atol)
            return "match the float64 answer"
        getattr(runner(), f"{case.name}_cpu")()
    except UnsupportedOnnxError as error:
        names = [name for pattern, name in REFUSED.items() if re.match(f"test_({pattern})", case.name)]
        assert any(name in str(error) for name in names or ["the element type"] * (not is_everyday(case))), str(error)
        return "are refused"
    return "pass"


@pytest.mark.parametrize("device", ["cpu", "vulkan"], indirect=True)
def test_each_node_case_passes_or_is_refused_by_name(device, cases, runner, pytestconfig):
    names, is_all = sorted(cases), device.kind == "cpu" or pytestconfig.getoption("all_onnx")
    counts, failures = collections.Counter(), []
    for name in names if is_all else random.Random(0).sample(names, SAMPLE):
        try:
            counts[is_everyday(cases[name]), outcome(cases[name], cases, runner)] += 1
        except (AssertionError, cb.CubeError) as error:
            failures.append(f"{name}: {error}")
    for (everyday, what), count in sorted(counts.items(), reverse=True):
        print(f"{device.kind}: {count} cases of {'everyday' if everyday else 'other'} types {what}")
    assert not failures, "\n".join(failures)
    assert counts[True, "pass"] >= (1700 if is_all else SAMPLE // 2)
