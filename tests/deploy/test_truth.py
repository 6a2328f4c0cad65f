"""What export writes loads within its profile, and its report says what the bundle computes."""

import ast
import dataclasses
import itertools

import numpy as np
import pytest

import cubepy as cb
from cubepy import nn
from cubepy.deploy import bundle as bundles
from cubepy.deploy import exporting, limits
from cubepy.deploy.destination import planning_device
from cubepy.runtime.profiles import PROFILES
from tests import rigs

X = np.linspace(-2, 2, 12, dtype=np.float32).reshape(3, 4)
LIMIT, IDS = 32 << 10, np.array([1, 2])


@pytest.fixture
def export(cpu, tmp_path, monkeypatch):
    """For a profile with small arrays. It gives the size of the largest buffer."""
    portable = PROFILES["portable"]
    small = dataclasses.replace(portable, limits=dataclasses.replace(portable.limits, max_array_bytes=LIMIT))
    monkeypatch.setitem(PROFILES, "small", small)

    def run(model, example=IDS, **options):
        cb.deploy.export(model, example, tmp_path / "m.cube", profile="small", **options)
        return max(buffer.size for buffer in bundles.read(tmp_path / "m.cube").buffers)

    yield run
    planning_device.cache_clear()


def test_a_large_weight_that_cannot_be_split_is_refused_with_a_width_that_fits(export):
    class Scaling(nn.Module):
        def __init__(self):
            self.weight = nn.Parameter(np.ones((200, 64)))

        def forward(self, ids):
            return (self.weight * ids[0]).sum(axis=1)

    with pytest.raises(cb.deploy.ExportError, match=r"`weight` is too large.* small profile allows 32,768") as raised:
        export(Scaling())
    advised = ast.literal_eval(str(raised.value).partition("widths=")[2].rstrip("."))
    assert advised == {"weight": "f16"} and export(Scaling(), widths=advised) <= LIMIT


def test_no_weight_is_widened_beyond_the_profile(export):
    class Net(nn.Module):
        def __init__(self):
            self.table, self.layers = nn.Embedding(800, 64), nn.ModuleList(nn.Linear(64, 512) for _ in range(6))

        def forward(self, ids):
            return (x := self.table(ids)), sum(layer(x) for layer in self.layers) * 0

    assert export(Net(), weights="int4") <= LIMIT


class Buffered(nn.Module):
    def __init__(self):
        self.register_buffer("table", cb.tensor(np.arange(LIMIT, dtype=np.float32)))

    def forward(self, ids):
        return self.table[ids]


def test_nothing_else_is_too_large_either(export):
    large, small = Buffered().table, cb.tensor(np.ones(200, np.float32))
    refused = [
        (Buffered(), {}, r"`table` is too large.* Split it"),
        (lambda ids: large, {}, "a tensor that the model reads is too large"),
        (lambda ids: cb.tensor(np.ones(LIMIT))[ids], {}, "small profile allows"),
        (lambda ids: cb.cumulative_sum(small[:, None] * small, axis=0)[ids], {}, "small profile allows"),
        (lambda ids: cb.sort(ids[:, None] * small)[:, 0], {"batch_sizes": [100]}, "small profile allows"),
    ]
    for model, options, message in refused:
        with pytest.raises(cb.CubeError, match=message):
            export(model, **options)
    assert export(lambda ids: ids @ large.reshape(2, -1).sum(axis=1)) <= LIMIT  # which is folded away


def test_all_outputs_together_must_fit_a_players_staging_buffer(export, monkeypatch):
    monkeypatch.setattr(limits, "_MAX_DOWNLOAD_BYTES", 1000)
    export(lambda x: (x + 1, x + 2), X, batch_sizes=[31])
    with pytest.raises(cb.CubeError, match="at batch size 32 the outputs take 1,024 bytes"):
        export(lambda x: (x + 1, x + 2), X, batch_sizes=[32])


@pytest.mark.parametrize("name", ["cpu", "vulkan", "vulkan-portable"])
def test_the_report_is_the_bundles_own_error(name, tmp_path):
    def model(x):
        """It gives other results where it is planned."""
        return x * (2 if x.device is here else 3)

    with rigs.open_device(name) as here:
        report = cb.deploy.export(model, X, tmp_path / "m.cube")
        found, own = cb.deploy.load(tmp_path / "m.cube")(X), model(cb.tensor(X)).numpy()
    assert report.ran_bundle and report.errors["output"].largest == np.abs(found - own).max() == 2


@pytest.mark.parametrize(
    ("model", "x", "largest"),
    [
        (lambda x: cb.asarray(x - 1.7e9), np.array([1.7e9 + 1, 1.7e9 + 50]), 50),
        (lambda x: x * 1000003 % 1000, np.array([5, 50000]), 448),
        (lambda x: cb.softmax(x), np.zeros(2), 0),
    ],
)
def test_it_compares_with_the_users_own_call_on_64_bit_arrays(cpu, tmp_path, model, x, largest):
    assert cb.deploy.export(model, x, tmp_path / "m.cube").errors["output"].largest == largest


@pytest.mark.parametrize("name", ["vulkan-portable"])
def test_a_gpu_that_cannot_run_the_bundle_leaves_it_to_cpu(name, tmp_path):
    with rigs.open_device(name):
        report = cb.deploy.export(lambda x: x * x, X.astype(np.float16), tmp_path / "m.cube", profile="mobile")
    assert any("f16" in kernel.features for kernel in bundles.read(tmp_path / "m.cube").kernels)
    assert report.ran_bundle and report.errors["output"].largest == 0


def test_the_report_says_when_the_bundle_was_not_run(cpu, tmp_path, monkeypatch):
    monkeypatch.setattr(exporting, "_MAX_INTERPRETED_WORK", 100)
    report = cb.deploy.export(nn.Linear(4, 512), X, tmp_path / "m.cube", weights="f16")
    assert not report.ran_bundle and "errors of its weights alone" in str(report)
    assert 0 < report.errors["output"].relative < 1e-3


def test_a_model_whose_shape_changes_is_refused(cpu, tmp_path):
    counts = itertools.chain([1], itertools.repeat(2))
    with pytest.raises(cb.CubeError, match=r"`output` has shape \(1, 4\) in the model's first call and \(2, 4\)"):
        cb.deploy.export(lambda x: x[: next(counts)], X, tmp_path / "m.cube")
