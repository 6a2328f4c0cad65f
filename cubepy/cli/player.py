"""`cubepy player`: a player's source, for an app to build."""

from __future__ import annotations

import argparse
import graphlib
import importlib.resources
import re
from collections.abc import Iterator
from importlib.resources.abc import Traversable
from pathlib import Path
from typing import Any

from cubepy.errors import ArgumentError
from cubepy.runtime import drafts

_IMPORT = re.compile(r'^import .* from "\./(?:cubepy/)?(.+)";\n', re.MULTILINE)


def add_to(commands: Any) -> None:
    parser = commands.add_parser(
        "player", help="write a player into an app's folder", description="Write a player's source into a folder."
    )
    parser.set_defaults(run=_write_player)
    parser.add_argument("kind", choices=("c", "web"), help="C with its CMake file, or JavaScript with its two pages")
    parser.add_argument("folder", type=Path, metavar="FOLDER")
    parser.add_argument("--force", action="store_true", help="replace files that are there and differ")


def _joined(module: Traversable, folder: Traversable) -> bytes:
    """With the modules that it imports, so that an app ships one file. Their top-level names must differ."""
    parts = {each.name: each.read_text(encoding="utf-8") for each in sorted(folder.iterdir(), key=str)}
    order = graphlib.TopologicalSorter({name: _IMPORT.findall(text) for name, text in parts.items()}).static_order()
    inner = (re.sub(r"(?m)^export ", "", parts[name]) for name in order)
    heading, _, rest = module.read_text(encoding="utf-8").partition("\n\n")
    return _IMPORT.sub("", "\n".join([heading + "\n", *inner, rest])).encode()


def _files(source: Traversable, target: Path) -> Iterator[tuple[Path, bytes]]:
    if source.is_file():
        yield target, source.read_bytes()
    else:
        for each in source.iterdir():
            if each.name == "cubepy.js":
                yield target / each.name, _joined(each, source / "cubepy")
            elif each.name != "cubepy":
                yield from _files(each, target / each.name)


def _write_player(options: argparse.Namespace) -> None:
    files = dict(_files(importlib.resources.files("cubepy") / "deploy" / "players" / options.kind, options.folder))
    changed = sorted(
        path.relative_to(options.folder).as_posix()
        for path, data in files.items()
        if path.exists() and path.read_bytes() != data
    )
    if changed and not options.force:
        raise ArgumentError(f"{options.folder} has its own {', '.join(changed)}. Use another folder, or --force.")
    for path, data in sorted(files.items()):
        path.parent.mkdir(parents=True, exist_ok=True)
        drafts.replace(path, [data])
        print(f"wrote {path}")
