"""`cb.jit` and `cb.autotune`: tracing a function, guarding what it read, and replaying its plan."""
