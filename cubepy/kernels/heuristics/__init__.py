"""Every choice that depends on the hardware, as a function of the problem and of the device's `Limits`.

| To change | Open |
| --- | --- |
| The tiles and split-K of a matmul or a convolution | `matmul.py` |
| A matmul of very few rows, and when a norm is fused into one | `gemv.py` |
| Attention's kernel, tiles and splits | `attention.py` |
| The groups and splits of reductions, and the chunks of scans and sorts | `reductions.py` |
| The vectors and bands of elementwise kernels | `elementwise.py` |
| How much work counts as filling the GPU | `occupancy.py` |

The numbers were measured on an H100 and an H200. Those that stand for a GPU's size follow `limits.hardware`.
"""
