"""From ONNX's protos to a `Program`: names become slots, functions are inlined, and what is unsupported is listed."""

from __future__ import annotations

import functools
import itertools
from collections import ChainMap, Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import AttributeProto, defs, helper

from cubepy.dsl.types import HostArray
from cubepy.errors import OnnxError, UnsupportedOnnxError
from cubepy.importers.onnx.contrib import CONTRIB, DOMAIN
from cubepy.importers.onnx.graph import ABSENT, Graph, Node, Op, Program
from cubepy.importers.onnx.ops import OPS
from cubepy.importers.onnx.ordering import in_order
from cubepy.importers.onnx.registry import Call
from cubepy.importers.onnx.running import run_program
from cubepy.importers.onnx.values import CODES, DTYPES, Symbolic, Value, dtype_of, type_name
from cubepy.runtime.sizes.symbols import varies

# The ops in `ops` follow these opsets. A later version of one may mean something else, so only its function body runs.
OLDEST_OPSET, NEWEST_OPSET = 7, 29
_MAX_NODES, _MAX_NESTING = 1_000_000, 64  # functions that call functions can make a small file a vast graph
_MAX_EXPANSIONS = 16  # that each node keeps
_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "output_datatype")
_CONSTANT_DTYPES = {
    "value_float": np.float32,
    "value_floats": np.float32,
    "value_int": np.int64,
    "value_ints": np.int64,
}


_Kinds = Sequence[tuple[int, tuple[int | None, ...]] | None]  # each input's element type and shape


class Stored(NamedTuple):
    """An initializer, or the value of a `Constant`. It is read only once the whole model is known to be supported."""

    name: str
    data: Any
    is_initializer: bool


@dataclass(frozen=True)
class _Scope:
    opsets: Mapping[str, int]
    slots: ChainMap[str, int] = field(default_factory=lambda: ChainMap({"": ABSENT}))
    attributes: Mapping[str, tuple[AttributeProto, _Scope]] = field(default_factory=dict)  # of the calling node
    depth: int = 0

    def slot(self, name: str) -> int:
        if name not in self.slots:
            raise OnnxError(f"the value `{name}` is read, but no input, initializer or node gives it")
        return self.slots[name]


def as_text(name: str | bytes) -> str:
    """Protobuf gives bytes for a name that is not UTF-8."""
    return name if isinstance(name, str) else name.decode(errors="backslashreplace")


def _domain(domain: str) -> str:
    return "" if domain == "ai.onnx" else domain


def _opsets(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    return {_domain(entry.domain): entry.version for entry in imports}


def _full_name(domain: str, name: str) -> str:
    return f"{as_text(domain)}.{as_text(name)}" if _domain(domain) else as_text(name)


@functools.lru_cache(1024)
def _schema(domain: str, name: str, opset: int) -> defs.OpSchema | None:
    try:
        return defs.get_schema(name, opset, domain)
    except (defs.SchemaError, TypeError):
        return None


def _defaults(schema: defs.OpSchema | None) -> list[AttributeProto]:
    return [each.default_value for each in schema.attributes.values() if each.default_value.name] if schema else []


def _require_form(schema: defs.OpSchema, proto: onnx.NodeProto, given: Mapping[str, Any], label: str) -> None:
    """That the node is what its opset says, since an attribute that went unread could change the answer."""
    declared, version = schema.attributes, f"version {schema.since_version} of the op"
    for name, (attribute, _) in given.items():
        if name not in declared or attribute.type != int(declared[name].type):
            raise OnnxError(f"{label} has an attribute `{name}` of a name or type that {version} does not take")
    if missing := [name for name, each in declared.items() if each.required and name not in given]:
        raise OnnxError(f"{label} lacks the attribute `{missing[0]}`")
    if not schema.min_input <= len(proto.input) <= schema.max_input or len(proto.output) > schema.max_output:
        raise OnnxError(f"{label} has {len(proto.input)} inputs and {len(proto.output)} outputs, unlike {version}")


def _typed_like(schema: defs.OpSchema | None, proto: onnx.NodeProto, attributes: Mapping[str, Any]) -> list[list[int]]:
    """An output has the dtype of the inputs with its type variable, or else that of an attribute, or of any input."""
    if schema is None or not schema.inputs:
        return [[] for _ in proto.output]
    inputs, outputs = ([each.type_str for each in formal] for formal in (schema.inputs, schema.outputs))
    positions = [k for k, name in enumerate(proto.input) if name]
    is_named = any(attributes.get(key) for key in (*_TYPE_ATTRIBUTES, "stash_type"))
    found = []
    for number in range(len(proto.output)):
        variable = outputs[min(number, len(outputs) - 1)]
        alike = [k for k in positions if inputs[min(k, len(inputs) - 1)] == variable]
        found.append(alike if alike or is_named else positions)
    return found


class Translator:
    def __init__(
        self,
        read: Callable[[Any], HostArray],
        user_ops: Mapping[str, Op],
        functions: Iterable[onnx.FunctionProto] = (),
    ) -> None:
        self.stored: dict[int, Stored] = {}
        self.unsupported: Counter[str] = Counter()
        self._read, self._user_ops = read, user_ops
        self._functions = {(_full_name(each.domain, each.name), each.overload): each for each in functions}
        self._slots, self._count = itertools.count(ABSENT + 1), 0

    def model(self, model: onnx.ModelProto) -> Graph:
        opsets = _opsets(model.opset_import)
        if opsets.get("", 0) > defs.onnx_opset_version():
            raise UnsupportedOnnxError(
                f"this model uses opset {opsets['']}, and onnx {onnx.__version__} knows those up to "
                f"{defs.onnx_opset_version()}. Run `pip install --upgrade onnx`, or export with an older opset."
            )
        return self._graph(model.graph, _Scope(opsets))

    def require_support(self) -> None:
        if self.unsupported:
            lines = [f"  {what}{f' ({n} times)' * (n > 1)}" for what, n in sorted(self.unsupported.items())]
            raise UnsupportedOnnxError(
                "\n".join(["this model uses what cubepy does not support:", *lines])
                + '\nTo supply an op yourself, pass load_onnx(..., ops={"its name": function}).'
            )

    def check_type(self, code: int) -> None:
        if code not in DTYPES:
            self.unsupported[type_name(code)] += 1

    def _define(self, name: str, scope: _Scope) -> int:
        if name:
            scope.slots[name] = next(self._slots)
        return scope.slots[name]

    def _graph(self, proto: onnx.GraphProto, outer: _Scope) -> Graph:
        scope = replace(outer, slots=outer.slots.new_child(), depth=outer.depth + 1)
        named = [(each.name, each) for each in proto.initializer]
        for name, data in (*named, *((each.values.name, each) for each in proto.sparse_initializer)):
            self.stored[self._define(name, scope)] = Stored(as_text(name), data, True)
        inputs = [self._define(each.name, scope) for each in true_inputs(proto)]
        nodes = self._nodes(proto.node, scope)
        types = [onnx.TypeProto.FromString(each.type.SerializeToString()) for each in proto.output]  # not the model's
        return Graph(inputs, nodes, [scope.slot(each.name) for each in proto.output], types)

    def _nodes(self, protos: Sequence[onnx.NodeProto], scope: _Scope) -> list[Node]:
        self._count += len(protos)
        if self._count > _MAX_NODES or scope.depth > _MAX_NESTING:
            raise OnnxError(f"once inlined, this model has over {_MAX_NODES:,} nodes or nests over {_MAX_NESTING} deep")
        return [node for proto in in_order(protos) for node in self._node(proto, scope)]

    def inlined(
        self, function: onnx.FunctionProto, inputs: list[int], outputs: int, given: Mapping[str, Any], caller: _Scope
    ) -> tuple[list[Node], list[int]]:
        defaults = {each.name: (each, caller) for each in function.attribute_proto}
        opsets = {**caller.opsets, **_opsets(function.opset_import)}
        scope = _Scope(opsets, attributes={**defaults, **given}, depth=caller.depth + 1)
        scope.slots.update(zip(function.input, itertools.chain(inputs, itertools.repeat(ABSENT)), strict=False))
        return self._nodes(function.node, scope), [scope.slot(name) for name in function.output[:outputs]]

    def _node(self, proto: onnx.NodeProto, scope: _Scope) -> list[Node]:
        domain, name = _domain(proto.domain), _full_name(proto.domain, proto.op_type)
        label = f"{name} node `{proto.name or next(filter(None, proto.output), '')}`"
        inputs = [scope.slot(each) for each in proto.input]
        given = {
            each.name: scope.attributes[each.ref_attr_name] if each.ref_attr_name else (each, scope)
            for each in proto.attribute
            if not each.ref_attr_name or each.ref_attr_name in scope.attributes
        }
        op = self._user_ops.get(name)
        if op is None and (name, proto.overload) in self._functions:
            nodes, results = self.inlined(
                self._functions[name, proto.overload], inputs, len(proto.output), given, scope
            )
            scope.slots.update((each, slot) for each, slot in zip(proto.output, results, strict=False) if each)
            return nodes
        opset = scope.opsets.get(domain, 0)
        schema = _schema(domain, proto.op_type, opset)
        if op is None and schema is None and name in CONTRIB and (domain != DOMAIN or opset == 1):
            return [self._contrib_node(name, proto, inputs, given, label, scope)]
        if op is None and schema is not None:
            _require_form(schema, proto, given, label)
        if name == "Constant" and len(given) == len(proto.output) == 1:
            self._constant(proto.output[0], next(iter(given.values()))[0], scope)
            return []
        given = {**{each.name: (each, scope) for each in _defaults(schema)}, **given}
        subgraphs = {key: self._graph(each.g, at) for key, (each, at) in given.items() if each.type == each.GRAPH}
        op = op or self._own_op(name, schema, opset, proto, {key: each for key, (each, _) in given.items()})
        outputs = [self._define(each, scope) for each in proto.output]
        if op is None:
            return []
        attributes = {key: self._attribute(each) for key, (each, _) in given.items() if key not in subgraphs}
        version, typed_like = schema.since_version if schema else opset, _typed_like(schema, proto, attributes)
        return [Node(op, label, version, inputs, outputs, attributes, subgraphs, typed_like)]

    def _contrib_node(
        self, name: str, proto: onnx.NodeProto, inputs: list[int], given: Mapping[str, Any], label: str, scope: _Scope
    ) -> Node:
        declared, attributes = CONTRIB[name], {key: self._attribute(each) for key, (each, _) in given.items()}
        self.unsupported.update(f"{name} with {what}" for what in declared.unsupported(proto, attributes, label))
        (inputs, attributes), outputs = (
            declared.arguments(inputs, attributes),
            [self._define(each, scope) for each in proto.output],
        )
        return Node(declared.op, label, 1, inputs, outputs, attributes, {}, [[declared.typed_like] for _ in outputs])

    def _constant(self, name: str, attribute: AttributeProto, scope: _Scope) -> None:
        data = helper.get_attribute_value(attribute)
        if not isinstance(data, onnx.TensorProto | onnx.SparseTensorProto):
            kind = f"value_{AttributeProto.AttributeType.Name(attribute.type).lower()}"
            data = onnx.numpy_helper.from_array(np.array(data, _CONSTANT_DTYPES.get(kind, object)))
        self.stored[self._define(name, scope)] = Stored(as_text(name), data, False)

    def _own_op(
        self,
        name: str,
        schema: defs.OpSchema | None,
        opset: int,
        proto: onnx.NodeProto,
        attributes: Mapping[str, AttributeProto],
    ) -> Op | None:
        if schema is None:
            self.unsupported[name + f", which opset {opset} does not have" * (name in OPS or name in CONTRIB)] += 1
            return None
        for key in _TYPE_ATTRIBUTES:
            if key in attributes and attributes[key].i:
                self.check_type(attributes[key].i)
        oldest = _schema(schema.domain, schema.name, OLDEST_OPSET) if not schema.domain else None
        if (
            name in OPS
            and max(oldest.since_version if oldest else 0, OPS[name].since) <= schema.since_version <= NEWEST_OPSET
        ):
            self.unsupported.update(
                f"{name} with the attribute `{key}`" for key in OPS[name].refuses if key in attributes
            )
            return OPS[name]
        if schema.has_function or schema.has_context_dependent_function:
            return Op.of(Expansion(proto, opset, attributes, self._user_ops), folds=False)
        self.unsupported[name + f" as opset {schema.since_version} defines it" * (name in OPS)] += 1
        return None

    def _attribute(self, attribute: AttributeProto) -> Any:
        def plain(item: Any) -> Any:
            if isinstance(item, onnx.TensorProto | onnx.SparseTensorProto):
                return self._read(item)
            return item.decode(errors="surrogateescape") if isinstance(item, bytes) else item

        value = None if attribute.type == attribute.TYPE_PROTO else helper.get_attribute_value(attribute)
        return [plain(item) for item in value] if isinstance(value, list) else plain(value)


def true_inputs(graph: onnx.GraphProto) -> list[onnx.ValueInfoProto]:
    """Old exporters list every initializer as an input too."""
    given = {each.name for each in graph.initializer} | {each.values.name for each in graph.sparse_initializer}
    return [each for each in graph.input if each.name not in given]


def _kind(value: Value) -> tuple[int, tuple[int | None, ...]]:
    return CODES[dtype_of(value)], tuple(None if varies(size) else size for size in value.shape)


class Expansion:
    """Runs an op as the function body that ONNX defines it by, which may depend on its inputs' dtypes and shapes."""

    def __init__(
        self, proto: onnx.NodeProto, opset: int, attributes: Mapping[str, AttributeProto], user_ops: Mapping[str, Op]
    ) -> None:
        node = helper.make_node(proto.op_type, proto.input, proto.output, domain=_domain(proto.domain))
        for name, attribute in attributes.items():
            node.attribute.append(attribute)
            node.attribute[-1].name = name
        self._node, self._opset, self._user_ops = node, opset, user_ops
        self._cached_program = functools.lru_cache(_MAX_EXPANSIONS)(self._program)

    def __call__(self, *inputs: Value | Symbolic, call: Call, **attributes: Any) -> Any:
        kinds = tuple(None if each is None else _kind(each) for each in inputs)
        return tuple(run_program(self._cached_program(kinds), {}, inputs, call.place))

    def _body(self, kinds: _Kinds) -> onnx.FunctionProto:
        schema: Any = _schema(self._node.domain, self._node.op_type, self._opset)
        versions = schema.function_opset_versions + schema.context_dependent_function_opset_versions
        version = max((each for each in versions if each <= self._opset), default=min(versions))
        if version in schema.function_opset_versions:
            return onnx.FunctionProto.FromString(schema.get_function_with_opset_version(version))
        types = [helper.make_tensor_type_proto(*kind) if kind else onnx.TypeProto() for kind in kinds]
        body = schema.get_context_dependent_function_with_opset_version(
            version, self._node.SerializeToString(), [each.SerializeToString() for each in types]
        )
        if not body:
            raise UnsupportedOnnxError("ONNX defines no function body for these inputs and attributes")
        return onnx.FunctionProto.FromString(body)

    def _program(self, kinds: _Kinds) -> Program:
        translator = Translator(onnx.numpy_helper.to_array, self._user_ops)
        scope = _Scope({self._node.domain: self._opset})
        inputs = [translator._define(f"input {k}", scope) for k in range(len(kinds))]
        given = {each.name: (each, scope) for each in self._node.attribute}
        nodes, outputs = translator.inlined(self._body(kinds), inputs, len(self._node.output), given, scope)
        translator.require_support()
        constants = {slot: onnx.numpy_helper.to_array(each.data) for slot, each in translator.stored.items()}
        return Program(Graph(inputs, nodes, outputs, []), constants)
