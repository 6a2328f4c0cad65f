"""The kernel library, written in the kernel language."""
