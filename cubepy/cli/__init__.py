"""The `cubepy` command. Each module here adds its subcommands, and gives each a `run` function."""

from __future__ import annotations

import argparse
import io
import sys
from collections.abc import Sequence

from cubepy.cli import bundles, cache, chat, doctor, emit, export, player, serve
from cubepy.cli.terminal import shown_lines
from cubepy.errors import CubeError


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="cubepy", description="GPU kernels as Python functions.")
    commands = parser.add_subparsers(dest="command", required=True)
    for module in (doctor, cache, emit, export, player, bundles, chat, serve):
        module.add_to(commands)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # on Windows a pipe has a code page, which lacks most letters
    parser = _parser()
    options, rest = parser.parse_known_args(arguments)
    if rest and ("inputs" not in options or any(word.startswith("-") for word in rest)):
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    if rest:  # argparse takes no more of a list once an option has come
        options.inputs = [*options.inputs, *rest]
    try:
        return options.run(options) or 0
    except (CubeError, OSError) as error:
        print(shown_lines(f"cubepy: {error}"), file=sys.stderr)
        return 1
