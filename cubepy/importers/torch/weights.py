"""A copy of a model's weights, in modules that have the names and modes of PyTorch's."""

from __future__ import annotations

import contextlib
import contextvars
import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from cubepy.dsl.types import ScalarType
from cubepy.errors import DTypeError, TorchError, UnsupportedTorchError
from cubepy.importers.torch.dtypes import DTYPES, Place, as_constant, memory_key
from cubepy.importers.torch.overlaps import overlapping
from cubepy.nn.module import Module, Parameter
from cubepy.tensors import Tensor
from cubepy.tensors.ops.creation import tensor

CHANGE_FIRST = "Change the PyTorch module, and import it again."
SEPARATE = "Keep one of them and take the view in forward, or give each its own memory with .clone()."

_shared: contextvars.ContextVar[dict[Any, tuple[Any, Tensor]]] = contextvars.ContextVar("cubepy_shared_weights")


@contextlib.contextmanager
def sharing_weights() -> Iterator[None]:
    """Models that are imported in this block have in common what they have in common in PyTorch."""
    token = _shared.set({})
    try:
        yield
    finally:
        _shared.reset(token)


class Stored(NamedTuple):
    name: str
    value: Any  # PyTorch's tensor
    is_parameter: bool
    is_saved: bool = True


class Container(Module):
    """Its members can be indexed, as those of PyTorch's containers can."""

    def _is_in_graph(self, name: str) -> bool:
        """Whether the original may have such an attribute."""
        return False

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in vars(self) and name != "training" and self._is_in_graph(name):
            raise TorchError(f"setting `{name}` would not change the model's graph. {CHANGE_FIRST}")
        super().__setattr__(name, value)

    def _numbered(self) -> list[Any]:
        return [member for name, member in vars(self).items() if name.isdigit()]

    def __getitem__(self, key: int | slice | str) -> Any:
        return getattr(self, key) if isinstance(key, str) else self._numbered()[key]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._numbered())


class Weights(Container):
    """One of the model's submodules. It holds weights and a mode, and only the whole model can be called."""

    _kind = ""
    _is_complete = False

    def _is_in_graph(self, name: str) -> bool:
        return self._is_complete and not name.startswith("_")

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise DTypeError(
            "a part of an imported model only holds weights, and is never called. Import that part by itself, or "
            "have the model return what you want from it."
        )

    register_forward_hook = register_forward_pre_hook = forward

    def extra_repr(self) -> str:
        return self._kind


def find(root: Module, name: str) -> Any:
    return functools.reduce(getattr, name.split("."), root) if name else root


def _owner(root: Module, name: str) -> tuple[Module, str]:
    *folders, last = name.split(".")
    for part in folders:
        if part not in vars(root):
            setattr(root, part, Weights())
        root = vars(root)[part]
    return root, last


def mirror(root: Module, module: Any) -> None:
    """Gives `root` the submodules of PyTorch's `module`. One that has several names stays one."""
    made = {id(module): root}
    for name, each in module.named_modules(remove_duplicate=False):
        if id(each) not in made:
            own = made[id(each)] = Weights()
            own._kind = type(each).__name__
        if name:
            setattr(*_owner(root, name), made[id(each)])
        made[id(each)].training = each.training


def attach(root: Module, stored: Iterable[Stored], place: Place) -> dict[str, ScalarType]:
    """Puts each at its dotted name, and gives PyTorch's dtypes by name. Tied weights stay tied."""
    made = _shared.get({})
    dtypes = {}
    for name, value, is_parameter, is_saved in stored:
        if value.dtype not in DTYPES or value.is_sparse:
            raise UnsupportedTorchError(f"the weight `{name}` is {value.dtype} in {value.layout}, which cubepy lacks")
        if value.is_meta:
            raise TorchError(f"the weight `{name}` is on the meta device, and has no values. Load them first.")
        key = memory_key(value), is_parameter
        if key not in made:
            values, dtype = as_constant(value)
            own = tensor(values, place.held(dtype), device=place.device)
            # With PyTorch's tensor, so that no other gets its address.
            made[key] = value, Parameter(own, value.requires_grad) if is_parameter else own
        owner, last = _owner(root, name)
        if not is_parameter:  # `register_buffer` would refuse a name that is one of a module's methods
            owner._buffers = {**owner._buffers, last: is_saved}
        setattr(owner, last, made[key][1])
        dtypes[name] = DTYPES[value.dtype]
    for each in root.modules():
        if isinstance(each, Weights):
            each._is_complete = True
    return dtypes


def untrainable(stored: Sequence[Stored]) -> dict[str, str]:
    """By name, why training a weight would not do what it does in PyTorch."""
    problems = {}
    for (name, x), (other, y) in overlapping((each.name, each.value) for each in stored):
        if memory_key(x) != memory_key(y) or type(x) is not type(y):
            problems[name] = f"`{name}` shares memory with `{other}`, which would not see it trained. {SEPARATE}"
    for name, x, *_ in stored:
        if x._backward_hooks or x._post_accumulate_grad_hooks:
            problems[name] = (
                f"`{name}` has a hook on its gradient, which is not imported. Remove the hook before you import the "
                "model, and change the gradient that backward() returns."
            )
    return problems
