"""Windows that slide over the spatial axes of images, and the search for each one's greatest element.

A *place* is one position of the window, the places form a *grid*, and a *tap* is one element of the window.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from cubepy.dsl.annotations import Array, Const, i32, u32
from cubepy.dsl.function import func
from cubepy.dsl.intrinsics import index, local
from cubepy.dsl.types import I32, widened
from cubepy.kernels.layout import Layout, Shape, Strided, View, channels_last, read_lanes, store_lanes, unravel
from cubepy.runtime.arrays import Dense
from cubepy.runtime.launch.kernel import kernel
from cubepy.runtime.sizes.symbols import highest


class Window(NamedTuple):
    """Along each axis, a tap lies at `place * stride + tap * dilation - padding`."""

    size: Shape
    stride: Shape
    padding: Shape  # before the image; the grid's shape says how much follows it
    dilation: Shape


@func
def ravel(coordinates: Any, shape: Any) -> tuple[int, bool]:
    """The row-major position, and whether it is within the shape."""
    flat, is_inside = i32(0), True
    for coordinate, size in zip(coordinates, shape, strict=True):
        flat = flat * size + coordinate
        is_inside &= u32(coordinate) < u32(size)
    return flat, is_inside


@func
def adaptive_tap(place: int, tap: int, size: int, places: int) -> int:
    """Adaptive windows share out the axis, rounding outward. One that is short repeats its last element."""
    whole, rest = divmod(size, places)  # since `place * size` could overflow
    last = (place + 1) * whole + ((place + 1) * rest + places - 1) // places - 1
    return min(place * whole + place * rest // places + tap, last)


class Images(NamedTuple):
    """Of shape `(count, channels, *size)`. A unit takes `lanes` neighbouring channels at one place."""

    elements: Strided
    channels: i32
    size: tuple[i32, ...]
    is_channels_last: Const[bool]  # whether the result is
    lanes: Const[int]

    @func
    def own(self, grid: Any) -> Any:
        """This unit's image, first channel and place."""
        if self.is_channels_last:
            found = unravel(index() * self.lanes, (0, *grid, self.channels))
            return found[0], found[-1], found[1:-1]
        found = unravel(index(), (0, self.channels, *grid))
        return found[0], found[1], found[2:]

    @func
    def at(self, image: int, channel: int, coordinates: Any, dtype: Any) -> Any:
        address = self.elements.position(image, channel, *coordinates)
        return read_lanes(self.elements.data, self.lanes, address // self.lanes, dtype)


def result_order(images: Layout) -> Shape:
    """The images' own."""
    rank = len(images.shape)
    return channels_last(rank) if images.strides[1] == 1 and highest(images.shape[1]) > 1 else tuple(range(rank))


def _images(view: View, like: View) -> Images:
    """For a result that is ordered as `like` is."""
    shape, strides, offset = view.layout
    is_channels_last = result_order(like.layout)[1] != 1
    lanes = view.layout.longest_run(1) if is_channels_last else 1
    return Images(Strided(view.array, offset, strides), shape[1], shape[2:], is_channels_last, lanes)


@kernel(checked=False)
def max_pool(
    out: Array[Any],
    images: Images,
    grid: tuple[i32, ...],
    window: Const[Any],
    adaptive_size: tuple[i32, ...],
    gives_positions: Const[bool],
    dtype: Const[Any],
) -> None:
    """With no `window`, the windows are adaptive. Their size follows the image's, and so is no constant."""
    image, channel, place = images.own(grid)
    size = adaptive_size if window is None else window.size
    best, greatest, is_first = local(i32, images.lanes), local(dtype, images.lanes), True
    for number in range(math.prod(size)):
        tap = unravel(number, size)
        coordinates = tuple(
            adaptive_tap(place[k], tap[k], images.size[k], grid[k])
            if window is None
            else place[k] * window.stride[k] + tap[k] * window.dilation[k] - window.padding[k]
            for k in range(len(grid))
        )
        position, is_inside = ravel(coordinates, images.size)
        if is_inside:
            for lane, value in enumerate(images.at(image, channel, coordinates, dtype)):
                if is_first | ((greatest[lane] == greatest[lane]) & ((value > greatest[lane]) | (value != value))):
                    best[lane], greatest[lane] = position, value
            is_first = False
    found = best if gives_positions else greatest
    store_lanes(out, index(), tuple(out.dtype(found[lane]) for lane in range(images.lanes)))


def launch_max_pool(view: View, window: Window, grid: Shape, is_adaptive: bool, gives_positions: bool) -> Dense:
    """Each window's first greatest element, or first NaN; or its flat position in the image."""
    images, dtype = _images(view, like=view), view.data.dtype
    size = math.prod((*view.layout.shape[:2], *grid))
    out = Dense.empty(view.data.stream, I32 if gives_positions else dtype, (size,))
    taps = (None, window.size) if is_adaptive else (window, ())
    max_pool.forall(size // images.lanes)(out, images, grid, *taps, gives_positions, widened(dtype))
    return out


@kernel(checked=False)
def max_pool_gradient(
    out: Array[Any], values: Images, positions: Images, size: tuple[i32, ...], window: Const[Window], dtype: Const[Any]
) -> None:
    """Each element looks through the windows that can hold it, so that units never race."""
    image, channel, element = values.own(size)
    axes, totals, own = range(len(size)), local(dtype, values.lanes), ravel(element, size)[0]
    reach = tuple((window.size[k] - 1) * window.dilation[k] // window.stride[k] + 1 for k in axes)
    last = tuple((element[k] + window.padding[k]) // window.stride[k] for k in axes)
    for number in range(math.prod(reach)):
        place = tuple(end - back for end, back in zip(last, unravel(number, reach), strict=True))
        if ravel(place, values.size)[1]:
            winners = positions.at(image, channel, place, i32)
            for lane, value in enumerate(values.at(image, channel, place, dtype)):
                totals[lane] += value if winners[lane] == own else 0
    store_lanes(out, index(), tuple(out.dtype(totals[lane]) for lane in range(values.lanes)))


def launch_max_pool_gradient(values: View, positions: View, window: Window, size: Shape) -> Dense:
    """For each element of images of `size`, the sum of the values of the windows whose position is its own."""
    pair = [_images(view, like=positions) for view in (values, positions)]
    out = Dense.empty(values.data.stream, values.data.dtype, (math.prod((*values.layout.shape[:2], *size)),))
    max_pool_gradient.forall(out.shape[0] // pair[0].lanes)(out, *pair, size, window, widened(out.dtype))
    return out
