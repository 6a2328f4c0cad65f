"""MSL's text: the user's names, and what running it in the rig cannot show."""

import numpy as np
import pytest

import cubepy as cb
from cubepy import Array, f32, i32
from tests import rigs
from tests.backends import samples
from tests.dsl import modules


@cb.kernel(checked=False)
def mirror(gain: f32, signal: Array[f32]):
    window = cb.shared(f32, 64)
    window[cb.UNIT_POS] = signal[cb.ABSOLUTE_POS]
    cb.sync_cube()
    opposite = window[63 - cb.UNIT_POS]
    signal[cb.ABSOLUTE_POS] = gain * opposite


def test_a_small_kernel_reads_like_its_source():
    assert mirror[1, 64].emit("msl", 2.0, samples.array(f32)) == EXPECTED


EXPECTED = """\
// Needs MSL 3.0.
#include <metal_stdlib>

using namespace metal;

struct Parameters {
    uint total;
    float gain;
};

[[max_total_threads_per_threadgroup(64)]]
kernel void mirror(
    device float* signal [[buffer(0)]],
    constant Parameters& parameters [[buffer(1)]],
    uint unit [[thread_index_in_threadgroup]],
    uint3 cube_position [[threadgroup_position_in_grid]],
    uint3 cube_count [[threadgroups_per_grid]]
) {
    threadgroup float window[64];

    uint zero = parameters.total - min(parameters.total, 0x7fffffffu);
    float minus_zero = as_type<float>(zero ^ 0x80000000u);
    uint cube = cube_position.y * cube_count.x + cube_position.x;
    uint position = cube * 64u + unit;
    if (cube >= parameters.total) {
        return;
    }
    int absolute_pos = int(position);
    int unit_pos = int(unit);
    window[unit_pos] = signal[absolute_pos];
    threadgroup_barrier(mem_flags::mem_device | mem_flags::mem_threadgroup);
    float opposite = window[int(63u - uint(unit_pos))];
    signal[absolute_pos] = fma(parameters.gain, opposite, minus_zero);
}
"""


def test_a_barrier_fences_device_memory_only_where_units_share_it():
    @cb.kernel
    def relay(scratch: Array[i32], out: Array[i32]):
        scratch[cb.UNIT_POS] = cb.UNIT_POS
        cb.sync_cube()
        out[cb.UNIT_POS] = scratch[63 - cb.UNIT_POS]

    assert "mem_device" in relay[1, 64].emit("msl", samples.array(i32), samples.array(i32))
    assert "mem_device" not in samples.emit("integer atomics", "msl")


@pytest.mark.parametrize(
    ("name", "message"),
    [("live f64", "needs 64-bit floats, which msl lacks"), ("fragments", "a fragment size that Metal lacks.*8x8x8")],
)
def test_what_metal_lacks_is_refused_by_name(name, message):
    with pytest.raises(cb.DeviceError, match=message):
        samples.emit(name, "msl")


# Keywords, types, macros and functions of MSL and of C++, and names that the emitter makes up.
TAKEN = """
kernel device constant thread threadgroup vertex fragment main half float4 uint ulong2 new this template double long
signed auto register fma min max rint as_type metal mem_flags atomic_int simd_sum memory_order_relaxed size_t INFINITY
NAN M_PI_F __x _X x__y parameters Parameters unit cube_position compare_exchange global_ linux dot sampler größe α
"""


def test_any_python_name_serves_as_an_argument_and_as_a_local(tmp_path):
    names = TAKEN.split()
    source = f"""
import cubepy as cb
@cb.kernel
def as_arguments(out, {", ".join(names)}):
    out[cb.index()] = {" + ".join(names)}
@cb.kernel
def as_locals(out):
    {"; ".join(f"{name} = out[0] + {k}" for k, name in enumerate(names))}
    out[1] = cb.fma({" + ".join(names)}, 1.0, cb.minimum(out[0], 1e999))
"""
    module, out = modules.load(tmp_path / "taken.py", source), np.zeros(2, np.float32)
    with rigs.open_device("metal"):
        module.as_locals.forall(1)(out)
        module.as_arguments.forall(1)(out, *range(len(names)))
    assert out.tolist() == [sum(range(len(names)))] * 2


@pytest.mark.parametrize("name", ["main", "kernel", "fma", "dot", "atomic", "half2", "Parameters", "größe"])
def test_any_python_name_serves_for_a_kernel(tmp_path, name):
    source = f"import cubepy as cb\n@cb.kernel\ndef {name}(x):\n    x[0] = cb.fma(x[0], x[0], 1.0)\n"
    x = np.array([3], np.float32)
    with rigs.open_device("metal"):
        getattr(modules.load(tmp_path / "named.py", source), name).forall(1)(x)
    assert x == 10


def test_constants_at_the_ends_of_each_type_are_exact():
    ends = {
        cb.i32: (-(2**31), 2**31 - 1),
        cb.u32: (0, 2**32 - 1),
        cb.i64: (-(2**63), 2**63 - 1),
        cb.u64: (2**63, 2**64 - 1),
        cb.f16: (-65504.0, 2.0**-24, -0.0, -np.inf, np.nan),
        cb.f32: (float(np.finfo(np.float32).max), 2.0**-126, 1e16, -0.0, np.inf, -np.inf, np.nan),
    }

    @cb.kernel
    def fill(out: Array, values: cb.Const[tuple]):
        for k in cb.unroll(range(len(values))):
            out[k] = values[k]

    with rigs.open_device("metal") as device:
        for dtype, values in ends.items():
            with rigs.needing(device, *rigs.features_for(dtype)):
                out = cb.zeros(len(values), dtype=dtype)
                fill.forall(1)(out, values)
                assert out.numpy().tobytes() == np.array(values, dtype.dtype).tobytes(), dtype
