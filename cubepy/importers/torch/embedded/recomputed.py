"""Random ops that activation checkpointing runs again. Each gets a seed of its own, and only that is saved."""

from __future__ import annotations

import contextlib
from typing import Any

import torch
from torch._functorch.partitioners import must_recompute
from torch.utils.checkpoint import CheckpointPolicy

from cubepy.dsl.types import I32
from cubepy.importers.torch.dtypes import Place
from cubepy.importers.torch.embedded.seeding import Seeded, has_random_tag, is_random
from cubepy.importers.torch.graph import Kind, Program
from cubepy.importers.torch.registry import op
from cubepy.importers.torch.running import run
from cubepy.tensors import Tensor


@op("python::with_seed", Kind.MOVES)
def with_seed(seed: Tensor | None, program: Program, operands: list[Any], *, place: Place) -> Any:
    with contextlib.nullcontext() if seed is None else Seeded(lambda: seed).active():
        return run(program, operands, place)[0]


def _alone(node: Any) -> Any:
    graph = torch.fx.Graph()
    inputs = {each: graph.placeholder(each.name) for each in node.all_input_nodes}
    for each, placeholder in inputs.items():
        placeholder.meta["val"] = each.meta.get("val")
    graph.output([graph.node_copy(node, inputs.__getitem__)])
    return torch.fx.GraphModule({}, graph)


def seed_recomputed(joint: Any) -> None:
    """Left as they are, PyTorch would wrap them in ops that save and set the state of its own generator."""
    graph = joint.graph
    for node in [each for each in graph.nodes if has_random_tag(each) and must_recompute(each)]:
        joint.add_module(name := f"seeded_{node.name}", _alone(node))
        seed, example = None, node.meta["val"]
        with graph.inserting_before(node):
            if is_random(node):
                seed = graph.call_function(torch.ops.aten.randint.default, (I32.highest, [2]), {"dtype": torch.int32})
                first = example if isinstance(example, torch.Tensor) else example[0]
                seed.meta.update(val=first.new_empty(2, dtype=torch.int32), recompute=CheckpointPolicy.MUST_SAVE)
            arguments = seed, graph.get_attr(name), node.all_input_nodes
        node.target, node.args, node.kwargs = with_seed, arguments, {}
