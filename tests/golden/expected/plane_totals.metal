// Needs MSL 3.0.
#include <metal_stdlib>

using namespace metal;

struct Parameters {
    uint total;
};

[[max_total_threads_per_threadgroup(64)]]
kernel void plane_totals(
    const device int* x [[buffer(0)]],
    device atomic_int* total [[buffer(1)]],
    constant Parameters& parameters [[buffer(2)]],
    uint unit [[thread_index_in_threadgroup]],
    uint3 cube_position [[threadgroup_position_in_grid]],
    uint3 cube_count [[threadgroups_per_grid]],
    uint lane [[thread_index_in_simdgroup]]
) {
    uint cube = cube_position.y * cube_count.x + cube_position.x;
    uint position = cube * 64u + unit;
    if (cube >= parameters.total) {
        return;
    }
    int absolute_pos = int(position);
    int unit_pos_plane = int(lane);
    int subtotal = simd_sum(x[absolute_pos]);
    if (unit_pos_plane == 0) {
        atomic_fetch_add_explicit(&total[0], subtotal, memory_order_relaxed);
    }
}
