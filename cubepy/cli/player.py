"""`cubepy player`: a player's source, for an app to build."""

from __future__ import annotations

import argparse
import importlib.resources
from pathlib import Path
from typing import Any

from cubepy.errors import ArgumentError
from cubepy.runtime import drafts


def add_to(commands: Any) -> None:
    parser = commands.add_parser(
        "player", help="write a player into an app's folder", description="Write a player's source into a folder."
    )
    parser.set_defaults(run=_write_player)
    parser.add_argument("kind", choices=("c", "web"), help="C with its CMake file, or JavaScript with its demo page")
    parser.add_argument("folder", type=Path, metavar="FOLDER")
    parser.add_argument("--force", action="store_true", help="replace files that are there and differ")


def _write_player(options: argparse.Namespace) -> None:
    sources = (importlib.resources.files("cubepy") / "deploy" / "players" / options.kind).iterdir()
    files = {options.folder / source.name: source.read_bytes() for source in sources}
    changed = sorted(path.name for path, data in files.items() if path.exists() and path.read_bytes() != data)
    if changed and not options.force:
        raise ArgumentError(f"{options.folder} has its own {', '.join(changed)}. Use another folder, or --force.")
    options.folder.mkdir(parents=True, exist_ok=True)
    for path, data in sorted(files.items()):
        drafts.replace(path, [data])
        print(f"wrote {path}")
