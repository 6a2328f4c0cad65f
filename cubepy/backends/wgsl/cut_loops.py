"""Adds the test of `passes.cut_loops` to finished WGSL, as the players do. The bundle format's page defines it."""

from __future__ import annotations

_TEST = """
fn cubepy_watch_loops() {{
    let wanted = atomicLoad(&{buffer}[{zero}]) + 2u;
    var turns = 0u;
    while (turns < wanted) {{ turns += 1u; }}
    if (turns != wanted) {{ atomicStore(&{buffer}[{word}], {token}u); }}
}}
"""


def watch_loops(code: bytes, binding: int, is_bound: bool, word: int, token: int) -> bytes | None:
    """Code that stores `token` at `word` of `binding` if a loop was cut. None if it has no loop."""
    text, storage = code.decode(), f"@binding({binding}) var<storage, read_write> "
    if " loop {" not in text and " while (" not in text:
        return None
    # The entry point comes last, so the last brace is its end.
    text = text[: text.rindex("}")].replace(" return;", " cubepy_watch_loops(); return;") + "cubepy_watch_loops(); }\n"
    if not is_bound:
        text = text.replace(f"@binding({binding}) var<uniform>", f"@binding({binding + 1}) var<uniform>")
        text += f"@group(0) {storage}cubepy_faults: array<atomic<u32>>;\n"
    buffer = text.partition(storage)[2].partition(":")[0]
    return (text + _TEST.format(buffer=buffer, zero=word - 1, word=word, token=token)).encode()
