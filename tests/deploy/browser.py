"""A page in Chromium, beside the JavaScript player's files. As for the browser rig, it has a process of its own."""

import atexit
import contextlib
import functools
import http.server
import importlib.util
import multiprocessing
import os
import shutil
import tempfile
import threading
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from cubepy.cli import main
from tests import rigs
from tests.browser_rig import relay
from tests.browser_rig.driver import find_chromium

_page = None  # in the worker


class _Files(http.server.SimpleHTTPRequestHandler):
    def end_headers(self):
        self.send_header("Cache-Control", "no-store")
        super().end_headers()

    def log_message(self, *arguments):
        pass


def _start(folder):
    global _page
    from playwright.sync_api import sync_playwright

    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(_Files, directory=folder))
    threading.Thread(target=server.serve_forever, daemon=True).start()
    # The browser brings its own Vulkan loader and driver.
    environment = {k: v for k, v in os.environ.items() if not k.startswith("VK_") and k != "LD_LIBRARY_PATH"}
    browser = (
        sync_playwright().start().chromium.launch(executable_path=find_chromium(), args=relay.FLAGS, env=environment)
    )
    _page = browser.new_page(base_url=f"http://127.0.0.1:{server.server_port}/")
    _page.set_default_timeout(120_000)


def _call(method, *arguments, **options):
    result = getattr(_page, method)(*arguments, **options)
    return result if method == "evaluate" else None


class Browser:
    def __init__(self):
        self.folder = Path(tempfile.mkdtemp())
        with contextlib.redirect_stdout(None):
            main(["player", "web", str(self.folder)])
        (self.folder / "blank.html").write_text('<!doctype html><link rel="icon" href="data:,">')
        self._worker = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _start, (self.folder,))
        atexit.register(shutil.rmtree, self.folder)

    def page(self, method, *arguments, **options):
        """Call a method of Playwright's `Page`."""
        return self._worker.submit(_call, method, *arguments, **options).result()

    def serve(self, path):
        """Its address."""
        (link := self.folder / Path(path).name).unlink(missing_ok=True)
        link.symlink_to(Path(path).resolve())
        return link.name

    def script(self, body, given=None):
        """Run the body of an async function, which sees `given` and the player's `load`."""
        self.page("goto", "blank.html")
        function = f'async (given) => {{ const {{ load }} = await import("./cubepy.js"); {body} }}'
        return self.page("evaluate", function, given)


@functools.cache
def shared():
    if not (find_chromium() and importlib.util.find_spec("playwright")):
        rigs.lacking("the JavaScript player", rigs.GET_DEVICE["chromium"])
    return Browser()
