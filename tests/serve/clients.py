"""Ways to talk to a server that a test has started."""

import contextlib
import http.client
import json
import re
import time

import numpy as np

from tests import rigs
from tests.nn.serving.stand_ins import PATIENCE


def as_input(name, array, binary=True):
    import tritonclient.http as triton
    from tritonclient.utils import np_to_triton_dtype

    made = triton.InferInput(name, list(array.shape), np_to_triton_dtype(array.dtype))
    return made.set_data_from_numpy(array, binary_data=binary)


def exchange(address, path, body=None, headers=None):
    """The status, the JSON or text, and the headers. With a body it is a POST."""
    with contextlib.closing(http.client.HTTPConnection(address, timeout=PATIENCE)) as connection:
        sent = json.dumps(body) if isinstance(body, dict | list) else body
        connection.request("GET" if body is None else "POST", path, sent, headers or {})
        response = connection.getresponse()
        text = response.read().decode()
    is_json = response.headers["Content-Type"] == "application/json"
    return response.status, json.loads(text) if is_json else text, response.headers


def run_from_the_docs(language, marker, names, port=8000):
    """The blocks that hold `marker`. Those in `python3` need a server, so `test_docs.py` passes over them."""
    page = (rigs.ROOT / "docs/deployment/serving.md").read_text(encoding="utf-8")
    blocks = [code for code in re.findall(f"```{language}\n(.*?)```", page, re.DOTALL) if marker in code]
    assert blocks
    for code in blocks:
        exec(code.replace(":8000", f":{port}"), names)


def documented_model():
    """The page's names, with its `model.cube` in the current folder, and inputs that differ."""
    with rigs.open_device("cpu"):
        run_from_the_docs("python", "", names := {})
        names["x"] = np.random.default_rng(0).standard_normal((40, 3), np.float32)
    weight, bias = (item.numpy() for item in names["net"].parameters())
    return names | {"wanted": np.tanh(names["x"] @ weight.T + bias)}


def until(condition, seconds=PATIENCE):
    give_up = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < give_up, "it never happened"
        time.sleep(0.01)
