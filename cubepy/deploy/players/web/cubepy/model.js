// A loaded bundle: its buffers on the GPU, and its runs.

import { compile, finished, openDevice, requireFit, requireWholeLoops, watched } from "./device.js";
import { BLOCK_BYTES } from "./download.js";
import { CubepyError, fail } from "./errors.js";
import { ALIGNMENT, FAULT_BUFFER, FAULT_BYTES, RANDOM_STATE, STATE } from "./format.js";
import { choosePlan, described } from "./plans.js";
import { asTensors, restored, stored } from "./tensors.js";

const MAX_QUEUED_BYTES = 4 * BLOCK_BYTES; // the browser holds a copy of each write until the GPU has taken it
const NEEDS_RESET = "a run failed, and left the state unspecified. Call reset().";

export class Model {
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
