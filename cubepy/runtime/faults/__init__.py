"""Faults that kernels report, and whom each reaches."""
