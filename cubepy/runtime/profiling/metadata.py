"""What a profile says of a launch, beside its time.

A library op states its work on the launcher, which costs nothing when the plan is run or replayed:

    described(matmul[cubes, units], flops=2 * m * n * k, detail="{}x{}x{} in 128x128", sizes=(m, n, k))(a, b, out)

The launch adds the bytes of its arrays, and a plan adds its ops and the user's line. The metadata travels as the last
of the launch's scalars, where no shader looks, so it stays with the launch.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

from cubepy.dsl.location import user_line
from cubepy.runtime.replay.capture import capturing
from cubepy.runtime.sizes.symbols import highest

L = TypeVar("L")

# One entry for each profile that is running. While there is any, each op remembers the line that asked for it.
profiles: list[object] = []


class LaunchMetadata(NamedTuple):
    flops: int = 0
    bytes: int = 0
    detail: str = ""
    ops: str = ""
    line: str = ""
    sizes: tuple[int, ...] = ()  # for the braces of `detail`, since they may vary from run to run


def described(launcher: L, flops: int = 0, detail: str = "", bytes: int = 0, sizes: tuple[int, ...] = ()) -> L:
    """`launcher`, with metadata. Give `bytes` only if it touches just a part of its arrays."""
    launcher._metadata = LaunchMetadata(flops, bytes, detail, sizes=sizes)  # type: ignore[attr-defined]
    return launcher


def for_launch(stated: LaunchMetadata | None, arrays: Sequence[Any], is_direct: bool) -> LaunchMetadata:
    """A launch that is not direct goes into a plan, which knows its line only when it is run."""
    metadata = stated or LaunchMetadata()
    size = metadata.bytes
    if not highest(size):
        size = sum(math.prod(array.shape) * array.dtype.size for array in arrays)
    return metadata._replace(bytes=size, line=user_line() if is_direct else "")


def metadata_in(scalars: Sequence[Any]) -> LaunchMetadata:
    return scalars[-1] if scalars and type(scalars[-1]) is LaunchMetadata else LaunchMetadata()


def are_wanted() -> bool:
    """Whether a profile may show what is launched now. A capture can be replayed under a later one."""
    return bool(profiles) or capturing.get() is not None
