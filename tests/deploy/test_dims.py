"""Python runs a bundle whose sizes vary. `test_players.py` holds all the players to the rules for expressions."""

import numpy as np
import pytest

import cubepy as cb
from cubepy.deploy import playback
from cubepy.deploy.format import writer
from cubepy.errors import RangeError, ShapeError
from tests.deploy import probes


def loaded(*entries):
    contents = probes.contents()
    return cb.deploy.load(b"".join(writer.encode(contents._replace(entries=entries or contents.entries))))


def test_each_size_is_right_and_few_recordings_are_kept(device, monkeypatch, rng):
    monkeypatch.setattr(playback, "_MAX_RECORDINGS", 3)
    monkeypatch.setattr(playback, "_MAX_SIZINGS", 4)
    add, state = loaded()["add"], probes.START.copy()
    for rows, columns in [(0, 2), (1, 2), (4, 500), (1, 98), (1, 100), (3, 10), (2, 14), (1, 2)] * 2:
        x = rng.integers(0, 7, (rows, columns))  # int64
        state[: x.size] += x.ravel() * (1 if columns < 100 else 2)
        np.testing.assert_array_equal(add(x, np.zeros(rows, np.int8))["total"], state[: x.size])
    assert (len(add._playback._recordings), len(add._playback._sizings)) == (3, 4)
    with pytest.raises(RangeError, match="input `x`"):
        add(np.full((1, 2), 2**31), [0])


def test_sizes_with_the_same_grids_share_a_recording(cpu):
    add = loaded()["add"]
    for columns in range(18, 32, 2):
        add(np.ones((1, columns), np.int32), [0])
    assert len(add._playback._recordings) == 1


@pytest.mark.parametrize(
    ("x", "y", "message"),
    [
        ((5, 2), (5,), "`rows` is 5 in axis 0 of `x`, and must be from 0 to 4"),
        ((1, 0), (1,), "`columns` is 0 in axis 1 of `x`"),
        ((1, 3), (1,), "`columns` is 3 .* in multiples of 2"),
        ((1, 2), (2,), "`rows` is 1 in axis 0 of `x`, but 2 in axis 0 of `y`"),
        ((2,), (2,), r"takes x \(rows, columns\), y \(rows,\), not x \(2,\), y \(2,\)"),
    ],
)
def test_a_size_is_refused_with_the_name_of_its_dim(cpu, x, y, message):
    with pytest.raises(ShapeError, match=message):
        loaded()["add"](np.ones(x, np.int32), np.ones(y, np.int8))


def test_a_failed_guard_hides_what_would_have_no_value(cpu):
    bundle = loaded(probes.calculator("f", [("//", 12, ("+", "n", -1))], guards=[("<", 1, "n")]))
    assert bundle([0, 0, 0])["words"].tolist() == [6]
    with pytest.raises(ShapeError, match="no plan for these inputs, where `n` is 1"):
        bundle([0])


def test_shapes_name_their_dims(cpu):
    add = loaded()["add"]
    assert [spec.shape for spec in add.inputs + add.outputs] == [("rows", "columns"), ("rows",), ("rows * columns",)]
    assert (add.dims["rows"].max, list(add.dims), add.batch_sizes) == (4, ["rows", "columns"], range(5))
    assert loaded(probes.calculator("f", axis=("//", ("+", "n", -1), 2))).outputs[0].shape == ("(n - 1) // 2",)


def test_a_formula_means_the_same_in_python(cpu):
    nested = ("*", 5, ("//", "n", 2)), ("//", 90, ("*", "n", 2)), ("2**", ("2**", "n")), ("<", ("<", 0, "n"), 2)
    formulas = *probes.SOUND, *nested, ("+", ("<", "n", 1), -3)
    bundle = loaded(*(probes.calculator(str(k), axis=each) for k, each in enumerate(formulas)))
    for name, formula in zip(bundle.entries, formulas, strict=True):
        assert eval(bundle[name].outputs[0].shape[0], {"n": 3}) == probes.value_of(formula, 3)
