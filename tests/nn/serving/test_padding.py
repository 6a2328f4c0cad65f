"""Requests of mixed lengths: each answer is what the request alone gives."""

import logging

import numpy as np
import pytest

import cubepy as cb
from cubepy import nn
from cubepy.nn.serving.runners import BundleRunner, ModuleRunner
from tests import rigs
from tests.nn.serving.stand_ins import FOR_EVER, PATIENCE, Watched, expected, rows

same = np.testing.assert_array_equal
BATCH, LENGTH = cb.Dim("batch", max=8), cb.Dim("length", max=100)
FEATURES = 6  # which is also a length


def padding_serving(model, **options):
    defaults = {"dynamic_shapes": {"x": {0: BATCH, 1: LENGTH}}, "padding": {"x": 0}, "batch_timeout_ms": FOR_EVER}
    return nn.Serving(model, **defaults | options)


def answers(serving, requests):
    """They all wait together, and leave when it closes."""
    with serving:
        futures = [serving.submit(*each) if isinstance(each, tuple) else serving.submit(each) for each in requests]
    return [future.exception(0) or future.result(0) for future in futures]


def mixed_shapes(model):
    """Of the batches in which some row was padded."""
    return [batch.shape for batch in model.batches if not batch.all()]


class Branching(nn.Module):
    def forward(self, x):
        return x * 1.005 if x.shape[1] > 40 else x + 0  # too little for a spot check to see


@pytest.mark.parametrize("form", ["module", "jit", "bundle"])
def test_no_request_is_padded_across_a_branch(cpu, tmp_path, form):
    model, shapes = Branching(), {"x": {0: BATCH, 1: LENGTH}}
    if form == "bundle":
        cb.deploy.export(model, np.ones((1, 4)), tmp_path / "m.cube", dynamic_shapes=shapes)
        model = cb.deploy.load(tmp_path / "m.cube")
    model = cb.jit(model, dynamic_shapes=shapes) if form == "jit" else model
    serving = padding_serving(model, batch_size=2, dynamic_shapes=shapes if form == "module" else None)
    lengths = (39, 40, 39, 41)
    for length, found in zip(lengths, answers(serving, [np.ones((1, n), np.float32) for n in lengths]), strict=True):
        same(found, np.full((1, length), 1.005 if length > 40 else 1, np.float32))


def test_more_padding_than_before_is_checked_again(cpu):
    serving, lengths = padding_serving(lambda x: x.mean(axis=1) + 1, batch_size=2), (62, 63, 33, 63)
    with serving:
        first = [serving.submit(np.ones((1, n), np.float32)) for n in lengths[:2]]
        assert first[0].result(PATIENCE) > 1.95
        with pytest.warns(UserWarning, match="padding changes"):
            later = [serving.submit(np.ones((1, n), np.float32)) for n in lengths[2:]]
            assert later[0].result(PATIENCE) == 2


def test_nothing_is_padded_unasked():
    model, requests = Watched(), [rows(1, 1, length) for length in (3, 4, 3, 5)]
    for x, found in zip(requests, answers(padding_serving(model, padding=None), requests), strict=True):
        same(found, expected(x))
    assert [batch.shape for batch in model.batches] == [(2, 3), (1, 4), (1, 5)]


def test_mixed_lengths_share_a_batch_of_the_longest():
    model, requests = Watched(), [rows(1, count, length) for count, length in [(1, 5), (2, 4), (2, 3)]]
    for x, found in zip(requests, answers(padding_serving(model, padding={"x": 7}), requests), strict=True):
        same(found, expected(x), strict=True)
    same(
        model.batches[0],
        np.concatenate([np.pad(x, [(0, 0), (0, 5 - x.shape[1])], constant_values=7) for x in requests]),
    )


def many_shapes(x):
    return {
        "pooled": x.sum(1)[:, None] * np.arange(FEATURES),
        "tokens": x[..., None] * np.arange(FEATURES),
        "channels first": x[:, None] * np.arange(FEATURES)[:, None],
        "pairs": x[:, None] * x[..., None],
        "strided": x[:, ::4],
        "with a start": np.pad(x, [(0, 0), (1, 0)], constant_values=9),
        "at most 5": x[:, :5],
        "total": x.sum(1),
    }


@pytest.mark.parametrize("seed", range(3))
def test_no_axis_is_trimmed_for_having_the_size_of_the_length(seed):
    chance = np.random.default_rng(seed)
    lengths = [FEATURES, 3, 5, 4, 5, FEATURES, 3, 4, *chance.integers(1, 13, 150)]
    requests = [chance.integers(1, 9, (1 if k < 8 else chance.choice([1, 1, 3, 19]), n)) for k, n in enumerate(lengths)]
    for wave in (requests[:8], requests):
        for x, found in zip(wave, answers(serving := padding_serving(many_shapes), wave), strict=True):
            for name, wanted in many_shapes(x).items():
                same(found[name], wanted, name, strict=True)
        assert serving.statistics().queue_depth == 0


def test_a_function_that_gains_features_is_not_trimmed_to_the_old_ones():
    width = [2]
    with padding_serving(lambda x: x.sum(1)[:, None] * np.ones(width[0]), batch_size=2) as serving:
        for width[0] in (2, 2, 3, 1):
            futures = [serving.submit(np.ones((1, length))) for length in (3, 3 + width[0])]
            same(futures[0].result(PATIENCE), np.full((1, width[0]), 3.0), strict=True)


def test_a_function_may_use_its_result_again():
    kept = np.empty((8, 100))
    requests = [rows(1, 1, length) for length in (5, 3, 4)]
    serving = padding_serving(lambda x: np.multiply(x, 2, out=kept[: len(x), : x.shape[1]]))
    for x, found in zip(requests, answers(serving, requests), strict=True):
        same(found, 2 * x)


def test_several_dims_and_inputs_by_name():
    def model(picture, *, words, gain):
        return picture * gain[:, None, None], words[:, :, None] * picture[:, None, 0]

    height, width, count = (cb.Dim(name, max=9) for name in ("height", "width", "count"))
    shapes = {"picture": {1: height, -1: width}, "words": {1: count}}
    sizes = [(3, 4, 2), (4, 3, 2), (4, 4, 3), (4, 4, 2)]
    requests = [(rows(1, h, w)[None], {"words": rows(2, 1, n), "gain": np.full(1, h)}) for h, w, n in sizes]
    for padding, batches in [({"picture": 0, "words": 0}, {4: 1}), ({"picture": np.nan}, {1: 1, 3: 1})]:
        with padding_serving(model, dynamic_shapes=shapes, padding=padding) as serving:
            futures = [serving.submit(picture, **named) for picture, named in requests]
        assert serving.statistics().batch_sizes == batches
        for (picture, named), future in zip(requests, futures, strict=True):
            for found, wanted in zip(future.result(0), model(picture, **named), strict=True):
                same(found, wanted, strict=True)


@pytest.mark.parametrize(
    "model",
    [
        lambda x: x.mean(1),
        lambda x: x.mean(1) + 100,
        lambda x: x[:, -1],
        lambda x: x[:, ::-1],
        lambda x: np.concatenate([x, x], 1),
        lambda x: x.argmin(1),
        lambda x: np.ones((len(x), 20 - x.shape[1])),
        lambda x: np.where(x.min(1) > 0, x.sum(1), np.nan),
    ],
)
def test_padding_that_changes_answers_is_given_up(model):
    requests = [rows(1, 1, length) for length in [4, 6, 5, 6, 3, 6, 4, 5] * 3]
    with pytest.warns(UserWarning, match="padding changes this model's answers") as caught:
        found = answers(padding_serving(model), requests)
    assert len(caught) == 1
    for x, answer in zip(requests, found, strict=True):
        same(answer, model(x), strict=True)


def test_a_padding_value_that_the_model_refuses_fails_nobody_and_is_reported(caplog):
    requests = [rows(1, 1, length) for length in (3, 4, 5)]
    with caplog.at_level(logging.WARNING):
        found = answers(padding_serving(Watched(), padding={"x": -1}), requests)
    for x, answer in zip(requests, found, strict=True):
        same(answer, expected(x))
    assert caplog.text.count("Check the padding values") == 1 and "negative: -1" in caplog.text


def test_a_bad_request_fails_alone(caplog):
    requests = [rows(1, 1, 3), -rows(1, 1, 5), rows(1, 2, 4), rows(1, 1, 2)]
    found = answers(padding_serving(Watched()), requests)
    assert isinstance(found.pop(1), ValueError) and not caplog.text
    for x, answer in zip(requests[:1] + requests[2:], found, strict=True):
        same(answer, expected(x))


@pytest.mark.parametrize(
    ("shapes", "dtype", "message"),
    [
        ([(1, 101), (1, 101)], int, "`length` is 101 in axis 1 of `x`, and must be from 1 to 100"),
        ([(1, 0), (1, 0)], int, "`length` is 0"),
        ([(1, 4), (1, 5)], int, "`length` is 4 in axis 1 of `x`, but 5 in axis 1 of `mask`"),
        ([(1,), (1, 5)], int, "`x` needs an axis 1"),
        ([(1, 4), (1, 4)], np.uint8, "`x` holds uint8, so it cannot be padded with 300"),
        ([(1, 4), (1, 4)], bool, "`x` holds bool, so it cannot be padded with 300"),
        ([(1, 4), (1, 4)], "U1", "cannot be padded with 300"),
    ],
)
def test_a_request_that_does_not_fit_is_refused_at_once(shapes, dtype, message):
    options = {"dynamic_shapes": {"x": {1: LENGTH}, "mask": {1: LENGTH}}, "padding": {"x": 300, "mask": 0}}
    with padding_serving(lambda x, mask: x * mask, **options) as serving:
        neighbour = serving.submit([[1, 2]], [[1, 1]])
        with pytest.raises(cb.CubeError, match=message):
            serving.submit(*(np.ones(shape, dtype) for shape in shapes))
    same(neighbour.result(0), [[1, 2]])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dynamic_shapes": None}, "`x` cannot be padded.* with `dynamic_shapes=`"),
        ({"padding": {"y": 0}}, "`y` cannot be padded.* Those are `x`"),
        ({"dynamic_shapes": {"x": {1: LENGTH}, "mask": {1: LENGTH}}}, "`mask` needs a padding value too"),
        ({"dynamic_shapes": {"ids": {1: LENGTH}}, "padding": None}, "'ids'.* x, mask"),
        ({"dynamic_shapes": {"x": {0: LENGTH, 1: LENGTH}}}, "axis 0 is the rows"),
        ({"dynamic_shapes": {"x": {0: BATCH, 1: LENGTH}, "mask": {0: cb.Dim("other", max=2)}}}, "axis 0 is the rows"),
        ({"dynamic_shapes": {"x": {1: 100}}}, "Dim"),
        ({"dynamic_shapes": {"x": LENGTH}}, "gives its dims by axis"),
        ({"dynamic_shapes": [None] * 3}, "3 entries, for 2"),
        ({"padding": 0}, "one value for each input"),
        ({"padding": {"x": [0, 0]}}, "one value for each input"),
        ({"pad_to": [4, 9]}, "batches of 1, 2, …, 8 rows, not of 9"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(cb.CubeError, match=message):
        padding_serving(lambda x, mask: x, **options)


def test_one_long_request_does_not_lengthen_many_short_ones():
    model = Watched()
    answers(padding_serving(model), [rows(1, 1, length) for length in (3, 4, 100, 3, 4, 3, 4, 3)])
    assert model.batches[0].shape == (7, 4) and model.batches[-1].shape == (1, 100)


def test_a_backlog_is_grouped_by_length_and_starves_nobody(rng):
    model, order = Watched(held=True), []
    lengths = [100, *rng.integers(1, 101, 255)]
    with padding_serving(model, batch_timeout_ms=0) as serving:
        model.hold(serving)
        for k, length in enumerate(lengths):
            serving.submit(rows(1, 1, length)).add_done_callback(lambda _, k=k: order.append(k))
        assert serving.submit(rows(1, 1, 50)).cancel()
        model.release()
    assert sorted(order) == list(range(256)) and 0 in order[:8]
    assert max(place - k for place, k in enumerate(order)) < 8 * 8
    assert sum(batch.size for batch in model.batches[1:] if len(batch) > 1) < 1.2 * sum(lengths)
    assert serving.statistics().queue_depth == 0


def test_the_inputs_are_copied():
    x = rows(1, 1, 3)
    with padding_serving(expected) as serving:
        future = serving.submit(x)
        x[:] = 0
    same(future.result(0), expected(rows(1, 1, 3)))


def test_warming_up_spans_the_bounds():
    with padding_serving(model := Watched(), batch_size=3) as serving:
        serving.warm_up(rows(1, 1, 5))
    wanted = {(count, length) for count in (1, 2, 3) for length in (1, 2, 4, 8, 16, 32, 64, 100)}
    assert {batch.shape for batch in model.batches} == wanted and not mixed_shapes(model)


class Encoder(nn.Module):
    def __init__(self):
        self.table, self.attention = nn.Embedding(10, FEATURES), nn.MultiheadAttention(FEATURES, 1, batch_first=True)

    def forward(self, ids, is_padding):
        x = self.table(ids)
        x = self.attention(x, x, x, key_padding_mask=is_padding, need_weights=False)[0]
        return x, cb.where(is_padding[..., None], 0, x).sum(axis=1)

    def in_numpy(self, ids):
        state = {name: value.numpy().astype(np.float64) for name, value in self.state_dict().items()}
        projected = state["table.weight"][ids] @ state["attention.in_proj_weight"].T + state["attention.in_proj_bias"]
        query, key, value = np.split(projected, 3, axis=-1)
        shares = np.exp(query @ key.mT / FEATURES**0.5)
        x = shares / shares.sum(-1, keepdims=True) @ value @ state["attention.out_proj.weight"].T
        return (x := x + state["attention.out_proj.bias"]), x.sum(1)


SHAPES = {name: {0: BATCH, 1: LENGTH} for name in ("ids", "is_padding")}
PADDING = {"ids": 0, "is_padding": True}


def sentences(rng, lengths):
    return [(rng.integers(0, 10, (1, length)), np.zeros((1, length), bool)) for length in lengths]


def require_answers(net, requests, found):
    for (ids, _), answer in zip(requests, found, strict=True):
        for each, wanted in zip(answer, net.in_numpy(ids), strict=True):
            np.testing.assert_allclose(each, wanted.astype(np.float32), rtol=1e-5, atol=1e-5, strict=True)


@pytest.mark.parametrize("jit", [True, False])
def test_an_encoder(cpu, rng, jit):
    net, requests = Encoder(), sentences(rng, [FEATURES, 4, 5, 4, 5, 4, FEATURES, 5])
    serving = padding_serving(net, dynamic_shapes=SHAPES, padding=PADDING, jit=jit)
    require_answers(net, requests, answers(serving, requests))
    assert serving.statistics().batch_sizes == {8: 1}


def test_one_plan_serves_every_length_and_tells_the_shapes(cpu, rng, traces, monkeypatch):
    net, runs, start = Encoder(), [], ModuleRunner.start
    serving = padding_serving(net, dynamic_shapes=[(BATCH, LENGTH)] * 2, padding=PADDING)
    serving.warm_up(*sentences(rng, [3])[0])
    planned = len(traces)
    monkeypatch.setattr(ModuleRunner, "start", lambda *given: runs.append(len(given[2][0])) or start(*given))
    requests = sentences(rng, range(32, 64))  # in order, so that the batches are the same whenever the worker wakes
    require_answers(net, requests, answers(serving, requests))
    assert len(traces) == planned <= 2 and sorted(runs) == [1, 8, 8, 8, 8]


def test_a_jitted_function_brings_its_dims(cpu, rng):
    net, requests = Encoder().eval(), sentences(rng, [FEATURES, 4, 5])
    serving = padding_serving(cb.jit(net, dynamic_shapes=SHAPES), dynamic_shapes=None, padding=PADDING)
    require_answers(net, requests, answers(serving, requests))
    assert serving.statistics().batch_sizes == {3: 1}


@pytest.mark.parametrize("name", ["cpu", "vulkan"])
def test_a_bundle_takes_any_rows_and_lengths_and_int64(rng, tmp_path, monkeypatch, name):
    def model(ids, gain):
        return ids[..., None] * gain[:, None], ids[:, ::4], ids.sum(axis=1)[:, None] * gain

    path, shapes, seen, start = tmp_path / "m.cube", [{0: BATCH, 1: LENGTH}, {0: BATCH}], [], BundleRunner.start
    monkeypatch.setattr(BundleRunner, "start", lambda *given: seen.append(len(given[2][0])) or start(*given))
    requests = [(rng.integers(1, 9, (1, n)), rng.integers(1, 9, (1, FEATURES))) for n in (FEATURES, 4, 5, 4, 5)]
    with rigs.open_device(name):
        cb.deploy.export(model, [x.astype(np.int32) for x in requests[0]], path, dynamic_shapes=shapes)
        bundle = cb.deploy.load(path)
        with nn.Serving(bundle, None, FOR_EVER, padding={"ids": 0}) as serving:
            futures = [serving.submit(ids=ids, gain=gain) for ids, gain in requests]
            too_large = serving.submit(np.full((1, 3), 2**31), requests[0][1])
            with pytest.raises(ValueError, match="`length` is 101"):
                serving.submit(np.ones((1, 101), int), requests[0][1])
    for request, future in zip(requests, futures, strict=True):
        for found, wanted in zip(future.result(0), model(*request), strict=True):
            same(found, wanted.astype(np.int32), strict=True)
    assert isinstance(too_large.exception(0), OverflowError)
    assert serving.batch_size == 8 and seen[:2] == [5, 1] and len(seen) == 3
    with pytest.raises(ValueError, match="has the dims that it was exported with"):
        nn.Serving(bundle, dynamic_shapes=shapes)


def test_a_bundle_whose_results_are_not_rows_is_refused(cpu, tmp_path):
    cb.deploy.export(lambda x: x.T, rows(0, 3), tmp_path / "m.cube", dynamic_shapes={"x": {0: BATCH}})
    with pytest.raises(ValueError, match=r"must be the rows, `batch`, unlike in .*\[3, batch\]"):
        nn.Serving(cb.deploy.load(tmp_path / "m.cube"))


def test_a_branch_on_the_length_is_followed_while_batches_overlap(vulkan):
    class Branching(nn.Module):
        def forward(self, x):
            return 2 * x if x.shape[1] > 9 else x

    requests = [rows(1, 1, length) for length in [12, 11, 10, 11] * 2 + [12, 9, 12, 12] * 2]
    with padding_serving(Branching()) as serving:
        for wave in (requests[:8], requests[8:]):
            for x, future in zip(wave, list(map(serving.submit, wave)), strict=True):
                same(future.result(PATIENCE), Branching()(x))


def test_a_mask_that_is_padded_the_wrong_way_is_noticed(cpu, rng):
    net, requests = Encoder(), sentences(rng, [8, 4, 5])
    with pytest.warns(UserWarning, match="padding changes this model's answers"):
        found = answers(padding_serving(net, dynamic_shapes=SHAPES, padding=PADDING | {"is_padding": 0}), requests)
    require_answers(net, requests, found)
