"""What the `wgpu` device does for Metal and DirectX 12, on an adapter that only says that it is one of them."""

import pytest

from cubepy.backends import wgsl
from cubepy.runtime.device import Device
from tests import rigs
from tests.dsl import test_barrier_flow as flow
from tests.dsl import test_driver_algebra as algebra


def posing(wgpu, api, monkeypatch):
    real = rigs.open_device(wgpu)._queue.driver
    with monkeypatch.context() as patch:
        patch.setitem(real._device.adapter.info, "backend_type", api)
        patch.setitem(real._device.limits, "max-storage-buffers-per-shader-stage", 31)
        return Device._open("wgpu", api, type(real)(real._device))


@pytest.fixture
def emitted(monkeypatch, tmp_path):
    texts, emit = [], wgsl.emit
    monkeypatch.setenv("CUBEPY_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(wgsl, "emit", lambda *given: texts.append(emit(*given)) or texts[-1])
    return texts


@pytest.mark.parametrize("wgpu", ["wgpu"])
@pytest.mark.parametrize(("api", "buffers"), [("Metal", 29), ("D3D12", 31), ("Vulkan", 31)])
def test_each_api_gets_only_its_own_forms(wgpu, api, buffers, emitted, monkeypatch):
    with posing(wgpu, api, monkeypatch) as device:
        assert device.limits.max_buffers == buffers
        algebra.test_terms_do_not_cancel_before_they_are_rounded(device)
        assert (b"fma(" in emitted[-1]) == (api == "Metal")
        for name in ("a return from a loop with no barrier", "one condition twice"):
            flow.test_flow_that_wgsl_cannot_prove_as_written(device, name, checked=False)
            assert (b"workgroupUniformLoad" in emitted[-1]) == (api == "D3D12")
