// How the player fails.

/** Its `code` is "bad-argument", "bad-bundle", "newer-bundle", "unsupported", "out-of-memory", "device-failed" or
 *  "kernel-fault". */
export class CubepyError extends Error {
  constructor(code, message) {
    super(message);
    this.name = "CubepyError";
    this.code = code;
  }
}

export function fail(code, message) {
  throw new CubepyError(code, message);
}

export function demand(condition, problem) {
  if (!condition) fail("bad-bundle", `the bundle is malformed: ${problem}`);
}
