"""`cb.wgpu_array`: a buffer of the user's own wgpu-py device, which kernels read and write in place."""

from __future__ import annotations

import math
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

from cubepy.dsl.annotations import Array, DType
from cubepy.dsl.intrinsics import index
from cubepy.errors import DeviceError, LaunchError, ShapeError
from cubepy.runtime.arrays import DeviceArray, require_indexable
from cubepy.runtime.device import Device, device_of, queue_of
from cubepy.runtime.launch.kernel import kernel
from cubepy.runtime.queue import Queue
from cubepy.tensors.ops.creation import as_shape, supported_dtype, tensor, zeros
from cubepy.tensors.tensor import Tensor


# A kernel, since a transfer would need usage flags that the buffer may not have.
@kernel(checked=False)
def _copy(out: Array[Any], values: Array[Any]) -> None:
    out.flat[index()] = values.flat[index()]


class WgpuArray(DeviceArray):
    """A kernel's array argument. Unlike a tensor it is mutable, and a launch on it is submitted at once."""

    __slots__ = ("_buffer", "_stream", "dtype", "shape")

    _stream: Queue
    dtype: DType
    shape: tuple[int, ...]

    def __init__(self, buffer: Any, dtype: DType, shape: int | Sequence[int] | None, device: Device | None) -> None:
        queue = self._stream = queue_of(device)
        adopt = getattr(queue.driver, "adopt", None)
        if adopt is None:
            raise DeviceError(f"a wgpu buffer needs cb.device(its_wgpu_device), not {queue.label}")
        self._buffer = SimpleNamespace(allocation=adopt(buffer), size=buffer.size, taint=None)
        self.dtype = supported_dtype(queue, dtype)
        self.shape = as_shape(buffer.size // self.dtype.size if shape is None else shape)
        require_indexable(self.shape)
        if self._bytes > buffer.size:
            raise ShapeError(
                f"shape {self.shape} of {self.dtype} takes {self._bytes:,} bytes, and the buffer has {buffer.size:,}"
            )

    @property
    def device(self) -> Device:
        return device_of(self._stream)

    @property
    def _bytes(self) -> int:
        return int(math.prod(self.shape) * self.dtype.size)

    def read(self) -> Tensor:
        """A tensor with the present contents, copied on the GPU."""
        result = zeros(self.shape, self.dtype, device=self.device)
        _copy.forall(result.size)(result, self)
        return result

    def write(self, values: Any) -> None:
        """Replace the contents with a tensor's, copied on the GPU, or with other data of this shape."""
        if not isinstance(values, Tensor):
            values = tensor(values, self.dtype, device=self.device)
        if values.shape != self.shape:
            raise ShapeError(f"values of shape {values.shape} do not fit an array of shape {self.shape}")
        self._buffer.taint = None  # nothing of the old contents is left
        _copy.forall(values.size)(self, values.detach().astype(self.dtype))

    def __repr__(self) -> str:
        return f"<cubepy wgpu array of {self.dtype}, shape {self.shape}>"

    def _buffer_to_read(self) -> Any:
        if self._buffer.allocation.buffer.map_state != "unmapped":
            raise LaunchError("a kernel cannot use a wgpu buffer that is mapped. Call its .unmap() first.")
        return self._buffer

    def _buffer_to_write(self, kernel: str, arguments: Sequence[Any], written: Sequence[Any]) -> Any:
        own = self._buffer.allocation.buffer
        if sum(isinstance(other, WgpuArray) and other._buffer.allocation.buffer is own for other in arguments) > 1:
            raise LaunchError(
                f"kernel `{kernel}` writes a wgpu buffer that it is given twice. Pass its .read() for one."
            )
        return self._buffer_to_read()

    def _require_whole_vectors(self, kernel: str, size: int) -> None:
        if self._bytes % size:
            raise LaunchError(
                f"kernel `{kernel}` uses vectors of {size} bytes, and the last would pass the end of a wgpu array "
                f"of {self._bytes:,} bytes. Pad the array to a multiple of {size}."
            )


def wgpu_array(
    buffer: Any, dtype: DType, shape: int | Sequence[int] | None = None, *, device: Device | None = None
) -> WgpuArray:
    """The start of a `wgpu.GPUBuffer` as an array. The device must be `cb.device(the buffer's GPUDevice)`."""
    return WgpuArray(buffer, dtype, shape, device)
