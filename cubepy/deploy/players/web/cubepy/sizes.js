// Sizes a plan for one run. Expressions are evaluated as BigInts, and must fit in an i64.

import { DTYPES } from "./dtypes.js";
import { demand } from "./errors.js";
import { DIM, FAULT_BYTES, MAX_CUBES_PER_AXIS, MAX_SIZE, roundedUp } from "./format.js";

// In the format's order.
export const OPERATIONS = [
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

export function asAxis(value) {
  demand(value >= 0 && value <= MAX_SIZE, "an axis is out of range");
  return Number(value);
}

export const lengthOf = (shape) => (shape.includes(0) ? 0 : shape.reduce((product, size) => product * size, 1));

export function sized(port, shape) {
  const length = lengthOf(shape);
  const bytes = roundedUp(length * DTYPES[port.dtype].Stored.BYTES_PER_ELEMENT, 4);
  demand(bytes <= port.room, "a tensor is larger than its buffer");
  return { ...port, shape, length, bytes };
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
export function sizedPlan({ expressions, guards, sizesBuffer, words, inputs, outputs, steps }, sizes) {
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
