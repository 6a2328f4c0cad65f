// Needs MSL 3.0.
#include <metal_stdlib>

using namespace metal;

struct Parameters {
    uint total;
    int divisor;
};

[[max_total_threads_per_threadgroup(128)]]
kernel void floor_division(
    device int* x [[buffer(0)]],
    constant Parameters& parameters [[buffer(1)]],
    uint unit [[thread_index_in_threadgroup]],
    uint3 cube_position [[threadgroup_position_in_grid]],
    uint3 cube_count [[threadgroups_per_grid]]
) {
    uint cube = cube_position.y * cube_count.x + cube_position.x;
    uint position = cube * 128u + unit;
    if (position >= parameters.total) {
        return;
    }
    int index_0 = int(position);
    int x_element = x[index_0];
    bool holds = parameters.divisor == 0;
    int v = holds ? 1 : parameters.divisor;
    int v_1 = x_element >> 31;
    int difference = int(uint(x_element ^ v_1) - uint(v_1));
    int v_2 = v >> 31;
    bool holds_1 = ((x_element ^ v) < 0) && (x_element != 0);
    uint quotient = uint(holds_1 ? int(uint(difference) - 1u) : difference) / uint(int(uint(v ^ v_2) - uint(v_2)));
    int v_3 = holds ? parameters.divisor : (holds_1 ? (~int(quotient)) : int(quotient));
    x[index_0] = v_3;
}
