"""The loop, against running the whole model again for each token."""

import copy
import itertools

import numpy as np
import pytest

import cubepy as cb
from cubepy import llm
from cubepy.llm.step import DecoderStep
from tests.llm import tiny

HELLO = [{"role": "user", "content": "hello"}]
GREEDY = {"temperature": 0, "stop": ()}


@pytest.fixture
def folder(tmp_path):
    return tiny.write_folder(tmp_path, model_type="mistral", sliding_window=20)


@pytest.fixture
def model(cpu, folder):
    return llm.load(folder, context=96)


def greedy(model, prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(model([tokens])[0, -1].argmax().item())
    return tokens[len(prompt) :]


def written(model, prompt, count, **options):
    return [token for (token,) in model.generate_tokens([prompt], max_tokens=count, **GREEDY | options)]


def in_bursts(monkeypatch):
    """As on a GPU that is quick."""
    monkeypatch.setattr("cubepy.llm.generation._BURST_SECONDS", np.inf)
    monkeypatch.setattr(DecoderStep, "is_queued", True)


@pytest.mark.parametrize("target", ["cpu", pytest.param("vulkan", marks=pytest.mark.exhaustive)])
def test_two_plans_serve_every_prompt(request, target, folder, traces):
    request.getfixturevalue(target)
    model, plain = llm.load(folder), llm.load(folder, device="cpu")
    for prompt in ([5], [7, 8, 9], list(range(30, 60))):
        assert written(model, prompt, 6) == greedy(plain, prompt, 6)
    written(model, [3, 4], 3, temperature=0.5, min_p=0.1, repetition_penalty=1.2)
    assert len(traces) == 2


@pytest.mark.slow
def test_a_gpu_decodes_as_the_cpu_does(vulkan, folder, monkeypatch):
    """With no prompt to speak of, since its plan would take a software driver long to compile."""
    options = {"temperature": 0.8, "repetition_penalty": 1.3, "seed": 0}
    expected = written(llm.load(folder, device="cpu"), [5], 30, **options)
    in_bursts(monkeypatch)
    assert written(llm.load(folder), [5], 30, **options) == expected


@pytest.mark.exhaustive
def test_a_gpu_decodes_a_batch_with_packed_weights(vulkan, folder):
    path = tiny.write_gguf(folder / "m.gguf", folder, "Q4_0")
    new = np.array(list(llm.load(path).generate_tokens([[5], [77]], max_tokens=25, **GREEDY))).T
    logits = llm.load(path, device="cpu")(np.hstack([[[5], [77]], new[:, :-1]])).numpy()
    np.testing.assert_allclose(np.take_along_axis(logits, new[..., None], 2)[..., 0], logits.max(2), atol=0.02)


@pytest.mark.slow
def test_a_repetition_penalty_writes_what_transformers_does(torch, model, folder):
    import transformers

    theirs, prompt = transformers.AutoModelForCausalLM.from_pretrained(folder), list(range(10, 40))
    expected = theirs.generate(torch.tensor([prompt]), max_new_tokens=40, repetition_penalty=1.6, eos_token_id=None)
    assert written(model, prompt, 40) != expected[0, 30:].tolist()  # and its tokens must not count once it is rewound
    assert written(model, prompt, 40, repetition_penalty=1.6) == expected[0, 30:].tolist()


def test_a_conversation_runs_only_its_new_tokens(model):
    first = list(range(10, 30))
    second = [*first, *written(model, first, 5), 7, 8]
    assert written(model, second, 5) == greedy(model, second, 5)
    assert vars(model.usage) == {"prompt_tokens": 27, "cached_tokens": 24, "new_tokens": 5}
    edited = [*second[:12], 99, *second[13:]]
    assert written(model, edited, 5) == greedy(model, edited, 5)
    assert model.usage.cached_tokens == 12


@pytest.mark.slow
def test_the_cache_is_not_reused_once_the_model_changes(model):
    prompt, attention = list(range(10, 30)), model.model.layers[0].self_attn
    before = written(model, prompt, 5)
    attention.v_proj.weight[...] *= -1
    assert written(model, prompt, 5) == greedy(model, prompt, 5) != before
    attention.v_proj.register_forward_hook(lambda module, inputs, output: -output)
    assert written(model, prompt, 5) == before
    twin = copy.deepcopy(model)
    twin.lm_head.weight[...] *= -1
    assert written(twin, prompt, 5) == greedy(twin, prompt, 5) != before


@pytest.mark.slow
def test_prompts_of_any_lengths_share_a_batch(model, monkeypatch):
    monkeypatch.setattr(llm.LanguageModel, "_open_step", lambda self, batch: DecoderStep(self, batch, 96, chunk=16))
    prompts = [[4], list(range(100, 190)), list(range(20, 36)), list(range(50, 83))]
    expected = [greedy(model, prompt, 7) for prompt in prompts]
    stop = expected[2][3]
    for _ in range(2):  # the second time from the cache
        rows = zip(*model.generate_tokens(prompts, max_tokens=7, temperature=0, stop=[stop]), strict=True)
        for row, whole in zip(rows, expected, strict=True):
            kept = list(itertools.takewhile(lambda token: token != stop, whole))
            assert list(row) == kept + [None] * (7 - len(kept))


def test_quick_steps_share_a_read_back(model, monkeypatch):
    options = {"temperature": 0.9, "repetition_penalty": 1.3, "seed": 0}
    expected, queue, reads = written(model, [5, 6], 45, **options), model.device._queue, []
    in_bursts(monkeypatch)
    monkeypatch.setattr(queue, "finish", lambda *given, real=queue.finish: reads.append(real(*given)))
    assert written(model, [5, 6], 45, **options) == expected
    assert len(reads) == len([1, 16, 16, 8, 4])


@pytest.mark.parametrize("seed", range(3))
def test_bursts_change_no_token_of_a_conversation(model, monkeypatch, seed):
    """Rows stop within a burst, streams are dropped within one, and the context fills."""

    def converse(model):
        rng, rows, found = np.random.default_rng(seed), [[5], [7, 8, 9], [10, 11]], []
        with pytest.raises(llm.ContextFullError):
            for turn in range(96):
                steps = model.generate_tokens(rows, stop=range(turn, 288, 9), repetition_penalty=1.2, seed=turn)
                for tokens in itertools.islice(steps, rng.integers(1, 20)):
                    found.append(tokens)
                    rows = [row + [token] * (token is not None) for row, token in zip(rows, tokens, strict=True)]
                rows = [row + [3] * rng.integers(3) for row in rows]
        return found

    expected = converse(model)
    in_bursts(monkeypatch)
    assert converse(model) == expected


def test_a_weight_that_changes_within_a_burst_counts_from_the_next_token(model, monkeypatch):
    def steered():
        found = []
        for (token,) in model.generate_tokens([[5, 6]], max_tokens=60, seed=0, stop=()):
            found.append(token)
            if len(found) in (9, 10, 28, 41):
                model.lm_head.weight[...] *= -1
        return found

    expected = steered()
    in_bursts(monkeypatch)
    assert steered() == expected


def test_logits_that_turn_nan_within_a_burst_end_the_reply_there(model, monkeypatch):
    reply, found = written(model, [5, 6], 12, temperature=1, seed=0), []
    in_bursts(monkeypatch)
    model.model.embed_tokens.weight[reply[8]] = np.nan
    with pytest.raises(llm.ModelError, match="NaN or infinite"):
        found.extend(token for (token,) in model.generate_tokens([[5, 6]], seed=0, stop=()))
    assert found == reply[:9]


def test_streams_can_be_read_in_turns(model):
    prompts = [5, 6, 7], [5, 6, 9, 9]
    streams = [model.generate_tokens([prompt], max_tokens=6, **GREEDY) for prompt in prompts]
    found = np.array(list(zip(*streams, strict=True)))[..., 0].T
    assert found.tolist() == [greedy(model, prompt, 6) for prompt in prompts]


def test_an_interruption_leaves_the_cache_usable(model, monkeypatch):
    prompt, real = list(range(10, 30)), DecoderStep.__call__
    expected = written(model, prompt, 4)

    def interrupted(*arguments):
        real(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(DecoderStep, "__call__", interrupted)
        written(model, [*prompt[:5], *range(100, 120)], 4)
    assert written(model, prompt, 4) == expected


@pytest.mark.slow
def test_text_is_the_reply_to_the_template_or_continues_a_string(model):
    tokenizer = model.tokenizer
    chat = "<|im_start|>user\nhello<|im_end|>\n<|im_start|>assistant\n"
    for prompt, text in ((HELLO, chat), ("say hello", "say hello")):
        expected = tokenizer.decode(greedy(model, tokenizer.encode(text), 12)).rstrip("\N{REPLACEMENT CHARACTER}")
        assert "".join(model.generate(prompt, max_tokens=12, **GREEDY)) == expected
    together = zip(*model.generate_batch([HELLO, "say hello"], max_tokens=12, **GREEDY), strict=True)
    assert list(map("".join, together))[1] == expected


def test_a_reply_ends_at_the_models_end_token(cpu, tmp_path):
    reply = greedy(llm.load(tiny.write_folder(tmp_path)), [5, 6], 12)
    end = next(token for token in reply if token != reply[0])
    (tmp_path / "generation_config.json").write_text(f'{{"eos_token_id": [0, {end}]}}')
    assert written(llm.load(tmp_path), [5, 6], None, stop=None) == reply[: reply.index(end)]


def test_a_seed_repeats_a_reply(model):
    first, again, other = (written(model, [5, 6], 10, temperature=1, top_p=0.9, seed=seed) for seed in (1, 1, 2))
    assert first == again != other
    first, again, other = (cb.seed(seed) or written(model, [5, 6], 10, temperature=1) for seed in (1, 1, 2))
    assert first == again != other != written(model, [5, 6], 10, temperature=1)


def test_a_full_context_is_an_error_after_all_that_fits(model):
    with pytest.raises(llm.ContextFullError, match="97 tokens, and the context holds 96"):
        model.generate_tokens([[1] * 97])
    prompt, found = list(range(94)), []
    with pytest.raises(llm.ContextFullError, match="context of 96 tokens is full"):
        found.extend(token for (token,) in model.generate_tokens([prompt], **GREEDY))
    assert found == greedy(model, prompt, 3) == written(model, prompt, 3)


@pytest.mark.parametrize("options", [{}, {"temperature": 1, "top_k": 5}])
def test_logits_that_are_not_finite_are_an_error(model, options):
    model.lm_head.weight[7, 0] = np.nan
    with pytest.raises(llm.ModelError, match="NaN or infinite"):
        written(model, [5, 6], 1, **options)


def test_a_token_beyond_the_vocabulary_spoils_nothing(model):
    with pytest.raises(cb.BoundsError, match="288"):
        written(model, [5, 288], 1)
    assert written(model, [5, 6], 3) == greedy(model, [5, 6], 3)


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ("", {}, "prompt is empty"),
        ("\ud800", {}, "whole Unicode"),
        (["a", "b"], {}, "list of messages"),
        ([{"role": "user"}], {}, "list of messages"),
        ("a", {"max_new_tokens": 3}, "no option 'max_new_tokens'"),
        ("a", {"max_tokens": -1}, "max_tokens"),
        ("a", {"temperature": float("nan")}, "temperature"),
        ("a", {"top_p": 90}, "top_p"),
        ("a", {"top_k": 0.5}, "top_k"),
        ("a", {"repetition_penalty": 0}, "repetition_penalty"),
        ("a", {"seed": "x"}, "seed"),
        ("a", {"stop": ["\n"]}, "stop is a list of tokens"),
    ],
)
def test_bad_arguments_are_refused_at_the_call(model, prompt, options, message):
    with pytest.raises(cb.CubeError, match=message):
        model.generate(prompt, **options)


def train(attention):
    """One step, which makes the values 50,000 times as large."""
    weight = attention.v_proj.requires_grad_().weight
    cb.nn.optim.SGD([weight], lr=5e4).step((weight.astype(cb.f32) ** 2 / -2).sum().backward())


def merge(attention):
    attention.v_proj.weight[...] *= 5e4


def load_state(attention):
    attention.v_proj.load_state_dict({"weight": attention.v_proj.weight.numpy() * 5e4})


def adapt(attention):
    attention.v_proj = cb.nn.Sequential(attention.v_proj, cb.nn.Linear.from_pretrained(np.eye(32) * 5e4))


def hook(attention):
    attention.v_proj.register_forward_hook(lambda module, arguments, result: result * 5e4)


@pytest.mark.slow
@pytest.mark.parametrize("change", [train, merge, load_state, adapt, hook])
def test_later_changes_cannot_overflow_f16(cpu, folder, monkeypatch, change):
    plain = llm.load(folder)
    monkeypatch.setattr("cubepy.llm.weights.WIDENING", ())
    model, prompt = llm.load(folder, weights="f16", context=16), [5]
    written(model, prompt, 1)
    for each in (model, plain):
        change(each.model.layers[0].self_attn)
    assert written(model, prompt, 3) == greedy(plain, prompt, 3)


@pytest.mark.slow
def test_a_model_generates_with_fewer_layers_and_a_smaller_head(model, tmp_path):
    prompt = list(range(10, 40))
    written(model, prompt, 1)
    model.model.layers = cb.nn.ModuleList([model.model.layers[0]])
    model.lm_head = cb.nn.Linear.from_pretrained(model.lm_head.weight.numpy()[:100])
    assert written(model, prompt, 3) == greedy(model, prompt, 3)
    windows = {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1}
    mixed = llm.load(tiny.write_folder(tmp_path / "mixed", model_type="qwen2", **windows))
    mixed.model.layers = model.model.layers
    with pytest.raises(cb.errors.ArgumentError, match="differ in their windows"):
        mixed([prompt])


def test_a_hook_that_generating_would_miss_is_refused(cpu, model):
    expected = list(model.generate_tokens([[1, 2]], max_tokens=3, temperature=0))
    handle = model.register_forward_hook(lambda module, inputs, output: -output)
    with pytest.raises(cb.ArgumentError, match="lm_head"):
        list(model.generate_tokens([[1, 2]], max_tokens=3, temperature=0))
    handle.remove()
    assert list(model.generate_tokens([[1, 2]], max_tokens=3, temperature=0)) == expected
