// Classifies a photograph with model.cube, or with a bundle that the visitor picks.
//
// The model, or one of its entries, takes one input of shape (batch, 3, height, width) and returns logits. Its metadata
// may give "labels", one to a line, and the channels' "mean" and "std", separated by commas.

import { load } from "./cubepy.js";

const IMAGENET = { mean: "0.485, 0.456, 0.406", std: "0.229, 0.224, 0.225" };
const [SHOWN, SIDE] = [5, 224];
const { photograph, bundle, status, seen, answers } = Object.fromEntries(
  [...document.querySelectorAll("[id]")].map((element) => [element.id, element]),
);

let [model, entry] = [null, null];
let queue = Promise.resolve(); // so that a photograph picked early waits for its model

function say(text, isProblem = false) {
  status.textContent = text;
  status.classList.toggle("problem", isProblem);
}

function inTurn(action) {
  queue = queue.then(action).catch((error) => say(error.message, true));
}

function takesPicture({ inputs: [{ shape, dtype } = {}, ...others], outputs }) {
  const isPicture = shape?.length === 4 && shape[1] === 3 && ["f32", "f16", "bf16"].includes(dtype);
  return isPicture && !others.length && outputs.length;
}

/** The smallest batch, and the sides nearest to the usual one. */
function chosenShape({ inputs: [{ shape }], dims, batchSizes }) {
  return [batchSizes[0] ?? shape[0], ...shape.slice(1)].map((axis, k) => {
    if (typeof axis === "number") return axis;
    const { min, max, multipleOf } = dims[axis];
    const least = Math.ceil(Math.max(min, k ? SIDE : 1) / multipleOf);
    return Math.min(least, Math.floor(max / multipleOf)) * multipleOf;
  });
}

async function open(source) {
  say("Loading the model…");
  answers.replaceChildren();
  model?.destroy();
  model = null;
  const onProgress = ({ loaded, total }) => say(`Loading the model… ${Math.floor((100 * loaded) / total)}%`);
  const loaded = await load(source, { onProgress });
  entry = Object.values(loaded.entries).find(takesPicture);
  if (!entry) {
    loaded.destroy();
    throw new Error("This page needs a model with one input, of floats in the shape (batch, 3, height, width).");
  }
  model = loaded;
  say("Pick a photograph.");
  await classify();
}

/** The middle of the picture, as large as fits, standardized. */
async function prepared(file, [batch, , height, width]) {
  const picture = await createImageBitmap(file).catch(() => {
    throw new Error(`${file.name} is not a picture that this browser can read.`);
  });
  Object.assign(seen, { width, height, hidden: false });
  const context = seen.getContext("2d", { willReadFrequently: true });
  const scale = Math.max(width / picture.width, height / picture.height);
  const [wide, high] = [picture.width * scale, picture.height * scale];
  Object.assign(context, { fillStyle: "white", imageSmoothingQuality: "high" });
  context.fillRect(0, 0, width, height);
  context.drawImage(picture, (width - wide) / 2, (height - high) / 2, wide, high);
  picture.close();

  const [mean, std] = ["mean", "std"].map((key) => (model.metadata[key] ?? IMAGENET[key]).split(",").map(Number));
  if (![mean, std].every((numbers) => numbers.length === 3 && numbers.every(Number.isFinite))) {
    throw new Error("The model's mean and std must each be three numbers, separated by commas.");
  }
  const [pixels, area] = [context.getImageData(0, 0, width, height).data, width * height];
  const values = new Float32Array(batch * 3 * area); // the rest of the batch stays empty
  for (let channel = 0; channel < 3; channel++) {
    for (let k = 0; k < area; k++) {
      values[channel * area + k] = (pixels[4 * k + channel] / 255 - mean[channel]) / std[channel];
    }
  }
  return values;
}

function show(logits) {
  const labels = model.metadata.labels?.split(/\r?\n/) ?? [];
  const ranked = [...logits.keys()].sort((a, b) => logits[b] - logits[a]);
  const weight = (logit) => Math.exp(logit - logits[ranked[0]]);
  const total = logits.reduce((sum, logit) => sum + weight(logit), 0);
  const element = (tag, properties) => Object.assign(document.createElement(tag), properties);
  for (const number of ranked.slice(0, SHOWN)) {
    const chance = weight(logits[number]) / total;
    answers
      .appendChild(element("li"))
      .append(
        element("meter", { value: chance }),
        element("span", { textContent: `${(100 * chance).toFixed(1)}%` }),
        element("span", { textContent: labels[number] || `class ${number}` }),
      );
  }
}

async function classify() {
  const [file] = photograph.files;
  if (!model || !file) return;
  say("Looking…");
  answers.replaceChildren();
  seen.hidden = true;
  const shape = chosenShape(entry);
  const picture = { data: await prepared(file, shape), shape };
  model.reset(); // so that no photograph depends on the one before
  const start = performance.now();
  const { data } = (await entry.run({ [entry.inputs[0].name]: picture }))[entry.outputs[0].name];
  say(`The model took ${Math.round(performance.now() - start)} ms.`);
  show(data.subarray(0, data.length / shape[0]));
}

photograph.addEventListener("change", () => inTurn(classify));
bundle.addEventListener("change", () => bundle.files.length && inTurn(() => open(bundle.files[0])));
inTurn(() => open("model.cube"));
