"""The typed, structured IR that stands between Python and every target."""

# ruff: noqa: F401 - what is imported here is the package's interface

from cubepy.dsl.ir.builder import Builder
from cubepy.dsl.ir.nodes import (
    Block,
    Break,
    Constant,
    Continue,
    If,
    Instruction,
    Jump,
    Label,
    Loop,
    Memory,
    Module,
    Return,
    Scope,
    Space,
    Statement,
    Value,
    Variable,
    blocks_of,
    instructions,
    walk,
)
from cubepy.dsl.ir.opcodes import Op
from cubepy.dsl.ir.rewriter import Rewriter
