"""What only the JavaScript player does, and its demo page."""

import numpy as np
import pytest
from PIL import Image

import cubepy as cb
from cubepy.deploy import bundle as bundles
from cubepy.deploy.format import writer
from cubepy.deploy.format.contents import Kind
from cubepy.runtime.sizes.dims import Dim
from cubepy.runtime.sizes.expressions import Expression, Operation
from tests.deploy import browser, models, probes


@pytest.fixture
def chromium():
    return browser.shared()


def test_sources_descriptions_and_mistakes(chromium):
    found = chromium.script(
        """
        const failure = (promise) => promise.then(() => null, (error) => `${error.code}: ${error.message}`);
        const bytes = new Uint8Array(await (await fetch(given)).arrayBuffer());
        const shifted = new Uint8Array([0, ...bytes]).subarray(1);
        const device = await (await navigator.gpu.requestAdapter()).requestDevice();
        const model = await load(shifted, { device });
        const cut = new Blob([bytes.slice(0, 99)]);
        const sources = [cut, cut.arrayBuffer(), new Response(cut), new URL(URL.createObjectURL(cut))];
        const partial = await Promise.all(sources.map((source) => failure(load(source))));
        const [image, columns] = [new Float32Array(384), new Int32Array(2)];
        const calls = [
          { image, columns },
          { image },
          image,
          { image: [...image], columns },
          { image: image.subarray(1), columns },
          { image: { data: image, shape: [2, 8, 8, 3] }, columns },
        ];
        const failures = await Promise.all(calls.map((inputs) => failure(model.run(inputs))));
        model.destroy();
        failures.push(...(await Promise.all([model.run(calls[0]), load("never-served.cube"), load(7)].map(failure))));
        return { failures, partial, described: [model.inputs[1], model.batchSizes, model.metadata] };
        """,
        chromium.serve(models.FORMAT_1),
    )
    assert found["described"] == [{"name": "columns", "dtype": "i32", "shape": [2]}, [2], {"author": "é"}]
    assert all("truncated: it has 99 of" in failure for failure in found["partial"])
    assert found["failures"][0] is None
    reasons = (
        "input `columns` is missing",
        "inputs, which are image, columns",
        "input `image` takes a Float32Array, not Array",
        "takes image [2,3,8,8], columns [2], not image of 383 values",
        "not image [2,8,8,3] of 384 values",
        "the model was destroyed",
        "never-served.cube: 404",
        "load takes a URL",
    )
    for reason, failure in zip(reasons, found["failures"][1:], strict=True):
        assert failure.startswith("bad-argument: ") and reason in failure


def test_entries_dims_and_their_mistakes(chromium, probe_bundle):
    found = chromium.script(
        """
        const model = await load(given);
        const { add, peek } = model.entries;
        const x = (...values) => ({ data: BigInt64Array.from(values, BigInt), shape: [1, 2] });
        const y = new Int8Array(1);
        const calls = [
          () => model.run({ x: x(1, 2), y }),
          () => add.run({ x: new Int32Array(2), y }),
          () => add.run({ x: x(0, 2 ** 31), y }),
          () => add.run({ x: x(1, 2, 3), y }),
          () => add.run({ x: { data: new Int32Array(2), shape: [0.5, 4] }, y }),
          ...[-1, 0.5, 2 ** 53, 2n ** 64n, "1"].map((seed) => async () => model.seed(seed)),
        ];
        const failures = await Promise.all(calls.map((call) => call().catch((e) => `${e.code}: ${e.message}`)));
        const { total } = await add.run({ x: x(-(2 ** 31), 2 ** 31 - 1), y });
        const described = [add.inputs[0].shape, add.outputs[0].shape, add.dims.columns, add.batchSizes, peek.inputs];
        return { failures, total: [...total.data], described };
        """,
        chromium.serve(probe_bundle),
    )
    assert found["described"] == [["rows", "columns"], [None], {"min": 2, "max": 501, "multipleOf": 2}, [], []]
    assert found["total"] == [5 - 2**31, 2**31 - 7]
    reasons = (
        "the bundle's entries are add, peek",
        "input `x` has several dims",
        "input `x` holds 2147483648, which does not fit in i32",
        "takes x [rows,columns], y [rows], not x [1,2] of 3 values",
        "not x [0.5,4] of 2 values",
        *["a seed is"] * 5,
    )
    for reason, failure in zip(reasons, found["failures"], strict=True):
        assert failure.startswith("bad-argument: ") and reason in failure


def test_it_streams_with_progress_and_can_be_aborted(chromium, tmp_path):
    """The state is longer than the player's queue, and arrives in chunks that are not whole words."""
    contents, state = probes.contents(), np.arange(4_500_000, dtype=np.int32) * 31
    data = {"size": -(-state.nbytes // 256) * 256, "data": state.tobytes()}
    buffers = tuple(each._replace(**data) if each.kind == Kind.STATE else each for each in contents.buffers)
    entries = (contents.entries[0], probes.viewer(len(state)))
    (path := tmp_path / "long.cube").write_bytes(
        b"".join(writer.encode(contents._replace(buffers=buffers, entries=entries)))
    )
    found = chromium.script(
        """
        const bytes = new Uint8Array(await (await fetch(given)).arrayBuffer());
        let cancelled = 0;
        const chunks = (end, atEnd = (stream) => stream.close(), at = 0) =>
          new ReadableStream({
            pull: (to) => (at < end ? to.enqueue(bytes.slice(at, (at = Math.min(end, at + 999_983)))) : atEnd(to)),
            cancel: () => cancelled++,
          });
        // It closes while a read is pending, and never answers that.
        const start = (to) => to.enqueue(bytes.slice());
        (await load(new ReadableStream({ type: "bytes", start, pull: (to) => to.close() }))).destroy();
        const progress = [];
        const model = await load(chunks(bytes.length), { onProgress: (each) => progress.push(each) });
        await model.entries.add.run({ x: { data: Int32Array.of(1, 1), shape: [1, 2] }, y: new Int8Array(1) });
        model.reset();
        const wrong = (await model.entries.peek.run()).state.data.filter((value, k) => value !== 31 * k).length;

        const failure = (promise) => promise.then(() => null, (error) => `${error.name}: ${error.message}`);
        const [stalled, early] = [new AbortController(), new AbortController()];
        const stall = () => new Promise(() => setTimeout(() => stalled.abort(new Error("enough")), 50));
        const failures = [
          await failure(load(chunks(5e6, stall), { signal: stalled.signal })),
          await failure(load(given, { signal: early.signal, onProgress: () => early.abort() })),
          await failure(load(chunks(9e6 + 1))),
          await failure(load(chunks(5e6, (stream) => stream.error(new Error("offline"))))),
        ];
        bytes[9e6] ^= 1;
        failures.push(await failure(load(bytes)));
        return { wrong, progress, failures, cancelled };
        """,
        chromium.serve(path),
    )
    size, loaded = path.stat().st_size, [each["loaded"] for each in found["progress"]]
    assert found["wrong"] == 0 and found["cancelled"] == 1
    assert {each["total"] for each in found["progress"]} == {size} == {loaded[-1]}
    assert 0 < min(np.diff(loaded)) <= max(np.diff(loaded)) < 1e6
    reasons = "Error: enough", "AbortError", f"it has 9000001 of its {size}", "offline", "checksum does not match"
    for reason, failure in zip(reasons, found["failures"], strict=True):
        assert reason in failure


def test_a_run_is_cut_by_its_work(chromium, tmp_path):
    paths = {work: tmp_path / f"{work}.cube" for work in (1, 15 * 10**9, 10**12)}
    for work, path in paths.items():
        path.write_bytes(b"".join(writer.encode(probes.with_work(probes.contents(), work, repeats=5))))
    found = chromium.script(
        """
        const [{ submit }, results] = [GPUQueue.prototype, []];
        for (const address of given) {
          const model = await load(address);
          let count = 0;
          GPUQueue.prototype.submit = function (commands) {
            count += commands.length;
            submit.call(this, commands);
          };
          const { total } = await model.run({ x: { data: Int32Array.of(1, 2), shape: [1, 2] }, y: new Int8Array(1) });
          results.push([count, ...total.data]);
        }
        return results;
        """,
        list(map(chromium.serve, paths.values())),
    )
    assert found == [[count, *np.add(probes.START[:2], [5, 10])] for count in (1, 3, 5)]


def test_a_run_ends_where_only_a_submission_reveals_finished_work(chromium):
    """Firefox, but without its timer of 100 ms."""
    found = chromium.script(
        """
        const model = await load(given);
        const [{ mapAsync }, { submit }, finished] = [GPUBuffer.prototype, GPUQueue.prototype, []];
        const after = (ms) => new Promise((resolve) => setTimeout(resolve, ms));
        let submissions = 0;
        GPUBuffer.prototype.mapAsync = function (mode) {
          return mapAsync.call(this, mode).then(() => new Promise((resolve) => finished.push(resolve)));
        };
        GPUQueue.prototype.submit = function (commands) {
          submissions++;
          finished.splice(0).forEach((resolve) => resolve());
          submit.call(this, commands);
        };
        const run = model.run({ image: new Float32Array(384), columns: new Int32Array(2) });
        const ended = await Promise.race([run.then(() => true), after(60000)]);
        submissions = 0;
        await after(50);
        return { ended, submissions };
        """,
        chromium.serve(models.FORMAT_1),
    )
    assert found == {"ended": True, "submissions": 0}


def test_a_long_run_leaves_few_submissions_pending(chromium):
    """Chromium would spend on them the time that the run needs."""
    submissions = chromium.script(
        """
        const [model, { mapAsync }] = [await load(given), GPUBuffer.prototype];
        const inputs = { image: new Float32Array(384), columns: new Int32Array(2) };
        await model.run(inputs);
        let submissions = 0;
        GPUQueue.prototype.submit = () => submissions++;
        GPUBuffer.prototype.mapAsync = function (mode) {
          return Promise.all([mapAsync.call(this, mode), new Promise((resolve) => setTimeout(resolve, 1000))]);
        };
        await model.run(inputs);
        return submissions;
        """,
        chromium.serve(models.FORMAT_1),
    )
    assert 1 < submissions < 100


@pytest.mark.parametrize("has_entries", [False, True])
def test_the_demo_classifies_the_middle_of_a_photograph(has_entries, chromium, tmp_path):
    metadata = {"labels": "red\r\n<b>green</b>\r\nblue", "mean": "0.5, 0, 0", "std": "1, 0.5, 1"}
    with cb.device("cpu"):
        cb.deploy.export(
            lambda x: x.mean((2, 3)), np.zeros((1, 3, 8, 8)), path := tmp_path / "model.cube", metadata=metadata
        )
    if has_entries:  # with a side whose largest size, which the page should choose, is the one that the kernels are for
        contents = bundles.read(path)
        (entry,), side = contents.entries, Dim("side", min=4, max=11, multiple_of=4)
        (plan,), eight = entry.variants, Expression(Operation.CONSTANT, 8)
        expressions = tuple(Expression(Operation.DIM, 0) if each == eight else each for each in plan.expressions)
        entries = (
            entry._replace(name="other", variants=(plan._replace(inputs=()),)),
            entry._replace(name="classify", dims=(side,), variants=(plan._replace(expressions=expressions),)),
        )
        path.write_bytes(b"".join(writer.encode(contents._replace(entries=entries))))
    photograph = Image.new("RGB", (64, 16), "blue")
    photograph.paste((0, 255, 0), (16, 0, 48, 16))
    photograph.save(tmp_path / "wide.png")
    (tmp_path / "notes.png").write_text("not a picture")

    def pick(field, name, awaited):
        chromium.page("set_input_files", field, str(tmp_path / name))
        chromium.page("wait_for_selector", f"#status:has-text('{awaited}')")
        return chromium.page("evaluate", "[...document.querySelectorAll('li')].map((item) => item.textContent)")

    chromium.serve(tmp_path / "model.cube")
    chromium.page("goto", "index.html")
    chances = np.exp([2, 0, -0.5]) / np.exp([2, 0, -0.5]).sum()
    expected = [f"{chance:.1%}{label}" for chance, label in zip(chances, ("<b>green</b>", "blue", "red"), strict=True)]
    assert pick("#photograph", "wide.png", "The model took") == expected
    assert pick("#photograph", "notes.png", "notes.png is not a picture") == []
    assert pick("#bundle", "notes.png", "not a cubepy bundle") == []
