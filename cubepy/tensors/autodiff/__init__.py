"""Reverse-mode gradients, and what is built on them: `cb.grad`, custom ops and checkpoints."""
