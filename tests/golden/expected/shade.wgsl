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

    let cube = workgroup_id.y * num_workgroups.x + workgroup_id.x;
    let position = cube * 128u + local_invocation_index;
    if (position >= parameters.total) {
        return;
    }
    let index_0 = i32(position);
    let x = distances[index_0];
    let distance = abs(x);
    let holds = u32(bitcast<i32>(parameters.circle_radius) & 0x7fffffffi) > 0x7f800000u;
    let holds_1 = (distance > parameters.circle_radius) & (!((u32(bitcast<i32>(distance) & 0x7fffffffi) > 0x7f800000u) | holds));
    if (holds_1) {
        result = 0.0f;
    } else {
        result = (parameters.circle_radius - distance) * parameters.circle_softness;
    }
    distances[index_0] = result;
}
