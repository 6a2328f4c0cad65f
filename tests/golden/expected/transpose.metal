// Needs MSL 3.0.
#include <metal_stdlib>

using namespace metal;

struct Parameters {
    uint total;
    uint grid1;
    int x_shape1;
    int out_shape1;
};

[[max_total_threads_per_threadgroup(128)]]
kernel void transpose(
    const device float* x [[buffer(0)]],
    device float* out [[buffer(1)]],
    constant Parameters& parameters [[buffer(2)]],
    uint unit [[thread_index_in_threadgroup]],
    uint3 cube_position [[threadgroup_position_in_grid]],
    uint3 cube_count [[threadgroups_per_grid]]
) {
    uint cube = cube_position.y * cube_count.x + cube_position.x;
    uint position = cube * 128u + unit;
    if (position >= parameters.total) {
        return;
    }
    uint quotient = position / parameters.grid1;
    int row = int(quotient);
    int column = int(position - quotient * parameters.grid1);
    out[int((uint(column) * uint(parameters.out_shape1)) + uint(row))] = x[int((uint(row) * uint(parameters.x_shape1)) + uint(column))];
}
