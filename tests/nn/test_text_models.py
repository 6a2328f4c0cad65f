"""The text examples, with their real checkpoints, agree with the `transformers` library."""

import functools
import importlib
import re
import sys

import numpy as np
import pytest

import cubepy as cb
from tests import rigs
from tests.deploy import players
from tests.deploy.players import RESET, Call

PLAYERS = ("vulkan", "chromium")
PROMPT = "The best way to learn a new language is"


def imported(name):
    try:
        return importlib.import_module(name)
    except ImportError:
        rigs.lacking("pretrained text models", "run `python3 scripts/run.py install test peers`")


@functools.cache
def example(name):
    module = imported(f"examples.{name}")
    try:
        for file in ("config.json", "tokenizer.json", "model.safetensors"):
            imported("huggingface_hub").hf_hub_download(module.NAME, file)
    except OSError:
        rigs.lacking(module.NAME, "let this machine reach Hugging Face")
    return module


@pytest.fixture(params=rigs.FOR_REAL_MODELS)
def device(request):
    with rigs.open_device(request.param) as opened:
        yield opened
        opened.sync()


@functools.cache
def their_vectors(torch, name, *sentences):
    transformers = imported("transformers")
    batch = transformers.AutoTokenizer.from_pretrained(name)(list(sentences), padding=True, return_tensors="pt")
    assert not batch.attention_mask.all()
    with torch.no_grad():
        states = transformers.AutoModel.from_pretrained(name)(**batch).last_hidden_state
    return torch.nn.functional.normalize((states * batch.attention_mask[..., None]).sum(1)).numpy()


def test_minilm_on_a_padded_batch(device, torch):
    search = example("sentence_search")
    sentences = ["Hi!", "Où est le café ?", search.SENTENCES[1]]
    vectors = search.embed(search.pretrained(), sentences).numpy()
    cosines = (vectors * their_vectors(torch, search.NAME, *sentences)).sum(axis=1)
    print("1 - cosine:", 1 - cosines)
    np.testing.assert_allclose(cosines, 1, rtol=0, atol=1e-4)


@functools.cache
def their_tokens(name):
    transformers = imported("transformers")
    prompt = transformers.AutoTokenizer.from_pretrained(name)(PROMPT, return_tensors="pt")
    model = transformers.AutoModelForCausalLM.from_pretrained(name)
    tokens = model.generate(**prompt, max_new_tokens=30, do_sample=False)[0].tolist()
    return prompt.input_ids[0].tolist(), tokens[prompt.input_ids.shape[1] :]


def test_distilgpt2_writes_the_same_30_tokens_and_plans_its_step_once(device, torch, monkeypatch):
    writing = example("write_text")
    prompt, expected = their_tokens(writing.NAME)
    model, traced = writing.pretrained(), []
    forward = model.forward
    monkeypatch.setattr(model, "forward", lambda tokens, cache: traced.append(tokens.size) or forward(tokens, cache))
    assert list(writing.generate(model, prompt, 30)) == expected
    assert len(expected) == 30
    assert traced == [len(prompt), 1]


@pytest.mark.exhaustive
def test_distilgpt2_writes_them_as_a_bundle_with_its_cache_inside(vulkan, torch, tmp_path):
    writing = example("write_text")
    prompt, expected = their_tokens(writing.NAME)
    writing.export(writing.pretrained(), path := tmp_path / "gpt2.cube", capacity=40)
    bundle = cb.deploy.load(path)
    assert list(writing.generate_from(bundle, prompt, 30)) == expected
    assert list(writing.generate_from(bundle, prompt + expected[:7], 3)) == expected[7:10]
    tokens, calls, wanted = prompt + expected, [], []
    for length in (len(prompt) + 11, len(prompt)):
        calls += RESET, Call("prompt", {"tokens": [tokens[:length]]})
        calls += (Call("step", {"tokens": [[token]]}) for token in tokens[length : length + 4])
        wanted += None, *tokens[length : length + 5]
    calls += RESET, Call("prompt", {"tokens": [prompt[:1]]})
    wanted += None, next(writing.generate(writing.pretrained(), prompt[:1], 1))
    for player in PLAYERS:
        assert [found and found["output"].item() for found in players.find(player).run(path, calls)] == wanted


@pytest.mark.exhaustive
def test_one_minilm_bundle_serves_every_size(vulkan, torch, tmp_path):
    search, rng = example("sentence_search"), np.random.default_rng(0)
    theirs, ours = imported("transformers").AutoModel.from_pretrained(search.NAME), search.pretrained()
    axes = {0: cb.Dim("batch", max=32), 1: cb.Dim("length", max=512)}
    calls, expected = [], []
    for shape in ((1, 1), (32, 2), (3, 17), (1, 512)):
        tokens, is_padding = rng.integers(1000, 30000, shape), np.arange(shape[1]) > rng.integers(0, 600, (shape[0], 1))
        calls.append({"tokens": tokens, "is_padding": is_padding})
        with torch.no_grad():
            states = theirs(torch.tensor(tokens), torch.tensor(~is_padding)).last_hidden_state
        expected.append(torch.nn.functional.normalize((states * torch.tensor(~is_padding)[..., None]).sum(1)))
    players.require_all_sizes(ours, calls, expected, dict.fromkeys(calls[0], axes), tmp_path, atol=2e-5)


@pytest.mark.parametrize(
    ("name", "arguments", "printed"),
    [
        ("sentence_search", [], r"bread\?\n 0\.\d\d  Knead the dough"),
        ("write_text", ["--tokens", "2"], f"{PROMPT} to learn\n"),
    ],
)
def test_the_scripts(cpu, name, arguments, printed, monkeypatch, capfd):
    monkeypatch.setattr(sys, "argv", [name, *arguments])
    example(name).main()
    assert re.search(printed, capfd.readouterr().out)
