"""The stand-in, and so the driver, names only what PyObjC's Metal bindings have, with their types and values."""

import ast
import collections
import re
from pathlib import Path
from unittest import mock

import pytest

from cubepy.backends import metal
from tests import rigs
from tests.metal_rig import bridge, framework

# Plain methods of classes, for which PyObjC needs no metadata: it asks the Objective-C runtime.
FROM_THE_RUNTIME = {"setLanguageVersion_", "localizedDescription", "code"}

SELECTORS = {
    name: method.encodings
    for cls in vars(framework).values()
    if isinstance(cls, type) and issubclass(cls, bridge.Object)
    for name, method in vars(cls).items()
    if hasattr(method, "encodings")
}


@pytest.fixture(scope="module")
def metadata():
    """What the wheel's `_metadata.py` defines, and each signature that it registers, by selector."""
    path = rigs.ROOT / ".drivers/pyobjc/Metal/_metadata.py"
    if not path.exists():
        rigs.lacking("the metal driver's calls against PyObjC's metadata", "run .ci/run, which downloads it")
    objc, names = mock.MagicMock(arch="arm64"), {}
    objc.createStructType = lambda name, encoding, fields, *_: (encoding, fields)
    with mock.patch.dict("sys.modules", objc=objc):
        exec(path.read_text("utf-8"), names)
    signatures = collections.defaultdict(list)
    for call in objc.registerMetaDataForSelector.call_args_list:
        _, selector, signature = call.args
        signatures[selector.decode().replace(":", "_")].append(signature)
    return names, signatures


def agrees(encodings, signature):
    """The metadata leaves out what the runtime knows."""
    arguments = signature.get("arguments", {})
    theirs = [signature.get("retval", {}), *(arguments.get(k + 2, {}) for k in range(len(encodings) - 1))]
    return all(
        "type" not in entry or ours == (entry.get("type_modifier", b"") + entry["type"]).decode()
        for ours, entry in zip(encodings, theirs, strict=True)
    )


def test_selectors_exist_with_these_types(metadata):
    _, signatures = metadata
    for name, encodings in SELECTORS.items():
        assert len(encodings) == name.count("_") + 1, name
        if name in FROM_THE_RUNTIME:
            continue
        assert any(agrees(encodings, signature) for signature in signatures[name]), (name, signatures[name])
    assert not any(agrees(("v", "@", "Q", "q"), each) for each in signatures["setBuffer_offset_atIndex_"])


def test_enums_have_these_values(metadata):
    theirs = dict(entry.split("@") for entry in metadata[0]["enums"].strip("$").split("$"))
    assert {name: int(theirs[name]) for name in framework.ENUMS} == framework.ENUMS


def test_functions_and_structs_exist(metadata):
    names, signatures = metadata
    assert names["functions"]["MTLCopyAllDevices"][0] == b"@"
    assert names["misc"]["MTLSize"] == (b"{MTLSize=QQQ}", list(framework.MTLSize._fields))
    # These are what give `contents()` its `as_buffer`, and `setBytes` its length.
    assert signatures["contents"][0]["retval"]["c_array_of_variable_length"]
    assert signatures["setBytes_length_atIndex_"][0]["arguments"][2]["c_array_length_in_arg"] == 3


def test_the_driver_names_nothing_else_even_on_paths_that_no_test_takes():
    trees = [ast.parse(path.read_text("utf-8")) for path in Path(metal.__file__).parent.glob("*.py")]
    attributes = {node.attr for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
    objective_c = {name for name in attributes if re.match(r"MTL|[a-z]+[A-Z]", name)}
    known = set(SELECTORS) | set(framework.ENUMS) | {"MTLCompileOptions", "MTLCopyAllDevices"}
    assert len(objective_c) > 30 and objective_c <= known
