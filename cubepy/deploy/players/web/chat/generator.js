// Writes a language model's answers. The bundle's entries sample on the GPU, so a run gives back only one token.

import { Template } from "@huggingface/jinja";
import { Tokenizer } from "@huggingface/tokenizers";

/** In the order of the input `sampling`. */
const SAMPLING = { temperature: 0.7, top_k: 0, top_p: 0.9, min_p: 0, repetition_penalty: 1 };

/** The JavaScript package's `Digits` step knows only 0 to 9, and the one that models were trained with knows all. */
function withAllDigits(_, step) {
  if (step?.type !== "Digits") return step;
  const Regex = step.individual_digits ? "\\p{N}" : "\\p{N}+";
  return { type: "Split", pattern: { Regex }, behavior: "Isolated", invert: false };
}

export class TextGenerator {
  #model;
  #tokenizer;
  #template;
  #specialTokens;
  #stopTokens;
  #context;
  #cached = []; // the tokens whose keys and values the GPU holds

  constructor(model) {
    const { tokenizer, chat_template, special_tokens, stop_tokens, context } = model.metadata;
    if (!(model.entries.prompt && model.entries.step && context)) {
      throw new Error("This bundle is not a language model. Make one with llm.load(...).export(...).");
    }
    if (!(tokenizer && chat_template)) throw new Error("This model has no chat template. Export an instruct model.");
    this.#model = model;
    this.#tokenizer = new Tokenizer(JSON.parse(tokenizer, withAllDigits), { clean_up_tokenization_spaces: false });
    this.#template = new Template(chat_template);
    this.#specialTokens = JSON.parse(special_tokens);
    this.#stopTokens = stop_tokens.split(" ").filter(Boolean).map(Number);
    this.#context = Number(context);
  }

  encode(messages) {
    const variables = { add_generation_prompt: true, tools: null, documents: null, ...this.#specialTokens };
    const text = this.#template.render({ ...variables, messages });
    return this.#tokenizer.encode(text, { add_special_tokens: false }).ids;
  }

  /** Adds tokens to the cache, and gives the one that follows them. */
  async #advance(tokens, sampling) {
    const uniform = Math.floor(Math.random() * 2 ** 24) / 2 ** 24; // which does not round up to 1 as an f32
    const options = Object.entries(SAMPLING).map(([name, usual]) => sampling[name] ?? usual);
    const inputs = {
      tokens: Int32Array.from(tokens),
      start: Int32Array.of(this.#cached.length),
      sampling: Float32Array.of(...options, uniform),
    };
    const { token } = await this.#model.entries[tokens.length > 1 ? "prompt" : "step"].run(inputs).catch((error) => {
      this.#cached = [];
      this.#model.reset();
      throw error;
    });
    this.#cached.push(...tokens);
    if (token.data[0] < 0) throw new Error("The model's logits are not finite. Its weights may be damaged.");
    return token.data[0];
  }

  /** Yields the tokens that follow `prompt`, up to a stop token. What the cache holds of the prompt is not read again. */
  async *tokens(prompt, { sampling = {}, signal } = {}) {
    const [text, chunk] = [[...prompt], this.#model.entries.prompt.dims.length.max];
    this.#cached.length = prompt.findIndex((token, k) => token !== this.#cached[k] || k === prompt.length - 1);
    while (!signal?.aborted) {
      if (text.length > this.#context) {
        throw new Error(`The conversation does not fit in the model's ${this.#context} tokens. Start a new chat.`);
      }
      const token = await this.#advance(text.slice(this.#cached.length, this.#cached.length + chunk), sampling);
      if (this.#cached.length < text.length) continue;
      if (this.#stopTokens.includes(token)) return;
      text.push(token);
      yield token;
    }
  }

  /** Yields the answer so far, as `{ text, count }`. A character that still lacks some bytes is held back. */
  async *answer(messages, options) {
    const tokens = [];
    for await (const token of this.tokens(this.encode(messages), options)) {
      tokens.push(token);
      const text = this.#tokenizer.decode(tokens, { skip_special_tokens: true });
      yield { text: text.replace(/\uFFFD+$/, ""), count: tokens.length };
    }
  }
}
