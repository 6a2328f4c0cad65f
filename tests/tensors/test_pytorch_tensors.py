"""A PyTorch CPU tensor works wherever a NumPy array does."""

import subprocess
import sys
from typing import TypeVar

import numpy as np
import pytest

import cubepy as cb
from cubepy import Array, nn
from cubepy.nn import functional as F
from tests import rigs

T = TypeVar("T")
VALUES = np.array([[1, 2, 3], [4, 5, 6]], np.float32)
FORMS = {
    "plain": lambda t: t,
    "transposed": lambda t: t.T.contiguous().T,
    "strided": lambda t: t.repeat_interleave(2, 1)[:, 1::2],
    "bf16": lambda t: t.bfloat16(),
    "tracked": lambda t: t.requires_grad_(),
}


@pytest.fixture(params=FORMS)
def foreign(request, torch):
    return FORMS[request.param](torch.tensor(VALUES))


@cb.kernel
def scale(out: Array[T], x: Array[T], factor: T):
    out[cb.index()] += x[cb.index()] * factor


def test_a_kernel_reads_and_writes_it(device, foreign):
    scale.forall(2, 3)(foreign, foreign, foreign[0, 1])
    assert foreign.tolist() == (3 * VALUES).tolist()


@pytest.mark.parametrize("kind", ["cpu", "vulkan", "wgpu"])
def test_a_raw_kernel_writes_it_and_takes_tensors_as_scalars(torch, kind):
    kernel = cb.raw_kernel("""
    @group(0) @binding(0) var<storage, read_write> x: array<f32>;
    @group(0) @binding(1) var<uniform> factor: f32;
    @compute @workgroup_size(1) fn main() { x[1] *= factor; }""")
    x = torch.ones(4)
    with rigs.open_device(kind):
        if kind != "wgpu":
            with pytest.raises(cb.DeviceError, match="is raw wgsl"):
                kernel[1](x, 2.0)
            return
        kernel[1](x[::2], torch.tensor(2.0))
        kernel[1](x[::2], cb.tensor(3.0))
    assert x.tolist() == [1, 1, 6, 1]


def test_a_write_cannot_be_lost_or_spoil_a_gradient(cpu, torch):
    launch, x = scale.forall(2, 3), torch.ones(2, 3, requires_grad=True)
    refused = {
        "share memory": torch.ones(3).expand(2, 3),
        "dtype=torch.float32": torch.ones(2, 3).double(),
        r"Pass its \.detach\(\)": x * 2,
        "is on meta": torch.ones(2, 3, device="meta"),
        "no plain array": torch.ones(2, 3).to_sparse(),
    }
    for message, out in refused.items():
        with pytest.raises(cb.CubeError, match=message):
            launch(out, VALUES, 1)
    with pytest.raises(cb.CubeError, match="cannot write a NumPy argument, or PyTorch's"):
        cb.jit(launch)(torch.ones(2, 3), VALUES, 1)
    loss = (x * x).sum()
    launch(x, VALUES, 1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    with torch.inference_mode():
        out = torch.zeros(2, 3)
    launch(out, VALUES, 1)
    assert out.tolist() == VALUES.tolist()


def test_autotune_tries_copies(cpu, foreign):
    @cb.autotune({"unused": [1, 2]}, progress=False)
    def double(x, *, unused):
        scale.forall(2, 3)(x, x, 1)

    double(foreign)
    assert foreign.tolist() == (2 * VALUES).tolist()


@cb.elementwise
def mix(a, b):
    return a + 2 * b


def model():
    cb.seed(0)
    return nn.compile(nn.Linear(3, 3), "mse", "sgd")


def assigned(x):
    (y := cb.zeros((2, 3)))[...] = x
    y += x
    return y


def recomputed(x):
    w = cb.ones(3, requires_grad=True)
    return cb.checkpoint(lambda a, b: a * b)(w, x).sum().backward()[w]


def served(x):
    with nn.Serving(model().module) as serving:
        return serving.run(x)


def bundled(x):
    cb.deploy.export(lambda a: a * 2, x, "m.cube")
    return cb.deploy.load("m.cube")(x)


def loaded(x):
    (layer := nn.Linear(3, 2, bias=False)).load_state_dict({"weight": x})
    return layer.weight


def checkpointed(x):
    nn.save_checkpoint("run", x=[x, 1], y=[1, x])
    return nn.load_checkpoint("run")["y"][1]


USES = {
    "tensor": cb.tensor,
    "rows": lambda x: cb.tensor([x[0], x[1]]),
    "operators": lambda x: (cb.ones(3) * x - x / cb.ones(3) + x) @ cb.ones(3) + cb.ones(2) @ x @ cb.ones(3),
    "comparison": lambda x: cb.full(3, 2.0) == x,
    "math": lambda x: cb.maximum(cb.full(3, 2.0), x) + cb.add(x, cb.ones(3)),
    "host math": lambda x: cb.floor(x) + cb.square(x),
    "assignment": assigned,
    "elementwise": lambda x: mix(cb.ones(3), x),
    "grad": cb.grad(lambda x: (x * x).sum()),
    "checkpoint": recomputed,
    "loss weight": lambda x: F.cross_entropy(cb.tensor(VALUES), cb.tensor([0, 2]), x[0]),
    "binary loss weight": lambda x: F.binary_cross_entropy(cb.full((2, 3), 0.25), cb.ones((2, 3)), x),
    "fit": lambda x: model().fit(x, x, epochs=2, validation_data=(x, x), verbose=False)["val_loss"],
    "predict": lambda x: model().predict(x),
    "loader": lambda x: next(iter(nn.data.DataLoader([(x[0], 1), (x[1], 2)], 2)))[0],
    "serving": served,
    "bundle": bundled,
    "weights": loaded,
    "saved": checkpointed,
}


@pytest.mark.parametrize("use", USES)
def test_it_gives_what_numpy_gives(cpu, foreign, use, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert np.asarray(USES[use](foreign)).tolist() == np.asarray(USES[use](VALUES)).tolist()


def test_a_plan_follows_its_values(device, foreign):
    planned = cb.jit(lambda pair: pair[0] * 2)
    for step in range(3):
        assert planned((foreign,)).tolist() == (2 * (VALUES + step)).tolist()
        foreign.detach().add_(1)
    assert str(cb.tensor(foreign).dtype) == ("bf16" if "bfloat" in str(foreign.dtype) else "f32")


@pytest.mark.parametrize("index", [[1, 0, 1], [1], 1, [True, False], [[False, True, True], [True, False, False]]])
def test_as_an_index(cpu, torch, index):
    x, expected = cb.tensor(VALUES), VALUES.copy()
    assert x[torch.tensor(index)].tolist() == VALUES[np.array(index)].tolist()
    x[torch.tensor(index)] = expected[np.array(index)] = 0
    assert x.tolist() == expected.tolist()


def test_cubepy_does_not_import_pytorch():
    program = "import sys, cubepy as cb; cb.tensor([1.0], device='cpu')[0] + 1; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", program], check=True)
