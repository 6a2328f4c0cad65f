"""What the compiler may assume of the place where a kernel will run."""

from __future__ import annotations

from dataclasses import dataclass

# Optional abilities, as `Device.features` lists them, with the words that errors use.
FEATURES = {
    "f16": "f16 arithmetic",
    "i64": "64-bit integers",
    "f64": "64-bit floats",
    "planes": "plane operations",
    "fragments": "matrix fragments",
    "bf16_fragments": "matrix fragments of bf16",
    "float_atomics": "atomic float addition",
}

EMULATED = ("f16", "float_atomics")  # a kernel runs without these, only slower


@dataclass(frozen=True)
class Target:
    """Everything about a device that changes the code, and so part of every cache key."""

    language: str
    features: tuple[str, ...]
    # Units per cube in a `forall` launch.
    forall_units: int = 128
    # Scalar arguments and sizes beyond this many bytes travel in a buffer.
    parameter_bytes: int = 128
    # Whether writing one lane of a vector in memory leaves the other lanes alone.
    lane_stores: bool = True
    # Whether the driver can be told to keep NaN, infinity and -0.0, and so compares as IEEE 754.
    strict_floats: bool = False
    # Whether f32 rounds to even unasked, and to ask has the compiler branch in each division and fuse no product.
    has_slow_rounding_mode: bool = False
    # Whether `polyfills.exponentials.exp_from_exp2` will do.
    has_accurate_exp2: bool = False
    # Whether the code may be compiled with Metal's fast math, as `passes.fast_math` describes.
    has_fast_math: bool = False
    # Whether WGSL must declare its use of planes, as the standard says and wgpu refuses.
    is_for_browsers: bool = False
    # Whether the compiler refuses a barrier unless it can prove that every unit reaches it, as browsers and FXC do.
    checks_barriers: bool = False
    # Whether the driver cuts long loops short, as `passes.cut_loops` describes.
    has_loop_faults: bool = False
    # Whether it may lose what a unit computed in its last turn of a loop, as `passes.loop_exits` describes.
    loses_loop_values: bool = False
    # Whether it may pick the wrong operand of a signed maximum, as `passes.signed_maxima` describes.
    miscompiles_signed_max: bool = False
