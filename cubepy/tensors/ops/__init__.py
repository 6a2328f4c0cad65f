"""The families of tensor ops. Each declares its primitives, or is composed of others."""
