"""`fit` in a real Jupyter kernel."""

import os
import re
import sys

from jupyter_client import KernelManager

from tests import rigs

SET_UP = """
import numpy as np
from cubepy import nn
x = np.random.default_rng(0).standard_normal((64, 2))
model, y = nn.compile(nn.Linear(2, 2)), (x[:, 0] > 0).astype(int)
"""


def run_cell(client, code, on_text=lambda text: None):
    """What the cell prints, and the name of its error if it has one."""
    printed = []

    def note(message):
        assert message["msg_type"] in ("status", "execute_input", "stream", "error")  # no widget
        if message["msg_type"] == "stream":
            assert message["content"]["name"] == "stdout", message["content"]["text"]
            printed.append(message["content"]["text"])
            on_text("".join(printed))

    reply = client.execute_interactive(code, output_hook=note, stop_on_error=False, timeout=120)
    return "".join(printed), reply["content"].get("ename")


def as_shown(text):
    """A carriage return goes back to write over its line."""
    lines = []
    for line in text.split("\n"):
        shown = ""
        for part in line.split("\r"):
            shown = part + shown[len(part) :]
        lines.append(shown.rstrip())
    return "\n".join(lines)


def test_the_bar_leaves_a_line_for_each_epoch_and_the_stop_button_leaves_a_model(tmp_path):
    manager = KernelManager(connection_file=str(tmp_path / "kernel.json"))
    manager.kernel_spec.argv[0] = sys.executable
    settings = {"CUBEPY_DEVICE": "cpu", "PYTHONPATH": str(rigs.ROOT), "IPYTHONDIR": str(tmp_path)}
    manager.start_kernel(env=os.environ | settings)
    client = manager.client()
    try:
        client.start_channels()
        client.wait_for_ready(120)
        text, error = run_cell(client, SET_UP + "history = model.fit(x, y, epochs=2)")
        assert error is None
        assert re.search(r"\repoch 2/2 ━+ 2/2 loss [\d.]+", text)
        assert re.fullmatch(r"(epoch [12]/2  loss [\d.]+  [\d.]+ s\n){2}", as_shown(text))

        presses = [manager.interrupt_kernel]
        endless = "model.fit(x, y, epochs=10**9)"
        _, error = run_cell(client, endless, lambda text: "\n" in text and presses and presses.pop()())
        assert error == "KeyboardInterrupt"
        check = "print(model.predict(x).shape, bool(model.history['loss']))"
        assert run_cell(client, check) == ("(64, 2) True\n", None)
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
