"""The examples run, get right answers on every device, and pass both type checkers."""

import importlib.util
import json
import math
import re
import sys

import numpy as np
import pytest
from PIL import Image
from scipy import ndimage
from skimage import data

import cubepy as cb
from examples import blur, cloth, histogram, mandelbrot, prefix_sum, ray_marcher, reduction, straighten
from tests import rigs

EXAMPLES = rigs.ROOT / "examples"
# That one is mostly PyTorch, which may be absent, and whose types would take the checkers minutes.
TYPED = sorted(set(EXAMPLES.glob("*.py")) - {EXAMPLES / "transcribe.py"})


@pytest.fixture(params=rigs.LIBRARY_DEVICES)
def device(request):
    """Also the `cpu` device's debug mode: an example with a data race would teach one."""
    with rigs.open_device(request.param) as opened:
        yield opened
        opened.sync()


@pytest.mark.parametrize("length", [0, 1, 255, 2049, 70_001])
def test_reduction(device, rng, length):
    values = rng.integers(-100, 100, length).astype(np.float32)  # whose sums are exact
    assert reduction.reduce(cb.tensor(values), reduction.add, 0.0) == values.sum()
    assert reduction.reduce(cb.tensor(values), cb.maximum, -math.inf) == values.max(initial=-math.inf)


@pytest.mark.parametrize("length", [0, 1, 128, 129, 128 * 128 + 3])
def test_prefix_sum(device, rng, length):
    values = rng.integers(-1000, 1000, length)
    np.testing.assert_array_equal(prefix_sum.prefix_sum(cb.tensor(values)).numpy(), values.cumsum())


def test_primes(device):
    expected = [n for n in range(2, 2000) if all(n % divisor for divisor in range(2, n))]
    assert prefix_sum.primes_below(2000).numpy().tolist() == expected


@pytest.mark.parametrize("image", [data.camera, data.chelsea])
def test_histogram(device, image):
    pixels = image()[:201, :203]
    np.testing.assert_array_equal(histogram.histogram(cb.tensor(pixels)).numpy(), np.bincount(pixels.flat, None, 256))


def test_blur(device):
    photograph = data.chelsea()[80:141, 130:201]
    expected = ndimage.gaussian_filter(photograph.astype(np.float64), 2.0, mode="nearest", truncate=3, axes=(0, 1))
    blurred = blur.blur(cb.tensor(photograph), 2.0).numpy()
    assert blurred.dtype == np.uint8
    np.testing.assert_allclose(blurred, expected, rtol=0, atol=0.501)  # rounded to whole levels


def test_mandelbrot(device):
    rows, columns, limit = 48, 64, 12  # few steps, since each magnifies the rounding of f32
    picture = np.zeros((rows, columns, 3), np.uint8)
    mandelbrot.draw.forall(rows, columns)(picture, mandelbrot.Complex(-0.75, 0.0), 4.0, limit)

    expected = np.zeros(picture.shape)
    for row, column in np.ndindex(rows, columns):
        z, c = 0j, complex(-0.75 + (column - 32) / 16, (24 - row) / 16)
        for step in range(1, limit + 1):
            if abs(z := z * z + c) > 16:
                time = step - math.log2(math.log(abs(z), 16))
                expected[row, column] = 127.5 + 127.5 * np.cos(np.add(mandelbrot.PHASES, time / 7))
                break
    assert 0.1 < np.mean(expected.any(axis=2)) < 0.9
    np.testing.assert_allclose(picture, expected, rtol=0, atol=0.51)


def test_the_mandelbrot_helper_is_plain_python_too():
    assert mandelbrot.escape_time(mandelbrot.Complex(-1.0, 0.0), 50) == math.inf
    assert mandelbrot.escape_time(mandelbrot.Complex(256.0, 0.0), 50) == pytest.approx(0)


def test_the_cloths_gradient_is_pytorchs(cpu, rng):
    torch = pytest.importorskip("torch")
    first = rng.normal(size=cloth.HANGING.shape)
    velocity = start = torch.tensor(first, requires_grad=True)
    points, (a, b) = torch.tensor(cloth.HANGING), torch.tensor(cloth.EDGES).T
    rest = (points[b] - points[a]).norm(dim=1, keepdim=True)
    for _ in range(5):
        span = points[b] - points[a]
        force = cloth.STIFFNESS * (1 - rest / span.norm(dim=1, keepdim=True)) * span
        forces = torch.zeros_like(points).index_add(0, a, force).index_add(0, b, -force)
        velocity = velocity + (forces + torch.tensor([0, -9.8, 0]) - cloth.DRAG * velocity) * cloth.DT
        points = points + velocity * cloth.DT
    (points**3).sum().backward()
    found = cb.grad(lambda v: (cloth.simulate(v, 5)[-1] ** 3).sum())(cb.tensor(first))
    np.testing.assert_allclose(found.numpy(), start.grad.numpy(), atol=1e-4)


def test_the_ray_marcher_fits_its_scene(cpu):
    _, errors = ray_marcher.fit(ray_marcher.render(ray_marcher.spheres(*ray_marcher.WANTED), 8).detach(), 3)
    assert errors[0] > errors[1] > errors[2]


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["cloth", "ray_marcher"])
def test_a_script_optimizes_through_its_kernels(name, tmp_path, monkeypatch):
    before, after = map(float, re.findall(r"\d+\.\d+", run(name, tmp_path, monkeypatch)))
    assert after < before / 20
    assert (tmp_path / f"{name}.png").exists()


def run(name, folder, monkeypatch):
    monkeypatch.chdir(folder)
    result = rigs.run_python(EXAMPLES / f"{name}.py")
    assert result.returncode == 0, result.stderr
    return result.stdout


PRINTS = {
    "tiles": "agree with NumPy",
    "reduction": "sum 500377, and NumPy says 500377\nmax 0.9999999, and NumPy says 0.9999999\n",
    "prefix_sum": "[ 1  3  6 10 15 21 28 36]\n9,592 primes below 100,000, the last being 99,991\n",
    "histogram": f"192 to 207  47059 {'#' * 50}\n",
}


@pytest.mark.parametrize("name", PRINTS)
def test_a_script_prints_its_results(name, tmp_path, monkeypatch):
    assert PRINTS[name] in run(name, tmp_path, monkeypatch)


@pytest.mark.parametrize(("name", "shape"), [("blur", (300, 902, 3)), ("mandelbrot", (480, 640, 3))])
def test_a_script_writes_its_picture(name, shape, tmp_path, monkeypatch):
    assert run(name, tmp_path, monkeypatch) == f"wrote {name}.png\n"
    with Image.open(tmp_path / f"{name}.png") as file:
        picture = np.asarray(file)
    assert picture.shape == shape
    assert len(np.unique(picture[:, shape[1] // 2 :])) > 100


@pytest.mark.exhaustive
def test_a_network_learns_through_a_sampling_kernel(tmp_path, monkeypatch):
    before, after = map(float, re.findall(r"0\.\d+", run("straighten", tmp_path, monkeypatch)))
    assert after < before / 2


def test_the_sampling_kernel_is_pytorchs_with_its_gradients(cpu, torch, rng):
    images, points = rng.random((2, 5, 5), np.float32), rng.uniform(-1.5, 5.5, (2, 5, 5, 2)).astype(np.float32)
    ours, out = [cb.tensor(each, requires_grad=True) for each in (images, points)], cb.zeros(images.shape)
    straighten.sample.forall(2, 5, 5)(*ours, out)
    grads = (out * out).sum().backward()
    theirs = [torch.tensor(each, dtype=torch.float64, requires_grad=True) for each in (images, points)]
    grid = theirs[1].flip(-1) / 2 - 1
    torch.nn.functional.grid_sample(theirs[0][:, None], grid, align_corners=True).square().sum().backward()
    for x, expected in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(grads[x].numpy(), expected.grad, atol=1e-5)


def test_the_quickstart_learns_digits(tmp_path, monkeypatch):
    *lines, last = run("quickstart", tmp_path, monkeypatch).splitlines()
    assert sum(line.startswith("saxpy is right on ") for line in lines) == len(cb.devices())
    assert float(last.removeprefix("saved and reloaded: ").partition("%")[0]) >= 90


MISTAKES = """
import cubepy as cb
from cubepy import Array, f32

@cb.kernel
def wrong(x: Array[f32], at: f32) -> None:
    x[at] = 1.0
    x[0] = "one"
    cb.sync_cubes()
"""


@pytest.fixture
def mistakes(tmp_path, monkeypatch):
    """Checked beside the examples, to show that the checker sees cubepy's types and does not take them for `Any`."""
    monkeypatch.chdir(rigs.ROOT)
    (tmp_path / "mistakes.py").write_text(MISTAKES)
    return tmp_path / "mistakes.py"


def run_checker(name, *arguments):
    if importlib.util.find_spec(name) is None:
        rigs.lacking(f"the examples with {name}", 'pip install ".[typecheck]"')
    return rigs.run_python("-m", name, *arguments, PYRIGHT_PYTHON_IGNORE_WARNINGS=1, PYTHONPATH=None).stdout


def test_mypy_finds_only_the_planted_mistakes(mistakes):
    report = run_checker("mypy", "--strict", "--explicit-package-bases", "--no-error-summary", *TYPED, mistakes)
    # By file name alone: from its cache, mypy repeats the folder of an earlier run.
    errors = re.findall(r"(\w+\.py):(\d+): error:", report)
    assert errors == [(mistakes.name, line) for line in "789"], report


def test_pyright_finds_only_the_planted_mistakes(mistakes):
    report = run_checker("pyright", "--outputjson", "--pythonpath", sys.executable, *TYPED, mistakes)
    found = {(each["file"], each["range"]["start"]["line"] + 1) for each in json.loads(report)["generalDiagnostics"]}
    assert found == {(str(mistakes), line) for line in (7, 8, 9)}, report
