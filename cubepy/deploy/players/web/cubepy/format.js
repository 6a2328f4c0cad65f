// The numbers that the bundle format fixes.

/** The newest format of bundle that this player opens. */
export const FORMAT = 2;

export const MAGIC = [0x89, 0x43, 0x55, 0x42, 0x45, 0x0d, 0x0a, 0x1a];
export const [HEADER_BYTES, CHECKED_FROM, ALIGNMENT, FAULT_BUFFER, FAULT_BYTES, WGSL] = [32, 16, 256, 0, 64, 1];
export const [SCRATCH, WEIGHT, STATE, RANDOM_STATE] = [0, 1, 2, 3];
export const [CONSTANT, DIM, LESS] = [0, 1, 7];
export const [MAX_SIZE, MAX_CUBES_PER_AXIS] = [2 ** 31 - 1, 65535];
export const FEATURES = [
  { name: "shader-f16", words: "f16 arithmetic" },
  { name: "subgroups", words: "plane operations" },
];

export const roundedUp = (size, multiple) => Math.ceil(size / multiple) * multiple;
