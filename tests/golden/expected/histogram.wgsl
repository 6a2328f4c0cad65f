// histogram

struct Parameters {
    total: u32,
}

@group(0) @binding(0) var<storage, read> pixels: array<u32>;
@group(0) @binding(1) var<storage, read_write> counts: array<atomic<u32>>;
@group(0) @binding(2) var<storage, read_write> weights: array<atomic<u32>>;
@group(0) @binding(3) var<uniform> parameters: Parameters;

fn compare_exchange_weights(index: i32, expected: u32, value: u32) -> u32 {
    var found: u32;
    loop {
        let result = atomicCompareExchangeWeak(&weights[index], expected, value);
        found = result.old_value;
        if (result.exchanged || found != expected) {
            break;
        }
    }
    return found;
}

@compute @workgroup_size(128)
fn main(
    @builtin(local_invocation_index) local_invocation_index: u32,
    @builtin(workgroup_id) workgroup_id: vec3<u32>,
    @builtin(num_workgroups) num_workgroups: vec3<u32>,
) {
    var seen: u32;

    seen = 0u;
    let zero = parameters.total - min(parameters.total, 0x7fffffffu);
    let one = bitcast<f32>(zero ^ 0x3f800000u);
    let cube = workgroup_id.y * num_workgroups.x + workgroup_id.x;
    let position = cube * 128u + local_invocation_index;
    if (position >= parameters.total) {
        return;
    }
    let index_0 = i32(position);
    let level = i32((pixels[index_0 >> 2u] >> (u32(index_0 & 3i) * 8u)) & 255u);
    _ = atomicAdd(&counts[level], 1u);
    let weights_before = atomicLoad(&weights[level]);
    seen = weights_before;
    loop {
        if (parameters.total > 0x7fffffffu) {
            break;
        }
        let seen_1 = seen;
        let weights_before_1 = compare_exchange_weights(level, seen_1, bitcast<u32>(fma(one, 0.5f, bitcast<f32>(seen_1))) | zero);
        if (weights_before_1 == seen_1) {
            break;
        }
        seen = weights_before_1;
    }
}
