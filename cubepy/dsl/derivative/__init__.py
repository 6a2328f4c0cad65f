"""Differentiates a trace in forward mode, and a kernel in reverse mode.

A trace's derivative is a trace too, so it fuses and can be differentiated again. For a kernel, `jumps` removes the
jumps, `gradient_path` finds what has a gradient, `recomputation` what that needs, and `adjoints` writes the result.
`gathers` makes of that a kernel with no atomics, for an array that is read as a stencil.
"""

from cubepy.dsl.derivative.adjoints import Backward, differentiate
from cubepy.dsl.derivative.gathers import Gather, gather
from cubepy.dsl.derivative.tangents import vjp

__all__ = ["Backward", "Gather", "differentiate", "gather", "vjp"]
