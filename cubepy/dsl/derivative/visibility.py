"""Passes through a variable each value that is used outside its block, as a backward pass uses those of a branch."""

from __future__ import annotations

from dataclasses import replace

from cubepy.dsl.ir import Block, Constant, If, Instruction, Op, Value, Variable, blocks_of


def restore_visibility(body: Block) -> None:
    """Edits the block in place."""
    variables: dict[Value, Variable] = {}
    _add_reads(body, set(), variables)
    _add_writes(body, variables)


def _add_reads(block: Block, visible: set[Value], variables: dict[Value, Variable]) -> None:
    result: Block = []

    def seen(value: Value) -> Value:
        if isinstance(value, Constant) or value in visible:
            return value
        if value.op in (Op.PARAMETER, Op.POSITION):
            read = replace(value)
        else:
            variable = variables.setdefault(value, Variable(value.name or "saved", value.type))
            read = Instruction(Op.GET, value.type, (), None, variable, value.location)
        result.append(read)
        return read

    for statement in block:
        if isinstance(statement, Instruction):
            statement.args = tuple(map(seen, statement.args))
            visible.add(statement)
        elif isinstance(statement, If):
            statement.condition = seen(statement.condition)
        for inner in blocks_of(statement):
            _add_reads(inner, visible, variables)
        result.append(statement)
    visible.difference_update(block)
    block[:] = result


def _add_writes(block: Block, variables: dict[Value, Variable]) -> None:
    result: Block = []
    for statement in block:
        result.append(statement)
        if isinstance(statement, Instruction) and statement in variables:
            result.append(Instruction(Op.SET, None, (statement,), None, variables[statement], statement.location))
        for inner in blocks_of(statement):
            _add_writes(inner, variables)
    block[:] = result
