// Needs MSL 3.0.
#include <metal_stdlib>

using namespace metal;

struct Parameters {
    uint total;
    int x_length;
};

[[max_total_threads_per_threadgroup(128)]]
kernel void widen(
    const device half* x [[buffer(0)]],
    device float* out [[buffer(1)]],
    constant Parameters& parameters [[buffer(2)]],
    uint unit [[thread_index_in_threadgroup]],
    uint3 cube_position [[threadgroup_position_in_grid]],
    uint3 cube_count [[threadgroups_per_grid]]
) {
    int step = {};

    uint zero = parameters.total - min(parameters.total, 0x7fffffffu);
    float minus_zero = as_type<float>(zero ^ 0x80000000u);
    uint cube = cube_position.y * cube_count.x + cube_position.x;
    uint position = cube * 128u + unit;
    if (position >= parameters.total) {
        return;
    }
    int index_0 = int(position);
    int difference = int(uint(max(parameters.x_length, index_0)) - uint(index_0));
    int v = (difference != 0) ? int(uint(int(uint(int(uint(difference) - 1u)) >> 6u)) + 1u) : 0;
    step = 0;
    while (true) {
        int step_1 = step;
        if (step_1 == v) {
            break;
        }
        step = int(uint(step_1) + 1u);
        int k = int(uint(index_0) + (uint(step_1) * 64u));
        out[k] = fma(float(x[k]), 2.0f, minus_zero);
    }
}
