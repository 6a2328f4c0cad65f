"""`cubepy serve`."""

from __future__ import annotations

import argparse
import contextlib
import math
import os
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from cubepy.cli.dims import parse_dim
from cubepy.errors import ArgumentError
from cubepy.extras import require_extra
from cubepy.serve.limits import Limits
from cubepy.serve.signature import model_name

TOKEN_VARIABLE = "CUBEPY_SERVE_TOKEN"
_MAX_TOKEN = 4096


def _number(convert: Callable[[str], float], lowest: int, below: float, expected: str) -> Callable[[str], float]:
    def parse(text: str) -> float:
        with contextlib.suppress(ValueError):
            if lowest <= (number := convert(text)) < below:
                return number
        raise argparse.ArgumentTypeError(f"{expected}, not {text}")

    return parse


_port = _number(int, 0, 1 << 16, "a port is from 0 to 65535")
_count = _number(int, 1, math.inf, "it takes an integer from 1 up")
_milliseconds = _number(float, 0, math.inf, "it takes a number from 0 up")


def _padding(text: str) -> tuple[str, float]:
    name, _, value = text.rpartition("=")
    with contextlib.suppress(ValueError):
        if name:
            truths = {"true": 1, "false": 0}
            return name, truths[value.lower()] if value.lower() in truths else _integer_or_float(value)
    raise argparse.ArgumentTypeError(f"it takes an input's name, = and a number, true or false, not {text}")


def _integer_or_float(text: str) -> float:
    return int(text) if re.fullmatch(r"[-+]?\d+", text) else float(text)


def add_to(commands: Any) -> None:
    parser = commands.add_parser(
        "serve",
        help="serve a model over HTTP",
        description="Serve a model in batches, by the Open Inference Protocol (KServe v2) over HTTP.",
    )
    parser.set_defaults(run=run)
    default, limits, add = " (default: %(default)s)", Limits(), parser.add_argument
    add("model", type=Path, metavar="MODEL", help="a .cube, .onnx or .pt2 file")
    add("--name", help="the model's name in URLs (default: the file's, without its suffix)")
    add("--entry", help="the one to serve, of a bundle that has several")
    add("--host", default="127.0.0.1", help="the address to listen on" + default)
    add("--port", type=_port, default=8000, help="0 picks a free one" + default)
    add("--token-file", type=Path, metavar="FILE", help=f"require this bearer token; or set {TOKEN_VARIABLE}")
    add("--device", action="append", help="such as vulkan:1. Repeat it for a worker on each.")
    add("--batch-size", type=_count, metavar="ROWS", help="(default: the largest that the file allows, or 32)")
    add("--batch-timeout-ms", type=_milliseconds, default=2.0, metavar="MS", help="the wait for more rows" + default)
    add("--pad", type=_padding, action="append", metavar="INPUT=VALUE", help="batch mixed lengths, padded with this")
    add("--dim", action="append", default=[], metavar="NAME=[MIN..]MAX", help="bounds for an axis that the file names")
    add("--max-queue", type=_count, default=1024, metavar="REQUESTS", help="that may wait" + default)
    add("--max-rows", type=_count, default=limits.rows, metavar="ROWS", help="in one request" + default)
    add("--max-body-mib", type=_count, default=limits.body_bytes >> 20, metavar="MIB", help="of one request" + default)


def _token(file: Path | None) -> str | None:
    """Never an argument, which other users of the machine could read."""
    if file is None:
        text = os.environ.get(TOKEN_VARIABLE)
    else:
        with file.open(encoding="utf-8-sig", errors="replace") as opened:
            text = opened.read(2 * _MAX_TOKEN)
    if text is not None and not re.fullmatch(f"[!-~]{{1,{_MAX_TOKEN}}}", text := text.strip()):
        raise ArgumentError(
            f"{file or TOKEN_VARIABLE} must hold a token: 1 to {_MAX_TOKEN} ASCII letters, digits and signs, "
            "with no spaces, in UTF-8"
        )
    return text


def run(options: argparse.Namespace) -> None:
    require_extra("serve", "cubepy serve", "uvicorn", "httptools", "starlette", "prometheus_client")
    from cubepy.runtime.device import device
    from cubepy.serve import server
    from cubepy.serve.endpoint import Endpoint
    from cubepy.serve.loading import serve_file

    name, token = model_name(options.name, options.model), _token(options.token_file)
    dims = {name: parse_dim(name, text) for name, _, text in (word.partition("=") for word in options.dim)}
    connections = max(Limits().connections, 2 * options.max_queue)
    limits = Limits(body_bytes=options.max_body_mib << 20, rows=options.max_rows, connections=connections)
    with server.bind(options.host, options.port) as bound:
        if token is None and not server.is_loopback(bound):
            print(f"cubepy: there is no token, so anyone who reaches {options.host} can use the model", file=sys.stderr)
        devices = [device(each) for each in options.device or [None]]
        serving, signature = serve_file(
            options.model,
            devices,
            options.batch_size,
            options.entry,
            dims,
            batch_timeout_ms=options.batch_timeout_ms,
            max_queue=options.max_queue,
            padding=dict(options.pad or ()),
        )
        announcement = (
            f"serving {server.url_of(bound)}/v2/models/{name} in batches of up to {serving.batch_size}, "
            f"on {' and '.join(f'{each.kind} ({each.name})' for each in devices)}"
        )
        if not server.run(Endpoint(name, serving, signature, limits, token), bound, announcement):
            print("cubepy: stopped before every request was answered", file=sys.stderr, flush=True)
            os._exit(1)  # an orderly exit would wait for the device, which may be stuck
        serving.close()
