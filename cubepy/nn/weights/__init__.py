"""Weights that are not one plain tensor: packed into a few bits, or split to fit the bindings of a device."""
