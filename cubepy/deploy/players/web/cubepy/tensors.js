// Checks a run's inputs, and converts tensors to and from the GPU's bytes.

import { DTYPES } from "./dtypes.js";
import { fail } from "./errors.js";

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

export function asTensors(ports, inputs) {
  const names = ports.map((port) => port.name);
  if (ArrayBuffer.isView(inputs) || Object.keys(inputs).some((key) => !names.includes(key))) {
    fail("bad-argument", `run takes an object with the bundle's inputs, which are ${names.join(", ") || "none"}`);
  }
  return ports.map((port) => asTensor(port, inputs[port.name]));
}

export function stored({ dtype, bytes }, data) {
  const { Stored, store } = DTYPES[dtype];
  if (!store && data.byteLength === bytes) return data;
  const padded = new Stored(bytes / Stored.BYTES_PER_ELEMENT);
  padded.set(store ? Stored.from(data, store) : data);
  return padded;
}

export function restored({ dtype, shape, length }, download, offset) {
  const { Given, Stored, restore } = DTYPES[dtype];
  const values = new Stored(download, offset, length);
  return { data: restore ? Given.from(values, restore) : values.slice(), shape: [...shape] };
}
