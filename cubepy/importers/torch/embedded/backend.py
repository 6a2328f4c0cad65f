"""`torch.compile(model, backend="cubepy")`. PyTorch finds `backend` by the package's entry point."""

from __future__ import annotations

import functools
import os
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._guards import TracingContext
from torch._subclasses.fake_tensor import unset_fake_temporarily

from cubepy.errors import ArgumentError, UnsupportedTorchError
from cubepy.importers.torch.embedded.compiled import CompiledGraph
from cubepy.importers.torch.embedded.fast_paths import DECOMPOSITIONS
from cubepy.importers.torch.embedded.graph_breaks import GraphBreaks
from cubepy.importers.torch.embedded.recomputed import seed_recomputed
from cubepy.importers.torch.embedded.transfers import require_plain
from cubepy.importers.torch.graph import Program
from cubepy.importers.torch.translation import UserOps, decompositions, translate, user_ops
from cubepy.runtime.device import Device, current_device
from cubepy.runtime.device import device as find_device

_ATTENTION_GRADIENTS = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default


class _Compiler:
    """Of one graph of dynamo's, which becomes one for inference, or a forward and a backward one."""

    def __init__(self, ops: UserOps, device: Device | None) -> None:
        self._ops, self._chosen, self._latest = ops, device, device
        self._result_count: int | None = None
        self._saved_names: Sequence[str] = ()
        self.pure: CompiledGraph | None = None  # one for inference that leaves AOTAutograd nothing to do in a call

    def partition(self, joint: Any, inputs: Any, *, num_fwd_outputs: int, **settings: Any) -> Any:
        # Attention's gradients need neither its result nor its logsumexp, and the second would cost every score.
        for node in joint.graph.find_nodes(op="call_function", target=_ATTENTION_GRADIENTS):
            node.args = (*node.args[:4], node.args[1], node.args[1], *node.args[6:])
        seed_recomputed(joint)
        self._result_count = num_fwd_outputs
        return min_cut_rematerialization_partition(joint, inputs, num_fwd_outputs=num_fwd_outputs, **settings)

    def forward(self, module: Any, examples: Sequence[Any]) -> CompiledGraph:
        facts = TracingContext.get().fw_metadata
        weights = set(facts.static_input_indices)
        graph = CompiledGraph(module, self._program(module), self._device, weights, self._result_count)
        self._saved_names = list(graph.saves.values())
        self.pure = graph if self._result_count is None and _is_pure(facts) else None
        return graph

    def backward(self, module: Any, examples: Sequence[Any]) -> CompiledGraph:
        program = self._program(module)
        return CompiledGraph(module, program, lambda: self._latest or current_device(), saved_names=self._saved_names)

    def _device(self) -> Device:
        self._latest = self._chosen or current_device()
        return self._latest

    def _program(self, module: Any) -> Program:
        for example in (node.meta.get("val") for node in module.graph.nodes):
            if isinstance(example, torch.Tensor) and example.device.type != "cpu":
                require_plain(example)
        try:
            with unset_fake_temporarily():  # its constants are real
                return translate(module, self._ops)
        except UnsupportedTorchError as error:
            listed = str(error).rpartition("\n")[0]
            advice = 'To supply an op, pass options={"ops": {"namespace.name": function}} to torch.compile.'
            raise UnsupportedTorchError(f"{listed}\n{advice}") from None


def _is_pure(facts: Any) -> bool:
    writes = any(each.mutates_data or each.mutates_metadata for each in facts.input_info)
    aliases = any(each.output_type.name not in ("non_alias", "unsafe_view_alias") for each in facts.output_info)
    metas = (*facts.subclass_inp_meta, *facts.subclass_fw_graph_out_meta)
    has_subclasses = any(type(each).__name__ != "PlainTensorMeta" for each in metas)
    return not (writes or aliases or has_subclasses or facts.tokens) and facts.grad_enabled_mutation is None


@functools.cache
def _warn_of_cpu() -> None:
    warnings.warn(
        "torch.compile runs this model on cubepy's `cpu` device, which is NumPy. `cubepy doctor` says why there is no "
        'GPU. If you mean it, pass options={"device": "cpu"}.',
        stacklevel=1,
    )


def backend(module: Any, examples: Sequence[Any], mode: Any = None, options: Mapping[str, Any] | None = None) -> Any:
    """`options` may have a `device`, and `ops` as for `load_torch`."""
    options = dict(options or {})
    ops, device = user_ops(options.pop("ops", {})), options.pop("device", None)
    if mode or options:
        given = f"mode={mode!r}" if mode else f"the option {next(iter(options))!r}"
        raise ArgumentError(f"the cubepy backend has the options 'device' and 'ops' and no modes, and got {given}")
    if device is None and current_device().kind == "cpu" and not os.environ.get("CUBEPY_DEVICE"):
        _warn_of_cpu()
    _graph_breaks.watch()
    compiler = _Compiler(ops, None if device is None else find_device(device))
    wrapped = aot_autograd(
        fw_compiler=compiler.forward,
        bw_compiler=compiler.backward,
        partition_fn=compiler.partition,
        decompositions=decompositions(ops) | DECOMPOSITIONS,
    )(module, examples)
    if (graph := compiler.pure) is None or len(graph.program.inputs) != len(examples):
        return wrapped
    return lambda *inputs: graph(list(inputs))  # without the cost of AOTAutograd's wrappers


_graph_breaks = GraphBreaks(backend)
_graph_breaks.watch()
