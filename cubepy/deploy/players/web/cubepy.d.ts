// The types of cubepy.js. They need no other package.

/** The newest format of bundle that this player opens. */
export const FORMAT: number;

export type ErrorCode =
  | "bad-argument"
  | "bad-bundle"
  | "newer-bundle"
  | "unsupported"
  | "out-of-memory"
  | "device-failed"
  | "kernel-fault";

export class CubepyError extends Error {
  constructor(code: ErrorCode, message: string);
  readonly code: ErrorCode;
}

export type DType = "bool" | "i8" | "u8" | "i32" | "u32" | "f16" | "bf16" | "f32";

/** Floats of every width are a Float32Array, and bools are a Uint8Array. */
export type Data = Float32Array | Int32Array | Uint32Array | Int8Array | Uint8Array;

/** An integer input also takes a BigInt64Array whose values fit. */
export type InputData = Data | Uint8ClampedArray | BigInt64Array;

/** An input needs its shape if more than one of its axes is a dim. */
export type Input = InputData | { data: InputData; shape?: ArrayLike<number> };

export interface Tensor {
  data: Data;
  shape: number[];
}

export interface Port<Axis> {
  readonly name: string;
  readonly dtype: DType;
  readonly shape: readonly Axis[];
}

export interface Dim {
  readonly min: number;
  readonly max: number;
  readonly multipleOf: number;
}

export interface Entry {
  /** An axis is a size, or the name of a dim. */
  readonly inputs: readonly Port<number | string>[];
  /** An axis is null if it is computed from the dims. */
  readonly outputs: readonly Port<number | string | null>[];
  readonly dims: Readonly<Record<string, Dim>>;
  /** Empty if the batch is a dim. */
  readonly batchSizes: readonly number[];
  /** Inputs are copied at once. Runs may overlap, and take effect in order. */
  run(inputs?: Readonly<Record<string, Input>>): Promise<Record<string, Tensor>>;
}

/** It describes its first entry, and runs it if there is no other. */
export interface Model extends Entry {
  /** A bundle of one function has one entry, named "". */
  readonly entries: Readonly<Record<string, Entry>>;
  readonly metadata: Readonly<Record<string, string>>;
  /** Puts the state back as it was at export, for runs that start from now on. It leaves the random numbers alone. */
  reset(): void;
  /** Later runs draw what they would after `cb.seed(seed)` in Python. */
  seed(seed: number | bigint): void;
  /** Frees the model's memory on the GPU. */
  destroy(): void;
}

export type Source = string | URL | Response | Blob | ReadableStream<Uint8Array> | ArrayBuffer | ArrayBufferView;

export interface LoadOptions {
  /** A GPUDevice. Without it, the model opens one of its own. */
  device?: { readonly queue: object; readonly limits: object };
  /** In bytes. Kernels are compiled after the last one. */
  onProgress?: (progress: { loaded: number; total: number }) => void;
  /** If it aborts, `load` rejects with its reason. */
  signal?: AbortSignal;
}

export function load(source: Source | PromiseLike<Source>, options?: LoadOptions): Promise<Model>;
