// Needs MSL 3.0.
#include <metal_stdlib>

using namespace metal;

struct Parameters {
    uint report_token;
    uint total;
    float a;
    int x_length;
    int y_length;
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
kernel void saxpy(
    const device float* x [[buffer(0)]],
    device float* y [[buffer(1)]],
    device atomic_uint* report [[buffer(2)]],
    constant Parameters& parameters [[buffer(3)]],
    uint unit [[thread_index_in_threadgroup]],
    uint3 cube_position [[threadgroup_position_in_grid]],
    uint3 cube_count [[threadgroups_per_grid]]
) {
    uint fault_site = {};
    uint fault_value = {};
    uint fault_value_1 = {};
    float element = {};
    float element_1 = {};

    uint zero = parameters.total - min(parameters.total, 0x7fffffffu);
    uint cube = cube_position.y * cube_count.x + cube_position.x;
    uint position = cube * 128u + unit;
    if (position >= parameters.total) {
        return;
    }
    int i = int(position);
    fault_site = 0u;
    fault_value = 0u;
    fault_value_1 = 0u;
    bool holds = uint(i) < uint(parameters.x_length);
    bool holds_1 = uint(i) < uint(parameters.y_length);
    if (holds && holds_1) {
        element = x[i];
        element_1 = y[i];
    } else {
        if (holds) {
            element = x[i];
        } else {
            element = as_type<float>(zero);
            if (fault_site == 0u) {
                fault_site = 1u;
                fault_value = as_type<uint>(i);
                fault_value_1 = as_type<uint>(parameters.x_length);
            }
        }
        if (holds_1) {
            element_1 = y[i];
        } else {
            element_1 = as_type<float>(zero);
            if (fault_site == 0u) {
                fault_site = 2u;
                fault_value = as_type<uint>(i);
                fault_value_1 = as_type<uint>(parameters.y_length);
            }
        }
    }
    float v = fma(parameters.a, element, element_1);
    if (holds_1) {
        y[i] = v;
    } else {
        if (fault_site == 0u) {
            fault_site = 3u;
            fault_value = as_type<uint>(i);
            fault_value_1 = as_type<uint>(parameters.y_length);
        }
    }
    uint fault_site_1 = fault_site;
    uint fault_value_2 = fault_value;
    uint fault_value_3 = fault_value_1;
    if (fault_site_1 != 0u) {
        uint report_before = atomic_load_explicit(&report[0], memory_order_relaxed);
        uint v_1 = (parameters.report_token < 0x100000u) ? parameters.report_token : (parameters.report_token + (report_before << 20u));
        int product = int(uint(int(v_1 >> 20u)) * 16u);
        uint report_before_1 = compare_exchange(&report[product], 0u, parameters.report_token);
        if (report_before_1 == 0u) {
            int sum = int(uint(product) + 1u);
            atomic_store_explicit(&report[sum], fault_site_1 - 1u, memory_order_relaxed);
            atomic_store_explicit(&report[int(uint(sum) + 1u)], fault_value_2, memory_order_relaxed);
            atomic_store_explicit(&report[int(uint(sum) + 2u)], fault_value_3, memory_order_relaxed);
        }
    }
}
