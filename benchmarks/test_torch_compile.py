"""What `torch.compile` adds to a call, over the same PyTorch module through `load_torch` and `cb.jit`."""

import pytest

import cubepy as cb
from benchmarks import models
from benchmarks.results import OURS, Row, Target
from benchmarks.test_inference import TOLERANCES, expected, inputs, replayed, require_close
from benchmarks.timing import alternating, median_seconds

JIT, ALLOWED, GUARDS = "cb.jit", "cb.jit + 0.2 ms", "dynamo alone"


@pytest.mark.parametrize("gpu", ["vulkan"], indirect=True)
@pytest.mark.parametrize("name", ["resnet18", "minilm"])
def test_the_cost_of_a_compiled_call(name, gpu, any_torch, timed, report, small):
    if (torch := any_torch) is None:
        pytest.skip("there is no PyTorch")
    from benchmarks.peers import twins
    from cubepy.importers.torch.embedded.backend import backend  # by name, it would need cubepy to be installed

    torch.compiler.reset()
    model, arrays = twins.build(name, torch.float16), inputs(name, 1, "f16", small)
    example = tuple(torch.tensor(x, dtype=torch.int64 if x.dtype.kind == "i" else None) for x in arrays)
    plain = replayed(cb.deploy.load_torch(model, example), arrays)
    compiled = torch.compile(model, backend=backend, fullgraph=True)
    with torch.no_grad():
        result, wanted = compiled(*example), expected(name, 1, small, torch)
        require_close(OURS, result.numpy(), wanted, TOLERANCES["f16"])
        require_close(JIT, plain(), wanted, TOLERANCES["f16"])
        timed(call := lambda: compiled(*example))
        costs = dict(zip((OURS, JIT), alternating([call, plain], 1 if small else 1000), strict=True))
        idle = torch.compile(model, backend=lambda graph, examples: lambda *given: (result,), fullgraph=True)
        costs |= {ALLOWED: costs[JIT] + 2e-4, GUARDS: median_seconds(lambda: idle(*example))}
    report(Row(f"{models.TITLES[name]} under torch.compile, batch 1, f16", costs, [Target((ALLOWED,), 1)], "µs"))
