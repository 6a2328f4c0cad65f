// widen
enable f16;

struct Parameters {
    total: u32,
    x_length: i32,
}

@group(0) @binding(0) var<storage, read> x: array<f16>;
@group(0) @binding(1) var<storage, read_write> out: array<f32>;
@group(0) @binding(2) var<uniform> parameters: Parameters;

@compute @workgroup_size(128)
fn main(
    @builtin(local_invocation_index) local_invocation_index: u32,
    @builtin(workgroup_id) workgroup_id: vec3<u32>,
    @builtin(num_workgroups) num_workgroups: vec3<u32>,
) {
    var step: i32;

    let zero = parameters.total - min(parameters.total, 0x7fffffffu);
    let minus_zero = bitcast<f32>(zero ^ 0x80000000u);
    let cube = workgroup_id.y * num_workgroups.x + workgroup_id.x;
    let position = cube * 128u + local_invocation_index;
    if (position >= parameters.total) {
        return;
    }
    let index_0 = i32(position);
    let v = max(u32(parameters.x_length) ^ 0x80000000u, u32(index_0) ^ 0x80000000u) ^ 0x80000000u;
    let difference = i32(v) - index_0;
    let v_1 = select(0i, i32(u32(difference - 1i) >> 6u) + 1i, difference != 0i);
    step = 0i;
    loop {
        let step_1 = step;
        if (step_1 == v_1) {
            break;
        }
        step = step_1 + 1i;
        let k = index_0 + step_1 * 64i;
        out[k] = fma(f32(x[k]), 2.0f, minus_zero);
    }
}
