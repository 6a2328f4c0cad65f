"""Mesa's real drivers for AMD, Intel, Adreno, Apple and Mali GPUs, on a machine that has none of them.

A stand-in for the kernel's half of each driver lets cubepy open it as a device. Kernels are compiled for that GPU,
and nothing executes. `python -m tests.vendor_rig` prints what the compilers made of them.
"""
