// Streams a bundle's file through one block of memory, and checks it on the way.

import { demand, fail } from "./errors.js";
import { CHECKED_FROM, FORMAT, HEADER_BYTES, MAGIC } from "./format.js";
import { Reader } from "./reader.js";

export const BLOCK_BYTES = 4 << 20;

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

export async function streamOf(source, signal) {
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

export class Download {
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
