"""The sampler keeps the tokens that `transformers` keeps, and draws each as often as its probability says."""

import numpy as np
import pytest

import cubepy as cb
from cubepy.llm.sampling import ALL, NOT_FINITE, ranked_for, sample

DRAWS, SIZE = 1000, 75
# Temperature, top-k, top-p, min-p and the repetition penalty.
SETTINGS = [
    (1, 0, 1, 0, 1),
    (0.6, 5, 1, 0, 1),
    (1.7, 0, 0.7, 0, 1),
    (1, 0, 1, 0.2, 1),
    (1, 0, 1, 0, 2.5),
    (1.5, 9, 0.6, 0.1, 1.3),
    (2, 1, 1, 0, 1),
    (2, 500, 0, 0, 0.5),
]


def their_probabilities(torch, logits, seen, temperature, top_k, top_p, min_p, penalty):
    from transformers import generation

    steps = [
        generation.RepetitionPenaltyLogitsProcessor(float(penalty)),
        generation.TemperatureLogitsWarper(float(temperature)),
        generation.TopKLogitsWarper(top_k or SIZE),
        generation.TopPLogitsWarper(top_p),
        generation.MinPLogitsWarper(min_p),
    ]
    scores = generation.LogitsProcessorList(steps)(torch.tensor(np.flatnonzero(seen))[None], torch.tensor(logits)[None])
    return scores.softmax(-1)[0].numpy()


def drawn(logits, seen, settings, chances, ranked=None):
    rows = np.array([[*settings, chance] for chance in chances], np.float32)
    logits, seen = (cb.tensor(np.tile(each, (len(rows), 1))) for each in (logits, seen))
    return sample(logits, seen, cb.tensor(rows), ranked_for(*settings[:3]) if ranked is None else ranked).numpy()


@pytest.mark.parametrize("target", ["cpu", pytest.param("vulkan", marks=pytest.mark.exhaustive)])
def test_evenly_spaced_numbers_draw_the_distribution(request, target, torch, rng):
    request.getfixturevalue(target)
    logits, seen = rng.normal(0, 2, SIZE).astype(np.float32), rng.random(SIZE) < 0.3
    chances = np.linspace(0, 1 - 2.0**-24, DRAWS)
    for settings in SETTINGS:
        expected = their_probabilities(torch, logits, seen, *settings)
        counts = np.bincount(drawn(logits, seen, settings, chances), minlength=SIZE)
        assert not counts[expected == 0].any(), settings
        np.testing.assert_allclose(counts, expected * DRAWS, atol=1.5, err_msg=str(settings))


@pytest.mark.parametrize("ranked", [0, ALL])
def test_extreme_logits(cpu, ranked):
    seen, chances = np.zeros(4, bool), [0, 0.49, 0.99]
    assert drawn([-np.inf, 3e38, -3e38, 3e38], seen, (1e-3, 0, 1, 0, 1), chances, ranked).tolist() == [1, 1, 3]
    assert drawn([1.0, 5, 5, 2], seen, (0, 0, 1, 0, 1), chances, ranked).tolist() == [1, 1, 1]
    for bad in (np.nan, np.inf):
        assert drawn([1, bad, 5, 2], seen, (1, 0, 1, 0, 1), chances, ranked).tolist() == [NOT_FINITE] * 3
