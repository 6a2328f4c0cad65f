// Opens a GPUDevice that fits a bundle, and compiles kernels for it.

import { demand, fail } from "./errors.js";

/** Each need: the limit that WebGPU calls it, the amount, what has it and the words for it. */
function needsOf({ kernels, buffers }) {
  const ofKernel = ({ name, units, sharedBytes, written }) => [
    ["maxComputeInvocationsPerWorkgroup", units, `kernel \`${name}\``, "units in a cube"],
    ["maxComputeWorkgroupSizeX", units, `kernel \`${name}\``, "units in a cube"],
    ["maxComputeWorkgroupStorageSize", sharedBytes, `kernel \`${name}\``, "bytes of shared memory"],
    ["maxStorageBuffersPerShaderStage", written.length, `kernel \`${name}\``, "buffers"],
  ];
  const ofBuffer = ({ size }) =>
    ["maxStorageBufferBindingSize", "maxBufferSize"].map((n) => [n, size, "a buffer", "bytes"]);
  return [...kernels.flatMap(ofKernel), ...buffers.flatMap(ofBuffer)];
}

/** `gpu` is an adapter or a device. */
export function requireFit(contents, gpu) {
  for (const { name, features, code } of contents.kernels) {
    if (!code) fail("unsupported", `the bundle has no code of kernel \`${name}\` for WebGPU`);
    for (const { words } of features.filter((feature) => !gpu.features.has(feature.name))) {
      fail("unsupported", `kernel \`${name}\` needs ${words}, which this GPU lacks. Export with the portable profile.`);
    }
  }
  for (const [limit, need, owner, what] of needsOf(contents)) {
    const allowed = gpu.limits[limit];
    if (need > allowed) fail("unsupported", `${owner} needs ${need} ${what}, and this GPU allows ${allowed}`);
  }
}

/** Old releases of Mesa's llvmpipe cut long loops short, and browsers hide a driver's version. */
export function requireWholeLoops(info) {
  const named = `${info?.vendor} ${info?.architecture} ${info?.device} ${info?.description}`;
  if (/llvmpipe|^mesa /i.test(named))
    fail("unsupported", "this software driver (llvmpipe) may cut long loops short. Use a GPU, or SwiftShader.");
}

export async function openDevice(contents) {
  const gpu = globalThis.navigator?.gpu;
  if (!gpu)
    fail("unsupported", "there is no WebGPU here. It needs a recent browser, and a page on HTTPS or localhost.");
  const adapter = await gpu.requestAdapter({ powerPreference: "high-performance" });
  if (!adapter) fail("unsupported", "WebGPU offers no GPU");
  requireFit(contents, adapter);
  requireWholeLoops(adapter.info);
  const requiredFeatures = [...new Set(contents.kernels.flatMap((kernel) => kernel.features.map(({ name }) => name)))];
  const requiredLimits = Object.fromEntries(needsOf(contents).map(([limit]) => [limit, adapter.limits[limit]]));
  const failed = (error) => fail("device-failed", `the GPU did not open: ${error.message}`);
  return adapter.requestDevice({ requiredFeatures, requiredLimits }).catch(failed);
}

/** Calls `act`, which must not wait, and gives its result with a promise that rejects if WebGPU objected. */
export function watched(device, act) {
  const codes = { validation: "device-failed", internal: "device-failed", "out-of-memory": "out-of-memory" };
  const filters = Object.keys(codes);
  filters.forEach((filter) => device.pushErrorScope(filter));
  const settle = async (filter) => {
    const error = await device.popErrorScope();
    if (error) fail(codes[filter], `WebGPU failed: ${error.message}`);
  };
  let result, verdict;
  try {
    result = act();
  } finally {
    verdict = Promise.all(filters.reverse().map(settle));
  }
  return [result, verdict];
}

async function inflated({ size, pieces }) {
  const stream = new Blob(pieces).stream().pipeThrough(new DecompressionStream("deflate-raw"));
  const code = await new Response(stream).arrayBuffer().catch(() => null);
  demand(code?.byteLength === size, "a kernel's code does not inflate");
  return new TextDecoder().decode(code);
}

export async function compile(device, { name, written, code }) {
  const source = await inflated(code);
  const types = [...written.map((isWritten) => (isWritten ? "storage" : "read-only-storage")), "uniform"];
  const entries = types.map((type, binding) => ({ binding, visibility: GPUShaderStage.COMPUTE, buffer: { type } }));
  const layout = device.createBindGroupLayout({ entries });
  const [module, verdict] = watched(device, () => device.createShaderModule({ label: name, code: source }));
  try {
    await verdict;
    const pipeline = await device.createComputePipelineAsync({
      layout: device.createPipelineLayout({ bindGroupLayouts: [layout] }),
      compute: { module, entryPoint: code.entryPoint },
    });
    return { layout, pipeline };
  } catch (error) {
    return fail("device-failed", `kernel \`${name}\` did not compile: ${error.message}`);
  }
}

/** Firefox looks for finished work only every 100 ms, and whenever something is submitted. Chromium slows down with
 *  each submission that is pending, so the reminders thin out as the wait goes on. */
export function finished(device, promise) {
  const start = performance.now();
  let reminder = setTimeout(remind, 1);
  function remind() {
    device.queue.submit([]);
    reminder = setTimeout(remind, Math.max(1, (performance.now() - start) / 8));
  }
  return promise.finally(() => clearTimeout(reminder));
}
