"""`cubepy chat`."""

import io
import re
import signal
import subprocess
import sys

import pytest

from cubepy import cli, llm
from cubepy.cli.terminal import shown_prose
from tests import rigs
from tests.deploy import models
from tests.deploy.recital import recital
from tests.llm import tiny

GREEDY = "--device", "cpu", "--temperature", "0"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny.write_folder(tmp_path_factory.mktemp("tiny"))


@pytest.fixture
def chat(monkeypatch, capfd):
    def run(lines, *words):
        monkeypatch.setattr(sys, "stdin", io.StringIO(lines))
        return cli.main(["chat", *map(str, words)]), *capfd.readouterr()

    return run


@pytest.mark.parametrize("is_gguf", [False, True])
def test_a_conversation(chat, folder, is_gguf, tmp_path):
    model, system = llm.load(folder, device="cpu"), {"role": "system", "content": "tell"}

    def answered(messages, question):
        asked = [*messages, {"role": "user", "content": question}]
        return [*asked, {"role": "assistant", "content": "".join(model.generate(asked, temperature=0, max_tokens=9))}]

    turns = [first := answered([system], "hello"), answered(first, "more"), answered([system], "more")]
    source = tiny.write_gguf(tmp_path / "tiny.gguf", folder) if is_gguf else folder
    lines = "hello\n\nmore\n/new\nmore\n/exit\nunread\n"
    status, out, err = chat(lines, source, *GREEDY, "--system", "tell", "--max-tokens", 9)
    assert (status, out) == (0, "".join(f"{shown_prose(each[-1]['content'])}\n" for each in turns))
    counts = re.findall(r"\[read (\d+) tokens in [\d.]+ s; wrote 9, [\d,.]+ tokens a second\]", err)
    whole = [len(model.tokenizer.encode_chat(each[:-1])) for each in turns]
    assert len(counts) == 3 and int(counts[0]) == whole[0] and int(counts[1]) <= whole[1] - whole[0]


def test_a_bundle_of_any_name_cannot_command_the_terminal(chat, tmp_path):
    path = recital(tmp_path / "download", "\x1b[2J\ra\u200d\tb")
    status, out, err = chat(f"hello\n{'x' * 300}\n/new\nagain", path, *GREEDY)
    assert out == "\\x1b[2J\\ra\u200d\tb\n" * 2
    assert status == 1 and "the context of 200 tokens is full. Type /new" in err
    assert "is full. Write less" in chat("x" * 300, path, *GREEDY)[2]


def test_a_model_with_no_template_continues_each_line(chat, tmp_path):
    (tiny.write_folder(tmp_path) / "tokenizer_config.json").write_text("{}")
    text = "".join(llm.load(tmp_path, device="cpu").generate("the", temperature=0, max_tokens=5))
    assert chat("the\nthe\n", tmp_path, *GREEDY, "--max-tokens", 5)[:2] == (0, f"{shown_prose(text)}\n" * 2)
    assert "takes no --system" in chat("", tmp_path, *GREEDY, "--system", "tell")[2]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["absent.cube"], "absent.cube"),
        (["absent.gguf"], "there is no file or folder"),
        (["absent.gguf", "--top-p", 2], "top_p must be"),
        ([models.FORMAT_1], "not a language model"),
        ([models.FORMAT_1, "--weights", "int4"], "fixed at export"),
    ],
)
def test_mistakes(chat, words, message):
    status, out, err = chat("hello\n", *words, *GREEDY)
    assert (status, out) == (1, "") and message in err


@rigs.windows_lacks("SIGINT to send")
@pytest.mark.slow
def test_ctrl_c_stops_only_the_answer(vulkan, ctrl_c, tmp_path):
    path = recital(tmp_path / "endless.cube", "wxyz", is_endless=True)
    command = [sys.executable, "-m", "cubepy", "chat", path, "--device", "vulkan"]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, text=True, **pipes) as process:
        try:
            for _ in range(3):
                print("hello", file=process.stdin, flush=True)
                assert process.stdout.read(8) == "wxyzwxyz"
                process.send_signal(signal.SIGINT)
                process.stdout.readline()
                assert "tokens a second" in process.stderr.readline()
                assert process.stderr.readline() == "[stopped]\n"
            assert process.communicate(timeout=60) == ("", "") and process.returncode == 0
        finally:
            process.kill()
