"""Python loads a bundle a block at a time, and afterwards needs nothing of its file."""

import os
import sys
import threading

import numpy as np
import pytest

import cubepy as cb
from cubepy.deploy import bundle as bundles
from cubepy.deploy.format.source import BLOCK_BYTES
from tests import rigs
from tests.deploy import large

SIZE = 2 * BLOCK_BYTES + 512


@pytest.fixture
def path(tmp_path):
    large.write(tmp_path / "m.cube", 2, SIZE)
    return tmp_path / "m.cube"


def check(bundle):
    for k in range(2):
        np.testing.assert_array_equal(bundle[str(k)](), large.words(k, SIZE))


def test_a_loaded_bundle_outlives_its_file_and_moves_to_another_device(device, path):
    bundle, data = cb.deploy.load(path), bytearray(path.read_bytes())
    from_bytes = cb.deploy.load(data)
    path.write_bytes(b"")
    data.clear()
    check(bundle)
    check(from_bytes)
    check(bundle._on_device(cb.device("cpu")))


def test_state_is_reset_without_the_file(device, path):
    total = cb.arange(SIZE // 4)
    cb.deploy.export(lambda: total.__iadd__(1), (), path)
    bundle = cb.deploy.load(path)
    path.write_bytes(b"")
    bundle()
    bundle.reset()
    np.testing.assert_array_equal(bundle(), np.arange(SIZE // 4) + 1)


@pytest.mark.parametrize("how", ["truncated", "altered"])
def test_a_file_that_changes_after_its_checksum_was_taken_is_refused(cpu, path, how):
    with pytest.raises(cb.deploy.BundleError, match=f"{how} while it was being read"), bundles.opened(path) as contents:
        with path.open("r+b") as file:
            file.seek(SIZE)
            file.truncate() if how == "truncated" else file.write(b"other")
        cb.deploy.Bundle(contents, cpu)


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_a_pipe_is_read_too(cpu, path):
    os.mkfifo(pipe := path.with_suffix(".pipe"))
    threading.Thread(target=pipe.write_bytes, args=[path.read_bytes()], daemon=True).start()
    check(cb.deploy.load(pipe))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("megabytes", [100, pytest.param(4400, marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize("name", [pytest.param("cpu", marks=pytest.mark.exhaustive), "vulkan", "wgpu"])
def test_loading_holds_no_copy_of_even_one_weight(name, megabytes, tmp_path):
    rigs.open_device(name)
    result = rigs.run_python("-m", "tests.deploy.large", path := tmp_path / "m.cube", megabytes, CUBEPY_DEVICE=name)
    path.unlink()
    assert int(result.stdout.split()[0]) < 60e6, result.stderr
