"""`cubepy.llm` beside llama.cpp on the same GGUF files, with a context of 8,192. Only our times include sampling."""

import functools
import itertools
import os
import statistics
import subprocess
import sys

import numpy as np
import pytest

import cubepy as cb
from benchmarks.peers import llama_cpp
from benchmarks.results import OURS, Row, Target
from benchmarks.timing import median_seconds, seconds
from cubepy import llm

# The least ratio to llama.cpp's speed of decoding.
DECODING = {("1B", "f16"): 1.25, ("1B", "Q4_0"): 1.25, ("8B", "Q4_0"): 1.1, ("8B", "Q4_K_M"): 1.1}
SAMPLING = {"temperature": 0.7, "seed": 0}
FIRST_TOKEN = """
import sys
from cubepy import llm
print(next(llm.load(sys.argv[1], context=8192).generate_tokens([range(32)], temperature=0.7)), flush=True)
"""


@pytest.fixture(scope="module")
def files(tmp_path_factory, small):
    folder = tmp_path_factory.mktemp("gguf")

    @functools.cache
    def written(size, kind):
        return llama_cpp.write_model(folder / f"{size}-{kind}.gguf", size, kind)

    yield lambda size, kind: written("small" if small else size, kind)
    for path in folder.iterdir():  # 12 GB in all
        path.unlink()


def tokens(model, count, seed=0):
    return np.random.default_rng(seed).integers(0, model.architecture.vocab_size, count).tolist()


def check(model):
    """The tokens that come through the cache are among the likeliest of a plain call."""
    prompt = tokens(model, 8)
    new = [token for (token,) in model.generate_tokens([prompt], max_tokens=3, temperature=0)]
    logits = model([prompt + new[:-1]])[0, -3:].numpy()
    assert (logits.max(axis=1) - logits[range(3), new] < 0.1 * logits.std()).all()


def decoding(model, prompts, count, **sampling):
    """After its first call the prompts are in the cache, so each token is one step."""
    return lambda: list(model.generate_tokens(prompts, max_tokens=count, **SAMPLING, **sampling))


def beside_peer(name, ours, theirs, target, work):
    costs = {OURS: ours} | ({} if theirs is None else {llama_cpp.NAME: theirs})
    return Row(
        name, costs, [Target((llama_cpp.NAME,), target if cb.device().kind == "vulkan" else None)], "tokens/s", work
    )


@pytest.mark.parametrize(("size", "kind"), DECODING)
def test_speed(gpu, files, timed, report, small, peers, size, kind):
    count, length, deep = (4, 16, 32) if small else (128, 512, 4096)
    model = llm.load(path := files(size, kind), context=64 if small else 8192)
    check(model)

    def theirs(*sizes):
        return llama_cpp.seconds(path, *sizes, small) if "llama" in peers else None

    name, target, empty = f"Llama {size}, {kind}", DECODING[size, kind], theirs(0, count, 0)
    report(beside_peer(f"{name}, decoding", timed(decoding(model, [[1]], count)), empty, target, count))
    for which, options in {"top-k and top-p": {"top_k": 40}, "top-p alone": {}}.items():
        ours = median_seconds(decoding(model, [[1]], count, top_p=0.9, **options))
        report(beside_peer(f"{name}, decoding with {which}", ours, empty, target, count))
    if size == "1B":
        ours = median_seconds(decoding(model, [tokens(model, deep + 1)], count))
        report(beside_peer(f"{name}, decoding after {deep:,}", ours, theirs(0, count, deep), target, count))
    prompts = itertools.cycle([[first, *tokens(model, length - 1)] for first in (1, 2)])  # which share no cache
    ours = median_seconds(lambda: decoding(model, [next(prompts)], 1)())
    assert model.usage.cached_tokens == 0
    report(beside_peer(f"{name}, a prompt of {length}", ours, theirs(length, 0, 0), 1, length))


@pytest.mark.parametrize("kind", ["f16", "Q4_0"])
def test_eight_prompts_at_once(gpu, files, timed, report, small, kind):
    model, count = llm.load(files("1B", kind), context=64 if small else 8192), 4 if small else 128
    alone = median_seconds(decoding(model, [[1]], count))
    costs = {OURS: timed(decoding(model, [[n] for n in range(8)], count)) / 8, "one prompt": alone}
    report(Row(f"Llama 1B, {kind}, decoding 8 prompts", costs, [Target(("one prompt",), 5)], "tokens/s", count))


def test_loading_as_int4(gpu, files, timed, report):
    path = files("1B", "f16")
    costs = {OURS: timed(lambda: llm.load(path, weights="int4", progress=False).device.sync()), "stated": 5.0}
    report(Row("Llama 1B, loading f16 as int4", costs, [Target(("stated",), 1)], "s"))


@pytest.mark.parametrize("kind", ["f16", "Q4_0"])
def test_first_token(gpu, files, benchmark, report, small, kind):
    command, settings = [sys.executable, "-c", FIRST_TOKEN, files("1B", kind)], {"CUBEPY_DEVICE": gpu.kind}

    def until_first_token():
        with subprocess.Popen(command, stdout=subprocess.PIPE, env=os.environ | settings) as process:
            taken = seconds(process.stdout.readline)
        assert process.returncode == 0
        return taken

    benchmark.pedantic(until_first_token)  # which fills the caches
    costs = {OURS: statistics.median(until_first_token() for _ in range(1 if small else 3)), "stated": 3.0}
    report(Row(f"Llama 1B, {kind}, from process start to the first token", costs, [Target(("stated",), 1)], "s"))


@pytest.mark.parametrize("weights", ["f32", "bf16", "int8", "int4"])
def test_smollm_without_a_gpu(timed, report, small, weights):
    count = 4 if small else 32
    with cb.device("cpu"):
        model = llm.load("HuggingFaceTB/SmolLM2-135M-Instruct", weights=weights)
        write = decoding(model, [model.tokenizer.encode("Once upon a time")], count, top_p=0.9, stop=())
        assert len(write()) == count
        write()
        costs = {OURS: timed(write), "stated": count / 8}
        report(Row(f"SmolLM2-135M, {weights}, decoding", costs, [Target(("stated",), 1)], "tokens/s", count))
