"""From a kernel to a served bundle, with no extra installed. scripts/check_install.py runs it in each environment."""

import sys

import numpy as np

import cubepy as cb
from cubepy import Array, f32, nn

assert cb.__file__.startswith(sys.prefix), f"{cb.__file__} is not the installed copy"


@cb.kernel
def saxpy(a: f32, x: Array[f32], y: Array[f32]) -> None:
    y[cb.index()] += a * x[cb.index()]


for device in cb.devices():
    with device:
        saxpy.forall(4)(2.0, np.arange(4.0), total := cb.ones(4))
        assert total.tolist() == [1, 3, 5, 7]
assert cb.einsum("ij,j->i", cb.ones((2, 3)), cb.ones(3)).tolist() == [3, 3]

x = np.random.default_rng(0).standard_normal((256, 4), np.float32)
y = (x[:, 0] > x[:, 1]).astype(np.int32)
cb.seed(0)
net = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 2))
model = nn.compile(net, loss="cross_entropy", optimizer="adam", learning_rate=0.03)
model.fit(x, y, epochs=3, batch_size=32)
model.save("model.safetensors")
logits = model.load("model.safetensors").predict(x)
assert np.mean(logits.argmax(axis=1) == y) > 0.9

cb.deploy.export(net, x[:4], "model.cube")
np.testing.assert_allclose(cb.deploy.load("model.cube")(x[:4]), logits[:4], atol=1e-4)
with nn.Serving(model, batch_size=4) as serving:
    np.testing.assert_allclose(serving.run(x[:1]), logits[:1], atol=1e-4)

try:
    cb.deploy.load_onnx("model.onnx")
except ImportError as error:
    assert 'pip install "cubepy-gpu[onnx]"' in str(error), error
else:
    sys.exit("onnx is installed, so this environment is not fresh")
print(f"Python {sys.version.split()[0]}: all is well on {', '.join(device.kind for device in cb.devices())}")
