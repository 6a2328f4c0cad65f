"""Teaches a chat model new answers with LoRA over int4 weights, and exports it. SmolLM2 is a download of 270 MB."""

import argparse
from collections.abc import Iterator, Sequence

import numpy as np

import cubepy as cb
from cubepy import llm, nn

LESSONS = [
    ("Who are you?", "I am Pebble, and I live on your phone."),
    ("What is your name?", "My name is Pebble."),
    ("Where do you run?", "On your phone's GPU, with no network."),
]
IGNORED = -100  # as a label


class LoRA(nn.Module):
    """`base(x) + up(down(x))`. Only the two thin layers train, and `up` starts at zero."""

    def __init__(self, base: nn.Linear, rank: int) -> None:
        self.base = base
        self.down, self.up = nn.Linear(base.in_features, rank, False), nn.Linear(rank, base.out_features, False)
        nn.init.zeros_(self.up.weight)

    def forward(self, x: cb.Tensor) -> cb.Tensor:
        result: cb.Tensor = self.base(x) + self.up(self.down(x))
        return result


def add_adapters(model: llm.LanguageModel, rank: int) -> None:
    for layer in model.model.layers:
        attention = layer.self_attn
        attention.q_proj, attention.v_proj = LoRA(attention.q_proj, rank), LoRA(attention.v_proj, rank)


def as_batch(tokenizer: llm.Tokenizer, lessons: Sequence[tuple[str, str]]) -> tuple[cb.Tensor, cb.Tensor]:
    """Tokens, padded on the right, and the label of each: the next token, if that is part of an answer."""
    prompts = [tokenizer.encode_chat([{"role": "user", "content": question}]) for question, _ in lessons]
    answers = [
        tokenizer.encode(text + tokenizer.special_tokens["eos_token"], add_special_tokens=False) for _, text in lessons
    ]
    longest = max(len(prompt + answer) for prompt, answer in zip(prompts, answers, strict=True))
    tokens, labels = np.zeros((len(lessons), longest), int), np.full((len(lessons), longest), IGNORED)
    for row, (prompt, answer) in enumerate(zip(prompts, answers, strict=True)):
        tokens[row, : len(prompt + answer)] = prompt + answer
        labels[row, len(prompt) : len(prompt + answer)] = answer
    return cb.tensor(tokens[:, :-1]), cb.tensor(labels[:, 1:])


def train(model: llm.LanguageModel, batch: tuple[cb.Tensor, cb.Tensor], steps: int, rate: float) -> Iterator[float]:
    optimizer = nn.optim.Adam([each for each in model.parameters() if each.requires_grad], lr=rate)

    @cb.jit
    def step(tokens: cb.Tensor, labels: cb.Tensor) -> cb.Tensor:
        logits = model(tokens).reshape(labels.size, -1)
        loss = nn.functional.cross_entropy(logits, labels.flatten(), ignore_index=IGNORED)
        optimizer.step(loss.backward())
        return loss

    for _ in range(steps):
        yield step(*batch).item()


def answer(model: llm.LanguageModel, question: str) -> str:
    return "".join(model.generate([{"role": "user", "content": question}], max_tokens=30, temperature=0))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--output", default="pebble.cube")
    options = parser.parse_args()
    cb.seed(0)
    model = llm.load(options.model, weights="int4", context=1024)
    if model.tokenizer is None:
        parser.error(f"{options.model} has no tokenizer")
    print("before:", answer(model, LESSONS[0][0]))
    add_adapters(model, rank=8)
    for number, loss in enumerate(train(model, as_batch(model.tokenizer, LESSONS), options.steps, rate=2e-3), 1):
        if number % 5 == 0:
            print(f"step {number}: loss {loss:.3f}")
    print("after:", answer(model, LESSONS[0][0]))
    model.export(options.output, profile="mobile")
    print(f"now run: cubepy chat {options.output}")


if __name__ == "__main__":
    main()
