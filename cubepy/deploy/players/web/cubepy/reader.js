// Reads a bundle's index.

import { DTYPES } from "./dtypes.js";
import { demand, fail } from "./errors.js";
import { ALIGNMENT, CONSTANT, DIM, FAULT_BUFFER, FEATURES, LESS, MAX_CUBES_PER_AXIS, MAX_SIZE } from "./format.js";
import { RANDOM_STATE, SCRATCH, WEIGHT, WGSL, roundedUp } from "./format.js";
import { OPERATIONS, asAxis, sized } from "./sizes.js";

/** Refuses an index that breaks any rule of the format. Format 1 becomes one entry whose expressions are constants. */
export class Reader {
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
