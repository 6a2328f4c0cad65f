// The cubepy player: runs a bundle from `cubepy export` on WebGPU.
//
//     const model = await load("model.cube");
//     const { output } = await model.run({ x: pixels });  // output.data, output.shape

import { Download, streamOf } from "./cubepy/download.js";
import { CubepyError } from "./cubepy/errors.js";
import { FORMAT } from "./cubepy/format.js";
import { Model } from "./cubepy/model.js";

export { CubepyError, FORMAT };

/** A model from a URL, a Response, a Blob, a ReadableStream or bytes. It opens a GPUDevice of its own, unless it is
 *  given `device`. `onProgress` hears `{ loaded, total }` in bytes, and `signal` can abort the loading. */
export async function load(source, { device, onProgress, signal } = {}) {
  let download;
  try {
    download = new Download(await streamOf(source, signal), onProgress, signal);
    return await Model.open(download, device, signal);
  } catch (error) {
    signal?.throwIfAborted();
    throw error;
  } finally {
    download?.close();
  }
}
