"""Declares ONNX Runtime's contrib ops. The onnx package has no schemas for them, so a function's signature is one."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import onnx

from cubepy.errors import OnnxError
from cubepy.importers.onnx.graph import Op
from cubepy.importers.onnx.registry import Function

DOMAIN = "com.microsoft"


class Contrib(NamedTuple):
    op: Op
    typed_like: int  # the input whose dtype its float outputs have
    outputs: int
    only: Mapping[str, tuple[Any, ...]]  # attributes that may have just these values. They need not be parameters.
    passes: tuple[str, ...]  # attributes that it takes as `**attributes`
    unread: tuple[str, ...]  # parameters that stand for inputs which are refused

    def unsupported(self, node: onnx.NodeProto, attributes: Mapping[str, Any], label: str) -> Iterator[str]:
        """What it has that would go unread, and so could change the answer."""
        parameters = inspect.signature(self.op.function).parameters.values()
        inputs = [each for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
        keywords = {each.name: each for each in parameters if each.kind is each.KEYWORD_ONLY and each.name != "call"}
        kinds = {each.kind for each in parameters}
        for k, each in enumerate(inputs):
            if not any(node.input[k : k + 1]) and each.default is each.empty and "None" not in each.annotation:
                raise OnnxError(f"{label} lacks the input `{each.name}`")
            if any(node.input[k : k + 1]) and each.name in self.unread:
                yield f"the input `{each.name}`"
        if missing := [
            name for name, each in keywords.items() if each.default is each.empty and name not in attributes
        ]:
            raise OnnxError(f"{label} lacks the attribute `{missing[0]}`")
        if len(node.input) > len(inputs) and inspect.Parameter.VAR_POSITIONAL not in kinds:
            yield from (f"input {k}" for k in range(len(inputs), len(node.input)) if node.input[k])
        yield from (f"output {k}" for k in range(self.outputs, len(node.output)) if node.output[k])
        for name, value in attributes.items():
            if name in self.only:
                yield from [f"`{name}={value!r}`"] * (value not in self.only[name])
            elif name not in keywords and name not in self.passes:
                yield f"the attribute `{name}`"

    def arguments(self, inputs: list[int], attributes: Mapping[str, Any]) -> tuple[list[int], dict[str, Any]]:
        """Those that its function takes."""
        parameters = inspect.signature(self.op.function).parameters
        while inputs and not inputs[-1] and len(inputs) > len(self.op.inputs):
            inputs = inputs[:-1]
        return inputs, {
            name: value for name, value in attributes.items() if name in parameters or name not in self.only
        }


CONTRIB: dict[str, Contrib] = {}


def contrib(
    *names: str,
    domain: str = DOMAIN,
    like: str = "",
    typed_like: int = 0,
    outputs: int = 1,
    only: Mapping[str, tuple[Any, ...]] | None = None,
    passes: tuple[str, ...] = (),
    unread: tuple[str, ...] = (),
) -> Callable[[Function], Function]:
    """An op that is `like` a standard one counts as that, in the rules for halves and for weights."""

    def register(function: Function) -> Function:
        for name in (f"{domain}.{name}".lstrip(".") for name in names):
            CONTRIB[name] = Contrib(Op.of(function, name=like or name), typed_like, outputs, only or {}, passes, unread)
        return function

    return register
