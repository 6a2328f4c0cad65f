"""Builds the C player with CMake, and drives it through c/play.c."""

import functools
import importlib.util
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from cubepy import cli
from tests import rigs

ARM_ROOT = rigs.ROOT / ".drivers/arm64"
SANITIZERS = "-fsanitize=address,undefined -fno-sanitize-recover=all"
WGPU = Path(importlib.util.find_spec("wgpu").origin).with_name("resources")  # the wheel holds wgpu-native
BUILDS = {
    "release": {"CMAKE_BUILD_TYPE": "Release"},
    "release-with-webgpu": {"CMAKE_BUILD_TYPE": "Release", "CUBEPY_WEBGPU": "ON", "CUBEPY_WGPU_DIR": WGPU},
    "sanitized": {
        "CMAKE_C_COMPILER": "clang",
        "CMAKE_C_FLAGS": f"-g {SANITIZERS}",
        "CUBEPY_WEBGPU": "ON",
        "CUBEPY_WGPU_DIR": WGPU,
    },
    "arm64": {
        "CMAKE_C_COMPILER": "aarch64-linux-gnu-gcc",
        "CMAKE_BUILD_TYPE": "MinSizeRel",
        "CMAKE_SYSTEM_NAME": "Linux",
    },
    "fuzzer": {
        "CMAKE_C_COMPILER": "clang",
        "CMAKE_C_FLAGS": f"-g -O1 {SANITIZERS} -fsanitize=fuzzer-no-link",
        "CUBEPY_VULKAN": "OFF",
        "FUZZ": "ON",
    },
}
LEAKS = "leak:operator new\nleak:realloc\n"  # lavapipe's own: the player calls neither

_scratch = functools.cache(tempfile.TemporaryDirectory)


def require_programs(*programs):
    for program in programs:
        if sys.platform != "linux" or shutil.which(program) is None:
            rigs.lacking(f"the C player with {program}", "run .ci/run on Debian, which installs it")


def call(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@functools.cache
def build(name):
    """The path of the program."""
    options, folder = BUILDS[name], Path(_scratch().name, name)
    require_programs("cmake", "make", options.get("CMAKE_C_COMPILER", "cc"))
    if name != "fuzzer":
        options = {**options, "CUBEPY_VULKAN_HEADERS": rigs.khronos_headers("vulkan/vulkan_core.h")}
    call("cmake", "-S", Path(__file__).with_name("c"), "-B", folder, *(f"-D{k}={v}" for k, v in options.items()))
    call("cmake", "--build", folder)
    return folder / "play"


@functools.cache
def generate_example():
    """The path of examples/generate.c's program, built by the commands at its top."""
    require_programs("cc", "bash")
    folder = Path(_scratch().name, "example")
    assert cli.main(["player", "c", str(folder / "cubepy")]) == 0
    source = Path(shutil.copy(rigs.ROOT / "examples/generate.c", folder))
    options, headers = re.search(" cc (.*)", source.read_text())[1], rigs.khronos_headers("vulkan/vulkan_core.h")
    call("bash", "-c", f'cd "$0" && cc -Wall -Wextra -Werror -I"$1" {options}', folder, headers)
    return folder / "generate"


def _on_driver(manifest):
    return {**os.environ, "VK_ICD_FILENAMES": str(manifest), "VK_DRIVER_FILES": str(manifest)}


def _on_arm():
    require_programs("qemu-aarch64")
    if not ARM_ROOT.exists():
        rigs.lacking("the C player on arm64", "run .ci/run, which unpacks Debian's lavapipe for it")
    # qemu looks for every absolute path under that root first.
    environment = _on_driver("/usr/share/vulkan/icd.d/lvp_icd.aarch64.json")
    kept = {k: v for k, v in environment.items() if "LAYER" not in k and k != "LD_LIBRARY_PATH"}
    kept["GALLIVM_PERF"] = "nopt"  # to compile sooner
    return ["qemu-aarch64", "-L", ARM_ROOT, build("arm64"), "vulkan"], kept


def launcher(target):
    """The start of the command, and its environment."""
    if target == "arm64":
        return _on_arm()
    rigs.open_device(target)
    environment = _on_driver(rigs.swiftshader_manifest()) if target == "vulkan-swiftshader" else dict(os.environ)
    (leaks := Path(_scratch().name, "leaks")).write_text(LEAKS)
    environment["LSAN_OPTIONS"] = f"suppressions={leaks}:print_suppressions=0"
    environment["ASAN_OPTIONS"] = "intercept_tls_get_addr=0"  # or clang 14's search for leaks sometimes crashes
    return [build("sanitized"), "webgpu" if target == "wgpu" else "vulkan"], environment


def play(start, environment, *commands):
    """Each command's status and text. The sanitizers and the validation layer must find nothing."""
    words = [*start, *(word for command in commands for word in command)]
    done = subprocess.run(list(map(str, words)), env=environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    assert not (errors := rigs.validation_errors(done.stdout, through_wgpu="webgpu" in start)), errors[0]
    answers = [line[2:].split(" ", 1) for line in done.stdout.split("\n") if line.startswith("= ")]
    assert len(answers) == len(commands), done.stdout
    return [(int(status), text) for status, text in answers]
