"""The `cubepy` command. Each module here adds its subcommands, and gives each a `run` function."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence

from cubepy.cli import cache, doctor, emit, serve
from cubepy.errors import CubeError


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="cubepy", description="GPU kernels as Python functions.")
    commands = parser.add_subparsers(dest="command", required=True)
    doctor.add_to(commands)
    cache.add_to(commands)
    emit.add_to(commands)
    serve.add_to(commands)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    try:
        return options.run(options) or 0
    except (CubeError, OSError) as error:
        print(f"cubepy: {error}", file=sys.stderr)
        return 1
