import pytest

import cubepy as cb
from cubepy.deploy.format import writer
from tests.deploy import models, probes


@pytest.fixture(scope="session")
def small_bundle(tmp_path_factory):
    """The path of the small model's bundle, for batches of 2 and 1."""
    path = tmp_path_factory.mktemp("bundle") / "small.cube"
    with cb.device("cpu"):
        cb.deploy.export(models.small(), models.small_inputs(2), path, batch_sizes=[1], metadata={"author": "é"})
    return path


@pytest.fixture(scope="session")
def probe_bundle(tmp_path_factory):
    (path := tmp_path_factory.mktemp("bundle") / "probes.cube").write_bytes(b"".join(writer.encode(probes.contents())))
    return path
