// saxpy

struct Parameters {
    report_token: u32,
    total: u32,
    a: f32,
    x_length: i32,
    y_length: i32,
}

@group(0) @binding(0) var<storage, read> x: array<f32>;
@group(0) @binding(1) var<storage, read_write> y: array<f32>;
@group(0) @binding(2) var<storage, read_write> report: array<atomic<u32>>;
@group(0) @binding(3) var<uniform> parameters: Parameters;

fn compare_exchange_report(index: i32, expected: u32, value: u32) -> u32 {
    var found: u32;
    loop {
        let result = atomicCompareExchangeWeak(&report[index], expected, value);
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
    var fault_site: u32;
    var fault_value: u32;
    var fault_value_1: u32;
    var element: f32;
    var element_1: f32;

    let zero = parameters.total - min(parameters.total, 0x7fffffffu);
    let cube = workgroup_id.y * num_workgroups.x + workgroup_id.x;
    let position = cube * 128u + local_invocation_index;
    if (position >= parameters.total) {
        return;
    }
    let i = i32(position);
    fault_site = 0u;
    fault_value = 0u;
    fault_value_1 = 0u;
    let holds = u32(i) < u32(parameters.x_length);
    let holds_1 = u32(i) < u32(parameters.y_length);
    if (holds & holds_1) {
        element = x[i];
        element_1 = y[i];
    } else {
        if (holds) {
            element = x[i];
        } else {
            element = bitcast<f32>(zero);
            if (fault_site == 0u) {
                fault_site = 1u;
                fault_value = bitcast<u32>(i);
                fault_value_1 = bitcast<u32>(parameters.x_length);
            }
        }
        if (holds_1) {
            element_1 = y[i];
        } else {
            element_1 = bitcast<f32>(zero);
            if (fault_site == 0u) {
                fault_site = 2u;
                fault_value = bitcast<u32>(i);
                fault_value_1 = bitcast<u32>(parameters.y_length);
            }
        }
    }
    let v = fma(parameters.a, element, element_1);
    if (holds_1) {
        y[i] = v;
    } else {
        if (fault_site == 0u) {
            fault_site = 3u;
            fault_value = bitcast<u32>(i);
            fault_value_1 = bitcast<u32>(parameters.y_length);
        }
    }
    let fault_site_1 = fault_site;
    let fault_value_2 = fault_value;
    let fault_value_3 = fault_value_1;
    if (fault_site_1 != 0u) {
        let report_before = atomicLoad(&report[0i]);
        let v_1 = select(parameters.report_token + (report_before << 20u), parameters.report_token, (parameters.report_token < 0x100000u));
        let product = i32(v_1 >> 20u) * 16i;
        let report_before_1 = compare_exchange_report(product, 0u, parameters.report_token);
        if (report_before_1 == 0u) {
            let sum = product + 1i;
            atomicStore(&report[sum], fault_site_1 - 1u);
            atomicStore(&report[sum + 1i], fault_value_2);
            atomicStore(&report[sum + 2i], fault_value_3);
        }
    }
}
