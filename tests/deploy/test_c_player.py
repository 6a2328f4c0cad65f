"""What only the C player promises."""

import itertools
import os
import re

import numpy as np
import pytest

from cubepy.deploy import bundle as bundles
from cubepy.deploy.format import writer
from tests import rigs
from tests.backends import poor_loader
from tests.deploy import large, models, native, players, probes


@pytest.fixture
def sets(tmp_path):
    """The commands that set a batch of 2."""
    for name, array in models.small_inputs(2).items():
        array.tofile(tmp_path / name)
    return [("set", name, tmp_path / name) for name in ("image", "columns")]


def test_it_describes_its_model_and_names_mistakes(vulkan, small_bundle, sets, tmp_path):
    get, tensors = (
        ("get", "picked", tmp_path / "out"),
        "columns:3,{0} -> raised:7,{0},10 picked:7,{0} is_positive:0,{0},10",
    )
    script = [
        (("run",), 1, "the model is NULL"),
        (("load", small_bundle), 0, ""),
        (("describe", "author"), 0, f"{vulkan.name} | 2 1 image:7,2,3,8,8 {tensors.format(2)} é"),
        (get, 1, "there are no outputs until a run succeeds"),
        (sets[0], 0, ""),
        (("run",), 1, "input `columns` has not been set"),
        (("set", "columns", tmp_path / "image"), 1, "input `columns` has 8 bytes, not 1536"),
        (("set", "%s%n", tmp_path / "image"), 1, "the bundle has no input `%s%n`"),
        (("set", "é" * 300, tmp_path / "image"), 1, "the bundle has no input `" + "é" * 242),
        (sets[1], 0, ""),
        (("run",), 0, ""),
        (("get", "image", tmp_path / "out"), 1, "the bundle has no output `image`"),
        (("batch", 3), 1, "the bundle was not exported for batch size 3"),
        (get, 0, ""),
        (("batch", 1), 0, ""),
        (("describe", "absent"), 0, f"{vulkan.name} | 2 1 image:7,1,3,8,8 {tensors.format(1)} none"),
        (get, 1, "there are no outputs until a run succeeds"),
        (("run",), 1, "input `image` has not been set"),
    ]
    assert players.find("vulkan").play(*(line[0] for line in script)) == [line[1:] for line in script]


def test_it_survives_running_out_of_memory_and_a_run_allocates_nothing(vulkan, small_bundle, sets, tmp_path):
    player, count = players.find("vulkan"), ("starve", 0)
    answers = player.play(("load", small_bundle), count, *sets, ("run",), ("get", "picked", tmp_path / "out"), count)
    assert answers[-1] == (0, "0")
    total = int(answers[1][1])
    failing = [*range(1, total - 12, 5), total - 1, total]  # the last few come once the device is open
    answers = player.play(*itertools.chain(*((("starve", k), ("load", small_bundle)) for k in failing)))
    assert set(answers[1::2]) == {(5, "the host is out of memory")}


@pytest.mark.parametrize("name", ["vulkan", "wgpu"])
def test_it_says_when_there_is_no_driver(name, small_bundle, tmp_path):
    start, environment = native.launcher(name)
    environment |= dict.fromkeys(("VK_ICD_FILENAMES", "VK_DRIVER_FILES"), str(tmp_path / "none.json"))
    ((status, text),) = native.play(start, environment, ("load", small_bundle))
    assert players.CODES[status] == "unsupported"
    assert text.startswith(("there is no driver for Vulkan 1.1", "WebGPU offers no GPU"))


@pytest.mark.parametrize(
    ("limits", "code", "cause"),
    [
        ({"maxComputeWorkGroupInvocations": 16}, "unsupported", "units in a cube, and .* allows 16"),
        ({"maxPerStageDescriptorStorageBuffers": 2}, "unsupported", "buffers, and .* allows 2"),
        ({"maxDescriptorSetStorageBuffers": 2}, "unsupported", "buffers, and .* allows 2"),
        ({"maxStorageBufferRange": 256}, "unsupported", "bytes is larger than .* allows"),
        ({"maxMemoryAllocationSize": 1 << 20}, "out-of-memory", "no room for a block of 4194304 bytes"),
        ({"heapSize": 1 << 20}, "out-of-memory", "no room for a block of 4194304 bytes"),
    ],
)
def test_it_keeps_within_a_poor_devices_limits(limits, code, cause, small_bundle):
    start, environment = native.launcher("vulkan")
    ((status, text),) = native.play(start, environment | poor_loader.environment(**limits), ("load", small_bundle))
    assert players.CODES[status] == code and re.search(cause, text)


def test_it_runs_on_a_portability_driver(small_bundle, sets, tmp_path):
    start, environment = native.launcher("vulkan")
    for name, variables in (("usual", {}), ("poor", poor_loader.environment())):
        commands = ("load", small_bundle), *sets, ("run",), ("get", "raised", tmp_path / name)
        assert set(native.play(start, environment | variables, *commands)) == {(0, "")}
    assert (tmp_path / "poor").read_bytes() == (tmp_path / "usual").read_bytes()


def run_poorly(load, sets, folder, **variables):
    """The device's description, the output, and the loader's log."""
    start, environment = native.launcher("vulkan")
    (log := folder / "log").write_text("")
    commands = load, *sets, ("run",), ("get", "raised", folder / "out"), ("describe", "author")
    *answers, (_, text) = native.play(
        start, environment | poor_loader.environment(eventLog=log, **variables), *commands
    )
    assert set(answers) == {(0, "")}
    return text, (folder / "out").read_bytes(), log


@pytest.mark.parametrize("variables", [{"localHeapSize": 256}, {"localHeapSize": 256 << 20, "localRoom": 0}], ids=str)
def test_it_falls_back_to_other_memory(variables, small_bundle, sets, tmp_path):
    _, wanted, _ = run_poorly(("load", small_bundle), sets, tmp_path)
    _, found, log = run_poorly(("load", small_bundle), sets, tmp_path, **variables)
    assert found == wanted and not poor_loader.events(log, "local")


@pytest.mark.parametrize(("twin", "is_taken"), [(23, False), (3, True)], ids=["Dozen", "RADV"])
def test_it_takes_the_better_driver_and_a_queue_without_graphics(twin, is_taken, small_bundle, sets, tmp_path):
    text, _, log = run_poorly(("load", small_bundle), sets, tmp_path, twinDriver=twin, computeFamily=1)
    assert text.startswith("twin") == is_taken and set(poor_loader.events(log, "family")) == {1}


def test_a_cache_reaches_the_driver_only_if_it_is_whole_and_the_drivers_own(small_bundle, sets, tmp_path):
    def given(**variables):
        _, output, log = run_poorly(("cached", small_bundle, cache), sets, tmp_path, **variables)
        outputs.add(output)
        return poor_loader.events(log, "cache")

    cache, outputs = tmp_path / "cache", set()
    cache.write_bytes(b"")
    assert given() == [0]
    saved = cache.read_bytes()
    assert len(saved) > 32 and given() == [len(saved) - 32]
    assert given(driverVersion=7) == [0]
    for damaged in (saved[:-1], saved[:-1] + bytes([saved[-1] ^ 1])):
        cache.write_bytes(damaged)
        assert given() == [0]
    assert len(outputs) == 1


def test_a_run_is_cut_by_its_work(small_bundle, sets, tmp_path):
    def submissions(contents, **variables):
        """Those of each run: the second uses the first's commands, if they were kept. One more uploads the weights."""
        path.write_bytes(b"".join(writer.encode(contents)))
        _, output, log = run_poorly(("load", path), [*sets, ("run",)], tmp_path, **variables)
        outputs.add(output)
        return (len(poor_loader.events(log, "submit")) - 1) / 2

    contents, path, outputs = bundles.read(small_bundle), tmp_path / "heavy.cube", set()
    steps = contents.entries[0].variants[0].steps
    assert len(steps) > 2 and submissions(contents) == 1
    assert submissions(probes.with_work(contents, 10**11), deviceType=2) == -(-len(steps) // 2)
    assert submissions(probes.with_work(contents, 10**12, repeats=3)) == 3 * len(steps) > 16
    (raised,) = players.find("wgpu").run(path, [models.small_inputs(2)])
    (whole,) = players.find("wgpu").run(small_bundle, [models.small_inputs(2)])
    assert np.array_equal(raised["raised"], whole["raised"])

    # Where the work is unknown, the size of each grid decides. Cubes beyond the real ones end at once.
    k = next(k for k, step in enumerate(steps) if contents.kernels[step.kernel].shared_bytes)
    assert submissions(probes.with_work(contents, 0, cubes={k: 65_537})) > 1
    assert len(outputs) == 1


def test_it_describes_entries_and_dims_and_new_sizes_allocate_nothing(vulkan, probe_bundle, tmp_path):
    np.ones(8, np.int32).tofile(eight := tmp_path / "eight")
    np.ones(2, np.int32).tofile(two := tmp_path / "two")
    described = (
        f"{vulkan.name} | x:3,{{0}}(rows 0 4 1),{{1}}(columns 2 501 2) y:1,{{2}}(rows 0 4 1) -> total:3,{{3}} none"
    )
    script = [
        (("open", tmp_path / "absent"), 1, f"cannot read {tmp_path}/absent: No such file or directory"),
        (("open", tmp_path), 1, f"cannot read {tmp_path}: it is not a regular file"),
        (("open", probe_bundle), 0, ""),
        (("starve", 0), 0, None),
        (("entries",), 0, "add peek"),
        (("describe", "absent"), 0, described.format(4, 500, 4, 0)),
        (("entry", "sub"), 1, "the bundle has no entry `sub`"),
        (("set", "x", eight), 1, "input `x` has 8000 bytes, not 32. Give its shape first, with cubepy_set_shape."),
        (("batch", 2), 1, "the bundle was not exported for batch size 2. Give a dim's size with cubepy_set_shape."),
        (("shape", "x", "8"), 1, "input `x` has 2 axes, not 1"),
        (("shape", "x", "4,2"), 0, ""),
        (("set", "x", eight), 0, ""),
        (("set", "y", four := tmp_path / "four"), 0, ""),
        (("run",), 0, ""),
        (("entry", "peek"), 0, ""),
        (("get", "state", tmp_path / "out"), 1, "there are no outputs until a run succeeds"),
        (("run",), 0, ""),
        (("entry", "add"), 0, ""),
        (("run",), 0, ""),
        (("describe", "absent"), 0, described.format(4, 2, 4, 8)),
        (("get", "total", tmp_path / "total"), 0, ""),
        (("shape", "x", "1,2"), 0, ""),
        (("run",), 1, "input `x` has not been set"),
        (("set", "x", two), 0, ""),
        (("reset",), 0, ""),
        (("seed", 1), 0, ""),
        (("starve", 0), 0, "0"),
    ]
    four.write_bytes(bytes(4))
    answers = players.find("vulkan").play(*(line[0] for line in script))
    assert answers == [
        (status, found if text is None else text) for (_, status, text), (_, found) in zip(script, answers, strict=True)
    ]
    assert np.fromfile(tmp_path / "total", np.int32).tolist() == (probes.START[:8] + 2).tolist()


def test_a_source_that_fails_or_changes_is_refused(vulkan, tmp_path):
    large.write(path := tmp_path / "three.cube", 1, 5 << 19)  # the header and 3 pieces, and then those again
    changed = players.find("vulkan").play(*(("fickle", path, reads) for reads in (3, 4, 6, 7)))
    assert [status for status, _ in changed] == [2, 2, 2, 0] and "checksum" in changed[0][1]
    assert changed[1][1] == changed[2][1] == "the bundle was altered while it was being read"
    failed = players.Native("vulkan", READS_FAIL="1").play(*(("fickle", path, reads) for reads in (0, 2, 6)))
    assert failed == [(1, f"cannot read the bundle from byte {megabytes << 20} on") for megabytes in (0, 1, 2)]


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["vulkan", "wgpu"])
def test_loading_a_gigabyte_holds_no_copy_of_even_one_weight(name, tmp_path):
    """On a software driver, where buffers are host memory too. Sanitizers would keep what is freed."""
    large.write(tiny := tmp_path / "tiny.cube", 1, 256)
    large.write(path := tmp_path / "large.cube", count := 9)
    start = native.build("release-with-webgpu"), "webgpu" if name == "wgpu" else name
    environment = {k: v for k, v in os.environ.items() if "LAYER" not in k}
    before, after = (native.play(start, environment, ("open", each), ("memory",)) for each in (tiny, path))
    path.unlink()
    buffers = count * large.WEIGHT_BYTES * rigs.open_device(name)._queue.driver.is_software
    print(added := (int(after[1][1]) - int(before[1][1])) * 1024 - buffers, "bytes beyond the buffers")
    assert after[0] == (0, "") and added < 60e6
