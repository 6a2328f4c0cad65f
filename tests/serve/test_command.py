"""`cubepy serve`, as a process."""

import contextlib
import http.client
import json
import os
import re
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tritonclient.http as triton

import cubepy as cb
from cubepy import cli
from tests import rigs
from tests.nn.serving.stand_ins import FOR_EVER, PATIENCE, expected, rows
from tests.serve.clients import as_input, documented_model, exchange, run_from_the_docs, until

INFER = "/v2/models/my_model/infer"
ONE_ROW = {"inputs": [{"name": "x", "datatype": "FP32", "shape": [1, 3], "data": [1, 2, 3]}]}


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    path = tmp_path_factory.mktemp("serve") / "my model.cube"
    with cb.device("cpu"):
        cb.deploy.export(expected, rows(0, 4), path, input_names=["x"], output_names=["y"])
    return path


@contextlib.contextmanager
def started(*arguments):
    """Gives the process, which leads a group of its own, and its address."""
    command = [sys.executable, "-m", "cubepy", "serve", "--port=0", *map(str, arguments)]
    environment = {name: text for name, text in os.environ.items() if name != "CUBEPY_SERVE_TOKEN"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=rigs.ROOT, env=environment, start_new_session=True, **pipes) as process:
        try:
            found = re.match(r"serving http://(127\.0\.0\.1:\d+)/v2/models/\w+ ", process.stdout.readline())
            assert found, process.communicate(timeout=PATIENCE)
            yield process, found[1]
        finally:
            process.kill()


def is_listening(address):
    with contextlib.suppress(ConnectionError):
        return exchange(address, "/v2/health/live")[0] == 200
    return False


def test_a_bundle_behind_a_token(bundle, tmp_path, vulkan):
    (tmp_path / "token").write_bytes("s3cret\r\n".encode("utf-8-sig"))
    arguments = ["--token-file", tmp_path / "token", "--device=vulkan", "--device=cpu", "--max-rows=9"]
    with started(bundle, *arguments) as (process, address), triton.InferenceServerClient(address) as client:
        token = {"Authorization": "Bearer s3cret"}
        assert client.is_server_ready() and exchange(address, INFER, ONE_ROW)[0] == 401
        assert client.get_model_metadata("my_model", headers=token)["outputs"][0]["shape"] == [-1, 3]
        for binary in (True, False):
            inputs, outputs = [as_input("x", rows(0, 9), binary)], [triton.InferRequestedOutput("y", binary)]
            result = client.infer("my_model", inputs, outputs=outputs, headers=dict(token))  # which it writes to
            np.testing.assert_array_equal(result.as_numpy("y"), expected(rows(0, 9)))
        with pytest.raises(triton.InferenceServerException, match=r"\[413\].* may have 9"):
            client.infer("my_model", [as_input("x", rows(0, 10))], headers=token)
        if sys.platform != "win32":  # which cannot send one process Ctrl-C
            process.send_signal(signal.SIGINT)  # while the client's connection is open
            assert (process.communicate(timeout=PATIENCE), process.returncode) == (("", ""), 0)


def test_mixed_lengths_and_int64(tmp_path, cpu):
    def model(ids, mask):
        return cb.where(mask, ids, 0).sum(axis=1), ids + 1

    axes, example = (
        {0: cb.Dim("batch", max=3), 1: cb.Dim("length", max=9)},
        (np.ones((2, 2), np.int32), np.ones((2, 2), bool)),
    )
    cb.deploy.export(model, example, tmp_path / "m.cube", output_names=["sum", "next"], dynamic_shapes=[axes, axes])

    def infer(ids, binary):
        with triton.InferenceServerClient(address) as client:
            result = client.infer("m", [as_input("ids", ids, binary), as_input("mask", ids > 0, binary)])
        return result.as_numpy("sum").tolist(), result.as_numpy("next").tolist()

    options = ["--device=cpu", "--pad=ids=7", "--pad=mask=false", f"--batch-timeout-ms={FOR_EVER}"]
    with started(tmp_path / "m.cube", *options) as (_, address), ThreadPoolExecutor() as pool:
        about = exchange(address, "/v2/models/m")[1]
        assert [each["shape"] for each in about["inputs"] + about["outputs"]] == [[-1, -1], [-1, -1], [-1], [-1, -1]]
        requests = [np.array([[1, 2]]), np.array([[3, 4, 2**31 - 9]]), np.array([[1, 1, 1, 1]], np.int32)]
        waiting = [pool.submit(infer, ids, binary) for ids, binary in zip(requests[:2], (False, True), strict=True)]
        for ids, message in [
            (np.array([[2**31]]), "2147483648, which does not fit in INT32"),
            (np.ones((1, 10), int), "`length` is 10"),
            (np.ones((1, 2)), "datatype must be INT32 or INT64"),
        ]:
            for binary in (False, True):
                with pytest.raises(triton.InferenceServerException, match=rf"\[400\].*{message}"):
                    infer(ids, binary)
        waiting.append(pool.submit(infer, requests[2], True))  # only a batch of all three ever leaves
        for ids, future in zip(requests, waiting, strict=True):
            assert future.result(PATIENCE) == ([ids.sum()], (ids + 1).tolist())


def test_the_example_in_the_docs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = documented_model()
    with started(tmp_path / "model.cube", "--device=cpu") as (_, address):
        run_from_the_docs("python3", "tritonclient", names, port=address.partition(":")[2])
    np.testing.assert_allclose(names["y"], names["wanted"], atol=1e-5)


@pytest.fixture
def busy(bundle):
    """A process, its address, and the future of a request that waits there for more rows."""
    with (
        ThreadPoolExecutor() as pool,
        started(bundle, "--device=cpu", f"--batch-timeout-ms={FOR_EVER}") as (process, address),
    ):
        waiting = pool.submit(exchange, address, INFER, ONE_ROW)
        until(lambda: 'cubepy_queue_depth{model="my_model"} 1.0' in exchange(address, "/metrics")[1])
        yield process, address, waiting


@rigs.windows_lacks("way to send one process Ctrl-C or SIGTERM")
def test_sigterm_stops_listening_and_answers_the_requests_that_have_begun(busy):
    process, address, waiting = busy
    body = json.dumps({"inputs": [ONE_ROW["inputs"][0] | {"shape": [3, 3], "data": [0] * 9}]}).encode()
    with contextlib.closing(http.client.HTTPConnection(address, timeout=PATIENCE)) as late:
        late.request("POST", INFER, None, {"Content-Length": len(body), "Expect": "100-continue"})
        assert late.sock.recv(12, socket.MSG_PEEK) == b"HTTP/1.1 100"
        process.terminate()
        until(lambda: not is_listening(address))
        late.send(body)  # which fills the batch
        assert json.load(late.getresponse())["outputs"][0]["data"] == [1] * 9
    assert waiting.result()[1]["outputs"][0]["data"] == [3, 5, 7]
    assert (process.communicate(timeout=PATIENCE), process.returncode) == (("", ""), 0)


@rigs.windows_lacks("way to send one process Ctrl-C or SIGTERM")
def test_a_second_ctrl_c_does_not_wait(busy):
    process, address, waiting = busy
    process.send_signal(signal.SIGINT)
    until(lambda: not is_listening(address))
    process.send_signal(signal.SIGINT)
    assert waiting.result()[:2] == (503, {"error": "the server stopped before this was answered"})
    assert "stopped before every request" in process.communicate(timeout=PATIENCE)[1] and process.returncode == 1


@rigs.windows_lacks("os.killpg")
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_large_json_is_still_converted_after_a_signal_to_every_process(bundle, number):
    body = json.dumps(ONE_ROW).encode().ljust(1 << 20)
    with (
        started(bundle, "--device=cpu") as (process, address),
        contextlib.closing(http.client.HTTPConnection(address, timeout=PATIENCE)) as late,
    ):
        assert exchange(address, INFER, body)[0] == 200
        late.request("POST", INFER, None, {"Content-Length": len(body), "Expect": "100-continue"})
        assert late.sock.recv(12, socket.MSG_PEEK) == b"HTTP/1.1 100"
        os.killpg(process.pid, number)
        until(lambda: not is_listening(address))
        late.send(body)
        assert json.load(late.getresponse())["outputs"][0]["data"] == [3, 5, 7]
        assert (process.communicate(timeout=PATIENCE), process.returncode) == (("", ""), 0)


def test_no_converting_process_outlives_a_killed_server(bundle):
    with started(bundle, "--device=cpu") as (process, address):
        assert exchange(address, INFER, json.dumps(ONE_ROW).encode().ljust(1 << 20))[0] == 200
        process.kill()
        assert process.communicate(timeout=PATIENCE)[0] == ""  # any that were left would hold its output open


def test_mistakes_end_it_with_their_cause(bundle, tmp_path, capfd, monkeypatch):
    def complaint(*arguments):
        assert cli.main(["serve", "--port=0", "--device=cpu", *map(str, arguments)]) == 1
        return capfd.readouterr().err

    (notes := tmp_path / "notes.txt").write_text("two words")
    assert "absent.cube" in complaint(tmp_path / "absent.cube")
    assert "absent.onnx" in complaint(tmp_path / "absent.onnx")
    assert "not a cubepy bundle" in complaint(notes)
    assert "not of 3" in complaint(bundle, "--batch-size=3")
    assert "`x` cannot be padded" in complaint(bundle, "--pad=x=0")
    assert "leave out --dim" in complaint(bundle, "--dim=length=8")
    assert "unlike 'a/b'" in complaint(bundle, "--name=a/b")
    assert "notes.txt must hold a token" in complaint(bundle, "--token-file", notes)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "cannot listen on 127.0.0.1" in complaint(bundle, "--port", taken.getsockname()[1])
    monkeypatch.setenv("CUBEPY_SERVE_TOKEN", "")  # as when a script's variable is unset
    assert "CUBEPY_SERVE_TOKEN must hold a token" in complaint(bundle)
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    assert '[serve]"' in complaint(bundle)
