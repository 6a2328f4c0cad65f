"""Differentiates a trace. The derivative is a trace too, so it can be differentiated again."""

from cubepy.dsl.derivative.tangents import vjp

__all__ = ["vjp"]
