"""`cubepy cache`: shows what is kept on disk, and clears it."""

from __future__ import annotations

import argparse
from typing import Any

from cubepy.runtime import cache, drafts

_KINDS = {"compiled kernels": cache.SHADER_SUFFIX, "devices' tuning results": cache.TUNING_SUFFIX}


def add_to(commands: Any) -> None:
    parser = commands.add_parser(
        "cache", help="show or clear the disk cache", description="Show the disk cache, or delete its entries."
    )
    parser.add_argument("action", nargs="?", choices=("show", "clear"), default="show")
    parser.add_argument("--keep-tuning", action="store_true", help="clear only the compiled kernels")
    parser.set_defaults(run=_run)


def summary() -> list[str]:
    lines = []
    for name, suffix in _KINDS.items():
        sizes = [status.st_size for status in cache.entries(suffix).values()]
        limit = f" of at most {cache.MAX_BYTES >> 20}" * (suffix == cache.SHADER_SUFFIX)
        lines.append(f"{name}: {len(sizes):,}, in {sum(sizes) / 2**20:.1f}{limit} MiB")
    return [str(cache.cache_folder()), *lines]


def _run(options: argparse.Namespace) -> None:
    if options.action == "clear":
        drafts.sweep(cache.cache_folder())
        for suffix in [cache.SHADER_SUFFIX] if options.keep_tuning else _KINDS.values():
            for path in cache.entries(suffix):
                path.unlink(missing_ok=True)
    print(*summary(), sep="\n")
