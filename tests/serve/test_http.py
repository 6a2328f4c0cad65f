"""The Open Inference Protocol over a real socket: to Triton's own client, and to one that makes mistakes."""

import asyncio
import contextlib
import gzip
import http.client
import json
import math
import os
import select
import socket
import threading
import time
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tritonclient.http as triton
from prometheus_client.parser import text_string_to_metric_families
from tritonclient.utils import InferenceServerException, triton_to_np_dtype

import cubepy as cb
from cubepy import nn
from cubepy.errors import ServingError
from cubepy.serve import connection, offload, protocol, server
from cubepy.serve.endpoint import Endpoint
from cubepy.serve.limits import Limits
from cubepy.serve.signature import DATATYPES, Signature, TensorSpec
from tests.nn.serving.stand_ins import PATIENCE, Watched, expected, rows
from tests.serve.clients import as_input, exchange, until

same = np.testing.assert_array_equal
LIMITS = Limits(body_bytes=1 << 20, rows=50, held_bodies=2)
PLAIN = Signature("test", (TensorSpec("x", "FP32", (-1, 3)),), (TensorSpec("y", "FP32", (-1, 3)),))
PAIRED = Signature(
    "test",
    (*PLAIN.inputs, TensorSpec("n", "INT8", (-1,))),
    (*PLAIN.outputs, TensorSpec("odd", "BOOL", (-1,))),
)
INFER = "/v2/models/m/infer"
SPLIT = "Inference-Header-Content-Length"


@contextlib.contextmanager
def serving_at(model, signature=PLAIN, limits=LIMITS, token=None, **options):
    """Gives the address and the `Serving`."""
    with (
        nn.Serving(model, **{"batch_timeout_ms": 0, "devices": ["cpu"], **options}) as serving,
        server.bind("127.0.0.1", 0) as bound,
    ):
        running = server.server_for(Endpoint("m", serving, signature, limits, token))
        bound.listen()
        (thread := threading.Thread(target=running.run, args=([bound],))).start()
        try:
            yield server.url_of(bound).removeprefix("http://"), serving
        finally:
            running.should_exit = True
            thread.join()


def paired(x, n):
    if (n == 13).any():
        raise RuntimeError("unlucky")
    if (n == 14).any():
        raise cb.BoundsError("index 14 is out of range")
    return x * n[:, None], n % 2 == 1


@pytest.fixture(scope="module")
def address():
    with serving_at(paired, PAIRED, batch_size=4) as (found, _):
        yield found


@pytest.fixture
def client(address):
    with triton.InferenceServerClient(address, concurrency=8) as opened:
        yield opened


def request(x=None, n=None, **more):
    first = {"name": "x", "datatype": "FP32", "shape": [1, 3], "data": [1, 2, 3]}
    second = {"name": "n", "datatype": "INT8", "shape": [1], "data": [2]}
    return {"inputs": [first | (x or {}), second | (n or {})], **more}


PLAIN_REQUEST = {"inputs": request()["inputs"][:1]}


def test_health_and_metadata(client):
    assert client.is_server_live() and client.is_server_ready()
    assert client.is_model_ready("m") and client.is_model_ready("m", "1")
    assert not client.is_model_ready("other") and not client.is_model_ready("m", "2")
    assert client.get_server_metadata() == {
        "name": "cubepy",
        "version": cb.__version__,
        "extensions": ["binary_tensor_data"],
    }
    assert client.get_model_metadata("m") == {
        "name": "m",
        "versions": ["1"],
        "platform": "test",
        "inputs": [
            {"name": "x", "datatype": "FP32", "shape": [-1, 3]},
            {"name": "n", "datatype": "INT8", "shape": [-1]},
        ],
        "outputs": [
            {"name": "y", "datatype": "FP32", "shape": [-1, 3]},
            {"name": "odd", "datatype": "BOOL", "shape": [-1]},
        ],
    }


@pytest.mark.parametrize("compression", [None, "gzip", "deflate"])
@pytest.mark.parametrize("binary", [(False, False), (True, True), (True, False), (False, True)])
def test_each_mix_of_encodings_in_any_order(client, rng, binary, compression):
    x, n = rng.standard_normal((9, 3), np.float32), np.arange(9, dtype=np.int8)
    result = client.infer(
        "m",
        [as_input("n", n, binary[0]), as_input("x", x, binary[1])],
        outputs=[triton.InferRequestedOutput("odd", binary[0]), triton.InferRequestedOutput("y", binary[1])],
        request_id='"naïve"\n',
        request_compression_algorithm=compression,
    )
    same(result.as_numpy("y"), x * n[:, None], strict=True)
    same(result.as_numpy("odd"), n % 2 == 1, strict=True)
    response = result.get_response()
    assert (response["model_name"], response["id"]) == ("m", '"naïve"\n')
    assert tuple("data" not in output for output in response["outputs"]) == binary


def test_concurrent_callers_get_their_own_rows(client):
    asked = [(rows(10 * k, 1 + k % 6), np.full(1 + k % 6, k % 12, np.int8)) for k in range(40)]
    pending = [client.async_infer("m", [as_input("x", x), as_input("n", n)]) for x, n in asked]
    for (x, n), each in zip(asked, pending, strict=True):
        same(each.get_result().as_numpy("y"), x * n[:, None])


def test_every_datatype_keeps_its_extremes():
    ports = tuple(TensorSpec(name, name, (-1, -1)) for name in DATATYPES)
    arrays = {}
    for name in DATATYPES:
        dtype = np.dtype(triton_to_np_dtype(name))
        if dtype.kind == "f":
            info = np.finfo(dtype)
            arrays[name] = np.array([[info.min, info.smallest_subnormal, 1 / 3, np.inf, np.nan]], dtype)
        else:
            arrays[name] = np.array([[0, 1] if name == "BOOL" else [np.iinfo(dtype).min, np.iinfo(dtype).max]], dtype)
    with (
        serving_at(lambda *x: x, Signature("test", ports, ports)) as (at, _),
        triton.InferenceServerClient(at) as client,
    ):
        for binary in (True, False):
            inputs = [as_input(name, array, binary) for name, array in arrays.items()]
            result = client.infer("m", inputs, outputs=[triton.InferRequestedOutput(name, binary) for name in arrays])
            for name, array in arrays.items():
                same(result.as_numpy(name), array, strict=True)


@pytest.mark.parametrize(
    "body",
    [
        request(x={"data": [[1, 2, 3]]}),
        request(n={"data": [2.0]}),
        request(x={"parameters": {"content_type": "np"}}, parameters=None, outputs=[], id=None),
        request(parameters={"note": '[\\"' * 99}),
        json.dumps(request(), indent=2).replace("\n", "\r\n").encode("utf-8-sig"),
    ],
)
def test_json_as_people_write_it(address, body):
    status, answer, _ = exchange(address, INFER, body)
    assert (status, [output["data"] for output in answer["outputs"]]) == (200, [[2, 4, 6], [False]])


def test_only_the_outputs_that_were_asked_for(address):
    _, answer, _ = exchange(address, "/v2/models/m/versions/1/infer", request(outputs=[{"name": "odd"}]))
    assert answer["outputs"] == [{"name": "odd", "datatype": "BOOL", "shape": [1], "data": [False]}]


def with_bytes(size, data):
    text = json.dumps(request(x={"data": None, "parameters": {"binary_data_size": size}})).encode()
    return text + data, {SPLIT: str(len(text))}


MISTAKES = [
    (b"", 400, "not valid JSON"),
    (b'{"inputs": [}', 400, "not valid JSON: Expecting value: line 1 column 13"),
    (b"9" * 5000, 400, "not valid JSON"),
    (json.dumps(request()).encode("utf-16"), 400, "not UTF-8"),
    (b"[" * 500_000, 400, "nested more than 32 deep"),
    (b"[]" * 40 + b'"' + b'\\"' * 400_000, 400, "not valid JSON"),
    ([], 400, "must be a JSON object"),
    ({}, 400, "inputs is missing"),
    ({"inputs": {}}, 400, "inputs must be an array, not an object"),
    ({"inputs": [1]}, 400, "must be an object with a name"),
    (PLAIN_REQUEST, 400, 'input "n" is missing'),
    (request(x={"name": "z"}), 400, 'no input "z". It has "x", "n".'),
    (request(x={"name": "z" * 9999}), 400, "zzz…. It has"),
    (request(n={"name": "x"}), 400, 'input "x" is listed twice'),
    (request(x={"datatype": "FP64"}), 400, 'input "x": datatype must be FP32, not "FP64"'),
    (request(x={"shape": [1, 4]}), 400, "shape must be [-1, 3], where -1 is any size, not [1, 4]"),
    (request(x={"shape": [3]}), 400, "shape must be [-1, 3]"),
    (request(x={"shape": [-1, 3]}), 400, "integers from 1 up, not [-1, 3]"),
    (request(x={"shape": [0, 3], "data": []}), 400, "integers from 1 up"),
    (request(x={"shape": [True, 3]}), 400, "integers from 1 up"),
    (request(x={"shape": [2**60, 3]}), 413, "a request may have 50"),
    (request(x={"shape": [2, 3], "data": [0] * 6}), 400, "equal numbers of rows, not 2 and 1"),
    (request(x={"data": None}), 400, "data is missing"),
    (request(x={"data": [1, 2]}), 400, "data has 2 elements, but shape [1, 3] takes 3"),
    (request(x={"data": [[1], [2], [3]]}), 400, "does not have shape [1, 3] along axis 0"),
    (request(x={"data": [1, [2], 3]}), 400, "holds [2], which is not FP32"),
    (request(x={"data": [1, "2", 3]}), 400, 'holds "2", which is not FP32'),
    (request(x={"data": [1, None, 3]}), 400, "holds null"),
    (request(x={"data": [1, True, 3]}), 400, "holds true"),
    (request(x={"data": [1, 1e39, 3]}), 400, "too large for FP32"),
    (request(x={"data": [1, 10**400, 3]}), 400, "too large for FP32"),
    (json.dumps(request(x={"data": [math.inf, 7, 3]})).replace("7", "-1e999"), 400, "is too large for FP32"),
    (json.dumps(request(n={"data": [7]})).replace("7", "1e999"), 400, "too large for any float, which is not INT8"),
    (request(n={"data": [math.inf]}), 400, "holds Infinity, which is not INT8"),
    (request(n={"data": [1.5]}), 400, "holds 1.5, which is not INT8"),
    (request(n={"data": [float("nan")]}), 400, "holds NaN"),
    (request(n={"data": [128]}), 400, "holds 128, which does not fit in INT8"),
    (request(id=7), 400, "id must be a string"),
    (request(outputs=[{"name": "z"}]), 400, 'no output "z"'),
    (request(outputs=[{"name": "y", "parameters": {"classification": 3}}]), 400, "extension that this server lacks"),
    (request(parameters={"binary_data_output": "no"}), 400, "must be true or false"),
    (request(parameters={"timeout": -1}), 400, "microseconds"),
    (request(x={"parameters": {"binary_data_size": 12}}), 400, "both data and binary_data_size"),
    (with_bytes(12, bytes(8)), 400, "8 bytes are left"),
    (with_bytes(-4, bytes(16)), 400, "binary_data_size is -4"),
    (with_bytes(8, bytes(8)), 400, "takes 12 bytes"),
    (with_bytes(12, bytes(13)), 400, "1 bytes follow"),
    (with_bytes(12, b"\xff" * 12)[0], 400, f"send {SPLIT}"),
    ((request(), {SPLIT: "99999"}), 400, f"{SPLIT} must be from 0 to the body's"),
    ((request(), {SPLIT: "20"}), 400, f"what {SPLIT} marks off, 20 bytes, is not valid JSON"),
    ((request(), {SPLIT: "-1"}), 400, f"{SPLIT} must be"),
    (bytes(LIMITS.body_bytes + 1), 413, "limit of 1,048,576 bytes"),
    (iter([bytes(1 << 16)] * 17), 413, "limit of 1,048,576 bytes"),
    ((gzip.compress(bytes(20 << 20), 1), {"Content-Encoding": "gzip"}), 413, "limit of 1,048,576 bytes"),
    ((b"plain", {"Content-Encoding": "gzip"}), 400, "not valid gzip"),
    ((zlib.compress(b"{}")[:-2], {"Content-Encoding": "deflate"}), 400, "cut short"),
    ((zlib.compress(b"{}") + b"x", {"Content-Encoding": "deflate"}), 400, "goes on after"),
    ((b"", {"Content-Encoding": "br"}), 415, 'not "br"'),
    (request(n={"data": [14]}), 400, "index 14 is out of range"),
    (request(n={"data": [13]}), 500, "RuntimeError: unlucky"),
]


@pytest.mark.parametrize(("sent", "status", "cause"), MISTAKES, ids=[cause for *_, cause in MISTAKES])
def test_a_mistake_gets_its_status_and_its_cause(address, sent, status, cause):
    found, answer, _ = exchange(address, INFER, *(sent if isinstance(sent, tuple) else [sent]))
    assert (found, list(answer)) == (status, ["error"])
    assert cause in answer["error"]
    assert exchange(address, INFER, request())[0] == 200


@pytest.mark.parametrize(
    ("name", "x", "status", "cause"),
    [
        ("z", rows(0), "400", "no input"),
        ("x", rows(0, width=4), "400", "shape must be"),
        ("x", rows(0).astype(np.int32), "400", "datatype must be"),
        ("x", rows(0, 1 << 20), "413", "larger than the limit"),
    ],
)
def test_tritons_client_hears_the_cause(client, name, x, status, cause):
    n = as_input("n", np.ones(1, np.int8))
    with pytest.raises(InferenceServerException, match=cause) as raised:
        client.infer("m", [as_input(name, x), n])
    assert raised.value.status() == status
    same(client.infer("m", [as_input("x", rows(0)), n]).as_numpy("y"), rows(0))


@pytest.mark.parametrize(
    ("path", "body", "status", "cause"),
    [
        ("/", None, 404, "The model is at /v2/models/m."),
        ("/v2/models/other/infer", {}, 404, 'no model "other"'),
        ("/v2/models/m/versions/2", None, 404, 'no version "2"'),
        (INFER, None, 405, "takes POST"),
        ("/v2/health/live", {}, 405, "takes GET"),
    ],
)
def test_wrong_routes(address, path, body, status, cause):
    found, answer, _ = exchange(address, path, body)
    assert found == status and cause in answer["error"]


def test_a_token_guards_all_but_health():
    with serving_at(expected, token="s3cret") as (at, _), triton.InferenceServerClient(at) as client:
        assert client.is_server_live() and client.is_server_ready()
        for path in ("/v2", "/v2/models/m", "/v2/models/m/ready", "/metrics", "/nowhere", INFER):
            for given, cause in [("", "is needed"), ("Basic s3cret", "is needed"), ("Bearer s3creté", "is wrong")]:
                status, answer, headers = exchange(at, path, {} if path == INFER else None, {"Authorization": given})
                assert status == 401 and cause in answer["error"] and headers["WWW-Authenticate"].startswith("Bearer")
        with pytest.raises(InferenceServerException, match=r"\[401\] a token is needed"):
            client.infer("m", [as_input("x", rows(0))])
        result = client.infer("m", [as_input("x", rows(0))], headers={"Authorization": "bearer s3cret"})
        same(result.as_numpy("y"), expected(rows(0)))


def test_overload_deadlines_and_closing_and_what_the_metrics_say_of_them():
    model = Watched(held=True)
    with serving_at(model, batch_size=2, max_queue=3) as (at, serving), ThreadPoolExecutor(3) as pool:
        model.hold(serving)
        status, answer, _ = exchange(at, INFER, PLAIN_REQUEST | {"parameters": {"timeout": 20_000}})
        assert (status, answer) == (504, {"error": "the deadline of 20 ms passed in the queue"})
        waiting = [pool.submit(exchange, at, INFER, PLAIN_REQUEST) for _ in range(3)]
        until(lambda: serving.statistics().queue_depth == 3)
        status, answer, headers = exchange(at, INFER, PLAIN_REQUEST)
        assert (status, headers["Retry-After"]) == (429, "1") and "queue is full" in answer["error"]
        assert exchange(at, "/v2/health/live")[:2] == (200, {"live": True})
        assert 'cubepy_queue_depth{model="m"} 3.0' in exchange(at, "/metrics")[1]
        model.release()
        assert [future.result()[0] for future in waiting] == [200] * 3
        assert exchange(at, INFER, PLAIN_REQUEST)[0] == 200
        serving.close()
        assert exchange(at, INFER, PLAIN_REQUEST)[0] == 503
        families = text_string_to_metric_families(exchange(at, "/metrics")[1])
    found = {
        (sample.name, *(value for key, value in sample.labels.items() if key != "model")): sample.value
        for family in families
        for sample in family.samples
    }
    assert [found["cubepy_responses_total", status] for status in ("200", "429", "503", "504")] == [4, 1, 1, 1]
    assert [found["cubepy_requests_total", outcome] for outcome in ("answered", "expired", "refused")] == [5, 1, 1]
    assert [found["cubepy_batch_rows_bucket", bound] for bound in ("1.0", "2.0", "+Inf")] == [2, 4, 4]
    assert (found["cubepy_batch_rows_sum",], found["cubepy_response_seconds_count",]) == (6, 4)


def test_a_client_that_leaves_gives_up_its_place():
    with serving_at(model := Watched(held=True), batch_size=1) as (at, serving):
        model.hold(serving)
        with contextlib.closing(http.client.HTTPConnection(at)) as connection:
            connection.request("POST", INFER, json.dumps(PLAIN_REQUEST))
            until(lambda: serving.statistics().queue_depth)
        until(lambda: serving.statistics().cancelled)
        model.release()
    assert len(model.batches) == 1


def connect(at, sent=b""):
    host, port = at.split(":")
    opened = socket.create_connection((host, int(port)), PATIENCE)
    opened.sendall(sent)
    return opened


def answer_on(opened):
    (response := http.client.HTTPResponse(opened)).begin()
    return response.status, json.load(response)


def test_slow_bodies_are_bounded_in_sum_and_in_time():
    def stall():
        head = f"POST {INFER} HTTP/1.1\r\nHost: x\r\nContent-Length: 1000\r\n\r\n"
        return stack.enter_context(connect(at, head.encode() + bytes(999)))

    limits = Limits(body_bytes=1000, held_bodies=2, body_seconds=1.5)
    with serving_at(expected, limits=limits) as (at, _), contextlib.ExitStack() as stack:
        stalled = [stall(), stall()]
        until(lambda: exchange(at, INFER, PLAIN_REQUEST)[0] == 429)
        assert all(each.recv(99).startswith(b"HTTP/1.1 408") for each in stalled)
        assert exchange(at, INFER, PLAIN_REQUEST)[0] == 200


def test_headers_without_end_are_refused(address):
    with connect(address, b"GET /v2 HTTP/1.1\r\nCookie: ".ljust(connection.HEADER_BYTES + 1, b"x")) as opened:
        assert answer_on(opened) == (431, {"error": "the headers are larger than the limit of 65,536 bytes"})
    assert exchange(address, INFER, request(), {"Cookie": "x" * 60_000})[0] == 200


def test_no_client_holds_a_connection_by_stalling():
    wide = Signature("test", PLAIN.inputs, (TensorSpec("y", "FP32", (-1, -1)),))
    text = json.dumps(PLAIN_REQUEST | {"parameters": {"binary_data_output": True}})
    asking = f"POST {INFER} HTTP/1.1\r\nContent-Length: {len(text)}\r\n\r\n{text}".encode()
    with (
        serving_at(lambda x: np.zeros((1, 1 << 23), np.float32), wide, Limits(idle_seconds=0.4)) as (at, _),
        connect(at, asking) as deaf,
        connect(at) as silent,
        connect(at, b"POST /none HTTP/1.1\r\nContent-Length: 9\r\n\r\n") as refused,
        connect(at, b"GET /v2 HTTP/1.1\r\nCookie: ") as slow,
    ):
        assert answer_on(refused)[0] == 404
        refused.sendall(b"x")
        while not select.select([slow], [], [], 0.05)[0]:
            slow.sendall(b"x")
        assert answer_on(slow) == (408, {"error": "the headers did not arrive within 0.4 seconds"})
        assert silent.recv(1) == refused.recv(1) == b""
        select.select([deaf], [], [], PATIENCE)
        time.sleep(1.5)
        with pytest.raises((http.client.IncompleteRead, ConnectionResetError)):
            answer_on(deaf)


def test_connections_beyond_the_limit_are_told_so():
    with serving_at(expected, limits=Limits(connections=2)) as (at, _), connect(at) as first:
        with connect(at):
            assert exchange(at, "/v2")[:2] == (503, {"error": "the server has its limit of 2 connections"})
        until(lambda: exchange(at, "/v2")[0] == 200)
        first.sendall(b"GET /v2 HTTP/1.1\r\n\r\n")
        assert answer_on(first)[0] == 200


@pytest.mark.skipif(os.name != "posix", reason="only POSIX limits open files")
@pytest.mark.parametrize(("limit", "raised", "room"), [((1024, 9999), [4224], 4096), ((256, 256), [], 128)])
def test_the_limit_on_connections_fits_the_one_on_files(limit, raised, room, monkeypatch):
    asked = []
    monkeypatch.setattr("resource.getrlimit", lambda _: limit)
    monkeypatch.setattr("resource.setrlimit", lambda _, new: asked.append(new[0]))
    assert (server._room_for(4096), asked) == (room, raised)


def test_large_json_is_converted_in_another_process(monkeypatch, rng):
    wide = Signature("test", (TensorSpec("x", "FP32", (-1, -1)),), (TensorSpec("y", "FP32", (-1, -1)),))
    x = rng.standard_normal((1, 20_000), np.float32)
    sent = {"inputs": [{"name": "x", "datatype": "FP32", "shape": x.shape, "data": x.tolist()}]}
    monkeypatch.setattr(protocol, "json", None)  # so this one cannot
    with serving_at(np.negative, wide) as (at, _):
        same(exchange(at, INFER, sent)[1]["outputs"][0]["data"], -x[0])
        sent["inputs"][0]["shape"] = [51, 1]
        assert exchange(at, INFER, sent)[:2] == (413, {"error": 'input "x": it has 51 rows, and a request may have 50'})


def test_a_converting_process_that_dies_is_replaced():
    with pytest.raises(ServingError, match="ended abruptly"):
        asyncio.run(offload.offloaded(os._exit, 3))
    assert asyncio.run(offload.offloaded(os.getpid)) != os.getpid()


def test_a_lost_device_fails_the_health_checks(address, client, monkeypatch):
    monkeypatch.setattr(cb.device("cpu")._queue, "_failure", "the driver was reset")
    assert not client.is_server_live() and not client.is_server_ready() and not client.is_model_ready("m")
    assert "the driver was reset" in exchange(address, "/v2/health/ready")[1]["error"]
