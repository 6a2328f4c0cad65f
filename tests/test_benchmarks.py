"""The benchmarks compare like with like."""

import json
from xml.etree import ElementTree

import numpy as np
import pytest

import cubepy as cb
from benchmarks import chart, models, results
from benchmarks.results import Row, Target


@pytest.mark.parametrize("name", ["resnet18", "mobilenetv2", "minilm"])
def test_a_network_agrees_with_its_twin_and_depends_on_its_input(cpu, torch, name):
    from benchmarks.peers import twins

    arrays = models.inputs(name, 2, side=64, tokens=9)
    with cb.no_grad(), torch.no_grad():
        found = models.build(name)(*map(cb.tensor, arrays)).numpy()
        expected = twins.build(name)(*map(torch.tensor, arrays)).numpy()
    largest = np.abs(expected).max()
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-4 * largest)
    assert np.abs(expected[0] - expected[1]).max() > 0.2 * largest


def cells(rows):
    return [[cell.strip() for cell in line.split("|")[4:-1]] for line in results.table(rows)[2:]]


def test_a_target_is_against_the_best_of_its_peers():
    costs = {"cubepy": 1e-3, "slow": 8e-3, "fast": 2e-3, "other": 0.9e-3}
    targets = [Target(("slow", "fast", "absent"), 3), Target(("other",), 0.7)]
    assert cells([Row("case", costs, targets)]) == [
        ["other", "0.90 ms", "0.900", "0.70", "met"],
        ["fast", "2.00 ms", "2.000", "3.00", "MISSED"],
        ["slow", "8.00 ms", "8.000", "", ""],
    ]


def test_a_group_meets_its_target_in_the_geometric_mean():
    rows = [Row("case", {"cubepy": 1, "peer": cost}, [Target(("peer",), 0.45)], group="all") for cost in (0.2, 0.8)]
    assert cells(rows)[-1] == ["peer", "", "0.400", "0.45", "MISSED"]


def test_the_chart_shows_the_results(tmp_path, monkeypatch):
    row = Row(
        "A net, batch 1, f16", {"cubepy": 1e-3, "ncnn": 25e-4}, [Target(("ncnn",), 3)], kind="vulkan", device="<X>"
    )
    (tmp_path / "results.json").write_text(json.dumps({"benchmarks": [{"extra_info": {"rows": [row.as_json()]}}]}))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", ["chart", "results.json", "chart.svg"])
    chart.main()
    text = " ".join(ElementTree.parse("chart.svg").getroot().itertext())
    assert all(part in text for part in ("A net", "ncnn, Vulkan", "1.00 ms", "2.50 ms", "on <X>."))
