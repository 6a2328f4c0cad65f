"""On a driver that cuts loops short, every player is right or raises. Run as a module, it plays a bundle in Python."""

import json
import sys

import numpy as np
import pytest

import cubepy as cb
from cubepy.deploy import bundle as bundles
from cubepy.deploy.cut_loops import watching_loops
from tests import rigs
from tests.backends import loops
from tests.deploy import models, players

NAMES, (LONG, SHORT) = list(loops.LAUNCHERS), loops.TURNS
# Each kernel in turn runs too long, then none does, and then the first is near the limit.
CALLS = [[LONG if name == long else SHORT for name in NAMES] for long in (*NAMES, None)]
CALLS += [[turns] + [SHORT] * (len(NAMES) - 1) for turns in loops.CLOSE_TURNS]


def all_loops(turns):
    outputs = {name: cb.zeros(loops.UNITS, cb.u32) for name in NAMES}
    for k, name in enumerate(NAMES):
        loops.LAUNCHERS[name](turns[k], outputs[name])
    return outputs


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    with cb.device("cpu"):
        cb.deploy.export(all_loops, np.full(len(NAMES), 500), path := tmp_path_factory.mktemp("loops") / "loops.cube")
    return path


def verdict(turns, outputs):
    is_right = all(list(outputs[name]) == loops.expected(each) for name, each in zip(NAMES, turns, strict=True))
    return "right" if is_right else "wrong"


def in_player(player, path):
    inputs = models.small_inputs(2)
    models.assert_same(*player.run(models.FORMAT_1, [inputs]), models.small_outputs(**inputs))
    results = player.run(path, [{"turns": turns} for turns in CALLS])
    assert {each.code for each in results if isinstance(each, players.Failure)} <= {"unsupported"}
    pairs = zip(CALLS, results, strict=True)
    return [found.message if isinstance(found, players.Failure) else verdict(turns, found) for turns, found in pairs]


def in_python(path):
    inputs = models.small_inputs(2)
    models.assert_same(cb.deploy.load(models.FORMAT_1)(**inputs), models.small_outputs(**inputs))
    bundle, outcomes = cb.deploy.load(path), []
    for turns in CALLS:
        try:
            outcomes.append(verdict(turns, bundle(turns)))
        except cb.DeviceError as error:
            outcomes.append(str(error))
    return outcomes


@pytest.mark.parametrize(("name", "language"), [("vulkan", "python"), ("wgpu", "python"), ("vulkan", "c")])
def test_a_cut_loop_is_an_error_and_the_bundle_carries_on(name, language, path, tmp_path):
    driver = dict.fromkeys(("VK_ICD_FILENAMES", "VK_DRIVER_FILES"), str(rigs.old_driver_manifest(tmp_path)))
    if language == "c":
        outcomes = in_player(players.Native(name, **driver), path)
    else:
        result = rigs.run_python("-m", "tests.deploy.test_cut_loops", path, CUBEPY_DEVICE=name, **driver)
        assert result.returncode == 0, result.stderr
        assert not rigs.validation_errors(result.stdout, through_wgpu=name == "wgpu")
        outcomes = json.loads(result.stdout.splitlines()[-1])
    if set(outcomes) == {"right"}:
        rigs.lacking_old_driver()
    starts, count = [text.partition(" ran out of loop iterations")[0] for text in outcomes], len(NAMES)
    assert starts[: count + 1] == [f"kernel `{each}`" for each in NAMES] + ["right"]
    assert list(dict.fromkeys(starts[count + 1 :])) == ["right", "kernel `one_loop`"]


@pytest.mark.parametrize("name", ["wgpu"])
def test_the_c_player_on_webgpu_refuses_the_driver(name, path, tmp_path):
    driver = dict.fromkeys(("VK_ICD_FILENAMES", "VK_DRIVER_FILES"), str(rigs.old_driver_manifest(tmp_path)))
    (failure,) = players.Native(name, **driver).run(path, [{"turns": CALLS[-1]}])
    assert (failure.code, "may cut long loops short" in failure.message) == ("unsupported", True)


@pytest.mark.parametrize("name", ["vulkan", "wgpu", "chromium"])
def test_a_sound_software_driver_raises_no_false_alarm(name, path):
    if name != "chromium" and rigs.open_device(name)._queue.driver.target.has_loop_faults:
        rigs.lacking("a sound lavapipe", "run .ci/run")
    assert set(in_player(players.find(name), path)) == {"right"}


@pytest.mark.parametrize("name", ["chromium"])
def test_the_web_player_refuses_llvmpipe_alone(name, path):
    """Chromium does not run on the old lavapipe, so a device is given its name."""
    body = """
        const device = await (await navigator.gpu.requestAdapter()).requestDevice();
        const outcomes = [];
        for (const vendor of ["mesa", "nvidia"]) {
          Object.defineProperty(device, "adapterInfo", { value: { vendor }, configurable: true });
          const loading = load(given, { device });
          outcomes.push(await loading.then(() => "loaded", (error) => `${error.code}: ${error.message}`));
        }
        return outcomes;
    """
    browser = players.find(name).browser
    refused, plain = browser.script(body, browser.serve(path))
    assert refused.startswith("unsupported: this software driver") and plain == "loaded"


def test_only_kernels_with_loops_change_and_they_stay_valid():
    contents = bundles.read(models.FORMAT_1)
    pairs = zip(contents.kernels, watching_loops(contents, "spirv").kernels, strict=True)
    changed = [new for old, new in pairs if new != old]
    assert {"register_product", "add_row_maximum"} <= {kernel.name for kernel in changed}
    assert "copy" not in [kernel.name for kernel in changed]
    assert not any(rigs.spirv_problems(kernel.codes["spirv"].inflated()) for kernel in changed)


if __name__ == "__main__":
    print(json.dumps(in_python(sys.argv[1])))
