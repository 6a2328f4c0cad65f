"""The typed, structured IR that stands between Python and every target."""

# ruff: noqa: F401, F403 - what is imported here is the package's interface

from cubepy.dsl.ir.builder import Builder
from cubepy.dsl.ir.nodes import *
from cubepy.dsl.ir.opcodes import Op
from cubepy.dsl.ir.rewriter import Rewriter
