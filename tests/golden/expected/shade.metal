// Needs MSL 3.0.
#include <metal_stdlib>

using namespace metal;

struct Parameters {
    uint total;
    float circle_radius;
    float circle_softness;
};

[[max_total_threads_per_threadgroup(128)]]
kernel void shade(
    device float* distances [[buffer(0)]],
    constant Parameters& parameters [[buffer(1)]],
    uint unit [[thread_index_in_threadgroup]],
    uint3 cube_position [[threadgroup_position_in_grid]],
    uint3 cube_count [[threadgroups_per_grid]]
) {
    float result = {};

    uint zero = parameters.total - min(parameters.total, 0x7fffffffu);
    float one = as_type<float>(zero ^ 0x3f800000u);
    float minus_zero = as_type<float>(zero ^ 0x80000000u);
    uint cube = cube_position.y * cube_count.x + cube_position.x;
    uint position = cube * 128u + unit;
    if (position >= parameters.total) {
        return;
    }
    int index_0 = int(position);
    float x = distances[index_0];
    float distance = fabs(x);
    bool holds = (int(as_type<uint>(parameters.circle_radius) | zero) & 0x7fffffff) > 0x7f800000;
    bool holds_1 = ((int(as_type<uint>(distance) | zero) & 0x7fffffff) > 0x7f800000) || holds;
    if ((distance > parameters.circle_radius) && (!holds_1)) {
        result = as_type<float>(zero);
    } else {
        float v = fma(fma(-one, distance, parameters.circle_radius), parameters.circle_softness, minus_zero);
        result = v;
    }
    distances[index_0] = result;
}
