// Needs MSL 3.0.
#include <metal_stdlib>

using namespace metal;

struct Parameters {
    uint total;
};

static simdgroup_half8x8 load_fragment(const device half* first, ulong stride, bool transposed) {
    simdgroup_half8x8 loaded;
    simdgroup_load(loaded, first, stride, ulong2(0ul), transposed);
    return loaded;
}

static simdgroup_float8x8 fragment_to_float(simdgroup_half8x8 from) {
    simdgroup_float8x8 to = make_filled_simdgroup_matrix<float, 8, 8>(float(0));
    to.thread_elements()[0] = float(from.thread_elements()[0]);
    to.thread_elements()[1] = float(from.thread_elements()[1]);
    return to;
}

static simdgroup_float8x8 mma(simdgroup_float8x8 a, simdgroup_float8x8 b, simdgroup_float8x8 sum) {
    simdgroup_float8x8 result;
    simdgroup_multiply_accumulate(result, a, b, sum);
    return result;
}

[[max_total_threads_per_threadgroup(32)]]
kernel void tile_product(
    const device half* a [[buffer(0)]],
    const device half* b [[buffer(1)]],
    device float* out [[buffer(2)]],
    constant Parameters& parameters [[buffer(3)]],
    uint3 cube_position [[threadgroup_position_in_grid]],
    uint3 cube_count [[threadgroups_per_grid]]
) {
    uint zero = parameters.total - min(parameters.total, 0x7fffffffu);
    uint cube = cube_position.y * cube_count.x + cube_position.x;
    if (cube >= parameters.total) {
        return;
    }
    simdgroup_half8x8 left = load_fragment(&a[0], ulong(8), false);
    simdgroup_half8x8 right = load_fragment(&b[0], ulong(8), false);
    simdgroup_float8x8 v = make_filled_simdgroup_matrix<float, 8, 8>(as_type<float>(zero));
    simdgroup_float8x8 v_1 = mma(fragment_to_float(left), fragment_to_float(right), v);
    simdgroup_store(v_1, &out[0], ulong(8), ulong2(0ul), false);
}
