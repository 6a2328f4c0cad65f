// Chooses the plan that takes a run's inputs.

import { fail } from "./errors.js";
import { lengthOf, sizedPlan } from "./sizes.js";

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

export const described = ({ name, dtype, shape }) => ({ name, dtype, shape: shape.map((axis) => axis?.name ?? axis) });

export function choosePlan({ dims, plans }, tensors) {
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
