"""Adds the test of `passes.cut_loops` to finished SPIR-V, as the C player does. The bundle format's page defines it."""

from __future__ import annotations

import itertools
import struct
from collections.abc import Iterator

from cubepy.backends.spirv.spec import Decoration, Opcode, StorageClass

Words = tuple[int, ...]

_HEADER_WORDS, _BOUND = 5, 3


def watch_loops(code: bytes, binding: int, is_bound: bool, word: int, token: int) -> bytes | None:
    """Code that stores `token` at `word` of `binding` if a loop was cut. None if it has no loop.

    A new entry point calls the old one, and then makes the test. Variables may share a binding, so it has its own.
    """
    words = struct.unpack_from(f"<{len(code) // 4}I", code)
    header, old = list(words[:_HEADER_WORDS]), list(_instructions(words))
    opcodes = [each[0] for each in old]
    if Opcode.LoopMerge not in opcodes:
        return None
    main, boolean = old[opcodes.index(Opcode.EntryPoint)][2], old[opcodes.index(Opcode.TypeBool)][1]
    uint = next(each[1] for each in old if each[0] == Opcode.TypeInt and each[2:] == (32, 0))
    _, void, _, _, signature = next(each for each in old if each[0] == Opcode.Function and each[2] == main)

    ids = itertools.count(header[_BOUND])
    block, block_pointer, pointer, buffer, zero, one, two, signed = itertools.islice(ids, 8)
    decorations = [
        (Opcode.Decorate, block, Decoration.Block),
        (Opcode.MemberDecorate, block, 0, Decoration.Offset, 4 * (word - 1)),
        (Opcode.MemberDecorate, block, 1, Decoration.Offset, 4 * word),
        (Opcode.Decorate, buffer, Decoration.DescriptorSet, 0),
        (Opcode.Decorate, buffer, Decoration.Binding, binding),
    ]
    declarations = [
        (Opcode.TypeStruct, block, uint, uint),
        (Opcode.TypePointer, block_pointer, StorageClass.StorageBuffer, block),
        (Opcode.TypePointer, pointer, StorageClass.StorageBuffer, uint),
        (Opcode.Variable, block_pointer, buffer, StorageClass.StorageBuffer),
        *((Opcode.Constant, uint, *each) for each in ((zero, 0), (one, 1), (two, 2), (signed, token))),
    ]
    entry, start, head, body, after, report, end = itertools.islice(ids, 7)
    call, source, unknown, wanted, turns, goes_on, more, was_cut, target = itertools.islice(ids, 9)
    function = [
        (Opcode.Function, void, entry, 0, signature),
        (Opcode.Label, start),
        (Opcode.FunctionCall, void, call, main),
        (Opcode.AccessChain, pointer, source, buffer, zero),
        (Opcode.Load, uint, unknown, source),
        (Opcode.IAdd, uint, wanted, unknown, two),
        (Opcode.Branch, head),
        (Opcode.Label, head),
        (Opcode.Phi, uint, turns, zero, start, more, body),
        (Opcode.ULessThan, boolean, goes_on, turns, wanted),
        (Opcode.LoopMerge, after, body, 0),
        (Opcode.BranchConditional, goes_on, body, after),
        (Opcode.Label, body),
        (Opcode.IAdd, uint, more, turns, one),
        (Opcode.Branch, head),
        (Opcode.Label, after),
        (Opcode.INotEqual, boolean, was_cut, turns, wanted),
        (Opcode.SelectionMerge, end, 0),
        (Opcode.BranchConditional, was_cut, report, end),
        (Opcode.Label, report),
        (Opcode.AccessChain, pointer, target, buffer, one),
        (Opcode.Store, target, signed),
        (Opcode.Branch, end),
        (Opcode.Label, end),
        (Opcode.Return,),
        (Opcode.FunctionEnd,),
    ]
    header[_BOUND] = next(ids)

    decorated, declared = opcodes.index(Opcode.Decorate), opcodes.index(Opcode.Function)
    preamble = [_renamed(each, entry) for each in old[:decorated]]
    sections = preamble, decorations, old[decorated:declared], declarations, old[declared:], function
    for opcode, *operands in itertools.chain[Words](*sections):
        header += (len(operands) + 1) << 16 | opcode, *operands
    return struct.pack(f"<{len(header)}I", *header)


def _instructions(words: Words) -> Iterator[Words]:
    """Each is an opcode and its operands."""
    at = _HEADER_WORDS
    while at < len(words) and (length := words[at] >> 16):
        yield words[at] & 0xFFFF, *words[at + 1 : at + length]
        at += length


def _renamed(instruction: Words, entry: int) -> Words:
    """With `entry` wherever it names the entry point."""
    at = 2 if instruction[0] == Opcode.EntryPoint else 1 if instruction[0] == Opcode.ExecutionMode else None
    return instruction if at is None else (*instruction[:at], entry, *instruction[at + 1 :])
