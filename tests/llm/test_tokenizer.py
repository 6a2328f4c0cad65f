"""Chat templates and streams of text."""

import json
import sys

import pytest
import tokenizers

from cubepy import llm
from cubepy.llm.tokenizer import TextStream
from tests import rigs
from tests.llm import tiny

MESSAGES = [{"role": "system", "content": " <b>é {{ 7 * 7 }}"}, {"role": "user", "content": "hello"}]
FEATURES = """{{ bos_token }}
{% for message in messages %}
    {% if message.role == 'system' %}{{ message | tojson(indent=1) }}{% continue %}{% endif %}
    {%- generation %}{{ message['content'] | trim }}{{ eos_token }}{% endgeneration -%}
{% endfor %}
{% if tools is none and add_generation_prompt and enable_thinking is false %}{{ strftime_now('%%') }}{% endif %}
"""


def with_template(template):
    return llm.Tokenizer(tiny.tokenizer_definition(), template)


def test_a_template_renders_as_in_transformers(cpu, torch, tmp_path):
    import transformers

    (tiny.write_folder(tmp_path) / "chat_template.jinja").write_text(FEATURES)
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    expected = theirs.apply_chat_template(
        MESSAGES, add_generation_prompt=True, enable_thinking=False, return_dict=False
    )
    assert llm.load(tmp_path).tokenizer.encode_chat(MESSAGES, enable_thinking=False) == expected


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (None, "no chat template"),
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{% for %}", "template failed"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ raise_exception.__globals__.keys() }}", "unsafe"),
        ("{{ messages.clear() }}", "unsafe"),
        ("{% include 'config.json' %}", "no loader"),
    ],
)
def test_a_template_cannot_leave_its_sandbox_and_its_failures_are_named(template, message):
    with pytest.raises(llm.TemplateError, match=message):
        with_template(template).render(MESSAGES)


def test_a_files_truncation_and_padding_are_off():
    saved = tokenizers.Tokenizer.from_str(tiny.tokenizer_definition())
    expected = saved.encode("say hello to the world").ids
    saved.enable_truncation(2)
    saved.enable_padding(length=30)
    assert llm.Tokenizer(saved.to_str()).encode("say hello to the world") == expected


def test_older_files_spell_tokens_and_templates_otherwise(cpu, tmp_path):
    templates = [{"name": "tool_use", "template": "no"}, {"name": "default", "template": "{{ eos_token }}"}]
    settings = {"chat_template": templates, "eos_token": {"content": "<|endoftext|>"}, "pad_token": None}
    (tiny.write_folder(tmp_path) / "tokenizer_config.json").write_text(json.dumps(settings), encoding="utf-8-sig")
    tokenizer = llm.load(tmp_path).tokenizer
    assert tokenizer.encode_chat(MESSAGES) == [0] and tokenizer.stop == (2, 0)


def with_only_sentencepiece(folder):
    """The path of its `tokenizer.model`, which is not one yet."""
    (tiny.write_folder(folder) / "tokenizer.json").unlink()
    (folder / "tokenizer_config.json").write_text(json.dumps({"add_bos_token": True}))
    (path := folder / "tokenizer.model").write_bytes(b"damaged")
    return path


def test_sentencepieces_own_file_is_converted(cpu, torch, tmp_path):
    try:
        import sentencepiece
    except ImportError:
        rigs.lacking("agreement with SentencePiece", "run `python3 scripts/run.py install peers`")
    path = with_only_sentencepiece(tmp_path)
    with pytest.raises(llm.ModelError, match=r"cannot convert .*tokenizer\.model"):
        llm.load(tmp_path)
    as_llama = {"model_type": "bpe", "byte_fallback": True, "normalization_rule_name": "identity"}
    with path.open("wb") as file:
        lines = iter(["the user and the assistant say hello to the world"])
        sentencepiece.SentencePieceTrainer.train(sentence_iterator=lines, model_writer=file, vocab_size=288, **as_llama)
    ours, theirs = llm.load(tmp_path).tokenizer, sentencepiece.SentencePieceProcessor(str(path))
    for text in ("the assistant", "hello, wörld\n😀 12"):
        assert ours.encode(text) == theirs.encode(text, add_bos=True) and ours.decode(ours.encode(text)) == text
    assert (ours.special_tokens["bos_token"], ours.stop) == ("<s>", (theirs.eos_id(),))


def test_the_packages_that_convert_it_are_named(cpu, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "sentencepiece", None)
    with pytest.raises(ImportError, match="pip install transformers sentencepiece protobuf"):
        llm.load(with_only_sentencepiece(tmp_path).parent)


def test_text_comes_in_whole_characters():
    tokenizer, text = with_template(None), "né 世界 🙂 the \N{REPLACEMENT CHARACTER} end"
    stream = TextStream(tokenizer)
    pieces = [stream.add(token) for token in tokenizer.encode(f"{text}<|im_start|>🙂")[:-1]]
    assert "".join(pieces) + stream.finish() == text
    assert [piece for piece in pieces if piece][:7] == list("né 世界 🙂")


@pytest.mark.parametrize("form", ["list", "files", "gguf"])
def test_tools_go_through_the_template_for_them(cpu, tmp_path, form):
    default, tool_use = (
        "\n{{ messages[1].content }} ",
        "{% macro f(x) %}<{{ x }}>{% endmacro %}{{ f(tools[0].name) }}\n\n",
    )
    named = [{"name": "default", "template": default}, {"name": "tool_use", "template": tool_use}]
    source = folder = tiny.write_folder(tmp_path)
    if form == "list":
        (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": named}))
    elif form == "files":
        (folder / "additional_chat_templates").mkdir()
        (folder / "additional_chat_templates/tool_use.jinja").write_text(tool_use)
        (folder / "chat_template.jinja").write_text(default)
    else:
        source = tiny.write_gguf(tmp_path / "tiny.gguf", folder, edit=lambda writer: writer.add_chat_template(named))
    tokenizer = llm.load(source).tokenizer
    assert tokenizer.render(MESSAGES) == "\nhello "
    assert tokenizer.render(MESSAGES, tools=[{"name": "add"}]) == "<add>\n"


def test_tokens_that_only_the_settings_list_are_added(cpu, torch, tmp_path):
    import transformers

    added = {"289": {"content": "<end>", "special": True}, "288": {"content": "<think>", "special": False}}
    settings = {"added_tokens_decoder": added, "eos_token": "<end>"}
    (tiny.write_folder(tmp_path, vocab_size=290) / "tokenizer_config.json").write_text(json.dumps(settings))
    ours, text = llm.load(tmp_path).tokenizer, "<think>hello<end>"
    tokens = transformers.AutoTokenizer.from_pretrained(tmp_path).encode(text)
    assert ours.encode(text) == llm.Tokenizer(ours.definition).encode(text) == tokens
    assert ours.decode(tokens) == "<think>hello" and ours.stop == (2, 289)


@pytest.mark.parametrize("template", [tiny.TEMPLATE, FEATURES], ids=["plain", "trimming"])
def test_a_final_message_is_continued_as_in_transformers(cpu, torch, tmp_path, template):
    import transformers

    (tiny.write_folder(tmp_path) / "chat_template.jinja").write_text(template)
    theirs, ours = transformers.AutoTokenizer.from_pretrained(tmp_path), llm.load(tmp_path).tokenizer
    begun = [*MESSAGES, {"role": "assistant", "content": "hello to "}]
    expected = theirs.apply_chat_template(begun, continue_final_message=True, tokenize=False)
    assert ours.render(begun, continue_final_message=True) == expected
    with pytest.raises(llm.TemplateError, match="leaves out the last message"):
        with_template("nothing").render(begun, continue_final_message=True)


def test_a_call_of_a_tool_needs_no_content():
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "add"}}]}
    assert with_template("{{ messages[0].tool_calls[0].function.name }}").render([call]) == "add"
