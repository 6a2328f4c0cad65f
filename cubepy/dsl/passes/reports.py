"""Carries messages to the host through the device's report buffer, an array of u32.

The buffer holds a record for each launch's first fault, and a log of prints. A unit keeps its own first fault in
variables and hands it in as it ends, so a check that passes costs no memory traffic.

A launch's token has its record's number above the sender's. Records count from `BASE`, so that recorded commands can
use others in each replay. A bundle's kernels all have record 0, which does not move.
"""

from __future__ import annotations

from dataclasses import replace

from cubepy.dsl.ir import (
    Break,
    Instruction,
    Label,
    Loop,
    Memory,
    Module,
    Op,
    Return,
    Rewriter,
    Scope,
    Space,
    Statement,
    Value,
    Variable,
    instructions,
    walk,
)
from cubepy.dsl.ir.nodes import REPORT_ARGUMENT, TOKEN_PARAMETER, Site
from cubepy.dsl.ir.opcodes import FRAGMENT_OPS, PLANE_OPS
from cubepy.dsl.passes.cut_loops import cut_loops_site, loops_were_cut
from cubepy.dsl.types import I32, U32, U64, widened

SENDER_BITS, RECORDS = 20, 1 << 11  # so a token's highest bit is clear
RECORD_WORDS = 16  # the launch's token, the site, then the values
BASE = 0
CURSOR = 15  # how many words have been claimed in the log
LOG = RECORDS * RECORD_WORDS  # entries of the token with its record from 0, the unit, the site, then the values
LOG_WORDS = 1 << 18


def lower_reports(module: Module, has_loop_faults: bool = False) -> Module:
    ops = {i.op for i in instructions(module.body)}
    watches_loops = has_loop_faults and any(isinstance(statement, Loop) for statement in walk(module.body))
    if Op.REPORT not in ops and not watches_loops:
        return module
    can_stop = not ops & (PLANE_OPS | FRAGMENT_OPS | {Op.BARRIER})
    return _Reports(module, can_stop, watches_loops).run()


class _Reports(Rewriter):
    def __init__(self, module: Module, can_stop: bool, watches_loops: bool) -> None:
        super().__init__(module)
        self.watches_loops = watches_loops
        self.can_stop = can_stop  # a unit that others wait for must go on after a failed assert
        self.buffer = Memory("report", Space.BUFFER, U32, argument=REPORT_ARGUMENT)
        self.sites: dict[Site, int] = {}
        self.fault: list[Variable] = []  # the site plus one, then the words of its values
        self.end = Label()

    def run(self) -> Module:
        build = self.build
        body = self.nested(self.module.body)
        build.location = None
        if self.watches_loops:
            self.reserve_fault(0)
        for variable in self.fault:
            build.set(variable, 0)
        build.block.append(Scope(self.end, body))
        if self.watches_loops:
            number = self.sites.setdefault(cut_loops_site(self.module.name), len(self.sites))
            with build.when(loops_were_cut(build, self.token())):
                build.set(self.fault[0], number + 1)  # over any other fault, which it may have caused
        if self.fault:
            site, *words = map(build.get, self.fault)
            with build.when(build.apply(Op.NE, site, 0)):
                record = build.apply(Op.SHR, self.moved_token(), SENDER_BITS)
                start = build.mul(build.convert(record, I32), RECORD_WORDS)
                earlier = build.atomic("compare_exchange", self.buffer, start, 0, self.token())
                with build.when(build.apply(Op.EQ, earlier, 0)):
                    self.write(build.add(start, 1), [build.sub(site, 1), *words])
        return replace(self.module, body=build.block, sites=list(self.sites))

    def control(self, statement: Statement) -> None:
        super().control(Break(self.end) if isinstance(statement, Return) else statement)

    def instruction(self, old: Instruction, args: list[Value]) -> Value | None:
        if old.op is not Op.REPORT:
            return super().instruction(old, args)
        site = self.sites.setdefault(old.detail, len(self.sites))
        words = [word for value in args for word in self.words(value)]
        if old.detail.kind == "print":
            self.log(site, words)
        else:
            self.keep_first_fault(site, words)
        if old.detail.kind == "assert" and self.can_stop:
            self.build.block.append(Scope(Label(), [Break(self.end)]))
        return None

    def words(self, value: Value) -> list[Value]:
        build = self.build
        if value.type.size < 8:
            return [build.bitcast(build.convert(value, widened(value.type)), U32)]
        bits = build.bitcast(value, U64)
        return [build.convert(bits, U32), build.convert(build.apply(Op.SHR, bits, 32), U32)]

    def reserve_fault(self, words: int) -> None:
        while len(self.fault) <= words:
            self.fault.append(Variable("fault_value" if self.fault else "fault_site", U32))

    def keep_first_fault(self, site: int, words: list[Value]) -> None:
        build = self.build
        self.reserve_fault(len(words))
        with build.when(build.apply(Op.EQ, build.get(self.fault[0]), 0)):
            for variable, word in zip(self.fault, [build.constant(U32, site + 1), *words], strict=False):
                build.set(variable, word)

    def log(self, site: int, words: list[Value]) -> None:
        build = self.build
        unit = build.convert(build.emit(Op.POSITION, I32, detail="ABSOLUTE_POS"), U32)
        record = [self.moved_token(), unit, build.constant(U32, site), *words]
        # Once the log is full nobody claims more, so the cursor cannot wrap.
        with build.when(build.apply(Op.LE, build.atomic("load", self.buffer, self.at(CURSOR)), LOG_WORDS)):
            start = build.convert(build.atomic("add", self.buffer, self.at(CURSOR), len(record)), I32)
            with build.when(build.apply(Op.LE, start, LOG_WORDS - len(record))):
                self.write(build.add(start, LOG), record)
            straddles = [build.apply(Op.GT, start, LOG_WORDS - len(record)), build.apply(Op.LT, start, LOG_WORDS)]
            with build.when(build.all_of(straddles)):
                self.write(build.add(start, LOG), [build.constant(U32, 0)])  # ends the log

    def token(self) -> Value:
        token = self.build.emit(Op.PARAMETER, U32, detail=TOKEN_PARAMETER)
        assert isinstance(token, Instruction)
        token.name = "report_token"
        return token

    def moved_token(self) -> Value:
        build, token = self.build, self.token()
        base = build.apply(Op.SHL, build.atomic("load", self.buffer, self.at(BASE)), SENDER_BITS)
        return build.select(build.apply(Op.LT, token, 1 << SENDER_BITS), token, build.add(token, base))

    def at(self, word: int) -> Value:
        return self.build.constant(I32, word)

    def write(self, start: Value, words: list[Value]) -> None:
        for offset, word in enumerate(words):
            self.build.store(self.buffer, self.build.add(start, offset), word)
