"""From each thing that `load_torch` takes to a module."""

from __future__ import annotations

import itertools
import os
import warnings
import zipfile
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.export.graph_signature import InputKind
from torch.utils import _pytree as pytree

from cubepy.errors import ArgumentError, DTypeError, TorchAccessError, TorchError, TorchNotFoundError
from cubepy.importers.torch import exported
from cubepy.importers.torch.module import TorchModule
from cubepy.importers.torch.translation import user_ops
from cubepy.importers.torch.weights import Stored
from cubepy.runtime.device import Device


def _read(path: str | os.PathLike[str]) -> Any:
    try:
        with open(path, "rb") as file:
            if not zipfile.is_zipfile(file):
                raise TorchError(f"{os.fspath(path)} is not a program that torch.export.save wrote")
            file.seek(0)
            with warnings.catch_warnings(action="ignore"):
                return torch.export.load(file)
    except OSError as error:
        kind = TorchNotFoundError if isinstance(error, FileNotFoundError) else TorchAccessError
        raise kind(f"cannot read {os.fspath(path)}: {error.strerror}") from None
    except TorchError:
        raise
    except Exception as error:
        raise TorchError(
            f"torch.export.load cannot read {os.fspath(path)}. A checkpoint that torch.save wrote holds no program, "
            f"and one that uses another package's classes or ops needs it imported. {type(error).__name__}: {error}"
        ) from error


def _of_module(module: Any) -> Iterator[Stored]:
    for prefix, owner in module.named_modules(remove_duplicate=False):
        for name, value in owner.named_parameters(prefix, recurse=False, remove_duplicate=False):
            yield Stored(name, value, True)
        for name, value in owner.named_buffers(prefix, recurse=False, remove_duplicate=False):
            yield Stored(name, value, False, name.rpartition(".")[2] not in owner._non_persistent_buffers_set)


def _of_program(program: Any) -> Iterator[Stored]:
    values = {**program.constants, **program.state_dict}
    for spec in program.graph_signature.input_specs:
        if spec.kind in (InputKind.PARAMETER, InputKind.BUFFER):
            yield Stored(
                spec.target, values[spec.target], spec.kind is InputKind.PARAMETER, spec.persistent is not False
            )


def _require_distinct_examples(program: Any) -> None:
    """Where two examples were one tensor, the graph reads one input for both."""
    nodes, specs = program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs
    given = [node for node, spec in zip(nodes, specs, strict=True) if spec.kind is InputKind.USER_INPUT]
    pairs = list(zip(given, pytree.tree_leaves(program.example_inputs), strict=False))
    for (unread, x), (read, y) in itertools.permutations([pair for pair in pairs if torch.is_tensor(pair[1])], 2):
        if x is y and read.users and not unread.users:
            raise TorchError(
                f"this program was exported with one tensor as both `{unread.name}` and `{read.name}`, so it ignores "
                f"`{unread.name}`. Export it again with a tensor of its own for each input."
            )


def load(
    model: Any, example: Any, kwargs: Any, dynamic_shapes: Any, ops: Any, device: Device | str | None
) -> TorchModule:
    ops = user_ops(ops)
    model = _read(model) if isinstance(model, str | os.PathLike) else getattr(model, "_orig_mod", model)
    if isinstance(model, torch.export.ExportedProgram):
        if not (example is None and kwargs is None and dynamic_shapes is None):
            raise ArgumentError("an exported program has its inputs and their shapes. Give those only with a module.")
        _require_distinct_examples(model)
        net = TorchModule(_of_program(model), ops, device)
        net._keep(exported.read(model, ops), exported.mode_of(model))
        return net
    if not isinstance(model, torch.nn.Module):
        raise DTypeError(
            f"load_torch takes a torch.nn.Module, an ExportedProgram or a .pt2 path, not a {type(model).__name__}"
        )
    if example is None and kwargs is None:
        if dynamic_shapes is not None:
            raise ArgumentError("dynamic_shapes needs example inputs. With neither, every size may vary.")
        return TorchModule(_of_module(model), ops, device, model)
    if isinstance(example, Mapping):
        example, kwargs = (), {**example, **(kwargs or {})}
    args = () if example is None else example if type(example) in (tuple, list) else (example,)
    net = TorchModule(_of_module(model), ops, device, model)
    net._declare(args, kwargs or {}, dynamic_shapes)
    return net
