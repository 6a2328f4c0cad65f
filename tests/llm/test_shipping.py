"""A language model's bundle writes the model's own tokens in Python, in the C example and on the chat page."""

import json
import subprocess
import sys

import numpy as np
import pytest

import cubepy as cb
from cubepy import llm
from cubepy.deploy import bundle as bundles
from cubepy.runtime.queue import Queue
from tests import rigs, test_docs
from tests.deploy import models, native
from tests.deploy.chat_page import ChatPage
from tests.deploy.recital import recital
from tests.llm import tiny

TOKENS = np.random.default_rng(0).integers(3, 288, 200).tolist()
ONE_LAYER = {"num_hidden_layers": 1, "max_position_embeddings": 512}


# Exporting compiles each kernel four times, and a context of 8 needs the fewest. The other takes a prompt in pieces.
@pytest.fixture(
    scope="module", params=[pytest.param(8, marks=pytest.mark.slow), pytest.param(134, marks=pytest.mark.exhaustive)]
)
def model(request, tmp_path_factory):
    folder = tiny.write_folder(tmp_path_factory.mktemp("tiny"), **ONE_LAYER)
    model = llm.load(folder, weights="int4", context=request.param, device="cpu")
    if request.param == 8:
        model.tokenizer.template = "{{ bos_token + messages[-1].content }}"
    return model


@pytest.fixture(scope="module")
def path(model, tmp_path_factory):
    model.export(path := tmp_path_factory.mktemp("shipped") / "chat.cube", metadata={"license": "MIT"})
    return path


@pytest.fixture
def prompt(model):
    return TOKENS[: model.context - 5]


def tokens_of(model, prompt, count, temperature=0, **options):
    return [x for (x,) in model.generate_tokens([prompt], max_tokens=count, temperature=temperature, **options)]


def uncached(model, prompt, count):
    """Greedy tokens from the logits of the whole text, with neither the cache nor the sampler."""
    text = list(prompt)
    for _ in range(count):
        text.append(int(model([text]).numpy()[0, -1].argmax()))
    return text[len(prompt) :]


def in_c(path, prompt, count):
    done = subprocess.run(
        list(map(str, [native.generate_example(), path, count, *prompt])), capture_output=True, text=True
    )
    assert not rigs.validation_errors(done.stdout) and bool(done.returncode) == bool(done.stderr)
    return [int(word) for word in done.stdout.split()], done.stderr


def in_chromium(chat, messages, count):
    """The tokens of the prompt and of the answer, from the chat page's own module."""
    script = """async ([messages, count]) => {
        const [{ load }, { TextGenerator }] = await Promise.all([import("./cubepy.js"), import("./chat/generator.js")]);
        const model = await load("chat.cube");
        const [generator, answer] = [new TextGenerator(model), []];
        const prompt = generator.encode(messages);
        for await (const token of generator.tokens(prompt, { sampling: { temperature: 0 } })) {
          if (answer.push(token) === count) break;
        }
        model.destroy();
        return [prompt, answer];
    }"""
    return chat.page("evaluate", script, [messages, count])


def test_python_generates_from_it_and_carries_on_after_ctrl_c(cpu, model, path, prompt, monkeypatch):
    bundled, messages = llm.load_bundle(path), [{"role": "user", "content": "wörld 😀"}]
    assert json.loads(bundled.metadata["tokenizer"]) == json.loads(tiny.tokenizer_definition())
    assert (bundled.context, bundled.metadata["license"], bundled.tokenizer.stop) == (model.context, "MIT", (2,))
    assert bundled.tokenizer.encode_chat(messages) == model.tokenizer.encode_chat(messages)
    count = sum(each.size for each in tiny.random_weights(tiny.CONFIG | ONE_LAYER).values())
    assert sum(len(buffer.data) for buffer in bundles.read(path).buffers) < count * 5 / 8

    assert tokens_of(bundled, prompt, 6, stop=()) == (expected := uncached(model, prompt, 6))
    sampling = {"temperature": 0.9, "top_k": 20, "top_p": 0.8, "min_p": 0.02, "repetition_penalty": 1.5, "seed": 3}
    assert tokens_of(bundled, prompt, 6, **sampling) == tokens_of(model, prompt, 6, **sampling) != expected
    assert bundled.usage.cached_tokens == len(prompt) - 1

    def interrupt(*arguments):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Queue, "finish", interrupt)
        tokens_of(bundled, prompt, 1)
    assert tokens_of(bundled, prompt, 6, stop=()) == expected
    with pytest.raises(llm.ContextFullError):
        tokens_of(bundled, prompt, 7, stop=())
    with pytest.raises(cb.CubeError, match="holds one prompt, not 2"):
        list(bundled.generate_batch(["a", "b"]))


def test_the_recital_stands_in_for_it(path, tmp_path):
    """The players take long to compile a decoder, so their other tests run that."""
    real, stand_in = (cb.deploy.load(each, "cpu") for each in (path, recital(tmp_path / "recital.cube", "a")))
    assert repr(real) == repr(stand_in) and set(real.metadata) == {"license", *stand_in.metadata}


@pytest.mark.slow
def test_the_c_example_ends_at_a_stop_token_or_its_count(vulkan, tmp_path):
    answer = llm.load_bundle(path := recital(tmp_path / "recital.cube", "abcd")).tokenizer.encode("abcd")
    assert in_c(path, [0] * 40, 9) == (answer, "")
    assert in_c(path, [0] * 32 + answer[:1], 2) == (answer[1:3], "")
    assert "no entry" in in_c(models.FORMAT_1, [1], 1)[1]


@pytest.mark.exhaustive
def test_the_c_example(vulkan, model, path, prompt):
    tokens, complaint = in_c(path, prompt, 7)
    assert tokens == uncached(model, prompt, 6) and str(model.context) in complaint


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["chromium"])
def test_the_chat_page(name, model, path):
    (chat := ChatPage()).browser.serve(path)
    assert chat.open().startswith("Ready")
    prompt = model.tokenizer.encode_chat([{"role": "user", "content": "hé"}])
    answer = tokens_of(model, prompt, model.context + 1 - len(prompt))
    assert chat.ask("hé")[1] == model.tokenizer.decode(answer).rstrip("\N{REPLACEMENT CHARACTER}")


@pytest.mark.exhaustive
@pytest.mark.parametrize(("weights", "device", "bits"), [(None, "vulkan", 6), ("f16", "cpu", 17)])
def test_a_gguf_file_exports_for_phones(vulkan, weights, device, bits, tmp_path):
    """Rows as short as these are padded from 4.5 bits a weight to 6."""
    folder = tiny.write_folder(tmp_path / "tiny", **ONE_LAYER, tie_word_embeddings=True)
    model = llm.load(tiny.write_gguf(tmp_path / "tiny.gguf", folder, "Q4_0"), weights=weights, device=device)
    report = model.export(path := tmp_path / "chat.cube", profile="mobile")
    assert report.weights_size < (288 * 64 + 30_720) * bits / 8 + 2048
    assert in_c(path, TOKENS[:20], 6) == (tokens_of(model, TOKENS[:20], 6), "")


def test_mistakes(tmp_path):
    with pytest.raises(llm.ModelError, match="not a language model"):
        llm.load_bundle(models.FORMAT_1, "cpu")
    model = llm.load(tiny.write_folder(tmp_path), device="cpu")
    for options, message in (({"profile": "phone"}, "mobile"), ({"metadata": {"context": "9"}}, "Use another key")):
        with pytest.raises(cb.CubeError, match=message):
            model.export(tmp_path / "chat.cube", **options)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["chromium"])
def test_smollm2_in_4_bits(name, vulkan, tmp_path, monkeypatch):
    """From the manual's code, which takes too long for the tests of the docs."""
    page = test_docs.PAGES["chat.md"].read_text(encoding="utf-8")
    test_docs.run_page(page.replace("```python3", "```python"), tmp_path, monkeypatch)
    model, path = sys.modules["page"].model, tmp_path / "chat.cube"
    print(sys.modules["page"].report)
    assert path.stat().st_size < 90e6
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    expected = tokens_of(model, prompt := model.tokenizer.encode_chat(messages), 8)
    assert "Paris" in model.tokenizer.decode(expected)
    assert in_c(path, prompt, 8) == (expected, "")
    chat = ChatPage()
    chat.open()
    chat.browser.serve(path)
    assert in_chromium(chat, messages, 8) == [prompt, expected]
