// Chats with chat.cube, which a language model's `export` wrote.

import { loadCached } from "./chat/cache.js";

const MODEL = "chat.cube";
const SAMPLING = {}; // such as { temperature: 0 }. chat/generator.js has the options and their defaults.
const NO_WEBGPU =
  "This page needs WebGPU, and this browser offers none. Try a current Chrome, Edge, Safari or Firefox, with graphics " +
  "acceleration turned on. On Linux, start Chrome with --enable-unsafe-webgpu.";
const NOT_SECURE = "Browsers offer WebGPU only to secure pages. Open this one over HTTPS, or on localhost.";
const NO_TOKENIZER =
  "Hugging Face's tokenizer did not load. Check your connection, and that nothing blocks the addresses in this page's " +
  "import map. Then reload.";

const { transcript, progress, status, form, message, send, stop, restart } = Object.fromEntries(
  [...document.querySelectorAll("[id]")].map((element) => [element.id, element]),
);

let [generator, messages, answering] = [null, [], null];

function say(text, isProblem = false) {
  status.textContent = text;
  status.classList.toggle("problem", isProblem);
}

function showControls() {
  [send.hidden, stop.hidden] = [Boolean(answering), !answering];
  send.disabled = restart.disabled = !generator || Boolean(answering);
}

/** Follows the end of the conversation, unless the reader has scrolled away from it. */
function show(item, text) {
  const isAtEnd = transcript.scrollHeight - transcript.scrollTop - transcript.clientHeight < 40;
  item.textContent = text;
  if (isAtEnd) transcript.scrollTop = transcript.scrollHeight;
}

async function open() {
  if (!isSecureContext) throw new Error(NOT_SECURE);
  if (!(await navigator.gpu?.requestAdapter())) throw new Error(NO_WEBGPU);
  const { TextGenerator } = await import("./chat/generator.js").catch((cause) => {
    throw new Error(NO_TOKENIZER, { cause });
  });
  say("Loading the model…");
  const onProgress = ({ loaded, total, isCached }) => {
    Object.assign(progress, { hidden: false, max: total, value: loaded });
    const megabytes = `${(loaded / 1e6).toFixed(1)} of ${(total / 1e6).toFixed(1)} MB`;
    say(loaded === total ? "Compiling…" : `${isCached ? "Loading" : "Downloading"} the model: ${megabytes}`);
  };
  const { model, isKept } = await loadCached(MODEL, onProgress).finally(() => (progress.hidden = true));
  try {
    generator = new TextGenerator(model);
  } catch (error) {
    model.destroy();
    throw error;
  }
  const caveat = isKept ? "" : " The browser would not store the model, so your next visit downloads it again.";
  say(`Ready. The model runs on your own GPU, and what you write stays on this device.${caveat}`);
  showControls();
}

async function answer(question) {
  const turn = [
    { role: "user", content: question },
    { role: "assistant", content: "" },
  ];
  const items = turn.map(({ role }) => Object.assign(document.createElement("li"), { className: role }));
  transcript.append(...items);
  items[0].textContent = question;
  transcript.scrollTop = transcript.scrollHeight;
  say("Reading…");
  const options = { sampling: SAMPLING, signal: answering.signal };
  let [firstAt, rate] = [null, ""];
  try {
    for await (const { text, count } of generator.answer([...messages, turn[0]], options)) {
      show(items[1], (turn[1].content = text));
      firstAt ??= performance.now();
      const seconds = (performance.now() - firstAt) / 1000;
      if (count > 1) rate = `${count} tokens, ${((count - 1) / seconds).toFixed(1)} a second`;
      say(rate);
    }
    say(answering.signal.aborted ? `Stopped. ${rate}` : rate);
  } catch (error) {
    say(error.message, true);
  }
  if (turn[1].content) return void messages.push(...turn);
  items.forEach((item) => item.remove()); // an unanswered question goes back, to be changed or sent again
  message.value ||= question;
}

form.addEventListener("submit", async (event) => {
  event.preventDefault();
  const question = message.value.trim();
  if (!question || send.disabled) return;
  [message.value, answering] = ["", new AbortController()];
  showControls();
  await answer(question);
  answering = null;
  showControls();
});
message.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  form.requestSubmit();
});
stop.addEventListener("click", () => answering?.abort());
restart.addEventListener("click", () => {
  messages = [];
  transcript.replaceChildren();
  say("");
});
open().catch((error) => say(error.message, true));
