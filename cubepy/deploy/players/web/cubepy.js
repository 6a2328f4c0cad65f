// The cubepy player: runs a bundle from `cubepy export` on WebGPU.
//
//     const model = await load("model.cube");
//     const { output } = await model.run({ x: pixels });  // output.data, output.shape

/** The newest format of bundle that this player opens. */
export const FORMAT = 2;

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
const [SCRATCH, WEIGHT, STATE, RANDOM_STATE] = [0, 1, 2, 3];
const [CONSTANT, DIM, LESS] = [0, 1, 7];
const [MAX_SIZE, MAX_CUBES_PER_AXIS] = [2 ** 31 - 1, 65535];
const FEATURES = [
  { name: "shader-f16", words: "f16 arithmetic" },
  { name: "subgroups", words: "plane operations" },
];

const roundedUp = (size, multiple) => Math.ceil(size / multiple) * multiple;

function demand(condition, problem) {
  if (!condition) fail("bad-bundle", `the bundle is malformed: ${problem}`);
}

/** Refuses an index that breaks any rule of the format. Format 1 becomes one entry whose expressions are constants. */
class Reader {
  constructor(index, { format, size, indexEnd }) {
    Object.assign(this, { index, format, fileBytes: size, at: 0, dataStart: size, dataEnd: indexEnd });
    this.view = new DataView(index.buffer);
  }

  contents() {
    const notes = new Map(this.each(() => [this.text(), this.text()]));
    this.buffers = this.each(() => this.buffer());
    demand(this.buffers.length && this.isScratch(FAULT_BUFFER), "it has no buffer for faults");
    demand(this.buffers.filter(({ kind }) => kind === RANDOM_STATE).length < 2, "it has two random states");
    this.kernels = this.each(() => this.kernel());
    if (this.format === 1) this.statedWork = (notes.get("cubepy.work") ?? "").matchAll(/[0-9]{1,18}/g);
    const entries = this.format === 1 ? [{ name: "", dims: [], plans: this.plans([]) }] : this.each(() => this.entry());
    demand(entries.length, "it has no entry");
    demand(new Set(entries.map(({ name }) => name)).size === entries.length, "two entries have the same name");
    demand(this.at === this.index.length, "its index is too long");
    return { notes, buffers: this.buffers, kernels: this.kernels, entries };
  }

  take(size) {
    demand(size <= this.index.length - this.at, "its index ends early");
    return this.index.subarray(this.at, (this.at += size));
  }

  word() {
    this.take(4);
    return this.view.getUint32(this.at - 4, true);
  }

  within(lowest, highest, what) {
    const word = this.word();
    demand(word >= lowest && word <= highest, `${what} is out of range`);
    return word;
  }

  each(read, count = this.word()) {
    const items = [];
    while (items.length < count) items.push(read(items.length));
    return items;
  }

  text() {
    const length = this.word();
    const padded = this.take(roundedUp(length + 1, 4));
    demand(padded.indexOf(0) === length, "a text is not terminated");
    return new TextDecoder("utf-8", { ignoreBOM: true }).decode(padded.slice(0, length));
  }

  blob(alignment) {
    const [start, length] = [this.word() + this.word() * 2 ** 32, this.word()];
    demand(start % alignment === 0 && start + length <= this.fileBytes, "data lies outside the file");
    return { start, length };
  }

  buffer() {
    const size = this.within(1, 2 ** 31, "a buffer's size");
    const kind = this.format > 1 && this.within(0, RANDOM_STATE, "a buffer's kind");
    const data = this.blob(ALIGNMENT);
    demand(size % ALIGNMENT === 0 && data.length % 4 === 0 && data.length <= size, "a buffer's size is wrong");
    if (this.format === 1) return { size, kind: data.length ? WEIGHT : SCRATCH, data };
    if (data.length) {
      demand(kind !== SCRATCH, "a scratch buffer has data");
      demand(data.start >= this.dataEnd, "its data is out of order");
      [this.dataStart, this.dataEnd] = [Math.min(this.dataStart, data.start), data.start + data.length];
    }
    return { size, kind, data };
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
    const code = { entryPoint: this.text(), size: this.within(1, 2 ** 26, "a code's size"), data: this.blob(1) };
    demand(!code.data.length || code.data.start + code.data.length <= this.dataStart, "its data is out of order");
    return code;
  }

  entry() {
    const name = this.text();
    this.within(0, 2, "what an entry returns");
    const dims = this.each(() => ({ name: this.text(), min: this.word(), max: this.word(), multipleOf: this.word() }));
    for (const { name, min, max, multipleOf } of dims) {
      demand(name && min <= max - (max % multipleOf) && max && max <= MAX_SIZE, "a dim's bounds are wrong");
    }
    return { name, dims, plans: this.plans(dims) };
  }

  plans(dims) {
    this.dims = dims;
    const plans = this.each(() => this.plan());
    demand(plans.length, "it has no plan");
    const signature = ({ inputs, outputs }) => [
      inputs.map(({ name, dtype, axes }) => [name, dtype, axes.length]),
      outputs.map(({ name, dtype }) => [name, dtype]),
    ];
    const signatures = plans.map((plan) => JSON.stringify(signature(plan)));
    demand(new Set(signatures).size === 1, "its plans' inputs or outputs differ");
    return plans;
  }

  plan() {
    this.expressions = [];
    const plan = this.format === 1 ? { batchSize: this.word(), guards: [], words: [] } : this.sizes();
    const inputs = this.each(() => this.port());
    for (const { buffer, shape } of inputs) {
      demand(!shape.includes(null), "an input's axis is neither a constant nor a dim");
      demand(buffer !== FAULT_BUFFER && this.isScratch(buffer), "an input's buffer is taken");
    }
    const axes = new Set(inputs.flatMap(({ shape }) => shape));
    for (const dim of this.dims) demand(axes.has(dim), "a dim is the axis of no input");
    const [outputs, steps] = [this.each(() => this.port()), this.each(() => this.step())];
    return { batchSize: inputs[0]?.shape[0] ?? 1, ...plan, expressions: this.expressions, inputs, outputs, steps };
  }

  sizes() {
    this.expressions = this.each((number) => this.expression(number));
    const [guards, sizesBuffer] = [this.each(() => this.expressionNumber()), this.bufferNumber()];
    const words = this.each(() => this.expressionNumber());
    const fits = sizesBuffer !== FAULT_BUFFER && 4 * words.length <= this.buffers[sizesBuffer].size;
    demand(!words.length || (fits && this.isScratch(sizesBuffer)), "a plan's sizes buffer is wrong");
    return { guards, sizesBuffer, words };
  }

  /** A constant is its own `left`. */
  expression(number) {
    const operation = this.within(0, OPERATIONS.length - 1, "an operation");
    if (operation === CONSTANT) return { operation, left: (this.take(8), this.view.getBigInt64(this.at - 8, true)) };
    const left =
      operation === DIM ? this.within(0, this.dims.length - 1, "a dim's number") : this.expressionNumber(number);
    return { operation, left, right: this.expressionNumber(operation > DIM && operation <= LESS ? number : 1) };
  }

  expressionNumber(count = this.expressions.length) {
    return this.within(0, count - 1, "an expression's number");
  }

  /** The number of a new expression, for a value that format 1 states. */
  constant(value) {
    return this.expressions.push({ operation: CONSTANT, left: BigInt(value) }) - 1;
  }

  isScratch(buffer) {
    return this.buffers[buffer].kind === SCRATCH;
  }

  bufferNumber() {
    return this.within(0, this.buffers.length - 1, "a buffer's number");
  }

  /** Its `axes` are expressions. Its `shape` has a number, a dim or else null for each. */
  port() {
    const [name, dtype] = [this.text(), Object.keys(DTYPES)[this.within(0, 7, "a dtype")]];
    const buffer = this.bufferNumber();
    const axis = () => (this.format === 1 ? this.constant(this.word()) : this.expressionNumber());
    const axes = this.each(axis, this.within(0, 32, "a rank"));
    const shape = axes
      .map((number) => this.expressions[number])
      .map(({ operation: op, left }) => (op === CONSTANT ? asAxis(left) : op === DIM ? this.dims[left] : null));
    const port = { name, dtype, buffer, axes, shape, room: this.buffers[buffer].size };
    if (shape.every(Number.isInteger)) sized(port, shape);
    return port;
  }

  step() {
    const kernel = this.within(0, this.kernels.length - 1, "a kernel's number");
    const side = () => this.within(1, MAX_CUBES_PER_AXIS, "a step's grid");
    const [cubes, work] =
      this.format === 1
        ? [this.constant(side() * side()), this.constant(this.statedWork.next().value?.[0] ?? 0)]
        : [this.expressionNumber(), this.expressionNumber()];
    const { written, scalarBytes, units, sharedBytes } = this.kernels[kernel];
    const buffers = written.map(() => this.bufferNumber());
    buffers.forEach((buffer, k) => {
      const isOwn = this.buffers[buffer].kind !== WEIGHT && buffers.indexOf(buffer) === buffers.lastIndexOf(buffer);
      demand(isOwn || !written[k], "a step writes a weight, or a buffer that it binds twice");
    });
    // Where the bundle is silent about work, a kernel with shared memory counts as a product.
    const workOfCube = units * (sharedBytes ? 2 ** 16 : 2 ** 9);
    return { kernel, cubes, work, workOfCube, buffers, scalars: this.take(scalarBytes).slice() };
  }
}

async function inflated({ size, pieces }) {
  const stream = new Blob(pieces).stream().pipeThrough(new DecompressionStream("deflate-raw"));
  const code = await new Response(stream).arrayBuffer().catch(() => null);
  demand(code?.byteLength === size, "a kernel's code does not inflate");
  return new TextDecoder().decode(code);
}

// The file, which passes through one block of memory.

const BLOCK_BYTES = 4 << 20;

/** Table k, at 256 * k, is for a byte and then k bytes of zero. */
const CRC_TABLES = Int32Array.from({ length: 1024 }, (_, number) => {
  let value = number & 255;
  for (let bit = 8 * (number >> 8) + 8; bit; bit--) value = (value >>> 1) ^ (value & 1 ? 0xedb88320 : 0);
  return value;
});

function crc32(earlier, view, start, end) {
  const tables = CRC_TABLES;
  let [crc, at] = [~earlier, start];
  for (; at + 4 <= end; at += 4) {
    crc ^= view.getInt32(at, true);
    const low = tables[768 + (crc & 255)] ^ tables[512 + ((crc >>> 8) & 255)];
    crc = low ^ tables[256 + ((crc >>> 16) & 255)] ^ tables[crc >>> 24];
  }
  for (; at < end; at++) crc = (crc >>> 8) ^ tables[(crc ^ view.getUint8(at)) & 255];
  return ~crc >>> 0;
}

function asBytes(source) {
  if (ArrayBuffer.isView(source)) return new Uint8Array(source.buffer, source.byteOffset, source.byteLength);
  if (source instanceof ArrayBuffer) return new Uint8Array(source);
  return fail("bad-argument", "load takes a URL, a Response, a Blob, a ReadableStream of bytes, or bytes");
}

async function streamOf(source, signal) {
  source = await source;
  if (typeof source === "string" || source instanceof URL) {
    const failed = (error) => fail("bad-argument", `cannot fetch ${source}: ${error.message}`);
    source = await fetch(source, { signal }).catch(failed);
  }
  if (source?.ok === false) fail("bad-argument", `cannot fetch ${source.url}: ${source.status} ${source.statusText}`);
  const stream = source?.body ?? source?.stream?.() ?? source;
  if (stream?.locked || source?.bodyUsed) fail("bad-argument", "the bundle's stream has been read already");
  if (typeof stream?.getReader === "function") return stream;
  const bytes = asBytes(typeof source?.arrayBuffer === "function" ? await source.arrayBuffer() : source);
  return new ReadableStream({ start: (controller) => (controller.enqueue(bytes), controller.close()) });
}

class Download {
  #reader;
  #onProgress;
  #signal;
  #header;
  #lent; // if the stream can fill it, so that its chunks do not pile up as garbage
  #ended;
  #chunk = new Uint8Array(); // what is left of the stream's last one
  #block = new Uint8Array(BLOCK_BYTES);
  #view = new DataView(this.#block.buffer);
  #start = 0; // of the block, in the file
  #filled = 0;
  #checksum = 0; // of all before the block

  constructor(stream, onProgress, signal) {
    [this.#onProgress, this.#signal] = [onProgress, signal];
    try {
      [this.#reader, this.#lent] = [stream.getReader({ mode: "byob" }), new Uint8Array(BLOCK_BYTES / 4)];
      // Some sources close without giving the lent memory back, and the last read then never settles.
      this.#ended = this.#reader.closed.then(() => new Promise((end) => setTimeout(end, 0, { done: true })));
    } catch {
      this.#reader = stream.getReader();
    }
    signal?.addEventListener("abort", this.close);
  }

  close = () => {
    this.#signal?.removeEventListener("abort", this.close);
    this.#reader.cancel().catch(() => {});
  };

  /** False if the file ends before the block has `size` bytes. */
  async #fill(size) {
    const failed = (error) => fail("bad-argument", `cannot read the bundle: ${error?.message ?? error}`);
    while (this.#filled < size) {
      this.#signal?.throwIfAborted();
      if (!this.#chunk.length) {
        const reading = this.#lent ? Promise.race([this.#reader.read(this.#lent), this.#ended]) : this.#reader.read();
        const { done, value } = await reading.catch(failed);
        this.#lent &&= new Uint8Array(value?.buffer ?? 1);
        if (done) return false;
        this.#chunk = asBytes(value);
      }
      const piece = this.#chunk.subarray(0, size - this.#filled);
      this.#block.set(piece, this.#filled);
      this.#filled += piece.length;
      this.#chunk = this.#chunk.subarray(piece.length);
      if (this.#header) this.#onProgress?.({ loaded: this.#start + this.#filled, total: this.#header.size });
    }
    return true;
  }

  async #readHeader() {
    const isWhole = await this.#fill(HEADER_BYTES);
    if (MAGIC.slice(0, this.#filled).some((byte, k) => this.#block[k] !== byte)) {
      fail("bad-bundle", "this is not a cubepy bundle. Make one with `cubepy export`.");
    }
    if (!isWhole) {
      fail("bad-bundle", `the bundle is truncated: it has ${this.#filled} bytes, which is less than a header`);
    }
    const [format, checksum] = [8, 12].map((at) => this.#view.getUint32(at, true));
    const [size, indexEnd] = [16, 24].map((at) => Number(this.#view.getBigUint64(at, true)));
    if (format > FORMAT) {
      fail("newer-bundle", `the bundle has format ${format}, which is newer than ${FORMAT}. Upgrade the player.`);
    }
    this.#header = { format, checksum, size, indexEnd };
  }

  /** Gives each target's `take` its part of the file, in pieces with their offsets in it. Stops with the block that
   *  reaches `end`, or else checks the whole file. `pause` is awaited between blocks. */
  async deliver(targets, end = Infinity, pause = null) {
    const { size, checksum } = this.#header;
    for (;;) {
      const isFull = await this.#fill(BLOCK_BYTES);
      const reached = this.#start + this.#filled;
      if (reached > size) fail("bad-bundle", `the bundle was altered: it has more than its ${size} bytes`);
      if (reached < size && !isFull) {
        fail("bad-bundle", `the bundle is truncated: it has ${reached} of its ${size} bytes`);
      }
      for (const { start, length, take } of targets) {
        const [from, to] = [Math.max(start, this.#start), Math.min(start + length, reached)];
        if (from < to) take(this.#block.subarray(from - this.#start, to - this.#start), from - start);
      }
      if (reached >= end) return;
      const crc = crc32(this.#checksum, this.#view, this.#start ? 0 : CHECKED_FROM, this.#filled);
      if (!isFull) {
        if (crc !== checksum) fail("bad-bundle", "the bundle was altered or damaged: its checksum does not match");
        return;
      }
      [this.#start, this.#filled, this.#checksum] = [reached, 0, crc];
      await pause?.(reached);
    }
  }

  async contents() {
    await this.#readHeader();
    const { format, size, indexEnd } = this.#header;
    const pieces = [];
    const index = { start: HEADER_BYTES, length: indexEnd - HEADER_BYTES, take: (piece) => pieces.push(piece.slice()) };
    try {
      demand(format > 0 && indexEnd >= HEADER_BYTES && indexEnd <= size, "its header is wrong");
      await this.deliver([index], indexEnd);
      return new Reader(new Uint8Array(await new Blob(pieces).arrayBuffer()), this.#header).contents();
    } catch (error) {
      if (/-bundle$/.test(error?.code)) await this.deliver([]); // damage is the likelier cause
      throw error;
    }
  }
}

// Sizes. Expressions are evaluated as BigInts, and must fit in an i64.

// In the format's order.
const OPERATIONS = [
  null,
  null,
  (a, b) => a + b,
  (a, b) => a * b,
  (a, b) => (demand(b > 0n, "a size is divided by a number that is not positive"), a / b - BigInt(a % b < 0n)),
  (a, b) => (a < b ? a : b),
  (a, b) => (a > b ? a : b),
  (a, b) => BigInt(a < b),
  (a) => (demand(a >= 0n, "an operand is out of range"), BigInt(a && a.toString(2).length)),
  (a) => (demand(a >= 0n && a <= 62n, "an operand is out of range"), 1n << a),
];

/** Extends `values` to the first `count` expressions. */
function evaluate(expressions, sizes, values, count) {
  while (values.length < count) {
    const { operation, left, right } = expressions[values.length];
    const value =
      operation > DIM ? OPERATIONS[operation](values[left], values[right]) : operation ? BigInt(sizes[left]) : left;
    demand(BigInt.asIntN(64, value) === value, "a size overflows");
    values.push(value);
  }
}

function asAxis(value) {
  demand(value >= 0 && value <= MAX_SIZE, "an axis is out of range");
  return Number(value);
}

const lengthOf = (shape) => (shape.includes(0) ? 0 : shape.reduce((product, size) => product * size, 1));

function sized(port, shape) {
  const length = lengthOf(shape);
  const bytes = roundedUp(length * DTYPES[port.dtype].Stored.BYTES_PER_ELEMENT, 4);
  demand(bytes <= port.room, "a tensor is larger than its buffer");
  return { ...port, shape, length, bytes };
}

/** The tensor's shape, if it has the port's fixed axes. Where it states none, its length may settle one dim. */
function shapeFor(port, { data, shape }) {
  if (!shape) {
    const fixed = port.shape.filter(Number.isInteger);
    if (fixed.length < port.shape.length - 1) {
      fail("bad-argument", `input \`${port.name}\` has several dims, so give it as { data, shape }`);
    }
    shape = port.shape.map((axis) => (axis.name === undefined ? axis : data.length / lengthOf(fixed)));
  }
  const fits = (size, k) => Number.isInteger(size) && (size === port.shape[k] || !Number.isInteger(port.shape[k]));
  return shape.length === port.shape.length && shape.every(fits) && lengthOf(shape) === data.length ? shape : null;
}

/** The size of each dim. */
function boundDims(dims, ports, shapes) {
  const sizes = new Map();
  ports.forEach((port, k) =>
    port.shape.forEach((dim, axis) => {
      if (Number.isInteger(dim)) return;
      const size = shapes[k][axis];
      const refuse = (rule) =>
        fail("bad-argument", `dim \`${dim.name}\` ${rule} axis ${axis} of input \`${port.name}\` is ${size}`);
      if (size < dim.min || size > dim.max) refuse(`must be from ${dim.min} to ${dim.max}, and`);
      if (size % dim.multipleOf) refuse(`must be a multiple of ${dim.multipleOf}, and`);
      if ((sizes.get(dim) ?? size) !== size) refuse(`is ${sizes.get(dim)}, but`);
      sizes.set(dim, size);
    }),
  );
  return dims.map((dim) => sizes.get(dim));
}

const MAX_SUBMITTED_WORK = 4e10; // a modest GPU takes about 0.2 s for that much

/** The steps that have cubes, cut so that no watchdog resets the GPU. */
function submissionsOf(steps, values) {
  const submissions = [[]];
  let left = MAX_SUBMITTED_WORK;
  for (const step of steps) {
    const [cubes, stated] = [Number(values[step.cubes]), Number(values[step.work])];
    demand(cubes >= 0 && cubes <= MAX_SIZE, "a step's grid is out of range");
    demand(stated >= 0, "a step's work is out of range");
    if (!cubes) continue;
    const [rows, work] = [Math.ceil(cubes / MAX_CUBES_PER_AXIS), stated || cubes * step.workOfCube];
    if ((left -= work) < 0 && submissions.at(-1).length) {
      submissions.push([]);
      left = MAX_SUBMITTED_WORK - work;
    }
    submissions.at(-1).push({ step, columns: Math.ceil(cubes / rows), rows });
  }
  return submissions;
}

/** All that a run needs to know, or null if a guard fails. Expressions after the guards may then be undefined. */
function sizedPlan({ expressions, guards, sizesBuffer, words, inputs, outputs, steps }, sizes) {
  const values = [];
  for (const guard of guards) evaluate(expressions, sizes, values, guard + 1);
  if (!guards.every((guard) => values[guard])) return null;
  evaluate(expressions, sizes, values, expressions.length);
  const sizedPort = (port) => sized(port, port.axes.map((number) => asAxis(values[number])));
  let end = FAULT_BYTES;
  return {
    inputs: inputs.map(sizedPort),
    outputs: outputs.map(sizedPort).map((port) => ({ ...port, staged: (end += port.bytes) - port.bytes })),
    downloadBytes: end,
    sizesBuffer,
    words: Uint32Array.from(words, (number) => Number(BigInt.asUintN(32, values[number]))),
    submissions: submissionsOf(steps, values),
  };
}

const described = ({ name, dtype, shape }) => ({ name, dtype, shape: shape.map((axis) => axis?.name ?? axis) });

function choosePlan({ dims, plans }, tensors) {
  let hasCandidate = false;
  for (const plan of plans) {
    const shapes = plan.inputs.map((port, k) => shapeFor(port, tensors[k]));
    if (shapes.includes(null)) continue;
    hasCandidate = true;
    const sizes = boundDims(dims, plan.inputs, shapes);
    if (plan.last?.key !== `${sizes}`) plan.last = { key: `${sizes}`, sized: sizedPlan(plan, sizes) };
    if (plan.last.sized) return plan.last.sized;
  }
  if (hasCandidate) fail("bad-argument", "the bundle has no plan for these sizes");
  const listed = (ports) => ports.map(described).map(({ name, shape }) => `${name} [${shape}]`);
  const taken = new Set(plans.map((plan) => listed(plan.inputs).join(", ")));
  const given = tensors.map(
    ({ data, shape }, k) => `${plans[0].inputs[k].name} ${shape ? `[${shape}] ` : ""}of ${data.length} values`,
  );
  return fail("bad-argument", `the bundle takes ${[...taken].join(" or ")}, not ${given.join(", ")}`);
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

/** Tokenizers give 64-bit integers. */
function narrowed(name, dtype, data) {
  const values = DTYPES[dtype].Given.from(data, Number);
  const lost = data.find((value, k) => Number(value) !== values[k]);
  if (lost) fail("bad-argument", `input \`${name}\` holds ${lost}, which does not fit in ${dtype}`);
  return values;
}

function asTensor({ name, dtype }, given) {
  if (given === undefined) fail("bad-argument", `input \`${name}\` is missing`);
  const { data, shape: axes } = ArrayBuffer.isView(given) ? { data: given } : (given ?? {});
  const [wanted, kind] = [DTYPES[dtype].Given.name, data?.[Symbol.toStringTag]];
  const shape = axes == null ? null : Array.from(axes.length === undefined ? [axes] : axes, Number);
  if (kind === "BigInt64Array" && /^[iu]/.test(dtype)) return { data: narrowed(name, dtype, data), shape };
  if (kind?.replace("Clamped", "") !== wanted) {
    fail("bad-argument", `input \`${name}\` takes a ${wanted}, not ${kind ?? given?.constructor?.name ?? given}`);
  }
  const { beyond } = DTYPES[dtype];
  const lost = beyond && data.find((value) => Math.abs(value) >= beyond && Number.isFinite(value));
  if (lost) fail("bad-argument", `input \`${name}\` holds ${lost}, which is too large for ${dtype}`);
  return { data, shape };
}

function asTensors(ports, inputs) {
  const names = ports.map((port) => port.name);
  if (ArrayBuffer.isView(inputs) || Object.keys(inputs).some((key) => !names.includes(key))) {
    fail("bad-argument", `run takes an object with the bundle's inputs, which are ${names.join(", ") || "none"}`);
  }
  return ports.map((port) => asTensor(port, inputs[port.name]));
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

/** Firefox looks for finished work only every 100 ms, and whenever something is submitted. */
function finished(device, promise) {
  const reminder = setInterval(() => device.queue.submit([]), 1);
  return promise.finally(() => clearInterval(reminder));
}

const MAX_QUEUED_BYTES = 4 * BLOCK_BYTES; // the browser holds a copy of each write until the GPU has taken it
const NEEDS_RESET = "a run failed, and left the state unspecified. Call reset().";

class Model {
  #device;
  #ownsDevice;
  #faults;
  #buffers = [];
  #state = []; // each buffer of it, with the pieces that it starts with
  #randomState = null;
  #sinceReset = { hasFaulted: false, lastRun: null };
  #owned = new Set();
  #idle = []; // buffers for reading back, which no run is waiting on
  #failure = null;

  static async open(download, given, signal) {
    const contents = await download.contents();
    if (given) requireFit(contents, given);
    if (given) requireWholeLoops(given.adapterInfo);
    const model = new Model(contents, given ?? (await openDevice(contents)), !given);
    try {
      await model.#fill(contents, download);
      const pipelines = await Promise.all(contents.kernels.map((kernel) => compile(model.#device, kernel)));
      const plans = contents.entries.flatMap((entry) => entry.plans);
      await watched(model.#device, () => plans.forEach((plan) => model.#bind(plan, pipelines)))[1];
      signal?.throwIfAborted();
    } catch (error) {
      model.destroy();
      throw error;
    }
    return model;
  }

  constructor({ notes, kernels, entries }, device, ownsDevice) {
    this.entries = Object.fromEntries(entries.map((entry) => [entry.name, this.#describe(entry)]));
    const { inputs, outputs, dims, batchSizes } = this.entries[entries[0].name];
    Object.assign(this, { inputs, outputs, dims, batchSizes });
    this.metadata = Object.fromEntries([...notes].filter(([key]) => !key.startsWith("cubepy.")));
    [this.#device, this.#ownsDevice, this.#faults] = [device, ownsDevice, kernels.map((kernel) => kernel.faults)];
  }

  #describe(entry) {
    const { dims, plans } = entry;
    return {
      inputs: plans[0].inputs.map(described),
      outputs: plans[0].outputs.map(described),
      dims: Object.fromEntries(dims.map(({ name, ...bounds }) => [name, bounds])),
      batchSizes: [...new Set(plans.map((plan) => plan.batchSize))].filter(Number.isInteger).sort((a, b) => a - b),
      run: (inputs) => this.#run(entry, inputs ?? {}),
    };
  }

  #allocate(size, usage) {
    const buffer = this.#device.createBuffer({ size, usage: usage | GPUBufferUsage.COPY_DST });
    this.#owned.add(buffer);
    return buffer;
  }

  /** Sends the weights to the GPU as they arrive. Code is only gathered, since the checksum comes last. */
  async #fill({ buffers, kernels }, download) {
    const device = this.#device;
    const usage = GPUBufferUsage.STORAGE | GPUBufferUsage.COPY_SRC;
    await watched(device, () => (this.#buffers = buffers.map(({ size }) => this.#allocate(size, usage))))[1];
    const verdicts = [];
    const ofBuffers = buffers.map(({ kind, data }, number) => {
      const [buffer, pieces] = [this.#buffers[number], []];
      if (kind === STATE) this.#state.push({ buffer, pieces });
      if (kind === RANDOM_STATE) this.#randomState = buffer;
      const take = (piece, offset) => {
        if (kind === STATE) pieces.push([offset, piece.slice()]);
        verdicts.push(watched(device, () => device.queue.writeBuffer(buffer, offset, piece))[1].catch((why) => why));
      };
      return { ...data, take };
    });
    const ofCodes = kernels.map(({ code }) => {
      code.pieces = [];
      return { ...code.data, take: (piece) => code.pieces.push(piece.slice()) };
    });
    const pause = (at) => at % MAX_QUEUED_BYTES || finished(device, device.queue.onSubmittedWorkDone());
    await download.deliver([...ofBuffers, ...ofCodes], Infinity, pause);
    const objection = (await Promise.all(verdicts)).find((verdict) => verdict instanceof Error);
    if (objection) throw objection;
  }

  #bind({ steps }, pipelines) {
    const device = this.#device;
    const uniforms = this.#allocate(ALIGNMENT * (steps.length + 1), GPUBufferUsage.UNIFORM);
    steps.forEach((step, k) => {
      device.queue.writeBuffer(uniforms, k * ALIGNMENT, step.scalars);
      const resources = step.buffers.map((number) => ({ buffer: this.#buffers[number] }));
      resources.push({ buffer: uniforms, offset: k * ALIGNMENT, size: ALIGNMENT });
      const entries = resources.map((resource, binding) => ({ binding, resource }));
      const { layout, pipeline } = pipelines[step.kernel];
      Object.assign(step, { pipeline, group: device.createBindGroup({ layout, entries }) });
    });
  }

  /** Runs the only entry. It takes a typed array, or `{ data, shape }`, for each input by name, and resolves to
   *  `{ data, shape }` for each output. Inputs are copied at once. Runs may overlap, and take effect in order. */
  async run(inputs) {
    const names = Object.keys(this.entries);
    if (names.length === 1) return this.entries[names[0]].run(inputs);
    return fail("bad-argument", `the bundle's entries are ${names.join(", ")}. Call model.entries[name].run().`);
  }

  async #run(entry, inputs) {
    if (this.#failure) throw this.#failure;
    const sinceReset = this.#sinceReset;
    if (sinceReset.hasFaulted) fail("bad-argument", NEEDS_RESET);
    const tensors = asTensors(entry.plans[0].inputs, inputs);
    const plan = choosePlan(entry, tensors);
    const [readable, verdict] = watched(this.#device, () => this.#submit(plan, tensors));
    const outputs = this.#collect(plan, readable, [verdict, sinceReset.lastRun], sinceReset);
    if (this.#state.length) sinceReset.lastRun = Promise.allSettled([outputs]).then(() => {});
    return outputs;
  }

  /** With state, `awaited` holds the run before, whose fault would spoil this one. */
  async #collect({ outputs, downloadBytes }, readable, awaited, sinceReset) {
    try {
      await finished(this.#device, Promise.all([...awaited, readable.mapAsync(GPUMapMode.READ, 0, downloadBytes)]));
    } catch (error) {
      this.#failure ??= new CubepyError(error.code === "out-of-memory" ? error.code : "device-failed", error.message);
    }
    if (this.#failure) throw this.#failure;
    try {
      if (sinceReset.hasFaulted) fail("bad-argument", NEEDS_RESET);
      const download = readable.getMappedRange(0, downloadBytes);
      const words = new DataView(download, 0, FAULT_BYTES);
      sinceReset.hasFaulted = this.#state.length > 0 && words.getUint32(0, true) > 0;
      this.#throwFault(words);
      return Object.fromEntries(outputs.map((port) => [port.name, restored(port, download, port.staged)]));
    } finally {
      readable.unmap();
      this.#idle.push(readable);
    }
  }

  /** One that is too small is replaced, with room to spare, so that growing outputs seldom allocate. */
  #readable(size) {
    const idle = this.#idle.pop();
    if (idle?.size >= size) return idle;
    idle?.destroy();
    this.#owned.delete(idle);
    const doubled = Math.min(2 * (idle?.size ?? 0), this.#device.limits.maxBufferSize);
    return this.#allocate(Math.max(size, doubled), GPUBufferUsage.MAP_READ);
  }

  #submit({ inputs, outputs, downloadBytes, sizesBuffer, words, submissions }, tensors) {
    const [device, buffers, readable] = [this.#device, this.#buffers, this.#readable(downloadBytes)];
    inputs.forEach((port, k) => device.queue.writeBuffer(buffers[port.buffer], 0, stored(port, tensors[k].data)));
    if (words.length) device.queue.writeBuffer(buffers[sizesBuffer], 0, words);
    for (const dispatches of submissions) {
      const encoder = device.createCommandEncoder();
      if (dispatches === submissions[0]) encoder.clearBuffer(buffers[FAULT_BUFFER]);
      const pass = encoder.beginComputePass();
      for (const { step, columns, rows } of dispatches) {
        pass.setPipeline(step.pipeline);
        pass.setBindGroup(0, step.group);
        pass.dispatchWorkgroups(columns, rows);
      }
      pass.end();
      if (dispatches === submissions.at(-1)) {
        for (const { buffer, staged, bytes } of [{ buffer: FAULT_BUFFER, staged: 0, bytes: FAULT_BYTES }, ...outputs]) {
          encoder.copyBufferToBuffer(buffers[buffer], 0, readable, staged, bytes);
        }
      }
      device.queue.submit([encoder.finish()]);
    }
    return readable;
  }

  /** Queues writes that nothing waits for. Should WebGPU object, later runs fail. */
  #write(act) {
    if (this.#failure) throw this.#failure;
    watched(this.#device, act)[1].catch((error) => (this.#failure ??= error));
  }

  /** Puts the state back as it was at export, for runs that start from now on. It leaves the random numbers alone. */
  reset() {
    this.#write(() => {
      const [encoder, { queue }] = [this.#device.createCommandEncoder(), this.#device];
      this.#state.forEach(({ buffer }) => encoder.clearBuffer(buffer));
      queue.submit([encoder.finish()]);
      for (const { buffer, pieces } of this.#state) pieces.forEach((piece) => queue.writeBuffer(buffer, ...piece));
    });
    this.#sinceReset = { hasFaulted: false, lastRun: null };
  }

  /** Later runs draw what they would after `cb.seed(seed)` in Python. */
  seed(seed) {
    if (!(Number.isSafeInteger(seed) || typeof seed === "bigint") || seed < 0 || seed >= 2 ** 64) {
      fail("bad-argument", `a seed is a safe integer or a BigInt, from 0 to 2^64 - 1, not ${seed}`);
    }
    const words = BigUint64Array.of(BigInt(seed), 0n);
    this.#write(() => this.#randomState && this.#device.queue.writeBuffer(this.#randomState, 0, words));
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

/** A model from a URL, a Response, a Blob, a ReadableStream or bytes. It opens a GPUDevice of its own, unless it is
 *  given `device`. `onProgress` hears `{ loaded, total }` in bytes, and `signal` can abort the loading. */
export async function load(source, { device, onProgress, signal } = {}) {
  let download;
  try {
    download = new Download(await streamOf(source, signal), onProgress, signal);
    return await Model.open(download, device, signal);
  } catch (error) {
    signal?.throwIfAborted();
    throw error;
  } finally {
    download?.close();
  }
}
