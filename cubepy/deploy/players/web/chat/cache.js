// Keeps a bundle in the browser's Cache Storage, since the HTTP cache drops files that are this large.

import { load } from "../cubepy.js";

const versionOf = ({ headers }) => ["etag", "last-modified"].map((name) => headers.get(name) ?? "").join("");

/** The stored copy, unless the server has another file. It also serves when the server cannot be reached. */
async function current(cache, url) {
  const stored = await cache?.match(url);
  if (!stored) return null;
  const served = await fetch(url, { method: "HEAD", cache: "no-store" }).catch(() => null);
  if (!served?.ok || (versionOf(served) && versionOf(served) === versionOf(stored))) return stored;
  await cache.delete(url); // so that the device needs no room for both
  return null;
}

/** `onProgress` also hears `isCached`. `isKept` says whether the next visit will find the model. */
export async function loadCached(url, onProgress) {
  const cache = await caches.open("cubepy").catch(() => null); // a browser may deny all storage
  const stored = await current(cache, url);
  const download = new AbortController();
  const failed = (cause) => {
    throw new Error(`cannot fetch ${url}: ${cause.message}`, { cause });
  };
  const response = stored ?? (await fetch(url, { cache: "no-store", signal: download.signal }).catch(failed));
  const storing = !stored && response.ok && cache?.put(url, response.clone()).then(() => true, () => false);
  try {
    const model = await load(response, { onProgress: (bytes) => onProgress({ ...bytes, isCached: Boolean(stored) }) });
    return { model, isKept: Boolean(stored || (await storing)) };
  } catch (error) {
    download.abort();
    await storing;
    if (error.code === "bad-bundle") await cache?.delete(url);
    throw error;
  }
}
