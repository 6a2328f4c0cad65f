// tree_sum

struct Parameters {
    total: u32,
}

@group(0) @binding(0) var<storage, read> x: array<f32>;
@group(0) @binding(1) var<storage, read_write> sums: array<f32>;
@group(0) @binding(2) var<uniform> parameters: Parameters;
var<workgroup> partial: array<f32, 64>;

@compute @workgroup_size(64)
fn main(
    @builtin(local_invocation_index) local_invocation_index: u32,
    @builtin(workgroup_id) workgroup_id: vec3<u32>,
    @builtin(num_workgroups) num_workgroups: vec3<u32>,
) {
    var step: i32;

    let zero = parameters.total - min(parameters.total, 0x7fffffffu);
    let one = bitcast<f32>(zero ^ 0x3f800000u);
    let cube = workgroup_id.y * num_workgroups.x + workgroup_id.x;
    let position = cube * 64u + local_invocation_index;
    if (cube >= parameters.total) {
        return;
    }
    let absolute_pos = i32(position);
    let unit_pos = i32(local_invocation_index);
    let cube_pos = i32(cube);
    partial[unit_pos] = x[absolute_pos];
    step = 32i;
    while (step > 0i) {
        workgroupBarrier();
        if ((u32(unit_pos) ^ 0x80000000u) < (u32(step) ^ 0x80000000u)) {
            let x_1 = partial[unit_pos];
            let x_2 = partial[unit_pos + step];
            let bits = min(i32(bitcast<u32>(x_1) | zero), 0x7ffffffei);
            let bits_1 = min(i32(bitcast<u32>(x_2) | zero), 0x7ffffffei);
            partial[unit_pos] = fma(one, bitcast<f32>(bits_1), bitcast<f32>(bits));
        }
        step = step >> 1u;
    }
    if (unit_pos == 0i) {
        sums[cube_pos] = partial[0i];
    }
}
