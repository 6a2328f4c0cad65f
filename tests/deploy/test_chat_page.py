"""The chat page, on a bundle that recites a known answer. tests/llm/test_shipping.py gives it a real decoder."""

import os
import re
import shutil

import numpy as np
import pytest
import tokenizers

from cubepy.deploy import bundle as bundles
from cubepy.deploy.format import writer
from cubepy.deploy.format.contents import Buffer, Kind
from tests.deploy import models
from tests.deploy.chat_page import ChatPage
from tests.deploy.recital import CHUNK, CONTEXT, recital

ANSWER = "<img src=x>é\n😀&lt;"  # no byte comes twice


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    return recital(tmp_path_factory.mktemp("chat") / "chat.cube", ANSWER)


@pytest.fixture
def chromium(bundle):
    shutil.copy(bundle, (chat := ChatPage()).model)
    return chat


def test_an_answer_streams_as_text_in_whole_characters(chromium):
    watch = """
        shown = [];
        new MutationObserver((changes) => {
          for (const { target, addedNodes: [node] } of changes) {
            if (target.className === "assistant") shown.push(node.data);
          }
        }).observe(document, { childList: true, subtree: true });
    """
    assert chromium.open(watch).startswith("Ready")
    assert chromium.ask("<b>Hello</b>") == ["<b>Hello</b>", ANSWER]
    assert re.fullmatch(rf"{len(ANSWER.encode())} tokens, [\d.]+ a second", chromium.status)
    assert list(dict.fromkeys(chromium.page("evaluate", "shown"))) == [ANSWER[: k + 1] for k in range(len(ANSWER))]
    assert chromium.page("evaluate", "document.querySelectorAll('li *').length") == 0


def test_a_conversation_is_read_once_until_it_does_not_fit(chromium):
    chromium.open()
    chromium.page(
        "evaluate",
        """() => {
          const { writeBuffer } = GPUQueue.prototype;
          window.given = [];
          GPUQueue.prototype.writeBuffer = function (buffer, offset, data) {
            if (data instanceof Int32Array) given.push([...data]);
            writeBuffer.call(this, buffer, offset, data);
          };
        }""",
    )
    questions = "a question that is longer than a chunk", "another"
    assert [chromium.ask(each) for each in questions][-1] == [questions[0], ANSWER, questions[1], ANSWER]
    given = chromium.page("evaluate", "given")
    lengths, starts = [len(each) for each in given[::2]], [each[0] for each in given[1::2]]
    # The template writes the first answer otherwise than the model did, so the cache is rewound to before it.
    first = len(f"user:{questions[0]}") + 1
    whole = first + len(f"assistant:{ANSWER}user:{questions[1]}{ANSWER}".encode()) + 3
    rewound = [start for start, end in zip(starts[1:], np.add(starts, lengths), strict=False) if start != end]
    assert (starts[0], rewound, starts[-1] + lengths[-1], max(lengths)) == (0, [first], whole, CHUNK)

    assert len(chromium.ask(long := "x" * 100)) == 4 and f"does not fit in the model's {CONTEXT}" in chromium.status
    chromium.page("click", "#restart")
    chromium.page("click", "#send")
    assert chromium.wait() == [long, ANSWER]


@pytest.mark.slow
def test_digits_of_every_script_are_split_as_in_python(chromium):
    text, vocabulary = "x²٣1", {token: k for k, token in enumerate(["x", "²", "٣", "1", "x²", "²٣"])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [("x", "²"), ("²", "٣")]))
    script = """async ([tokenizer, content]) => {
        const { TextGenerator } = await import("./chat/generator.js");
        const chat_template = "{{ messages[0].content }}";
        const metadata = { tokenizer, chat_template, special_tokens: "{}", stop_tokens: "", context: "9" };
        return new TextGenerator({ metadata, entries: { prompt: {}, step: {} } }).encode([{ content }]);
    }"""
    chromium.open()
    for is_individual in (True, False):
        tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Digits(is_individual)
        assert chromium.page("evaluate", script, [tokenizer.to_str(), text]) == tokenizer.encode(text).ids


@pytest.mark.slow
def test_stop_keeps_the_answer_and_all_fits_a_phone(chromium):
    recital(chromium.model, "wxyz", is_endless=True)
    chromium.page("set_viewport_size", {"width": 320, "height": 568})
    chromium.open()
    for count in (2, 4):
        chromium.send("W" * 60)
        chromium.page("wait_for_function", f"document.querySelectorAll('li')[{count - 1}].textContent.length > 50")
        chromium.page("click", "#stop")
        assert len(transcript := chromium.wait()) == count and transcript[-1].startswith("wxyzwxyz")
        assert chromium.status.startswith("Stopped.")
    beyond = """[...document.querySelectorAll("html, body, ol, li, form, button")].filter(
        (each) => each.getBoundingClientRect().right > innerWidth || each.scrollWidth > each.clientWidth + 1).length"""
    assert chromium.page("evaluate", beyond) == 0
    assert chromium.page("evaluate", "document.querySelector('form').getBoundingClientRect().bottom") <= 568


@pytest.mark.slow
def test_the_model_is_downloaded_once_for_each_version(chromium):
    def source():
        assert chromium.open().startswith("Ready")
        progress = re.findall(r"(\w+) the model: [\d.]+ of [\d.]+ MB", " ".join(chromium.page("evaluate", "said")))
        return set(progress)

    def pad():
        """So that it comes in several pieces."""
        contents = bundles.read(chromium.model)
        filler = Buffer(6 << 20, Kind.WEIGHT, bytes(6 << 20))
        chromium.model.write_bytes(b"".join(writer.encode(contents._replace(buffers=(*contents.buffers, filler)))))

    pad()
    assert [source(), source()] == [{"Downloading"}, {"Loading"}]
    recital(chromium.model, "new")
    pad()
    os.utime(chromium.model, (10**9, 10**9))  # older than the copy, as after a rollback
    assert source() == {"Downloading"}
    offline = "fetch = () => Promise.reject(new Error('offline'));"
    assert chromium.open(offline).startswith("Ready") and chromium.ask("Hello")[1] == "new"


@pytest.mark.slow
def test_each_obstacle_is_explained(chromium):
    assert "would not store the model" in chromium.open("Cache.prototype.put = () => Promise.reject(new Error());")
    assert "needs WebGPU" in chromium.open("delete Navigator.prototype.gpu;")
    assert "needs WebGPU" in chromium.open("navigator.gpu.requestAdapter = async () => null;")
    assert "over HTTPS" in chromium.open("Object.defineProperty(window, 'isSecureContext', { value: false });")
    chromium.model.write_bytes(chromium.model.read_bytes()[:-5])
    assert "truncated" in chromium.open()
    assert chromium.page("evaluate", "caches.match('chat.cube').then(Boolean)") is False
    chromium.model.unlink()
    assert "chat.cube: 404" in chromium.open()
    shutil.copy(models.FORMAT_1, chromium.model)
    assert "not a language model" in chromium.open()

    package = chromium.browser.folder / "node_modules/@huggingface/jinja/dist/index.js"
    package.write_bytes((pinned := package.read_bytes()) + b"\n")
    try:
        assert "tokenizer did not load" in chromium.open()
    finally:
        package.write_bytes(pinned)
