"""No abort and no hang: each mishap works, or raises an error that tells the way out."""

import os
import signal
import subprocess
import sys

import pytest

from tests import rigs
from tests.runtime import mishaps

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="this system cannot fork")

ENDLESS = """
import atexit, signal, sys, numpy as np, cubepy as cb
from tests.runtime.mishaps import churn
signal.signal(signal.SIGINT, signal.default_int_handler)
cb.set_device(sys.argv[1])
churn.forall(4096)(x := cb.tensor(np.ones(4096, np.uint32)), 0)
x.numpy()
churn.forall(4096)(x, 2**31 - 1)
atexit.register(print, "exiting", flush=True)
print("waiting", flush=True)
x.numpy()
"""


@pytest.mark.parametrize("kind", ["cpu", "vulkan", "wgpu", "wgpu-opengl", "metal"])
def test_each_mishap_in_a_process_of_its_own(kind):
    rigs.open_device(kind)
    done = rigs.run_python(mishaps.__file__, kind, VK_INSTANCE_LAYERS="")
    assert done.stdout.splitlines() == [f"{mishap.__name__} 0" for mishap in mishaps.MISHAPS], done.stderr
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize("kind", ["vulkan", "wgpu"])
def test_ctrl_c_twice_ends_a_program_whose_kernel_does_not(kind):
    device = rigs.open_device(kind)
    if "llvmpipe" not in device.name or device._queue.driver.target.has_loop_faults:
        pytest.skip("a kernel that runs for hours is tried only on Mesa 26's software driver")
    settings = {**os.environ, "VK_INSTANCE_LAYERS": "", "LP_NUM_THREADS": "1"}
    command = [sys.executable, "-c", ENDLESS, kind]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, cwd=rigs.ROOT, env=settings) as process:
        try:
            for line in ("waiting\n", "exiting\n"):
                assert process.stdout.readline() == line
                with pytest.raises(subprocess.TimeoutExpired):
                    process.wait(0.5)
                process.send_signal(signal.SIGINT)
            assert process.wait(30) == 130
        finally:
            process.kill()
