"""What only the JavaScript player does, and its demo page."""

import numpy as np
import pytest
from PIL import Image

import cubepy as cb
from tests.deploy import browser, models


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


def test_the_demo_classifies_the_middle_of_a_photograph(chromium, tmp_path):
    metadata = {"labels": "red\r\n<b>green</b>\r\nblue", "mean": "0.5, 0, 0", "std": "1, 0.5, 1"}
    with cb.device("cpu"):
        cb.deploy.export(lambda x: x.mean((2, 3)), np.zeros((1, 3, 8, 8)), tmp_path / "model.cube", metadata=metadata)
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
