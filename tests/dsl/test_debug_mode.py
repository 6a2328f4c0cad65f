"""`cb.device("cpu", debug=True)` finds data races and reads of unwritten shared memory."""

import numpy as np
import pytest

import cubepy as cb
from cubepy import Array, Const, f16, f32, i32
from tests.rigs import place_of


@pytest.fixture(autouse=True)
def debugging():
    with cb.device("cpu", debug=True) as device:
        yield device


def report_of(launch, *args):
    with pytest.raises(cb.RaceError) as caught:
        launch(*args)
        cb.device().sync()
    return str(caught.value)


@cb.kernel
def rotate(out: Array[i32], first_barrier: Const[bool], second_barrier: Const[bool]):
    ring = cb.shared(i32, 4)
    ring[cb.UNIT_POS] = cb.UNIT_POS
    if first_barrier:
        cb.sync_cube()
    out[cb.ABSOLUTE_POS] = ring[cb.UNIT_POS - 1]
    if second_barrier:
        cb.sync_cube()
    ring[cb.UNIT_POS] = 0


def test_a_missing_barrier_is_shown_with_both_lines_and_both_units():
    assert report_of(rotate[1, 4], np.zeros(4, np.int32), False, True) == (
        "data race on element 3 of `ring` in kernel `rotate`\n"
        f"{place_of(rotate, '= cb.UNIT_POS')}: unit 3 of cube 0 writes it\n"
        "    ring[cb.UNIT_POS] = cb.UNIT_POS\n"
        "    ^^^^^^^^^^^^^^^^^\n"
        f"{place_of(rotate, '= ring[')}: unit 0 of cube 0 reads it\n"
        "    out[cb.ABSOLUTE_POS] = ring[cb.UNIT_POS - 1]\n"
        "                           ^^^^^^^^^^^^^^^^^^^^^\n"
        "Put cb.sync_cube() between them, or use atomics."
    )


def test_a_write_after_a_read_races_too():
    report = report_of(rotate[1, 4], np.zeros(4, np.int32), True, False)
    assert f"{place_of(rotate, '= ring[')}: unit 1 of cube 0 reads it" in report
    assert f"{place_of(rotate, '] = 0')}: unit 0 of cube 0 writes it" in report


def test_with_both_barriers_all_is_well_and_a_race_leaves_the_device_usable():
    out = np.zeros(40_000, np.int32)  # more cubes than run together
    report_of(rotate[1, 4], out, False, False)
    rotate[10_000, 4](out, True, True)
    assert out.tolist() == [3, 0, 1, 2] * 10_000


def test_a_sum_without_atomics():
    @cb.kernel
    def total(x: Array[f32], out: Array[f32]):
        out[0] += x[cb.index()]

    report = report_of(total.forall(2), cb.ones(2), cb.zeros(1))
    assert "data race on element 0 of `out` in kernel `total`" in report
    assert "the unit at flat index 0" in report and "the unit at flat index 1" in report
    assert report.endswith("Give each unit its own element, or use atomics.")


@pytest.mark.parametrize("other", [1, 39_999])
def test_no_barrier_orders_two_cubes(other):
    @cb.kernel
    def relay(box: Array[i32], out: Array[i32], other: i32):
        if cb.CUBE_POS == 0:
            box[5] = 1
        cb.sync_cube()
        if cb.CUBE_POS == other:
            out[0] = box[5]

    report = report_of(relay[40_000, 1], np.zeros(8, np.int32), np.zeros(1, np.int32), other)
    assert "element 5 of `box`" in report
    assert "unit 0 of cube 0 writes it" in report and f"unit 0 of cube {other} reads it" in report


def test_a_reader_is_remembered_behind_the_writers_own_read():
    @cb.kernel
    def overwrite(x: Array[i32], out: Array[i32]):
        if cb.UNIT_POS == 2:
            out[0] = x[0]
        if cb.UNIT_POS == 1:
            x[0] = x[0] + x[0]

    report = report_of(overwrite[1, 4], np.zeros(1, np.int32), np.zeros(1, np.int32))
    assert "unit 2 of cube 0 reads it" in report and "unit 1 of cube 0 writes it" in report


@cb.kernel
def count(counter: Array[i32], out: Array[i32], peek: Const[bool]):
    cb.atomic_add(counter, 0, 1)
    out[cb.index()] = counter[0] if peek else cb.atomic_load(counter, 0)


def test_atomics_race_with_plain_accesses_only():
    counter, out = np.zeros(1, np.int32), np.zeros(500, np.int32)
    count.forall(500)(counter, out, False)
    assert counter[0] == 500
    report = report_of(count.forall(500), counter, out, True)
    assert "atomically updates it" in report and " reads it" in report


def test_a_vector_races_on_each_of_its_lanes():
    @cb.kernel
    def overlap(x: Array[f32]):
        if cb.index() == 0:
            x.vectors(4)[1] = cb.vector(1.0, 2.0, 3.0, 4.0)
        else:
            x[6] = 0

    assert "element 6 of `x`" in report_of(overlap.forall(2), cb.zeros(8))


def test_a_fragment_is_not_ready_before_the_barrier():
    @cb.kernel
    def peek(out: Array[f16]):
        tile = cb.shared(f16, 256)
        cb.store_fragment(cb.fragment_type("sum", f16, 16, 16)(1), tile, 0, 16)
        out[cb.UNIT_POS] = tile[cb.UNIT_POS]

    report = report_of(peek[1, 32], np.zeros(32, np.float16))
    assert place_of(peek, "store_fragment") in report and place_of(peek, "= tile[") in report


@cb.kernel
def stage(out: Array[f32], written: i32):
    staged = cb.shared(f32, 6)
    if cb.UNIT_POS < written or cb.CUBE_POS == 0:
        staged[cb.UNIT_POS] = 1
    cb.sync_cube()
    out[cb.ABSOLUTE_POS] = staged[5 - cb.UNIT_POS]
    out[cb.ABSOLUTE_POS] += sum(staged.vectors(4)[1])


def test_unwritten_shared_memory_is_shown_with_the_read_and_the_write():
    line = place_of(stage, "] = 1").partition(":")[2]
    assert report_of(stage[2, 6], cb.zeros(12), 5) == (
        "element 5 of `staged` is read before it is written in kernel `stage`\n"
        f"{place_of(stage, '= staged[')}: unit 0 of cube 1 reads it\n"
        "    out[cb.ABSOLUTE_POS] = staged[5 - cb.UNIT_POS]\n"
        "                           ^^^^^^^^^^^^^^^^^^^^^^^\n"
        f"Shared memory starts undefined. Write this element first (it is written on line {line}), "
        "then call cb.sync_cube()."
    )


def test_the_lanes_past_the_end_of_an_array_are_not_unwritten():
    out = np.zeros(12, np.float32)
    stage[2, 6](out, 6)
    assert (out == 3).all()


def test_an_atomic_needs_its_shared_element_set_first():
    @cb.kernel
    def tally(out: Array[i32], clear: Const[bool]):
        counter = cb.shared(i32, 1)
        if clear and cb.UNIT_POS == 0:
            cb.atomic_store(counter, 0, 0)
        cb.sync_cube()
        out[cb.UNIT_POS] = cb.atomic_add(counter, 0, 1)

    out = np.zeros(8, np.int32)
    assert "element 0 of `counter` is read before it is written" in report_of(tally[1, 8], out, False)
    tally[1, 8](out, True)
    assert sorted(out) == list(range(8))


def test_without_the_debug_mode_unwritten_shared_memory_is_nan(cpu):
    out = np.zeros(12, np.float32)
    with cpu:
        stage[2, 6](out, 5)
    assert np.isnan(out).tolist() == [False] * 6 + [True] * 6


@pytest.mark.filterwarnings("error")
def test_a_launch_on_tensors_from_elsewhere_warns_that_it_is_not_checked(debugging):
    elsewhere = cb.zeros(4, i32, device="cpu")
    with pytest.warns(UserWarning, match="`rotate` is not checked for races") as caught:
        rotate[1, 4](elsewhere, False, False)
    assert caught[0].filename == __file__
    assert "data race" in report_of(rotate[1, 4], elsewhere.to(debugging), False, True)
