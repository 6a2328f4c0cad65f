// collatz

struct Parameters {
    total: u32,
}

@group(0) @binding(0) var<storage, read> starts: array<u32>;
@group(0) @binding(1) var<storage, read_write> steps: array<i32>;
@group(0) @binding(2) var<uniform> parameters: Parameters;

@compute @workgroup_size(128)
fn main(
    @builtin(local_invocation_index) local_invocation_index: u32,
    @builtin(workgroup_id) workgroup_id: vec3<u32>,
    @builtin(num_workgroups) num_workgroups: vec3<u32>,
) {
    var count: i32;
    var value: u32;
    var value_1: u32;

    let cube = workgroup_id.y * num_workgroups.x + workgroup_id.x;
    let position = cube * 128u + local_invocation_index;
    if (position >= parameters.total) {
        return;
    }
    let index_0 = i32(position);
    let value_2 = starts[index_0];
    count = 0i;
    value = value_2;
    while ((value != 1u) & ((u32(count) ^ 0x80000000u) < 0x800003e8u)) {
        if ((value & 1u) != 0u) {
            value_1 = 3u * value + 1u;
        } else {
            value_1 = value >> 1u;
        }
        count = count + 1i;
        value = value_1;
    }
    steps[index_0] = count;
}
