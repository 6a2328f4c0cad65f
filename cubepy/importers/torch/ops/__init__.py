"""ATen's ops as functions of tensors. PyTorch's own decompositions turn the rest into these."""

from cubepy.importers.torch.ops import (  # noqa: F401
    attention,
    control,
    convolution,
    creation,
    elementwise,
    indexing,
    layers,
    reductions,
    shapes,
    sizes,
    special,
)
from cubepy.importers.torch.registry import OPS as OPS
