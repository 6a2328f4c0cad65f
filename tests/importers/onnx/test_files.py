"""Model files as they really arrive, and the data beside them."""

import io
import os
import sys
import zipfile

import numpy as np
import onnx
import pytest
import safetensors.numpy

import cubepy as cb
from cubepy.deploy import OnnxError, load_onnx
from cubepy.importers.onnx.files import read_tensor
from tests import rigs
from tests.importers.onnx.models import floats, model

pytestmark = pytest.mark.usefixtures("cpu")

X, W, B = floats(2, 4), floats(4, 3), floats(3)
LINEAR = model("(float[n,4] x) => (y) { p = MatMul (x, w) y = Add (p, b) }", w=W, b=B)


def assert_is_linear(source):
    np.testing.assert_allclose(load_onnx(source)(X).numpy(), X @ W + B, rtol=1e-5)


def with_external_weight(path, **entries):
    source = onnx.ModelProto.FromString(LINEAR.SerializeToString())
    weight = source.graph.initializer[0]
    weight.ClearField("raw_data")
    weight.data_location = weight.EXTERNAL
    for key, value in entries.items():
        weight.external_data.add(key=key, value=str(value))
    return written(path, source.SerializeToString())


def written(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    return path


def linked(path, target):
    path.parent.mkdir(parents=True, exist_ok=True)
    rigs.link(path, os.path.relpath(target, path.parent))
    return path


def zipped():
    with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
        archive.writestr("model/data.pkl", "")
    return data.getvalue()


def test_a_path_its_bytes_and_a_proto_are_the_same_model(tmp_path):
    before = LINEAR.SerializeToString()
    path = written(tmp_path / "mon modèle", before)
    for source in (path, str(path), before, memoryview(before), io.BytesIO(before), LINEAR):
        assert_is_linear(source)
    assert LINEAR.SerializeToString() == before


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "is a Git LFS pointer"),
        (b"\n\n<!DOCTYPE html>\n<html></html>", "is a web page"),
        (zipped(), "is a zip archive"),
        (b"\x1f\x8b\x08\0", "is compressed"),
        (b"\x14\0\0\0ORTM" + bytes(20), "is in ONNX Runtime's own format"),
        (safetensors.numpy.save({"w": W}), "is a safetensors file"),
        (b"hello, world\n", "is not an ONNX model"),
        (LINEAR.graph.initializer[0].SerializeToString(), "is not an? (whole )?ONNX model"),
    ],
    ids=range(9),
)
def test_another_kind_of_file_is_named(data, message, tmp_path):
    with pytest.raises(OnnxError, match=f"model.onnx {message}"):
        load_onnx(written(tmp_path / "model.onnx", data))


def test_a_file_cut_anywhere_is_refused():
    source = model("(float[n,4] x) => (y) { y = MatMul (x, w) }", w=W)
    del source.opset_import[1:]
    whole = source.SerializeToString()
    for length in range(1, len(whole)):
        with pytest.raises(OnnxError, match=r"cut short|not a whole"):
            load_onnx(whole[:length])


def test_an_altered_file_runs_or_raises_an_error_of_ours(rng):
    nodes = "s = Shape <end=1> (x) c = Conv <pads=[1,1]> (x, w) m = MaxPool <kernel_shape=[2]> (c) "
    nodes += "t = Concat <axis=0> (s, k) r = Reshape (m, t) y = Softmax <axis=1> (r)"
    source = model(f"(float[n,1,4] x) => (float[n,3] y) {{ {nodes} }}", w=floats(1, 1, 3), k=np.int64([-1]))
    whole, ran = source.SerializeToString(), 0
    for _ in range(1500):
        data = bytearray(whole)
        data[rng.integers(len(data))] = rng.choice([*range(20), 127, 128, 255])
        try:
            load_onnx(data)(X[:, None]).numpy()
        except cb.CubeError:
            continue
        ran += 1
    assert 0 < ran < 750


def test_a_missing_file_or_a_folder_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"cannot read .*absent\.onnx"):
        load_onnx(tmp_path / "absent.onnx")
    with pytest.raises(OSError, match="cannot read"):
        load_onnx(tmp_path)
    with pytest.raises(TypeError, match="not a GraphProto"):
        load_onnx(LINEAR.graph)


def test_the_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(ImportError, match=r"pip install .*\[onnx\]"):
        load_onnx("model.onnx")


@pytest.mark.parametrize("in_one_file", [True, False])
def test_external_data_as_onnx_saves_it(in_one_file, tmp_path, monkeypatch):
    source = onnx.ModelProto.FromString(LINEAR.SerializeToString())
    options = {"save_as_external_data": True, "all_tensors_to_one_file": in_one_file, "size_threshold": 0}
    onnx.save(source, tmp_path / "model.onnx", **options)
    assert W.tobytes() not in (tmp_path / "model.onnx").read_bytes()
    assert_is_linear(tmp_path / "model.onnx")
    monkeypatch.chdir(tmp_path)
    assert_is_linear("model.onnx")
    with open("model.onnx", "rb") as file:
        assert_is_linear(file)
    with pytest.raises(OnnxError, match="Pass the model's path"):
        load_onnx((tmp_path / "model.onnx").read_bytes())


@pytest.mark.parametrize("location", ["data/w.bin", "data\\w.bin", "./data/w.bin"])
def test_external_data_may_be_in_a_folder_below(location, tmp_path):
    written(tmp_path / "data/w.bin", bytes(5) + W.tobytes() + bytes(3))
    assert_is_linear(with_external_weight(tmp_path / "model.onnx", location=location, offset=5))


@pytest.mark.parametrize("weights", ["models--a--b/blobs/2", "blobs/cd/cd2"])
@pytest.mark.parametrize("graph", ["models--a--b/blobs/1", "blobs/ab/ab1"])
def test_external_data_in_hugging_faces_cache(graph, weights, tmp_path):
    snapshot = tmp_path / "models--a--b/snapshots/0f/onnx"
    linked(snapshot / "model.onnx_data", written(tmp_path / weights, W.tobytes()))
    assert_is_linear(
        linked(snapshot / "model.onnx", with_external_weight(tmp_path / graph, location="model.onnx_data"))
    )


@pytest.mark.parametrize("folder", ["model", "models--a--b/snapshots/0f"])
@pytest.mark.parametrize(
    "location", ["../w.bin", "a/../../w.bin", "..\\w.bin", "{}", "C:w.bin", "link", "up/w.bin", ""]
)
def test_external_data_is_never_read_from_outside(folder, location, tmp_path):
    outside = written((tmp_path / folder).parent / "w.bin", W.tobytes())
    linked(tmp_path / folder / "link", outside)
    linked(tmp_path / folder / "up", outside.parent)
    linked(tmp_path / "blobs", outside.parent)
    path = with_external_weight(tmp_path / folder / "model.onnx", location=location.format(outside))
    with pytest.raises(OnnxError, match="not within the model's folder"):
        load_onnx(path)


@pytest.mark.parametrize(
    ("data", "entries", "message"),
    [
        (W.tobytes()[:-4], {"length": 48}, "cut short"),
        (W.tobytes()[:-4], {}, "cut short"),
        (W.tobytes(), {"offset": -1}, "offset -1"),
        (W.tobytes(), {"offset": "x"}, "`w` is damaged"),
        (W.tobytes(), {"length": 2**60}, "cannot be 1,152"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 48\n", {}, r"w\.bin is a Git LFS pointer"),
    ],
    ids=range(6),
)
def test_external_data_that_does_not_fit_is_named(data, entries, message, tmp_path):
    written(tmp_path / "w.bin", data)
    with pytest.raises(OnnxError, match=message):
        load_onnx(with_external_weight(tmp_path / "model.onnx", location="w.bin", **entries))


def test_missing_external_data_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"w\.bin, the external data"):
        load_onnx(with_external_weight(tmp_path / "model.onnx", location="w.bin"))


def test_a_path_that_no_file_can_have_is_refused():
    with pytest.raises(cb.CubeError, match="an ONNX model is named by a path"):
        load_onnx("a\0b")


@pytest.mark.parametrize("indices", [[0, 2, 1], [0, -1], [0, 3]])
def test_a_sparse_initializer_whose_indices_do_not_fit_is_refused(indices):
    source, stored = model("(float[3] x) => (y) { y = Add (x, b) }"), onnx.numpy_helper.from_array
    sparse = onnx.helper.make_sparse_tensor(stored(floats(2), "b"), stored(np.int64(indices)), [3])
    source.graph.sparse_initializer.append(sparse)
    with pytest.raises(OnnxError, match="`b` is damaged"):
        load_onnx(source)


def test_any_byte_but_0_is_true():
    stored = onnx.TensorProto(dims=[3], data_type=onnx.TensorProto.BOOL, raw_data=bytes([0, 1, 255]))
    assert read_tensor(stored, None).tobytes() == bytes([0, 1, 1])
