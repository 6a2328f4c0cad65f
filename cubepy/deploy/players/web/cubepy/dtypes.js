// How elements are stored. Every float is given and returned as a Float32Array, whatever its width on the GPU.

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
export const DTYPES = {
  bool: { Given: Uint8Array, Stored: Uint8Array, store: (value) => Math.min(value, 1) },
  i8: { Given: Int8Array, Stored: Int8Array },
  u8: { Given: Uint8Array, Stored: Uint8Array },
  i32: { Given: Int32Array, Stored: Int32Array },
  u32: { Given: Uint32Array, Stored: Uint32Array },
  f16: { Given: Float32Array, Stored: Uint16Array, store: toF16, restore: fromF16, beyond: 65520 },
  bf16: { Given: Float32Array, Stored: Uint16Array, store: toBf16, restore: fromBf16, beyond: 2 ** 128 - 2 ** 119 },
  f32: { Given: Float32Array, Stored: Float32Array },
};
