"""Modules and compiled models on real devices, against NumPy."""

import threading

import numpy as np
import pytest

import cubepy as cb
from cubepy import nn
from tests import rigs
from tests.nn.serving.stand_ins import FOR_EVER, PATIENCE


@pytest.fixture(params=["cpu", "vulkan", "wgpu"])
def device(request):
    with rigs.open_device(request.param) as opened:
        yield opened


def network():
    return nn.Sequential(nn.Linear(5, 4), nn.Dropout(0.5), nn.ReLU())


def reference(net, x):
    weight, bias = (parameter.numpy().astype(np.float64) for parameter in net.parameters())
    return np.maximum(x @ weight.T + bias, 0)


def close(found, wanted):
    np.testing.assert_allclose(found, wanted, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("wrap", [lambda net: net, nn.compile], ids=["module", "compiled"])
def test_a_module_runs_in_eval_mode_and_is_left_as_it_was(device, rng, wrap):
    net, requests = network(), [rng.standard_normal((count, 5)) for count in [1, 2, 9, 4, 1] * 4]
    with nn.Serving(wrap(net), batch_size=4, batch_timeout_ms=1) as serving:
        serving.warm_up(requests[0])
        futures = [serving.submit(x) for x in requests]
        with pytest.raises(ValueError, match="6"):
            serving.run(np.ones((1, 6)))
    for x, future in zip(requests, futures, strict=True):
        close(future.result(0), reference(net, x))
    assert net.training


def test_floats_take_the_dtype_of_the_weights(cpu):
    with nn.Serving(network().to(cb.f16), batch_timeout_ms=0) as serving:
        assert serving.run(np.ones((1, 5))).dtype == np.float16


def test_new_weights_are_served_at_once(device):
    net, other, x = network(), network(), np.ones((1, 5))
    with nn.Serving(net, batch_timeout_ms=0) as serving:
        close(serving.run(x), reference(net, x))
        net.load_state_dict(other.state_dict())
        close(serving.run(x), reference(other, x))


def test_the_mode_is_set_again_only_after_an_edit(cpu, monkeypatch):
    net, x, switched, train = network(), np.ones((1, 5)), [], nn.Module.train
    monkeypatch.setattr(nn.Sequential, "train", lambda self, mode: switched.append(mode) or train(self, mode))
    with nn.Serving(net, batch_timeout_ms=0) as serving:
        serving.run(x), serving.run(x)
        assert switched == [False]
        net[1] = nn.Dropout(0.9)
        close(serving.run(x), reference(net, x))


class Shifted(nn.Module):
    def forward(self, x, *, shift):
        return {"sum": x + shift}


@pytest.mark.parametrize(("jit", "plans"), [(True, 20), (False, 0)])
def test_each_shape_is_planned_once(cpu, traces, jit, plans):
    with nn.Serving(Shifted(), batch_size=8, batch_timeout_ms=0, jit=jit) as serving:
        for x in [np.ones((count, width)) for count in (1, 2, 3, 7) for width in range(1, 6)] * 2:
            close(serving.run(x, shift=2 * x)["sum"], 3 * x)
    assert len(traces) == plans


def test_a_module_that_cannot_be_planned_runs_without_replay(cpu):
    class Branching(nn.Module):
        def forward(self, x):
            return x if x.max().item() > 0 else -x

    with nn.Serving(Branching(), batch_timeout_ms=0) as serving, pytest.warns(UserWarning, match="without replay"):
        assert [serving.run([value]).item() for value in (-2.0, 3.0)] == [2, 3]


def test_it_runs_on_the_device_current_at_its_construction(cpu):
    seen = []
    with rigs.open_device("vulkan") as vulkan:
        serving = nn.Serving(lambda x: seen.append(cb.device()) or cb.tensor(x) + 1, batch_timeout_ms=0)
    with serving:
        assert serving.run([1]) == [2]
    assert seen == [vulkan]


def test_each_device_has_a_worker_and_its_own_weights(vulkan, rng):
    both, seen = threading.Barrier(2), set()

    class Meeting(nn.Module):
        def __init__(self):
            self.net, self.plain = network(), cb.ones(4)

        def forward(self, x):
            seen.add(x.device.kind)
            both.wait(PATIENCE)
            return self.net(x) * self.plain

    net, x = Meeting(), rng.standard_normal((4, 5))
    with nn.Serving(net, batch_size=2, devices=["cpu", vulkan]) as serving:
        close(serving.run(x), reference(net, x))
    assert seen == {"cpu", "vulkan"}
    assert net.plain.device is net.net[0].weight.device is vulkan


def test_a_kernels_fault_fails_only_its_request(device):
    table, ids = nn.Embedding(10, 3), [1, 2, 77, 3, 4, 5, 6, 88, 7, 8, 9, 0]
    with nn.Serving(table, batch_size=4, batch_timeout_ms=FOR_EVER) as serving:
        serving.warm_up([0])
        futures = [serving.submit([k]) for k in ids]
    for k, future in zip(ids, futures, strict=True):
        if k < 10:
            close(future.result(0), table.weight.numpy()[[k]])
        else:
            assert isinstance(future.exception(0), cb.BoundsError) and str(k) in str(future.exception(0))


def test_a_fault_stays_with_its_request_when_another_thread_syncs(vulkan):
    table, synced = nn.Embedding(10, 3), []

    def model(ids):
        cb.realize(found := table(cb.tensor(ids)))
        if not synced:
            (other := threading.Thread(target=lambda: synced.append(vulkan.sync()))).start()
            other.join()
        return found

    with nn.Serving(model, batch_timeout_ms=0) as serving, pytest.raises(cb.BoundsError):
        serving.run([77])
    assert synced


def test_another_threads_fault_is_not_blamed_on_a_request(vulkan):
    table = nn.Embedding(10, 3)
    expected = table.weight.numpy()[[1]]
    with nn.Serving(table, batch_timeout_ms=0) as serving:
        cb.realize(table(cb.tensor([77])))
        close(serving.run([1]), expected)
    with pytest.raises(cb.BoundsError):
        vulkan.sync()


def test_a_bundle_is_padded_to_the_sizes_that_it_was_exported_for(cpu, rng, tmp_path):
    net, x = network(), rng.standard_normal((15, 5))
    cb.deploy.export(net, x[:3], tmp_path / "net.cube", batch_sizes=[6])
    with rigs.open_device("vulkan"):
        bundle = cb.deploy.load(tmp_path / "net.cube")
    devices = [rigs.open_device(name) for name in ("vulkan", "vulkan-portable")]
    for options, size in [({}, 6), ({"batch_size": 32}, 6), ({"batch_size": 5}, 3)]:
        with nn.Serving(bundle, batch_timeout_ms=0, devices=devices, **options) as serving:
            assert serving.batch_size == size
            for count in (1, 4, 15):
                close(serving.run(x[:count]), reference(net, x[:count]))
    for options in ({"batch_size": 2}, {"pad_to": [2, 6]}):
        with pytest.raises(ValueError, match="takes batches of 3, 6 rows, not of 2"):
            nn.Serving(bundle, devices=["vulkan"], **options)


class Summing(nn.Module):
    def __init__(self):
        self.register_buffer("total", cb.zeros(1))

    def forward(self, x):
        self.total[...] = self.total + x.sum()
        return x + self.total


class Caching(nn.Module):
    def __init__(self):
        self.cache = nn.KeyValueCache(1, 1, 8, 1)

    def forward(self, x):
        return self.cache.append(*[x.reshape(1, 1, 1, 1)] * 2)[0]


@pytest.mark.parametrize("jit", [True, False])
def test_a_module_with_state_is_refused_and_keeps_it(cpu, jit):
    for net, evidence in [(summing := Summing(), "`total`"), (caching := Caching(), "a tensor that it keeps")]:
        with nn.Serving(net, batch_timeout_ms=0, jit=jit) as serving:
            for _ in range(4):
                with pytest.raises(ValueError, match=f"state cannot be served.* writes {evidence}"):
                    serving.run(np.ones((1, 1), np.float32))
    assert summing.total.item() == caching.cache.position.item() == 0


def test_a_jitted_model_with_state_is_refused_and_still_works_by_itself(cpu):
    jitted, x = cb.jit(summing := Summing()), np.ones((1, 1), np.float32)
    with nn.Serving(jitted, batch_timeout_ms=0) as serving, pytest.raises(ValueError, match="state cannot be served"):
        serving.run(x)
    jitted(x)
    assert summing.total.item() == 1


def test_a_bundle_with_state_is_refused(cpu, tmp_path):
    cb.deploy.export(Summing(), np.ones((1, 1), np.float32), tmp_path / "m.cube")
    with pytest.raises(ValueError, match="state cannot be served"):
        nn.Serving(cb.deploy.load(tmp_path / "m.cube"))


@pytest.mark.parametrize("jit", [True, False])
def test_a_module_may_write_its_input(cpu, jit):
    class Doubling(nn.Module):
        def forward(self, x):
            x *= 2
            return x

    with nn.Serving(Doubling(), batch_timeout_ms=0, jit=jit) as serving:
        assert [serving.run([value]).item() for value in range(4)] == [0, 2, 4, 6]
