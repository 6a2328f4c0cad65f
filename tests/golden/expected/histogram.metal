// Needs MSL 3.0.
#include <metal_stdlib>

using namespace metal;

struct Parameters {
    uint total;
};

static uint compare_exchange(device atomic_uint* object, uint expected, uint value) {
    uint found = expected;
    while (!atomic_compare_exchange_weak_explicit(object, &found, value, memory_order_relaxed, memory_order_relaxed)) {
        if (found != expected) {
            break;
        }
    }
    return found;
}

[[max_total_threads_per_threadgroup(128)]]
kernel void histogram(
    const device uint* pixels [[buffer(0)]],
    device atomic_uint* counts [[buffer(1)]],
    device atomic_uint* weights [[buffer(2)]],
    constant Parameters& parameters [[buffer(3)]],
    uint unit [[thread_index_in_threadgroup]],
    uint3 cube_position [[threadgroup_position_in_grid]],
    uint3 cube_count [[threadgroups_per_grid]]
) {
    uint seen = {};

    uint zero = parameters.total - min(parameters.total, 0x7fffffffu);
    float one = as_type<float>(zero ^ 0x3f800000u);
    uint cube = cube_position.y * cube_count.x + cube_position.x;
    uint position = cube * 128u + unit;
    if (position >= parameters.total) {
        return;
    }
    int index_0 = int(position);
    int level = int((pixels[index_0 >> 2] >> (uint(index_0 & 3) * 8u)) & 255u);
    atomic_fetch_add_explicit(&counts[level], 1u, memory_order_relaxed);
    uint weights_before = atomic_load_explicit(&weights[level], memory_order_relaxed);
    seen = weights_before;
    while (true) {
        uint seen_1 = seen;
        uint weights_before_1 = compare_exchange(&weights[level], seen_1, as_type<uint>(fma(one, 0.5f, as_type<float>(seen_1))) | zero);
        if (weights_before_1 == seen_1) {
            break;
        }
        seen = weights_before_1;
    }
}
