"""Drives the chat page. Its packages come from npm and are served beside it, so the browser reaches no other host."""

import functools
import re
import shutil
import subprocess

from tests import rigs
from tests.deploy import browser

CDN = "https://cdn.jsdelivr.net/npm/"


@functools.cache
def _site():
    """The page is changed as its guide says: for packages of one's own, and for greedy answers."""
    chromium = browser.shared()
    npm = shutil.which("npm") or rigs.lacking("the chat page", "install Node.js and npm")
    page, script = chromium.folder / "chat.html", chromium.folder / "chat.js"
    text = page.read_text(encoding="utf-8")
    pinned = re.compile(rf"{re.escape(CDN)}(@[\w/]+)(@[\d.]+)/")
    packages = sorted({name + version for name, version in pinned.findall(text)})
    options = "--ignore-scripts", "--no-audit", "--no-fund", "--no-update-notifier", "--prefix", chromium.folder
    subprocess.run([npm, "install", *options, *packages], check=True, capture_output=True)
    text = pinned.sub(r"./node_modules/\1/", text)
    assert "://" not in text
    page.write_text(text, encoding="utf-8")
    greedy = script.read_text(encoding="utf-8").replace("SAMPLING = {}", "SAMPLING = { temperature: 0 }")
    script.write_text(greedy, encoding="utf-8")
    return chromium


class ChatPage:
    def __init__(self):
        self.browser = _site()
        self.page, self.model = self.browser.page, self.browser.folder / "chat.cube"
        self.model.unlink(missing_ok=True)
        self.browser.script('await caches.delete("cubepy");')

    def open(self, before=""):
        """The status once it has loaded or failed. The script `before` runs first, and `said` collects each status."""
        watch = """
            said = [];
            new MutationObserver((changes) => {
              for (const { target, addedNodes: [node] } of changes) {
                if (target.id === "status") said.push(node?.data ?? "");
              }
            }).observe(document, { childList: true, subtree: true });
        """
        text = (self.browser.folder / "chat.html").read_text(encoding="utf-8")
        text = text.replace("</head>", f"<script>{watch}{before}</script></head>")
        (self.browser.folder / "watched.html").write_text(text, encoding="utf-8")
        self.page("goto", "watched.html")
        self.page("wait_for_selector", "#status.problem, #send:enabled")
        return self.status

    @property
    def status(self):
        return self.page("evaluate", "document.getElementById('status').textContent")

    @property
    def transcript(self):
        return self.page("evaluate", "[...document.querySelectorAll('li')].map((item) => item.textContent)")

    def send(self, question):
        self.page("fill", "#message", question)
        self.page("press", "#message", "Enter")

    def wait(self):
        self.page("wait_for_selector", "#send:enabled")
        return self.transcript

    def ask(self, question):
        self.send(question)
        return self.wait()
