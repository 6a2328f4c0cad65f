// shade

struct Parameters {
    total: u32,
    circle_radius: f32,
    circle_softness: f32,
}

@group(0) @binding(0) var<storage, read_write> distances: array<f32>;
@group(0) @binding(1) var<uniform> parameters: Parameters;

@compute @workgroup_size(128)
fn main(
    @builtin(local_invocation_index) local_invocation_index: u32,
    @builtin(workgroup_id) workgroup_id: vec3<u32>,
    @builtin(num_workgroups) num_workgroups: vec3<u32>,
) {
    var result: f32;

    let zero = parameters.total - min(parameters.total, 0x7fffffffu);
    let one = bitcast<f32>(zero ^ 0x3f800000u);
    let minus_zero = bitcast<f32>(zero ^ 0x80000000u);
    let cube = workgroup_id.y * num_workgroups.x + workgroup_id.x;
    let position = cube * 128u + local_invocation_index;
    if (position >= parameters.total) {
        return;
    }
    let index_0 = i32(position);
    let x = distances[index_0];
    let distance = abs(x);
    let holds = u32(i32(bitcast<u32>(parameters.circle_radius) | zero) & 0x7fffffffi) > 0x7f800000u;
    let holds_1 = (u32(i32(bitcast<u32>(distance) | zero) & 0x7fffffffi) > 0x7f800000u) | holds;
    if ((distance > parameters.circle_radius) & (!holds_1)) {
        result = bitcast<f32>(zero);
    } else {
        let v = fma(fma(-one, distance, parameters.circle_radius), parameters.circle_softness, minus_zero);
        result = v;
    }
    distances[index_0] = result;
}
