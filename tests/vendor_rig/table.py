"""Gathers the rows of several GPUs, each from a process of its own, and lays them out."""

import fnmatch
import json
import os
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.vendor_rig.cases import CASES, SAMPLE, USUAL
from tests.vendor_rig.gpus import GPUS, ROOT, command_on

_TIMEOUT_SECONDS = 1800
COLUMNS = {
    "gpu": "GPU", "case": "case", "kernel": "kernel", "units": "units", "plane_size": "plane", "registers": "registers",
    "spills": "spills", "loop_scratch": "in loops", "instructions": "instructions", "multiply_adds": "FMAs",
    "per_multiply_add": "per FMA", "matrix": "matrix", "stores": "stores", "method": "method",
}  # fmt: skip


def matching(names, patterns):
    """A pattern is a glob for a whole name, or for the part of it before a slash."""
    for pattern in patterns:
        found = [name for name in names if fnmatch.fnmatch(name, pattern) or fnmatch.fnmatch(name, f"{pattern}/*")]
        if not found:
            raise SystemExit(f"nothing matches {pattern!r}. There are: {', '.join(names)}")
        yield from found


def compile_on(gpu, patterns=(), dump=None, has_workaround=True):
    cases = list(dict.fromkeys(matching(CASES, patterns or (SAMPLE if GPUS[gpu].is_emulated else USUAL))))
    with tempfile.TemporaryDirectory() as scratch:
        python, environment = command_on(gpu, Path(scratch))
        result = Path(scratch, "rows.json")
        request = {"gpu": gpu, "cases": cases, "result": str(result), "dump": dump, "has_workaround": has_workaround}
        command = [*python, "-X", "faulthandler", "-m", "tests.vendor_rig.worker", json.dumps(request)]
        done = subprocess.run(command, env=environment, cwd=ROOT, capture_output=True, timeout=_TIMEOUT_SECONDS)
        if done.returncode:
            return [{"gpu": gpu, "case": "*", "error": f"status {done.returncode}\n{done.stderr.decode()[-3000:]}"}]
        return json.loads(result.read_text())


def compile_on_each(gpus, *arguments):
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        return [row for rows in pool.map(lambda gpu: compile_on(gpu, *arguments), gpus) for row in rows]


def failures(rows):
    return [f"{row['gpu']} {row['case']} {row.get('kernel', '')}: {row['error']}" for row in rows if "error" in row]


def render(rows):
    cells = [["-" if row[key] is None else str(row[key]) for key in COLUMNS] for row in rows if "kernel" in row]
    lines = [list(COLUMNS.values()), *cells]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
