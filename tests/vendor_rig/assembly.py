"""Reads each driver's machine code: its loops, multiply-adds, stores and uses of scratch memory."""

import re
from collections.abc import Callable
from typing import NamedTuple


class Instruction(NamedTuple):
    text: str
    address: object  # what a jump to it says
    target: object = None  # the address to which it may jump
    slots: int = 1  # more if it is repeated


def _labelled(lines, label, jump):
    """Where a label is a line of its own. It becomes an instruction that takes no slot."""
    for line in lines:
        if found := re.match(label, line):
            yield Instruction("", found[1], slots=0)
        else:
            found = re.search(jump, line)
            yield Instruction(line, None, found and found[1])


def _parse_amd(text):
    return _labelled(re.findall(r"^BB\d+:|^\t[a-z].*", text, re.M), r"(BB\d+):", r"branch\w* (BB\d+)")


def _parse_intel(text):
    lines = re.sub(r"\n +", " ", text).split("\n")  # a message's description has a line of its own
    return _labelled([x for x in lines if re.match(r"LABEL|.*\{ align", x)], r"(LABEL\d+):", r"while.*JIP: +(LABEL\d+)")


def _parse_adreno(text):
    lines = [line for line in text.split("\n")[1:] if re.match(r"[a-z(]", line)]
    for each in _labelled(lines, r"(l\d+):", r"#(l\d+)"):
        yield each._replace(slots=each.slots + sum(map(int, re.findall(r"\((?:rpt|nop)(\d)\)", each.text))))


def _parse_apple(text):
    main = re.split(r"^ +0: ", text, flags=re.M)[1]  # the preamble comes second
    for address, line in re.findall(r"^ *([0-9a-f]+): [0-9a-f]+ +(.*)", "0: " + main, re.M):
        found = re.match(r"jmp_\w+ +(-?\d+)", line)
        yield Instruction(line, int(address, 16), found and int(address, 16) + int(found[1]))


def _parse_mali(text):
    for address, line in enumerate(re.findall(r"^ +([A-Z].*)", text, re.M)):
        found = re.match(r"BRANCHZ.*offset:(-?\d+)", line)
        yield Instruction(line, address, found and address + 1 + int(found[1]))


def _amd_multiply_adds(each, plane_size):
    if "v_wmma" in each.text:
        return 16 * 16 * 16 / plane_size
    pairs = re.findall(r"v_pk_fmac?_f16|v_(?:dual_)?dot2\w*_f16", each.text)
    return 2 * len(pairs) + len(re.findall(r"v_(?:dual_)?fma(?:c|ak|mk|_mix\w*)?_f(?:16|32)", each.text))


def _intel_multiply_adds(each, plane_size):
    if found := re.search(r"dpas\.(\d+)x(\d+)\((\d+)\)", each.text):  # two f16 in each of depth x rows x columns
        return 2 * int(found[1]) * int(found[2]) * int(found[3]) / plane_size
    found = re.search(r"\bmad\S*\((\d+)\) +\S+>H?F ", each.text)
    return int(found[1]) / plane_size if found else 0


def _adreno_multiply_adds(each, plane_size):
    return ("mad.f" in each.text) * (1 + sum(map(int, re.findall(r"\(rpt(\d)\)", each.text))))


def _apple_multiply_adds(each, plane_size):
    return 8 * 8 * 8 / plane_size if "matrix" in each.text else int(bool(re.match(r"[fh]fma", each.text)))


def _mali_multiply_adds(each, plane_size):
    is_sum = each.text.startswith("FMA.") and "0x0.neg" not in each.text  # which is how it writes a product
    return is_sum * (2 if "v2f16" in each.text else 1)


class Dialect(NamedTuple):
    listing: str
    parse: Callable
    multiply_adds: Callable  # of one instruction, for each unit
    matrix: str | None
    scratch: str
    store: str  # to a buffer, atomics included. Its group, if it has one, tells buffers apart.
    registers: str  # the names of the driver's own statistics
    spills: str
    stores_listing: str | None = None  # if the machine code does not tell buffers from shared memory


DIALECTS = {
    "radeon": Dialect(
        "Assembly", _parse_amd, _amd_multiply_adds, "v_wmma", r"scratch_(?:load|store)",
        r"\b(?:buffer|global)_(?:store|atomic)", "VGPRs", "Spilled VGPRs",
    ),
    "intel": Dialect(
        "GEN Assembly", _parse_intel, _intel_multiply_adds, "dpas", r"bti 253|Surface = 253|, ss \)",
        r"(?:ugm MsgDesc: \( (?:store|atomic).* BTI |hdc\d MsgDesc: .*(?:write|atomic).*(?:Surface = |bti ))"
        r"(?!25[34])(\d+)",
        "Max live registers", "Spills",
    ),
    "freedreno": Dialect(
        "IR3 Assembly", _parse_adreno, _adreno_multiply_adds, None, r"\b(?:stp|ldp)\.",
        r"\b(?:stib|atomic)\.b\..*, (\S+)$", "Registers used", "STP Count",
    ),
    "asahi": Dialect(
        "printed", _parse_apple, _apple_multiply_adds, "matrix", r"stack_(?:load|store)",
        r": [0-9a-f]+ +(?:store|atomic) ", "GPRs", "Spills",
    ),
    "panfrost": Dialect(
        "Assembly", _parse_mali, _mali_multiply_adds, None, "thread_local_pointer",
        r"@(?:store_(?:global|ssbo)|(?:global|ssbo)_atomic)", "Registers used", "Spills", "NIR shader",
    ),
}  # fmt: skip


def _loops(code):
    """Each backward jump makes one, as a range of positions."""
    positions = {each.address: k for k, each in enumerate(code) if each.address is not None}
    return [range(positions[each.target], k + 1) for k, each in enumerate(code) if positions.get(each.target, k) < k]


def summarise(executable, driver):
    """The main loop is the smallest of those with the most multiply-adds. Both sides of its branches are counted."""
    dialect = DIALECTS[driver]
    code = list(dialect.parse(executable.listings[dialect.listing]))
    assert code, f"no instruction was found in {driver}'s listing"
    loops = _loops(code)
    work = [dialect.multiply_adds(each, executable.plane_size) for each in code]
    main = max(loops, key=lambda loop: (sum(work[k] for k in loop), -len(loop)), default=())
    multiply_adds = sum(work[k] for k in main)
    stores = re.findall(dialect.store, executable.listings[dialect.stores_listing or dialect.listing], re.M)
    return {
        "plane_size": executable.plane_size,
        "registers": executable.statistics[dialect.registers],
        "spills": executable.statistics[dialect.spills],
        "loop_scratch": sum(bool(re.search(dialect.scratch, code[k].text)) for k in set().union(*loops)),
        "instructions": sum(each.slots for each in code),
        "multiply_adds": round(multiply_adds),
        "per_multiply_add": round(sum(code[k].slots for k in main) / multiply_adds, 2) if multiply_adds else None,
        "matrix": sum(dialect.matrix in each.text for each in code) if dialect.matrix else 0,
        "stores": len(stores),
        "most_buffers_stored": len(set(stores) if re.compile(dialect.store).groups else stores),
    }
