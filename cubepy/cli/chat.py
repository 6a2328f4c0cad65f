"""`cubepy chat`: a conversation with a language model, in the terminal."""

from __future__ import annotations

import argparse
import contextlib
import io
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cubepy.cli.terminal import shown_lines, shown_prose
from cubepy.errors import ArgumentError, ContextFullError

if TYPE_CHECKING:
    from cubepy.llm.generation import Prompt, TextGenerator

_SAMPLING = {"temperature": 0.7, "top_k": 0, "top_p": 0.9, "min_p": 0.0, "repetition_penalty": 1.0}
_KEYS = "Ctrl-C stops an answer, /new starts a new conversation, and /exit or Ctrl-D leaves."
_INTERRUPTED = 130  # a shell's status for SIGINT


def add_to(commands: Any) -> None:
    parser = commands.add_parser(
        "chat", help="talk to a language model", description=f"Talk to a language model, a line at a time. {_KEYS}"
    )
    parser.set_defaults(run=_run)
    add = parser.add_argument
    add("model", metavar="MODEL", help="a name on the Hugging Face Hub, a folder, a GGUF file or a bundle")
    add("--weights", choices=("f32", "f16", "bf16", "int8", "int4"), help="(default: as the file has them)")
    add("--context", type=int, metavar="TOKENS", help="the room for the conversation")
    add("--device", help="such as vulkan:1")
    add("--system", metavar="TEXT", help="a system message to start with")
    add("--max-tokens", type=int, metavar="N", help="the longest answer")
    add("--seed", type=int, help="to get the same answers again")
    for name, usual in _SAMPLING.items():
        add(f"--{name.replace('_', '-')}", type=type(usual), default=usual, metavar="X", help="(default: %(default)s)")


def _note(text: str) -> None:
    """So that a pipe gets only the answers."""
    print(shown_lines(text), file=sys.stderr, flush=True)


def _is_bundle(path: Path) -> bool:
    from cubepy.deploy.format.contents import MAGIC

    if not path.is_file() or path.suffix == ".cube":
        return path.suffix == ".cube" and not path.is_dir()
    with path.open("rb") as file:
        return file.read(len(MAGIC)) == MAGIC


def _load(options: argparse.Namespace) -> TextGenerator:
    from cubepy import llm

    if not _is_bundle(path := Path(options.model).expanduser()):
        return llm.load(options.model, weights=options.weights, context=options.context, device=options.device)
    if options.weights or options.context is not None:
        raise ArgumentError("a bundle's weights and context were fixed at export. Leave out --weights and --context.")
    return llm.load_bundle(path, options.device)


def _lines() -> Iterator[str]:
    """Ctrl-C drops what has been typed, so that one too many does not end the conversation."""
    is_typed = sys.stdin.isatty() and sys.stdout.isatty()
    if is_typed:
        with contextlib.suppress(ImportError):  # Windows edits lines itself
            import readline  # noqa: F401
        _note(_KEYS)
    while True:
        try:
            line = input("> " * is_typed).strip()
        except EOFError:
            return
        except KeyboardInterrupt:
            if not sys.stdin.isatty():
                raise
            _note(f"\n{_KEYS}")
            continue
        if line == "/exit":
            return
        if line:
            yield line


def _answer(model: TextGenerator, prompt: Prompt, settings: dict[str, Any], pieces: list[str]) -> None:
    """Prints it as it comes, and leaves it in `pieces` even if it is cut short."""
    start, answer = time.perf_counter(), model.generate(prompt, **settings)
    marks: list[tuple[float, int]] = []  # the time and the count of tokens, at the first piece and at the latest
    try:
        for piece in answer:
            marks[1:] = [(time.perf_counter(), model.usage.new_tokens)]
            pieces.append(piece)
            print(shown_prose(piece), end="", flush=True)
    finally:
        print(flush=True)
        if marks:
            usage, (first, early), (last, count) = model.usage, marks[0], marks[-1]
            rate = f", {(count - early) / (last - first):,.1f} tokens a second" if last > first else ""
            read = usage.prompt_tokens - usage.cached_tokens
            _note(f"[read {read:,} tokens in {first - start:.2f} s; wrote {count:,}{rate}]")


def _converse(model: TextGenerator, system: str | None, settings: dict[str, Any]) -> int:
    if is_plain := model.tokenizer is not None and model.tokenizer.template is None:
        if system is not None:
            raise ArgumentError("this model has no chat template, so it takes no --system message")
        _note("This model has no chat template, so it continues each line as a text of its own.")
    opening = [] if system is None else [{"role": "system", "content": system}]
    messages, status = opening, 0
    for line in _lines():
        if line == "/new":
            messages = opening
            continue
        asked, pieces = [*messages, {"role": "user", "content": line}], list[str]()
        try:
            _answer(model, line if is_plain else asked, settings, pieces)
        except KeyboardInterrupt:
            _note("[stopped]")
        except ContextFullError:
            is_first = is_plain or (messages is opening and not pieces)  # so that /new would free nothing
            advice = "Write less, or give the model a larger context." if is_first else "Type /new to start again."
            _note(f"cubepy: the context of {model.context:,} tokens is full. {advice}")
            status = 1
        if pieces:
            messages = [*asked, {"role": "assistant", "content": "".join(pieces)}]
    return 0 if sys.stdin.isatty() else status


def _run(options: argparse.Namespace) -> int:
    from cubepy.llm.sampling import Sampling

    settings = {name: getattr(options, name) for name in _SAMPLING}
    Sampling(**settings)  # so that a mistake shows before a long download
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="replace")
    try:
        return _converse(
            _load(options), options.system, settings | {"max_tokens": options.max_tokens, "seed": options.seed}
        )
    except KeyboardInterrupt:
        return _INTERRUPTED
