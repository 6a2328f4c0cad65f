// Executes batches of commands from driver.py on WebGPU.
// A message is the length of a JSON header, the header, and then bytes.

const SLOT = 256; // bytes of scalars per dispatch
const STORAGE = GPUBufferUsage.STORAGE | GPUBufferUsage.COPY_SRC | GPUBufferUsage.COPY_DST;

const adapter = await navigator.gpu?.requestAdapter();
if (!adapter) throw new Error("this browser has no WebGPU adapter");
const requiredFeatures = ["shader-f16", "subgroups"].filter((feature) => adapter.features.has(feature));
// No limits are raised, so kernels get only what every browser offers.
const device = await adapter.requestDevice({ requiredFeatures });
let lost = null;
device.lost.then((info) => (lost = `the device was lost: ${info.message}`));

const objects = new Map(); // buffers and pipelines, by the driver's numbers
const uniforms = device.createBuffer({ size: SLOT, usage: GPUBufferUsage.UNIFORM | GPUBufferUsage.COPY_DST });

class Batch {
  constructor(bytes) {
    this.bytes = bytes;
    this.encoder = device.createCommandEncoder();
    this.downloads = [];
    this.spent = []; // buffers to destroy once the batch is submitted
  }

  allocate(number, size) {
    objects.set(number, device.createBuffer({ size, usage: STORAGE }));
  }

  free(number) {
    this.spent.push(objects.get(number));
    objects.delete(number);
  }

  // Through the encoder, since `writeBuffer` would run ahead of the commands before it.
  upload(destination, start, size, offset = 0) {
    const source = device.createBuffer({ size, usage: GPUBufferUsage.COPY_SRC | GPUBufferUsage.COPY_DST });
    device.queue.writeBuffer(source, 0, this.bytes, start, size);
    this.encoder.copyBufferToBuffer(source, 0, destination, offset, size);
    this.spent.push(source);
  }

  write(number, start, size, offset) {
    this.upload(objects.get(number), start, size, offset);
  }

  copy(source, destination, size) {
    this.encoder.copyBufferToBuffer(objects.get(source), 0, objects.get(destination), 0, size);
  }

  read(number, size) {
    const download = device.createBuffer({ size, usage: GPUBufferUsage.MAP_READ | GPUBufferUsage.COPY_DST });
    this.encoder.copyBufferToBuffer(objects.get(number), 0, download, 0, size);
    this.downloads.push(download);
  }

  dispatch(number, buffers, start, size, grid) {
    const { pipeline, layout } = objects.get(number);
    if (size) this.upload(uniforms, start, size);
    const bound = [...buffers.map((buffer) => objects.get(buffer)), uniforms];
    const entries = bound.map((buffer, binding) => ({ binding, resource: { buffer } }));
    const pass = this.encoder.beginComputePass();
    pass.setPipeline(pipeline);
    pass.setBindGroup(0, device.createBindGroup({ layout, entries }));
    pass.dispatchWorkgroups(...grid);
    pass.end();
  }

  async compile(number, code, written) {
    const types = [...written.map((is) => (is ? "storage" : "read-only-storage")), "uniform"];
    const entries = types.map((type, binding) => ({ binding, visibility: GPUShaderStage.COMPUTE, buffer: { type } }));
    const layout = device.createBindGroupLayout({ entries });
    const module = device.createShaderModule({ code });
    const pipeline = device.createComputePipeline({
      layout: device.createPipelineLayout({ bindGroupLayouts: [layout] }),
      compute: { module, entryPoint: "main" },
    });
    objects.set(number, { pipeline, layout });
    // Warnings count too: they would fill the console of a user's page.
    const [message] = (await module.getCompilationInfo()).messages;
    if (message) throw new Error(`${message.type}: ${message.message}\n${code.split("\n")[message.lineNum - 1]}`);
  }

  async finish() {
    device.queue.submit([this.encoder.finish()]);
    for (const buffer of this.spent) buffer.destroy();
    const mapped = this.downloads.map((download) => download.mapAsync(GPUMapMode.READ));
    await Promise.all([...mapped, device.queue.onSubmittedWorkDone()]);
    return this.downloads.map((download) => {
      const bytes = download.getMappedRange().slice(0);
      download.destroy();
      return bytes;
    });
  }
}

async function execute(commands, bytes) {
  const scopes = ["internal", "out-of-memory", "validation"];
  scopes.forEach((scope) => device.pushErrorScope(scope));
  const batch = new Batch(bytes);
  let results = [];
  let thrown = null;
  try {
    for (const [name, ...args] of commands) await batch[name](...args);
    if (commands.at(-1)?.[0] !== "compile") results = await batch.finish();
  } catch (error) {
    thrown = error;
  }
  const errors = [thrown, ...(await Promise.all(scopes.map(() => device.popErrorScope())))];
  return [{ error: lost ?? errors.find(Boolean)?.message ?? null }, results];
}

async function exchange(header, parts) {
  const json = new TextEncoder().encode(JSON.stringify(header));
  const body = new Blob([new Uint32Array([json.length]), json, ...parts]);
  const message = await (await fetch("/", { method: "POST", body })).arrayBuffer();
  const length = new DataView(message).getUint32(0, true);
  return [JSON.parse(new TextDecoder().decode(new Uint8Array(message, 4, length))), new Uint8Array(message, 4 + length)];
}

const limits = {};
for (const name in device.limits) limits[name] = device.limits[name];
const name = `${navigator.userAgent.match(/Chrome\/\d+/)[0]} on ${adapter.info.architecture}`;
let reply = [{ name, features: requiredFeatures, limits }, []];
for (;;) reply = await execute(...(await exchange(...reply)));
