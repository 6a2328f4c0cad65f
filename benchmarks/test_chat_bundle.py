"""examples/generate.c on a bundle for phones, beside llama.cpp on the GGUF file that it was exported from."""

import statistics
import subprocess
import time

import numpy as np
import pytest

from benchmarks.peers import llama_cpp
from benchmarks.results import OURS, Row, Target
from cubepy import llm
from tests.deploy import native


@pytest.mark.parametrize("gpu", ["vulkan"], indirect=True)
def test_decoding_in_c(gpu, benchmark, report, small, peers, tmp_path):
    """The example is greedy, but a bundle's sampler does all its work whatever its settings."""
    count, source = 4 if small else 128, llama_cpp.write_model(tmp_path / "a.gguf", "small" if small else "1B", "Q4_0")
    model = llm.load(source, context=8 if small else 8192)
    model.export(bundle := tmp_path / "chat.cube", profile="mobile")

    def generated():
        """The tokens, and the time for all but the first, which waits for the loading."""
        command = [native.generate_example(), bundle, str(count + 1), "1"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, bufsize=0) as process:
            printed, times = b"", []
            while printed.count(b" ") <= count:
                piece = process.stdout.read(4096)
                assert piece, "it ended early"
                printed += piece
                times.append(time.perf_counter())
            process.communicate()
        return [int(word) for word in printed.split()], times[-1] - times[0]

    tokens, _ = benchmark.pedantic(generated)
    logits = model([[1, *tokens[:2]]])[0].numpy()
    assert (logits.max(axis=1) - logits[np.arange(3), tokens[:3]] < 0.1 * logits.std()).all()
    costs = {OURS: statistics.median(generated()[1] for _ in range(1 if small else 7))}
    if "llama" in peers and (theirs := llama_cpp.seconds(source, 0, count, 0, small)) is not None:
        costs[llama_cpp.NAME] = theirs
    report(Row("Llama 1B, Q4_0, decoding in the C player", costs, [Target((llama_cpp.NAME,), 0.8)], "tokens/s", count))
