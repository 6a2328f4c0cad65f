"""From a graph of pending values to fused kernels: lowering, fusion, ordering and execution."""
