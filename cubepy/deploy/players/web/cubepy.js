// The cubepy player: runs a bundle from `cubepy export` on WebGPU.
//
//     const model = await load("model.cube");
//     const { output } = await model.run({ x: pixels });  // output.data, output.shape

/** The newest format of bundle that this player opens. */
export const FORMAT = 1;

/** Its `code` is "bad-argument", "bad-bundle", "newer-bundle", "unsupported", "out-of-memory", "device-failed" or
 *  "kernel-fault". */
export class CubepyError extends Error {
  constructor(code, message) {
    super(message);
    this.name = "CubepyError";
    this.code = code;
  }
}

function fail(code, message) {
  throw new CubepyError(code, message);
}

// The format.

const MAGIC = [0x89, 0x43, 0x55, 0x42, 0x45, 0x0d, 0x0a, 0x1a];
const [HEADER_BYTES, CHECKED_FROM, ALIGNMENT, FAULT_BUFFER, FAULT_BYTES, WGSL] = [32, 16, 256, 0, 64, 1];
const FEATURES = [
  { name: "shader-f16", words: "f16 arithmetic" },
  { name: "subgroups", words: "plane operations" },
];

const roundedUp = (size, multiple) => Math.ceil(size / multiple) * multiple;

function crc32(bytes) {
  const table = Int32Array.from({ length: 256 }, (_, value) => {
    for (let bit = 0; bit < 8; bit++) value = (value >>> 1) ^ (value & 1 ? 0xedb88320 : 0);
    return value;
  });
  let crc = -1;
  for (let k = 0; k < bytes.length; k++) crc = (crc >>> 8) ^ table[(crc ^ bytes[k]) & 255];
  return ~crc >>> 0;
}

function demand(condition, problem) {
  if (!condition) fail("bad-bundle", `the bundle is malformed: ${problem}`);
}

/** Refuses a file that breaks any rule of the format. */
class Reader {
  constructor(file) {
    const refuse = (message) => fail("bad-bundle", message);
    if (MAGIC.slice(0, file.length).some((byte, k) => file[k] !== byte)) {
      refuse("this is not a cubepy bundle. Make one with `cubepy export`.");
    }
    if (file.length < HEADER_BYTES) {
      refuse(`the bundle is truncated: it has ${file.length} bytes, which is less than a header`);
    }
    Object.assign(this, { file, at: MAGIC.length, end: HEADER_BYTES });
    this.view = new DataView(file.buffer, file.byteOffset, file.length);
    const [format, checksum, size, end] = [this.word(), this.word(), this.long(), this.long()];
    if (format > FORMAT) {
      fail("newer-bundle", `the bundle has format ${format}, which is newer than ${FORMAT}. Upgrade the player.`);
    }
    if (file.length < size) refuse(`the bundle is truncated: it has ${file.length} of its ${size} bytes`);
    if (file.length > size) refuse(`the bundle was altered: it has ${file.length} bytes, and should have ${size}`);
    if (crc32(file.subarray(CHECKED_FROM)) !== checksum) {
      refuse("the bundle was altered or damaged: its checksum does not match");
    }
    demand(format > 0 && end >= HEADER_BYTES && end <= size, "its header is wrong");
    this.end = end;
  }

  contents() {
    const notes = new Map(this.each(() => [this.text(), this.text()]));
    this.buffers = this.each(() => this.buffer());
    demand(this.buffers.length && this.isScratch(FAULT_BUFFER), "it has no buffer for faults");
    this.kernels = this.each(() => this.kernel());
    const plans = this.each(() => this.plan());
    demand(plans.length, "it has no plan");
    const named = (ports) => ports.map((port) => [port.name, port.dtype]);
    const signatures = plans.map((plan) => JSON.stringify([named(plan.inputs), named(plan.outputs)]));
    demand(new Set(signatures).size === 1, "its plans' inputs or outputs differ");
    demand(this.at === this.end, "its index is too long");
    return { notes, buffers: this.buffers, kernels: this.kernels, plans };
  }

  take(size) {
    demand(size <= this.end - this.at, "its index ends early");
    return this.file.subarray(this.at, (this.at += size));
  }

  word() {
    this.take(4);
    return this.view.getUint32(this.at - 4, true);
  }

  long() {
    return this.word() + this.word() * 2 ** 32;
  }

  within(lowest, highest, what) {
    const word = this.word();
    demand(word >= lowest && word <= highest, `${what} is out of range`);
    return word;
  }

  each(read, count = this.word()) {
    const items = [];
    while (items.length < count) items.push(read());
    return items;
  }

  text() {
    const length = this.word();
    const padded = this.take(roundedUp(length + 1, 4));
    demand(padded.indexOf(0) === length, "a text is not terminated");
    return new TextDecoder("utf-8", { ignoreBOM: true }).decode(padded.slice(0, length));
  }

  blob(alignment) {
    const [start, size] = [this.long(), this.word()];
    demand(start % alignment === 0 && start + size <= this.file.length, "data lies outside the file");
    return this.file.subarray(start, start + size);
  }

  buffer() {
    const [size, data] = [this.within(1, 2 ** 31, "a buffer's size"), this.blob(ALIGNMENT)];
    demand(size % ALIGNMENT === 0 && data.length % 4 === 0 && data.length <= size, "a buffer's size is wrong");
    return { size, data };
  }

  kernel() {
    const [name, bits] = [this.text(), this.word()];
    if (bits >>> FEATURES.length) {
      fail("newer-bundle", `kernel \`${name}\` needs a feature that is newer than this player. Upgrade the player.`);
    }
    const features = FEATURES.filter((_, k) => (bits >>> k) & 1);
    const [units, sharedBytes] = [this.word(), this.word()];
    const scalarBytes = this.within(0, 128, "the size of a kernel's scalars");
    const count = this.within(1, 32, "the number of a kernel's bindings");
    const written = this.each(() => this.within(0, 1, "a binding's access"), count);
    demand(units && scalarBytes % 4 === 0, "a kernel's layout is wrong");
    const faults = this.each(() => ({ kind: this.within(0, 1, "a fault's kind"), message: this.text() }));
    const codes = new Map(this.each(() => [this.word(), this.code()]));
    return { name, features, units, sharedBytes, scalarBytes, written, faults, code: codes.get(WGSL) };
  }

  code() {
    return { entryPoint: this.text(), size: this.within(1, 2 ** 26, "a code's size"), deflated: this.blob(1) };
  }

  plan() {
    const [batchSize, inputs] = [this.word(), this.each(() => this.port())];
    for (const { buffer } of inputs) {
      demand(buffer !== FAULT_BUFFER && this.isScratch(buffer), "an input's buffer is taken");
    }
    return { batchSize, inputs, outputs: this.each(() => this.port()), steps: this.each(() => this.step()) };
  }

  isScratch(buffer) {
    return !this.buffers[buffer].data.length;
  }

  bufferNumber() {
    return this.within(0, this.buffers.length - 1, "a buffer's number");
  }

  port() {
    const [name, dtype] = [this.text(), Object.keys(DTYPES)[this.within(0, 7, "a dtype")]];
    const buffer = this.bufferNumber();
    const shape = this.each(() => this.word(), this.within(0, 32, "a rank"));
    const length = shape.includes(0) ? 0 : shape.reduce((product, size) => product * size, 1);
    const bytes = length * DTYPES[dtype].Stored.BYTES_PER_ELEMENT;
    demand(bytes <= this.buffers[buffer].size, "a tensor is larger than its buffer");
    return { name, dtype, shape, buffer, length, bytes: roundedUp(bytes, 4) };
  }

  step() {
    const kernel = this.within(0, this.kernels.length - 1, "a kernel's number");
    const grid = this.each(() => this.within(1, 65535, "a step's grid"), 2);
    const { written, scalarBytes } = this.kernels[kernel];
    const buffers = written.map(() => this.bufferNumber());
    buffers.forEach((buffer, k) => {
      const isOwn = this.isScratch(buffer) && buffers.indexOf(buffer) === buffers.lastIndexOf(buffer);
      demand(isOwn || !written[k], "a step writes a weight, or a buffer that it binds twice");
    });
    return { kernel, grid, buffers, scalars: this.take(scalarBytes).slice() };
  }
}

async function inflated({ size, deflated }) {
  const stream = new Blob([deflated.slice()]).stream().pipeThrough(new DecompressionStream("deflate-raw"));
  const code = await new Response(stream).arrayBuffer().catch(() => null);
  demand(code?.byteLength === size, "a kernel's code does not inflate");
  return new TextDecoder().decode(code);
}

// Tensors. Every float is given and returned as a Float32Array, whatever its width on the GPU.

const single = new Float32Array(1);
const singleBits = new Uint32Array(single.buffer);

function toF16(value) {
  const sign = value < 0 || Object.is(value, -0) ? 0x8000 : 0;
  const magnitude = Math.abs(value);
  if (!(magnitude < 65520)) return sign | (Number.isNaN(value) ? 0x7e00 : 0x7c00);
  single[0] = magnitude;
  const exponent = Math.max((singleBits[0] >>> 23) - 127, -14);
  const steps = magnitude * 2 ** (10 - exponent) + 2 ** 52 - 2 ** 52; // the addition rounds ties to even
  return sign | (((exponent + 14) << 10) + steps);
}

function fromF16(bits) {
  const [exponent, fraction] = [(bits >> 10) & 31, bits & 1023];
  const finite = exponent ? (1024 + fraction) * 2 ** (exponent - 25) : fraction * 2 ** -24;
  return (bits >> 15 ? -1 : 1) * (exponent < 31 ? finite : fraction ? NaN : Infinity);
}

function toBf16(value) {
  single[0] = value;
  return Number.isNaN(value) ? 0x7fc0 : (singleBits[0] + 0x7fff + ((singleBits[0] >>> 16) & 1)) >>> 16;
}

function fromBf16(bits) {
  singleBits[0] = bits << 16;
  return single[0];
}

// In the format's order. From `beyond` up, a number would round to infinity.
const DTYPES = {
  bool: { Given: Uint8Array, Stored: Uint8Array, store: (value) => Math.min(value, 1) },
  i8: { Given: Int8Array, Stored: Int8Array },
  u8: { Given: Uint8Array, Stored: Uint8Array },
  i32: { Given: Int32Array, Stored: Int32Array },
  u32: { Given: Uint32Array, Stored: Uint32Array },
  f16: { Given: Float32Array, Stored: Uint16Array, store: toF16, restore: fromF16, beyond: 65520 },
  bf16: { Given: Float32Array, Stored: Uint16Array, store: toBf16, restore: fromBf16, beyond: 2 ** 128 - 2 ** 119 },
  f32: { Given: Float32Array, Stored: Float32Array },
};

function asTensor({ name, dtype }, given) {
  if (given === undefined) fail("bad-argument", `input \`${name}\` is missing`);
  const tensor = ArrayBuffer.isView(given) ? { data: given } : given;
  const [wanted, kind] = [DTYPES[dtype].Given.name, tensor?.data?.[Symbol.toStringTag]];
  if (kind?.replace("Clamped", "") !== wanted) {
    fail("bad-argument", `input \`${name}\` takes a ${wanted}, not ${kind ?? given?.constructor?.name ?? given}`);
  }
  const { beyond } = DTYPES[dtype];
  const lost = beyond && tensor.data.find((value) => Math.abs(value) >= beyond && Number.isFinite(value));
  if (lost) fail("bad-argument", `input \`${name}\` holds ${lost}, which is too large for ${dtype}`);
  return tensor;
}

function stored({ dtype, bytes }, data) {
  const { Stored, store } = DTYPES[dtype];
  if (!store && data.byteLength === bytes) return data;
  const padded = new Stored(bytes / Stored.BYTES_PER_ELEMENT);
  padded.set(store ? Stored.from(data, store) : data);
  return padded;
}

function restored({ dtype, shape, length }, download, offset) {
  const { Given, Stored, restore } = DTYPES[dtype];
  const values = new Stored(download, offset, length);
  return { data: restore ? Given.from(values, restore) : values.slice(), shape: [...shape] };
}

// The device.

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
function requireFit(contents, gpu) {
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
function requireWholeLoops(info) {
  const named = `${info?.vendor} ${info?.architecture} ${info?.device} ${info?.description}`;
  if (/llvmpipe|^mesa /i.test(named))
    fail("unsupported", "this software driver (llvmpipe) may cut long loops short. Use a GPU, or SwiftShader.");
}

async function openDevice(contents) {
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
function watched(device, act) {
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

async function compile(device, { name, written, code }) {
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

class Model {
  #device;
  #ownsDevice;
  #plans = [];
  #faults;
  #buffers = [];
  #owned = [];
  #idle = []; // buffers for reading back, which no run is waiting on
  #downloadBytes = 0;
  #failure = null;

  static async open(contents, given) {
    if (given) requireFit(contents, given);
    if (given) requireWholeLoops(given.adapterInfo);
    const model = new Model(contents, given ?? (await openDevice(contents)), !given);
    try {
      const pipelines = await Promise.all(contents.kernels.map((kernel) => compile(model.#device, kernel)));
      await watched(model.#device, () => model.#prepare(contents, pipelines))[1];
    } catch (error) {
      model.destroy();
      throw error;
    }
    return model;
  }

  constructor({ notes, kernels, plans }, device, ownsDevice) {
    const described = (ports) => ports.map(({ name, dtype, shape }) => ({ name, dtype, shape: [...shape] }));
    /** Each is `{ name, dtype, shape }`, with the example's shape. */
    this.inputs = described(plans[0].inputs);
    this.outputs = described(plans[0].outputs);
    this.batchSizes = plans.map((plan) => plan.batchSize).sort((a, b) => a - b);
    this.metadata = Object.fromEntries([...notes].filter(([key]) => !key.startsWith("cubepy.")));
    [this.#device, this.#ownsDevice, this.#faults] = [device, ownsDevice, kernels.map((kernel) => kernel.faults)];
  }

  #allocate(size, usage) {
    this.#owned.push(this.#device.createBuffer({ size, usage: usage | GPUBufferUsage.COPY_DST }));
    return this.#owned.at(-1);
  }

  #prepare({ buffers, plans }, pipelines) {
    const device = this.#device;
    for (const { size, data } of buffers) {
      this.#buffers.push(this.#allocate(size, GPUBufferUsage.STORAGE | GPUBufferUsage.COPY_SRC));
      device.queue.writeBuffer(this.#buffers.at(-1), 0, data);
    }
    for (const plan of plans) {
      const uniforms = this.#allocate(ALIGNMENT * (plan.steps.length + 1), GPUBufferUsage.UNIFORM);
      const steps = plan.steps.map(({ kernel, grid, buffers, scalars }, k) => {
        device.queue.writeBuffer(uniforms, k * ALIGNMENT, scalars);
        const resources = buffers.map((number) => ({ buffer: this.#buffers[number] }));
        resources.push({ buffer: uniforms, offset: k * ALIGNMENT, size: ALIGNMENT });
        const entries = resources.map((resource, binding) => ({ binding, resource }));
        const { layout, pipeline } = pipelines[kernel];
        return { pipeline, grid, group: device.createBindGroup({ layout, entries }) };
      });
      let end = FAULT_BYTES;
      const outputs = plan.outputs.map((port) => ({ ...port, staged: (end += port.bytes) - port.bytes }));
      this.#plans.push({ inputs: plan.inputs, outputs, steps });
      this.#downloadBytes = Math.max(this.#downloadBytes, end);
    }
  }

  /** Takes a typed array, or `{ data, shape }`, for each input by name, and resolves to `{ data, shape }` for each
   *  output. Their lengths choose the batch size. They are copied at once, and runs may overlap. */
  async run(inputs) {
    if (this.#failure) throw this.#failure;
    const [plan, tensors] = this.#choosePlan(inputs ?? {});
    const [readable, verdict] = watched(this.#device, () => this.#submit(plan, tensors));
    // Firefox looks for finished work only every 100 ms, and whenever something is submitted.
    const reminder = setInterval(() => this.#device.queue.submit([]), 1);
    try {
      await Promise.all([verdict, readable.mapAsync(GPUMapMode.READ)]);
    } catch (error) {
      this.#failure ??= new CubepyError(error.code === "out-of-memory" ? error.code : "device-failed", error.message);
    }
    clearInterval(reminder);
    if (this.#failure) throw this.#failure;
    try {
      const download = readable.getMappedRange();
      this.#throwFault(new DataView(download, 0, FAULT_BYTES));
      return Object.fromEntries(plan.outputs.map((port) => [port.name, restored(port, download, port.staged)]));
    } finally {
      readable.unmap();
      this.#idle.push(readable);
    }
  }

  #choosePlan(inputs) {
    const ports = this.#plans[0].inputs;
    const names = ports.map((port) => port.name);
    if (ArrayBuffer.isView(inputs) || Object.keys(inputs).some((key) => !names.includes(key))) {
      fail("bad-argument", `run takes an object with the bundle's inputs, which are ${names.join(", ") || "none"}`);
    }
    const tensors = ports.map((port) => asTensor(port, inputs[port.name]));
    const fits = (port, { data, shape }) => port.length === data.length && `${shape ?? port.shape}` === `${port.shape}`;
    const plan = this.#plans.find((each) => each.inputs.every((port, k) => fits(port, tensors[k])));
    if (plan) return [plan, tensors];
    const taken = this.#plans.map((each) => each.inputs.map(({ name, shape }) => `${name} [${shape}]`).join(", "));
    const given = tensors.map(
      ({ data, shape }, k) => `${names[k]} ${shape ? `[${shape}] ` : ""}of ${data.length} values`,
    );
    return fail("bad-argument", `the bundle takes ${taken.join(" or ")}, not ${given.join(", ")}`);
  }

  #submit({ inputs, outputs, steps }, tensors) {
    const [device, buffers] = [this.#device, this.#buffers];
    const readable = this.#idle.pop() ?? this.#allocate(this.#downloadBytes, GPUBufferUsage.MAP_READ);
    inputs.forEach((port, k) => device.queue.writeBuffer(buffers[port.buffer], 0, stored(port, tensors[k].data)));
    const encoder = device.createCommandEncoder();
    encoder.clearBuffer(buffers[FAULT_BUFFER]);
    const pass = encoder.beginComputePass();
    for (const { pipeline, group, grid } of steps) {
      pass.setPipeline(pipeline);
      pass.setBindGroup(0, group);
      pass.dispatchWorkgroups(...grid);
    }
    pass.end();
    for (const { buffer, staged, bytes } of [{ buffer: FAULT_BUFFER, staged: 0, bytes: FAULT_BYTES }, ...outputs]) {
      encoder.copyBufferToBuffer(buffers[buffer], 0, readable, staged, bytes);
    }
    device.queue.submit([encoder.finish()]);
    return readable;
  }

  /** In a fault's message, each of the characters 1 to 4 stands for the next word that the kernel reported. */
  #throwFault(words) {
    const token = words.getUint32(0, true);
    if (!token) return;
    const fault = this.#faults[token - 1]?.[words.getUint32(4, true)];
    if (!fault) fail("bad-bundle", "a kernel reported a fault that the bundle does not list");
    const shown = {
      "\x01": (at) => words.getInt32(at, true),
      "\x02": (at) => words.getUint32(at, true),
      "\x03": (at) => Number(words.getFloat32(at, true).toPrecision(7)),
      "\x04": (at) => (words.getUint32(at, true) ? "True" : "False"),
    };
    let at = 4;
    fail(
      "kernel-fault",
      fault.message.replace(/[\x01-\x04]/g, (mark) => ((at += 4) < FAULT_BYTES ? shown[mark](at) : "")),
    );
  }

  /** Frees the model's memory on the GPU. */
  destroy() {
    this.#failure = new CubepyError("bad-argument", "the model was destroyed");
    this.#owned.forEach((buffer) => buffer.destroy());
    if (this.#ownsDevice) this.#device.destroy();
  }
}

async function bytesOf(source) {
  source = await source;
  if (typeof source === "string" || source instanceof URL) {
    source = await fetch(source).catch((error) => fail("bad-argument", `cannot fetch ${source}: ${error.message}`));
  }
  if (source?.ok === false) fail("bad-argument", `cannot fetch ${source.url}: ${source.status} ${source.statusText}`);
  if (typeof source?.arrayBuffer === "function") source = await source.arrayBuffer();
  if (ArrayBuffer.isView(source)) return new Uint8Array(source.buffer, source.byteOffset, source.byteLength);
  if (source instanceof ArrayBuffer) return new Uint8Array(source);
  return fail("bad-argument", "load takes a URL, a Response, a Blob, an ArrayBuffer or a view of one");
}

/** A model from a URL, a Response, a Blob or bytes. It opens a GPUDevice of its own, unless it is given `device`. */
export async function load(source, { device } = {}) {
  return Model.open(new Reader(await bytesOf(source)).contents(), device);
}
