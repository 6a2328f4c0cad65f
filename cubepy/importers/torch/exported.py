"""Reads an `ExportedProgram`: its graph, what feeds it, what it writes, and the inputs that it holds for."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.export.graph_signature import ConstantArgument, InputKind, OutputKind, TensorArgument
from torch.utils import _pytree as pytree

from cubepy.dsl.types import ScalarType
from cubepy.errors import TorchError, UnsupportedTorchError
from cubepy.importers.torch import guards, halves, marks
from cubepy.importers.torch.dtypes import DTYPES, as_constant, memory_key
from cubepy.importers.torch.graph import Constant, Program, slots_in
from cubepy.importers.torch.translation import NO_GRAD, WRAPPED, UserOps, decompositions, translate
from cubepy.tensors import trees

_MODE_ARGUMENTS = ("train", "training", "use_input_stats")


class Weight(NamedTuple):
    name: str


class Given(NamedTuple):
    """One of the tensors in a call's arguments."""

    number: int


@dataclass(frozen=True)
class Trace:
    """A model's forward pass, for some inputs and in one mode."""

    program: Program
    sources: list[Any]  # for each placeholder: a weight, a given tensor, a constant or a Python value
    written: list[Weight | Given]  # what the program's first outputs are the new values of
    arguments: dict[str, trees.Tree]
    dtypes: list[ScalarType]  # of the given tensors
    shapes: list[tuple[int | str, ...]]
    guards: list[guards.Guard]
    results: trees.Tree
    result_shapes: list[tuple[int | str, ...] | None]
    result_dtypes: list[ScalarType | None]
    changed: tuple[str, ...] = ()  # arguments that it changes, such as a cache. Then `results` has them too.
    fixed_at: str = ""  # the line at which a size that should vary became a plain number


def _graphs(module: Any) -> Iterator[Any]:
    return (each.graph for each in module.modules() if isinstance(each, torch.fx.GraphModule))


def _mark_no_grad(exported: Any) -> None:
    """Decomposition inlines the blocks of `torch.no_grad()`, and would forget what they were."""
    buffers = exported.graph_signature.inputs_to_buffers
    for node in (node for graph in _graphs(exported.graph_module) for node in graph.nodes):
        if node.target is torch.ops.higher_order.wrap_with_set_grad_enabled and not node.args[0]:
            block = getattr(node.graph.owning_module, node.args[1].target).graph
            pairs = zip(block.find_nodes(op="placeholder"), node.args[2:], strict=True)
            outer = {inner for inner, given in pairs if given.name not in buffers}
            writes = any(chain[-1] in outer for chain in map(marks.aliases, block.nodes) if chain)
            node.meta["custom"] = {**node.meta.get("custom", {}), NO_GRAD: writes}


def mode_of(exported: Any) -> bool | None:
    """Whether it was exported in train mode, or None if its graph shows no sign of either."""
    seen = set()
    for node in (node for graph in _graphs(exported.graph_module) for node in graph.nodes):
        if not isinstance(node.target, torch._ops.OpOverload):
            continue
        given = dict(zip((each.name for each in node.target._schema.arguments), node.args, strict=False)) | node.kwargs
        if "no_training" in node.target.name():
            seen.add(False)
        elif given.get("p") != 0 and given.get("dropout") != 0 and given.get("running_mean", True) is not None:
            seen.update(bool(given[name]) for name in _MODE_ARGUMENTS if name in given)
            seen.update([True] if given.get("dropout_p") else [])
    return max(seen, default=None)


def _with_own_graph(exported: Any) -> Any:
    """So that the caller's program gets no marks."""
    own = copy.copy(exported)
    own._graph_module = copy.deepcopy(exported.graph_module)
    for node, original in zip(own.graph.nodes, exported.graph.nodes, strict=True):
        node.name = original.name  # copying renames an `input`, and the signature would not follow
    return own


def _functional(exported: Any, ops: UserOps) -> Any:
    exported = _with_own_graph(exported)
    marks.mark_detached_writes(exported.graph_module)
    _mark_no_grad(exported)
    try:
        with warnings.catch_warnings(action="ignore"), torch.enable_grad():
            return exported.run_decompositions(decompositions(ops))
    except Exception as error:
        raise TorchError(f"PyTorch could not decompose this model: {type(error).__name__}: {error}") from error


def _shape(example: Any) -> tuple[int | str, ...]:
    return tuple(int(text) if (text := str(size)).isdigit() else text for size in example.shape)


class _Leaf:
    """Stands where a tensor would, to show how PyTorch nests them."""

    def __init__(self, number: int) -> None:
        self.number = number


def _leaves(specs: Sequence[Any]) -> list[Any]:
    return [each.arg.value if isinstance(each.arg, ConstantArgument) else _Leaf(k) for k, each in enumerate(specs)]


def _nested(value: Any) -> tuple[trees.Tree, list[int]]:
    leaves: list[_Leaf] = []
    trees.register_holders(value, _Leaf)
    return trees.flatten(value, leaves, also=_Leaf), [leaf.number for leaf in leaves]


def _arguments(exported: Any, specs: Sequence[Any]) -> dict[str, Any]:
    """By name, with leaves for the tensors."""
    args, kwargs = pytree.tree_unflatten(_leaves(specs), exported.call_spec.in_spec)
    names = exported.module_call_graph[0].signature.forward_arg_names or ()
    return {names[k] if k < len(names) else f"args_{k}": value for k, value in enumerate(args)} | dict(kwargs)


def _weights_by_memory(exported: Any, others: Iterable[tuple[str, Any]]) -> dict[Any, Weight]:
    """PyTorch takes a weight for a constant where the model reaches it through a list or a closure."""
    values, specs = {**exported.constants, **exported.state_dict}, exported.graph_signature.input_specs
    own = [(each.target, values[each.target]) for each in specs if each.kind in (InputKind.PARAMETER, InputKind.BUFFER)]
    return {memory_key(value): Weight(name.removeprefix(f"{WRAPPED}.")) for name, value in (*own, *others)}


def _source(exported: Any, spec: Any, weights: dict[Any, Weight]) -> Any:
    if spec.kind in (InputKind.PARAMETER, InputKind.BUFFER):
        return Weight(spec.target.removeprefix(f"{WRAPPED}."))
    if spec.kind is InputKind.CONSTANT_TENSOR:
        held = exported.constants[spec.target]
        if held.dtype not in DTYPES or held.layout is not torch.strided:  # then nothing reads it
            return None
        return weights.get(memory_key(held)) or as_constant(held.clone())
    if isinstance(spec.arg, ConstantArgument):
        return spec.arg.value
    if spec.kind is InputKind.TOKEN:
        return None
    raise UnsupportedTorchError(f"the model's input `{spec.arg.name}` is neither a tensor nor a constant")


def read(exported: Any, ops: UserOps, tries_ones: bool = False, originals: Iterable[tuple[str, Any]] = ()) -> Trace:
    """`tries_ones` says that it was traced with no assumption that sizes are 2 or more.

    `originals` are the weights, by name, of the module that was copied to be traced.
    """
    conditions = list(getattr(exported, "_guards_code", ()))
    functional = _functional(exported, ops)
    for graph in _graphs(functional.graph_module):
        marks.connect(graph)
    program, signature = translate(functional.graph_module, ops), functional.graph_signature
    examples = {node.name: node.meta.get("val") for node in functional.graph.nodes}
    specs = [each for each in signature.input_specs if each.kind is InputKind.USER_INPUT]
    arguments = _arguments(exported, specs)
    nested = {name: _nested(value) for name, value in arguments.items()}
    order = [specs[k].arg for _, numbers in nested.values() for k in numbers]
    given = {each.name: Given(k) for k, each in enumerate(order) if isinstance(each, TensorArgument)}
    weights = _weights_by_memory(exported, originals)
    sources = [given.get(each.arg.name) or _source(functional, each, weights) for each in signature.input_specs]
    inputs = [examples[name] for name in given]
    for name, example in zip(given, inputs, strict=True):
        if example.dtype not in DTYPES:
            raise UnsupportedTorchError(f"the model's input `{name}` holds {example.dtype}, which cubepy lacks")

    by_target = {each.target or each.arg.name: x for each, x in zip(signature.input_specs, sources, strict=True)}
    outputs = list(zip(signature.output_specs, program.outputs, strict=True))
    writes = [(by_target[each.target], slot) for each, slot in outputs if "MUTATION" in each.kind.name]
    if any(isinstance(target, Constant) for target, _ in writes):
        raise UnsupportedTorchError("the model writes a tensor that is a plain attribute. Register it as a buffer.")
    returned = [pair for pair in outputs if pair[0].kind in (OutputKind.USER_OUTPUT, OutputKind.LOSS_OUTPUT)]
    results, numbers = _nested(
        pytree.tree_unflatten(_leaves([each for each, _ in returned]), exported.call_spec.out_spec)
    )
    program.outputs = [slot for _, slot in writes] + [returned[k][1] for k in numbers]
    made = [examples.get(returned[k][0].arg.name) for k in numbers]
    # State and losses may not fit a half.
    losses = [returned[k][1] for k, each in zip(numbers, made, strict=True) if getattr(each, "ndim", None) == 0]
    halves.mark_rounded(program, slots_in([*program.outputs[: len(writes)], *losses]))

    paths = {
        leaf.number: f"L[{name!r}]{pytree.keystr(path)}"
        for name, value in arguments.items()
        for path, leaf in pytree.tree_flatten_with_path(value)[0]
        if isinstance(leaf, _Leaf)
    }
    conditions += getattr(functional, "_guards_code", ())
    listed = [paths[k] for _, numbers in nested.values() for k in numbers]
    return Trace(
        program,
        sources,
        [target for target, _ in writes],
        {name: tree for name, (tree, _) in nested.items()},
        [DTYPES[each.dtype] for each in inputs],
        list(map(_shape, inputs)),
        guards.of_shapes(inputs, functional.range_constraints, tries_ones) + guards.of_code(conditions, listed),
        results,
        [_shape(each) if isinstance(each, torch.Tensor) else None for each in made],
        [DTYPES[each.dtype] if isinstance(each, torch.Tensor) else None for each in made],
    )
