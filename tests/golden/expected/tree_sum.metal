// Needs MSL 3.0.
#include <metal_stdlib>

using namespace metal;

struct Parameters {
    uint total;
};

[[max_total_threads_per_threadgroup(64)]]
kernel void tree_sum(
    const device float* x [[buffer(0)]],
    device float* sums [[buffer(1)]],
    constant Parameters& parameters [[buffer(2)]],
    uint unit [[thread_index_in_threadgroup]],
    uint3 cube_position [[threadgroup_position_in_grid]],
    uint3 cube_count [[threadgroups_per_grid]]
) {
    threadgroup float partial[64];
    int step = {};

    uint zero = parameters.total - min(parameters.total, 0x7fffffffu);
    float one = as_type<float>(zero ^ 0x3f800000u);
    uint cube = cube_position.y * cube_count.x + cube_position.x;
    uint position = cube * 64u + unit;
    if (cube >= parameters.total) {
        return;
    }
    int absolute_pos = int(position);
    int unit_pos = int(unit);
    int cube_pos = int(cube);
    partial[unit_pos] = x[absolute_pos];
    step = 32;
    while (step > 0) {
        threadgroup_barrier(mem_flags::mem_threadgroup);
        if (unit_pos < step) {
            float x_1 = partial[unit_pos];
            float x_2 = partial[int(uint(unit_pos) + uint(step))];
            int bits = min(int(as_type<uint>(x_1) | zero), 0x7ffffffe);
            int bits_1 = min(int(as_type<uint>(x_2) | zero), 0x7ffffffe);
            partial[unit_pos] = fma(one, as_type<float>(bits_1), as_type<float>(bits));
        }
        step = step >> 1;
    }
    if (unit_pos == 0) {
        sums[cube_pos] = partial[0];
    }
}
