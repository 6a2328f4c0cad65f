"""From a call of a kernel to a dispatch: binding arguments, and copying those that are on the host."""
