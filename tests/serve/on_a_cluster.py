"""Tests on a real Ray. `test_ray.py` runs them, in a network namespace of their own."""

import contextlib
import json
import os
import signal
from pathlib import Path

import numpy as np
import pytest
import ray
import tritonclient.http as triton
from ray import serve

import cubepy as cb
from cubepy import nn
from cubepy.serve import ray_deployment
from tests.serve.clients import as_input, documented_model, exchange, run_from_the_docs, until

ADDRESS, PATIENCE = "127.0.0.1:8000", 180
X = np.random.default_rng(0).standard_normal((40, 5), np.float32)


def close(found, wanted):
    np.testing.assert_allclose(found, wanted, rtol=1e-5, atol=1e-5)


@pytest.fixture(scope="module", autouse=True)
def cluster(tmp_path_factory):
    assert not Path("/proc/net/route").read_text().splitlines()[1:], "run test_ray.py instead"
    os.chdir(tmp_path_factory.mktemp("ray"))
    ray.init(num_cpus=3, num_gpus=1, include_dashboard=False, object_store_memory=100 << 20, log_to_driver=False)
    assert ray.util.get_node_ip_address() == "127.0.0.1"
    serve.start(http_options={"host": "127.0.0.1", "port": 8000})
    yield
    ray.shutdown()


@pytest.fixture(autouse=True)
def no_applications_left():
    """One that a failed test left would hold the processors, and the next would wait for them for ever."""
    yield
    for name in serve.status().applications:
        serve.delete(name)


def network():
    cb.seed(0)
    return nn.Sequential(nn.Linear(5, 4), nn.Dropout(0.5), nn.Tanh())


@pytest.fixture(scope="module")
def local():
    with cb.device("cpu"):
        return nn.compile(network()).predict(X)


@pytest.fixture(scope="module")
def names(cluster):
    return documented_model()


def test_two_replicas_answer_as_the_local_model_does_and_outlive_one_being_killed(local):
    def build():
        net = nn.Sequential(nn.Linear(5, 4), nn.Dropout(0.5), nn.Tanh())
        net.load_state_dict(weights)
        return nn.Serving(net, 8, 20, after=lambda y: (y, os.getpid(), cb.device().kind))

    def replicas_that_answer():
        responses = [handle.remote(X[k : k + 1 + k % 11]) for k in range(len(X))]
        answers = [response.result(timeout_s=PATIENCE) for response in responses]
        for k, (y, _, kind) in enumerate(answers):
            close(y, local[k : k + 1 + k % 11])
            assert kind == "cpu"
        return {pid for _, pid, _ in answers}

    def two_replicas():
        seen = set()  # Ray may send a whole round to one
        until(lambda: seen.update(replicas_that_answer()) or len(seen) == 2, PATIENCE)
        return seen

    with cb.device("cpu"):
        weights = {name: value.numpy() for name, value in network().state_dict().items()}
    handle = serve.run(ray_deployment(build, num_replicas=2, device="cpu"), name="built", route_prefix="/built")
    killed, survivor = two_replicas()
    with pytest.raises(ValueError, match="6"):
        handle.remote(np.ones((1, 6))).result(timeout_s=PATIENCE)
    assert exchange(ADDRESS, "/built/v2")[0] == 404

    os.kill(killed, signal.SIGSTOP)  # so that it dies with requests on their way to it
    in_flight = [handle.remote(X[k : k + 1]) for k in range(len(X))]
    os.kill(killed, signal.SIGKILL)
    for k, response in enumerate(in_flight):
        with contextlib.suppress(ray.exceptions.RayActorError):
            close(response.result(timeout_s=PATIENCE)[0], local[k : k + 1])
    until(lambda: not Path(f"/proc/{killed}").exists())
    assert two_replicas() & {killed, survivor} == {survivor}  # Ray has replaced it


def test_the_deployment_in_the_docs_runs_on_the_assigned_gpu_and_speaks_the_protocol(names):
    run_from_the_docs("python3", "ray_deployment", names)
    close(names["y"], names["wanted"])
    with triton.InferenceServerClient(ADDRESS) as client:
        assert client.is_server_ready() and client.get_model_metadata("model")["inputs"][0]["shape"] == [-1, 3]
        for binary in (True, False):
            inputs, outputs = [as_input("x", names["x"], binary)], [triton.InferRequestedOutput("y", binary)]
            close(client.infer("model", inputs, outputs=outputs).as_numpy("y"), names["wanted"])
    row = {"name": "x", "datatype": "FP32", "shape": [1, 3], "data": names["x"][0].tolist()}
    large = json.dumps({"inputs": [row]}).ljust(1 << 20)  # for which the replica starts a process
    close(exchange(ADDRESS, "/v2/models/model/infer", large)[1]["outputs"][0]["data"], names["wanted"][0])


def test_the_predictor_in_the_docs(names):
    run_from_the_docs("python3", "RayPredictor", names)
    close([row["y"] for row in sorted(names["scored"].take_all(), key=lambda row: row["id"])], names["wanted"])
