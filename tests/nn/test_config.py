from __future__ import annotations

import dataclasses
from typing import Literal

import pytest

import cubepy as cb
from cubepy import nn


class Head(nn.Config):
    classes: int = 10


class Net(nn.Config):
    name: str = "réseau"
    width: int
    dropout: float = 0.0
    kernel: int | tuple[int, int] = 3
    activation: Literal["relu", "gelu"] = "relu"
    head: Head | None = Head()
    rates: dict[str, list[float]] = dataclasses.field(default_factory=dict)

    def validate(self):
        if self.width % 2:
            raise ValueError("width must be even")

    def build(self):
        return nn.Linear(self.width, self.head.classes)


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_a_file_loads_as_an_editor_saves_it(tmp_path, encoding, newline):
    config = Net(width=4.0, dropout=1, kernel=(1, 2), head=Head(classes=3), rates={"a": [0.5]})
    config.save(path := tmp_path / "net.json")
    path.write_text(path.read_text("utf-8"), encoding, newline=newline)
    assert repr(Net.load(path)) == repr(config)
    assert (type(config.width), type(config.dropout)) == (int, float)


def test_init_builds_on_the_device_that_is_named(vulkan):
    layer = Net(width=4).init("cpu")
    assert (layer.weight.shape, layer.weight.device.kind) == ((10, 4), "cpu")
    assert Net(width=4).init().weight.device is vulkan


def test_a_change_is_checked_too():
    with pytest.raises(dataclasses.FrozenInstanceError):
        Net(width=4).width = 3
    with pytest.raises(cb.CubeError, match="width must be even"):
        dataclasses.replace(Net(width=4), width=3)


BAD_FILES = {
    '{"widht": 4}': "Net has no key 'widht'. Did you mean 'width'\\?$",
    '{"width": 4, "head": {"clases": 2}}': "in Net.head: Head has no key 'clases'",
    '{"dropout": "0.1"}': "needs a value for 'width'\nNet.dropout must be float, not '0.1'",
    '{"width": true}': "Net.width must be int, not True",
    '{"width": 4.5}': "Net.width must be int, not 4.5",
    '{"width": null}': "Net.width must be int, not None",
    '{"width": 4, "dropout": NaN}': "must be a finite number",
    '{"width": 4, "kernel": [1, 2, 3]}': r"Net.kernel must be int \| tuple\[int, int\]",
    '{"width": 4, "activation": "Relu"}': r"must be Literal\['relu', 'gelu'\], not 'Relu'",
    '{"width": 4, "rates": {"a": [1, "b"]}}': r"Net.rates.a\[1\] must be float",
    '{"width": 4, "width": 6}': "'width' is given twice",
    '{"width": 4,\n oops}': "is not JSON.* line 2",
    '{"width": 4,\r\n}': "no comma after the last item",
    '{\n  // wide\n  "width": 4}': "line 2, column 3, in '// wide': JSON has no comments",
    " \n": "is empty",
    "[4]": "a config is a JSON object",
}


@pytest.mark.parametrize("text", BAD_FILES)
def test_a_mistake_is_named(tmp_path, text):
    (path := tmp_path / "net.json").write_text(text)
    with pytest.raises(cb.CubeError, match=f"net.json.*{BAD_FILES[text]}"):
        Net.load(path)
