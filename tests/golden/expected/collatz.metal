// Needs MSL 3.0.
#include <metal_stdlib>

using namespace metal;

struct Parameters {
    uint total;
};

[[max_total_threads_per_threadgroup(128)]]
kernel void collatz(
    const device uint* starts [[buffer(0)]],
    device int* steps [[buffer(1)]],
    constant Parameters& parameters [[buffer(2)]],
    uint unit [[thread_index_in_threadgroup]],
    uint3 cube_position [[threadgroup_position_in_grid]],
    uint3 cube_count [[threadgroups_per_grid]]
) {
    int count = {};
    uint value = {};
    uint value_1 = {};

    uint cube = cube_position.y * cube_count.x + cube_position.x;
    uint position = cube * 128u + unit;
    if (position >= parameters.total) {
        return;
    }
    int index_0 = int(position);
    uint value_2 = starts[index_0];
    count = 0;
    value = value_2;
    while ((value != 1u) && (count < 1000)) {
        if ((value & 1u) != 0u) {
            value_1 = 3u * value + 1u;
        } else {
            value_1 = value >> 1u;
        }
        count = int(uint(count) + 1u);
        value = value_1;
    }
    steps[index_0] = count;
}
