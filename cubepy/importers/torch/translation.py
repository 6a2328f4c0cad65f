"""From an fx graph of functional ATen ops, forward or backward, to a `Program`."""

from __future__ import annotations

import functools
import inspect
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch._prims_common import ELEMENTWISE_TYPE_PROMOTION_KIND, elementwise_dtypes

from cubepy.dsl.types import BOOL, ScalarType
from cubepy.errors import DTypeError, UnsupportedTorchError
from cubepy.importers.torch import custom_gradients, halves, stand_ins
from cubepy.importers.torch.dtypes import DTYPES, as_constant
from cubepy.importers.torch.graph import Kind, Op, Program, Slot, Step, slots_in
from cubepy.importers.torch.ops import OPS
from cubepy.importers.torch.ops.complex_numbers import COMPLEX_OPS
from cubepy.importers.torch.registry import Unsupported
from cubepy.tensors import Tensor

UserOps = Mapping[str, Callable[..., Any]]

NO_GRAD = "cubepy_no_grad"  # in `meta["custom"]`, which outlives decomposition: whether the block writes a tensor
WRAPPED = "cubepy_wrapped"  # the attribute at which a module is held while it is traced
_MAX_USERS_SHOWN = 3
# A device chooses its own layouts, and has one generator.
_IGNORED = {"dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking", "generator", "requires_grad"}


def user_ops(ops: Any) -> UserOps:
    """By names with dots, whether they were given so, with `::`, or as the ops themselves."""
    if not isinstance(ops, Mapping) or not all(map(callable, ops.values())):
        raise DTypeError(f'ops maps names to functions, as in {{"acme.softcap": softcap}}, and is not {ops!r}')
    return {str(getattr(name, "_opoverload", name)).replace("::", "."): each for name, each in ops.items()}


def _name(target: Any) -> str:
    if isinstance(target, torch._ops.OpOverload):
        return str(stand_ins.ORIGINALS.get(target, target))
    if isinstance(target, torch._ops.HigherOrderOperator):
        return f"higher_order.{target.name()}.default"
    return f"python.{getattr(target, '__name__', target)}.default"


def _of_user(function: Callable[..., Any]) -> Op:
    @functools.wraps(function)
    def call(*args: Any, **keywords: Any) -> Any:  # it may write what it is given, which other steps also read
        return function(*(each.copy() if isinstance(each, Tensor) else each for each in args), **keywords)

    return Op(call, Kind.MOVES)


def _find(name: str, ops: UserOps) -> Op | None:
    own = ops.get(name) or ops.get(name.rpartition(".")[0])
    return OPS.get(name) if own is None else _of_user(own)


def decompositions(ops: UserOps) -> dict[Any, Callable[..., Any]]:
    """PyTorch's own, for each op that has no function here. Those that have one stay whole."""
    table = {
        target: rule
        for target, rule in decomposition_table.items()
        if isinstance(target, torch._ops.OpOverload) and target.namespace == "aten" and not target._schema.is_mutable
    }
    table |= torch.export.default_decompositions().materialize()
    for target in (torch.ops.aten.complex.default, torch.ops.aten.polar.default):  # whose rules write in place
        table.pop(target, None)
    return {target: rule for target, rule in table.items() if _find(_name(target), ops) is None}


def translate(module: Any, ops: UserOps) -> Program:
    """Of an `fx.GraphModule` whose nodes have `meta["val"]`. One error lists all that it cannot do."""
    translator = _Translator(ops)
    program = translator.program(module)
    if translator.unsupported:
        lines = [f"\n  {what}, in {_listed(users)}" for what, users in sorted(translator.unsupported.items())]
        raise UnsupportedTorchError(
            f"this model needs what cubepy lacks:{''.join(lines)}\n"
            'To supply an op, pass ops={"namespace.name": function} to load_torch.'
        )
    return program


def _listed(users: dict[str, None]) -> str:
    more = len(users) - _MAX_USERS_SHOWN
    return ", ".join(list(users)[:_MAX_USERS_SHOWN]) + f" and {more} more" * (more > 0)


def _user_of(node: Any) -> str:
    """The innermost module that was running, or whose gradient was."""
    stack = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack") or {}
    path, kind = [("", ""), *stack.values()][-1]
    path = f"{path}.".removeprefix(f"{WRAPPED}.").removesuffix(".")
    kind = str(getattr(kind, "__name__", kind)).rpartition(".")[2]
    return f"`{path}` ({kind})" if path else "the model's own forward"


def _example(argument: Any) -> Any:
    return argument.meta.get("val") if isinstance(argument, torch.fx.Node) else argument


def _is_complex(node: Any) -> bool:
    return getattr(_example(node), "dtype", None) is torch.complex64


def _by_schema(node: Any) -> tuple[list[Any], dict[str, Any]]:
    """All its arguments: by position, unless they are keyword-only."""
    if not isinstance(node.target, torch._ops.OpOverload):
        return list(node.args), dict(node.kwargs)
    args, keywords = [], {}
    for k, each in enumerate(node.target._schema.arguments):
        value = node.args[k] if k < len(node.args) else node.kwargs.get(each.name, each.default_value)
        if each.kwarg_only:
            keywords[each.name] = value
        else:
            args.append(value)
    return args, keywords


class _Translator:
    def __init__(self, ops: UserOps) -> None:
        self._ops = ops
        self.unsupported = defaultdict[str, dict[str, None]](dict)

    def program(self, module: Any) -> Program:
        program, found = Program([], [], []), dict[Any, Any]()
        for slot, node in enumerate(module.graph.nodes):
            found[node] = Slot(slot)
            if node.op == "placeholder":
                program.inputs.append(slot)
                if node.users:
                    self._dtypes(node, "")
            elif node.op == "get_attr":
                held = functools.reduce(getattr, node.target.split("."), module)
                if isinstance(held, torch.fx.GraphModule):
                    found[node] = self.program(held)
                elif isinstance(held, torch.Tensor) and held.dtype in DTYPES:
                    found[node] = as_constant(held.clone())
                else:
                    self.unsupported[f"a constant of {getattr(held, 'dtype', type(held))}"][_user_of(node)] = None
            elif node.op == "output":
                for each in filter(_is_complex, node.all_input_nodes):
                    self.unsupported["a complex result"][_user_of(each)] = None
                (given,) = node.args
                program.outputs = self._argument(given if isinstance(given, list | tuple) else [given], found)
            elif step := self._step(node, slot, found):
                program.steps.append(step)
        program.steps = custom_gradients.set_apart(program.steps)
        needed = set(slots_in(program.outputs))
        for step in reversed(program.steps):
            step.last_reads = list({*step.reads(), step.slot} - needed)
            needed.update(step.last_reads)
        halves.mark_rounded(program)
        return program

    def _argument(self, given: Any, found: Mapping[Any, Any]) -> Any:
        if isinstance(given, list | tuple):
            return [self._argument(item, found) for item in given]
        if isinstance(given, torch.dtype):
            return DTYPES.get(given, given)
        return found[given] if isinstance(given, torch.fx.Node) else given

    def _dtypes(self, node: Any, giver: str) -> list[ScalarType | None]:
        """Of the tensors that it gives."""
        example = _example(node)
        results = example if isinstance(example, list | tuple) else [example]
        tensors = [each for each in results if isinstance(each, torch.Tensor)]
        for each in tensors:
            if each.dtype not in DTYPES or each.layout is not torch.strided:
                what = each.layout if each.dtype in DTYPES else each.dtype
                self.unsupported[f"{what}{giver and ' from '}{giver}"][_user_of(node)] = None
        return [DTYPES.get(each.dtype) for each in tensors]

    def _step(self, node: Any, slot: int, found: Mapping[Any, Any]) -> Step | None:
        name = _name(node.target)
        shown, user = name.removesuffix(".default"), _user_of(node)
        args, keywords = _by_schema(node)
        try:
            op = _find(name, self._ops)
            if is_complex := any(map(_is_complex, (node, *node.all_input_nodes))):
                op = COMPLEX_OPS.get(name)
            if op is None:
                origin = str(node.meta.get("original_aten") or name).removesuffix(".default")
                raise Unsupported(" with complex numbers" * is_complex + f" (a part of {origin})" * (origin != shown))
            keywords = _keywords(op, node, keywords)
            if any(isinstance(each, complex) for each in args):
                raise Unsupported(" of a complex number")
        except Unsupported as refusal:
            self.unsupported[f"{shown}{refusal}"][user] = None
            return None
        keywords = {key: self._argument(value, found) for key, value in keywords.items()}
        step = Step(op, self._argument(args, found), keywords, slot, shown, user)
        step.first_dtype = None if _is_complex(node) else next(iter(self._dtypes(node, shown)), None)
        step.dtype = step.first_dtype if isinstance(_example(node), torch.Tensor) else None
        step.is_detached = NO_GRAD in node.meta.get("custom", ())
        step.has_no_gradient = step.is_detached and node.meta["custom"][NO_GRAD]
        if op.kind is Kind.ELEMENTWISE:
            step.promoted = _promoted(args[op.conditions :]) if step.dtype is BOOL else step.dtype
        return step


def _keywords(op: Op, node: Any, given: dict[str, Any]) -> dict[str, Any]:
    """Those that the op takes. It may leave out only what cannot matter, or has its default."""
    if op.keywords is None:
        parameters = inspect.signature(op.function).parameters
        return {key: value for key, value in given.items() if key in node.kwargs or key in parameters}
    defaults = {each.name: each.default_value for each in getattr(getattr(node.target, "_schema", 0), "arguments", ())}
    for key, value in given.items():
        if key not in op.keywords | _IGNORED and value != defaults.get(key):
            raise Unsupported(f" with {key}={value}")
    taken = {key: value for key, value in given.items() if key in op.keywords}
    return taken | (op.prepare(node) if op.prepare else {})


def _promoted(operands: list[Any]) -> ScalarType | None:
    kinds = torch.Tensor, bool, int, float, torch.SymInt, torch.SymFloat
    examples = [each for each in map(_example, operands) if isinstance(each, kinds)]
    return DTYPES.get(elementwise_dtypes(*examples, type_promotion_kind=ELEMENTWISE_TYPE_PROMOTION_KIND.DEFAULT)[1])
