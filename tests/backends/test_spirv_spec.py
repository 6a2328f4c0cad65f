"""Holds the SPIR-V numbers that we use to Khronos's machine-readable grammar."""

import enum
import json

import pytest

from cubepy.backends.spirv import assembler, spec
from tests import rigs

ENUMS = [value for value in vars(spec).values() if isinstance(value, enum.EnumType) and value is not enum.IntEnum]


def load(name):
    path = f"spirv/unified1/{name}.grammar.json"
    return json.loads((rigs.khronos_headers(path) / path).read_text("utf-8"))


@pytest.fixture(scope="module")
def grammar():
    """Each kind of number, and under it each name's entry."""
    core = load("spirv.core")
    entries = {kind["kind"]: kind.get("enumerants", []) for kind in core["operand_kinds"]}
    if "CooperativeMatrixUse" not in entries:
        rigs.lacking("our SPIR-V numbers against a recent grammar", rigs.GET_TOOLS)
    entries |= {"Opcode": core["instructions"], "GLSL": load("extinst.glsl.std.450")["instructions"]}
    return {
        kind: {name: entry for entry in listed for name in names_of(entry, kind)} for kind, listed in entries.items()
    }


def names_of(entry, kind):
    names = [entry.get("opname") or entry["enumerant"], *entry.get("aliases", ())]
    return [name.removeprefix("Op") for name in names] if kind == "Opcode" else names


def number_of(entry):
    return int(str(entry.get("opcode", entry.get("value"))), 0)


@pytest.mark.parametrize("kind", ENUMS, ids=lambda kind: kind.__name__)
def test_each_name_has_its_number(grammar, kind):
    ours = {name: member.value for name, member in kind.__members__.items()}
    assert ours == {name: number_of(grammar[kind.__name__][name]) for name in ours}


def test_the_header_words():
    assert spec.MAGIC == int(load("spirv.core")["magic_number"], 16)
    assert spec.VERSION_1_3.to_bytes(4) == bytes([0, 1, 3, 0])


@pytest.mark.parametrize("capability", spec.Capability, ids=lambda capability: capability.name)
def test_a_capability_from_after_1_3_brings_its_extension(grammar, capability):
    entry = grammar["Capability"][capability.name]
    module = assembler.Assembler()
    module.require(capability)
    code = module.finish()
    if entry.get("version", "1.0") in ("1.0", "1.1", "1.2", "1.3"):
        assert b"SPV_" not in code
    else:
        assert any(extension.encode() + b"\0" in code for extension in entry["extensions"])
