"""Modules: objects whose attributes are parameters and other modules."""

from __future__ import annotations

import contextlib
import contextvars
import os
import reprlib
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from cubepy.dsl.annotations import DType
from cubepy.dsl.types import ScalarType, as_dtype, find_dtype, widened
from cubepy.errors import ArgumentError, DTypeError, RangeError, RecordError, ShapeError
from cubepy.nn import hooks, records
from cubepy.nn.conversion import InputConverter, beside, converted, fitted
from cubepy.nn.stored import StoredWeight, WeightRead, as_stored, reading
from cubepy.runtime.device import Device
from cubepy.tensors import Tensor
from cubepy.tensors.autodiff.backward import Vertex
from cubepy.tensors.handle import active_mode, changes
from cubepy.tensors.jit.functionalization import read_setting, write_setting
from cubepy.tensors.jit.guards import Watched, edits
from cubepy.tensors.ops.creation import Where, as_numbers, tensor
from cubepy.tensors.ops.splitting import Split
from cubepy.tensors.pytorch_hints import NO_STORED_GRADIENTS, redirect
from cubepy.tensors.schedule.execution import realise

# Within `local_modes`: by each module's id, the module and its mode.
_modes: contextvars.ContextVar[dict[int, tuple[Module, bool]] | None] = contextvars.ContextVar(
    "cubepy_modes", default=None
)
# The ids of the modules whose `train` is running, since a child may refer to its parent.
_switching: contextvars.ContextVar[tuple[int, ...]] = contextvars.ContextVar("cubepy_switching", default=())


@contextlib.contextmanager
def local_modes() -> Iterator[None]:
    """Changes between train and eval mode last for this block, and other threads do not see them."""
    token = _modes.set(dict(_modes.get() or {}))
    try:
        yield
    finally:
        _modes.reset(token)


class Parameter(Tensor):
    """A tensor that a module saves and an optimizer trains."""

    __slots__ = ("_half_checks",)

    def __init__(self, data: Any, requires_grad: bool = True) -> None:
        value = data if isinstance(data, Tensor) else tensor(data)
        realise([value._node])
        self._half_checks: dict[ScalarType, bool] = {}  # what mixed precision found, since it was last loaded
        self._start(value._node, None)
        self.requires_grad_(requires_grad)

    @property
    def requires_grad(self) -> bool:
        return self._vertex is not None

    @requires_grad.setter
    def requires_grad(self, requires_grad: bool) -> None:
        self.requires_grad_(requires_grad)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """False freezes it: it gets no gradient, so optimizers leave it as it is."""
        if requires_grad and not self.dtype.is_float:
            raise DTypeError(f"only floats can be trained, not {self.dtype}. Convert it, or pass requires_grad=False.")
        if not requires_grad:
            self._set_vertex(None)
        elif not self._is_leaf():
            self._set_vertex(Vertex())
        return self

    def __copy__(self) -> Parameter:
        return Parameter(self, self.requires_grad)


class IncompatibleKeys(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]


def _as_buffer(name: str, value: Any) -> Tensor | None:
    if isinstance(value, Parameter) or not isinstance(value, Tensor | None):
        raise DTypeError(f"the buffer `{name}` takes a plain tensor or None, not a {type(value).__name__}")
    return value.detach() if value is not None and (value._is_view or value.requires_grad) else value


def _converted_like(item: Tensor, name: str, data: Any, dtype: ScalarType, device: Where = None) -> Tensor:
    return converted(
        data, dtype, item.device if device is None else device, name, is_lenient=not isinstance(item, Parameter)
    )


def _loaded(item: Tensor, data: Any) -> list[tuple[Tensor, Tensor]]:
    """The tensors that hold a record's item, each with its new value."""
    is_split = isinstance(item, WeightRead)
    data = as_numbers(data, item.dtype) if is_split else _converted_like(item, "it", data, item.dtype)
    if data.shape != item.shape:
        raise ShapeError(f"shape {data.shape}, but the model has {item.shape}")
    if not isinstance(item, WeightRead):
        return [(item, data)]
    split = Split(item.source._record_parts(), 0)
    rows = (data[start:stop] for start, stop in split.spans)
    return [(part, _converted_like(part, "it", own, part.dtype)) for part, own in zip(split.parts, rows, strict=True)]


def _rebind(item: Tensor, value: Tensor) -> None:
    item._bind(value._node)
    if isinstance(item, Parameter):
        item._half_checks.clear()


def _distinct(named: Iterator[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    seen = set()
    for name, item in named:
        if id(item) not in seen:
            seen.add(id(item))
            yield name, item


class Module(Watched):
    """Subclass it, assign parameters and modules to attributes, and define `forward`.

    Those inside lists, tuples and dicts are found too.
    """

    _training = True
    _unguarded = "_training"
    _hooks: tuple[hooks.Hook, ...] = ()
    _guarded: tuple[str, ...] = ("_hooks",)
    _buffers: Mapping[str, bool] = MappingProxyType({})  # by name, whether each is saved
    _rounds_inputs = False  # whether it decides itself which of its inputs become halves
    _requires_buffers = True  # of a record that is loaded strictly

    @property
    def training(self) -> bool:
        """Whether it is in train mode."""
        return bool(read_setting((id(self), "training"), self._get_mode))

    @training.setter
    def training(self, mode: bool) -> None:
        if not isinstance(mode, bool | np.bool_):
            raise DTypeError(f"the training mode is True or False, not {mode!r}")
        write_setting((id(self), "training"), self._set_mode, bool(mode))

    def _get_mode(self) -> bool:
        modes = _modes.get()
        return modes[id(self)][1] if modes and id(self) in modes else self._training

    def _set_mode(self, mode: bool) -> None:
        if (modes := _modes.get()) is None:
            vars(self)["_training"] = mode  # which is no edit for guards to look into
        else:
            modes[id(self)] = self, mode

    if not TYPE_CHECKING:  # or type checkers would allow a misspelt attribute

        def __setattr__(self, name, value):
            if name == "training" and type(self).training is Module.training:
                return object.__setattr__(self, name, value)  # a setting, which is no edit
            if isinstance(value := as_stored(value), StoredWeight):
                object.__setattr__(self, "__class__", reading(type(self), name))
                return super().__setattr__(name, value)
            if isinstance(vars(self).get(name), Parameter | StoredWeight) and not isinstance(value, Parameter | None):
                raise DTypeError(
                    f"`{name}` is a parameter, and a {type(value).__name__} in its place would be neither trained nor "
                    f"saved. Wrap it in nn.Parameter(), or assign to `{name}[...]` within `cb.no_grad()`."
                )
            value = _as_buffer(name, value) if name in self._buffers else value
            super().__setattr__(name, value)

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        """Add an attribute that moves with the module and is not trained. If `persistent`, it is saved too."""
        if name not in self._buffers:
            self._require_free(name)
        buffer = _as_buffer(name, tensor)
        if buffer is not None:
            realise([buffer._node])
        self._buffers = {**self._buffers, name: bool(persistent)}
        setattr(self, name, buffer)

    def register_parameter(self, name: str, param: Parameter | None) -> None:
        """The same as assigning to the attribute."""
        self._register(name, param, Parameter)

    def add_module(self, name: str, module: Module | None) -> None:
        """The same as assigning to the attribute."""
        self._register(name, module, Module)

    def _register(self, name: str, value: object, kind: type) -> None:
        if value is not None and not isinstance(value, kind):
            raise DTypeError(f"`{name}` must be an nn.{kind.__name__} or None, not a {type(value).__name__}")
        if name not in vars(self) or not isinstance(vars(self)[name], kind | None):
            self._require_free(name)
        setattr(self, name, value)

    def get_submodule(self, target: str) -> Module:
        """The module with this dotted name."""
        found = next((item for name, item in self._walk() if name == target and isinstance(item, Module)), None)
        if found is None:
            raise ArgumentError(f"this {type(self).__name__} holds no module {target!r}. `summary()` lists the names.")
        return found

    def _require_free(self, name: str) -> None:
        if not isinstance(name, str) or not name or "." in name:
            raise ArgumentError(f"a name within a module is a string that is not empty and has no dot, not {name!r}")
        if hasattr(self, name):
            raise ArgumentError(f"this {type(self).__name__} already has an attribute {name!r}. Choose another name.")

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """What calling the module computes."""
        raise DTypeError(f"{type(self).__name__} must define forward()")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if (mode := active_mode.get()) is not None:
            mode.calls(self)
        return hooks.call(self, self._hooks, args, kwargs) if self._hooks else self.forward(*args, **kwargs)

    def register_forward_pre_hook(
        self, hook: Callable[..., Any], *, prepend: bool = False, with_kwargs: bool = False
    ) -> hooks.RemovableHandle:
        """Call `hook(module, args)` before each `forward`. Unless it returns None, it gives the arguments."""
        return hooks.add(self, hooks.Hook(hook, True, bool(with_kwargs)), prepend)

    def register_forward_hook(
        self, hook: Callable[..., Any], *, prepend: bool = False, with_kwargs: bool = False, always_call: bool = False
    ) -> hooks.RemovableHandle:
        """Call `hook(module, args, output)` after each `forward`. Unless it returns None, it gives the output."""
        return hooks.add(self, hooks.Hook(hook, False, bool(with_kwargs), always_call), prepend)

    def _members(self) -> Mapping[str, Any]:
        return vars(self)

    def _walk(self, deep: bool = True, unsaved: bool = True) -> Iterator[tuple[str, Any]]:
        """Each module, parameter and buffer under each of its dotted names, starting with this one.

        Unless `deep`, it does not look inside the other modules. Unless `unsaved`, buffers must be persistent.
        """
        pending: list[tuple[str, Any, bool, tuple[int, ...]]] = [("", self, False, ())]
        containers = dict, list, tuple
        followed = Module, Parameter, *containers
        while pending:
            name, item, is_buffer, ancestors = pending.pop()
            if id(item) in ancestors:
                continue
            if (is_module := isinstance(item, Module)) or is_buffer or isinstance(item, Parameter):
                yield name, item
            if is_module and (deep or item is self):
                children, buffers = item._members().items(), item._buffers
            elif isinstance(item, containers):
                children, buffers = item.items() if isinstance(item, dict) else enumerate(item), {}
            else:
                continue
            prefix, ancestors = name and f"{name}.", (*ancestors, id(item))
            pending += [
                (f"{prefix}{key}", child, is_wanted, ancestors)
                for key, child in children
                if (is_wanted := key in buffers and child is not None and (unsaved or buffers[key]))
                or isinstance(child, followed)
            ][::-1]

    def _saved(self) -> dict[str, Tensor]:
        """The parameters and persistent buffers themselves, under all their names."""
        saved: dict[str, Tensor] = {}
        wholes: dict[int, Tensor] = {}  # a split weight is saved as one, so that its records suit every device
        parts: set[int] = set()
        for name, item in self._walk(unsaved=False):
            if isinstance(item, StoredWeight) and (own := item._record_parts()):
                parts.update(map(id, own))
                item = wholes.setdefault(id(item), item._read())
            if id(item) in parts:
                continue
            if isinstance(item, Tensor) and saved.setdefault(name, item) is not item:
                raise ArgumentError(f"two weights would both be saved as `{name}`. Change one of their dicts' keys.")
        return saved

    def named_parameters(self, *, recurse: bool = True) -> Iterator[tuple[str, Parameter]]:
        """Each parameter once, under its first name."""
        return _distinct(pair for pair in self._walk(recurse) if isinstance(pair[1], Parameter))

    def parameters(self, recurse: bool = True) -> Iterator[Parameter]:
        """Each parameter once. Unless `recurse`, only those outside the modules that it holds."""
        return (parameter for _, parameter in self.named_parameters(recurse=recurse))

    def named_buffers(self, *, recurse: bool = True) -> Iterator[tuple[str, Tensor]]:
        """Each buffer once, under its first name."""
        return _distinct(pair for pair in self._walk(recurse) if not isinstance(pair[1], Module | Parameter))

    def buffers(self, recurse: bool = True) -> Iterator[Tensor]:
        return (buffer for _, buffer in self.named_buffers(recurse=recurse))

    def named_modules(self) -> Iterator[tuple[str, Module]]:
        """Each module once, starting with this one, whose name is empty."""
        return _distinct(pair for pair in self._walk() if isinstance(pair[1], Module))

    def modules(self) -> Iterator[Module]:
        return (module for _, module in self.named_modules())

    def named_children(self) -> Iterator[tuple[str, Module]]:
        """Each module that it holds directly."""
        return _distinct(pair for pair in self._walk(deep=False) if isinstance(pair[1], Module) and pair[1] is not self)

    def children(self) -> Iterator[Module]:
        return (child for _, child in self.named_children())

    def apply(self, fn: Callable[[Module], object]) -> Self:
        """Call `fn` once with each module, after those that it holds."""
        seen = set()

        def visit(module: Module) -> None:
            if id(module) not in seen:
                seen.add(id(module))
                for child in module.children():
                    visit(child)
                fn(module)

        visit(self)
        return self

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Freeze the parameters with False, or thaw those that are floats."""
        for parameter in self.parameters():
            parameter.requires_grad_(requires_grad and parameter.dtype.is_float)
        return self

    def train(self, mode: bool = True) -> Self:
        """Set the mode here, and call `train` of each module that this one holds."""
        self.training = mode
        token = _switching.set((*_switching.get(), id(self)))
        try:
            for _, child in self._walk(deep=False):
                if isinstance(child, Module) and id(child) not in _switching.get():
                    child.train(mode)
        finally:
            _switching.reset(token)
        return self

    def eval(self) -> Self:
        """`train(False)`."""
        return self.train(False)

    def to(self, device: Device | str | DType = None, dtype: DType = None) -> Self:
        """Move the parameters and buffers, and convert those that are floats. They stay the same objects."""
        if dtype is None and find_dtype(device) is not None:  # `net.to(cb.f16)`, as in PyTorch
            device, dtype = None, device
        if dtype is not None and not as_dtype(dtype).is_float:
            raise DTypeError(f"a module's dtype must be a float, not {as_dtype(dtype)}")
        own = self._with_dtypes(dtype)
        moved = [(item, _converted_like(item, name, item, after, device)) for name, item, after in own]
        for item, value in moved:
            _rebind(item, value)
        return self

    def _never_halved(self) -> list[Tensor]:
        """Those of its own parameters and buffers that are f32 among halves."""
        return []

    def _with_dtypes(self, dtype: DType) -> list[tuple[str, Tensor, ScalarType]]:
        """Each parameter and buffer once, with its name and its dtype after the floats are converted to `dtype`."""
        members = list(_distinct(self._walk()))
        tensors = [(name, item) for name, item in members if isinstance(item, Tensor)]
        if dtype is None:
            return [(name, item, item.dtype) for name, item in tensors]
        wanted, modules = as_dtype(dtype), (item for _, item in members if isinstance(item, Module))
        wide = {id(item): widened(wanted) for module in modules for item in module._never_halved()}
        return [(name, x, wide.get(id(x), wanted) if x.dtype.is_float else x.dtype) for name, x in tensors]

    def _input_converter(self) -> InputConverter:
        """For `fit`, `evaluate`, `predict` and `Serving`."""
        return beside(list(self.parameters()))

    def state_dict(self) -> dict[str, Tensor]:
        """The present values by name. Later training does not change them."""
        return {name: item.detach() for name, item in self._saved().items()}

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True) -> IncompatibleKeys:
        """Take each weight's value from a tensor or array. If any does not fit, none changes.

        Unless `strict`, names may be missing or unexpected, and the result lists those.
        """
        if not isinstance(state_dict, Mapping):
            raise DTypeError(
                f"load_state_dict takes a mapping of names to arrays, not a {type(state_dict).__name__}. "
                "Get one from `state_dict()`, or read a file with `load(path)`."
            )
        own = self._saved()
        given = {id(own[name]) for name in state_dict if name in own}  # a shared one needs only one of its names
        for module in self.modules():
            given.update(() if module._requires_buffers else map(id, module.buffers(recurse=False)))
        missing = [name for name, item in own.items() if id(item) not in given]
        unexpected = [name for name in state_dict if name not in own]
        problems = [f"missing: {name}" for name in missing if strict]
        problems += [f"unexpected: {name}" for name in unexpected if strict]
        values: list[tuple[Tensor, Tensor]] = []
        for name in (name for name in own if name in state_dict):
            try:
                values += _loaded(own[name], state_dict[name])
            except (TypeError, ValueError, OverflowError) as error:
                problems.append(f"{name}: {error}")
        if problems:
            raise RecordError(f"these weights do not fit this {type(self).__name__}:\n  " + "\n  ".join(problems))
        for item, value in values:
            _rebind(item, value)
        return IncompatibleKeys(missing, unexpected)

    def save(self, path: str | os.PathLike[str], *, dtype: DType = None) -> None:
        """Write the weights as a safetensors file, with floats as `dtype`. It is replaced whole, or not at all."""
        if dtype is not None and not as_dtype(dtype).is_float:
            raise DTypeError(f"weights are saved as floats, not as {as_dtype(dtype)}")
        own, after = self._saved(), {id(item): after for _, item, after in self._with_dtypes(dtype)}
        arrays = {name: item.numpy() for name, item in own.items()}
        floats = {name: item for name, item in own.items() if dtype is not None and item.dtype.is_float}
        dtypes = {name: after.get(id(item)) or as_dtype(dtype) for name, item in floats.items()}
        try:
            for name, narrow in dtypes.items():
                arrays[name] = fitted(arrays[name], narrow, name, is_lenient=not isinstance(own[name], Parameter))
        except RangeError as error:
            raise RecordError(str(error)) from None
        records.write(path, arrays, dtypes)

    def load(self, path: str | os.PathLike[str], *, strict: bool = True, rename: records.Renaming = None) -> Self:
        """`load_state_dict` of what `nn.read_record` gives. Even if not `strict`, some name must match."""
        arrays = records.read_record(path, rename=rename)
        own = self._saved()
        try:
            records.require_ties(arrays, own)
            self.load_state_dict(arrays, strict or not arrays.keys() & own.keys())
        except RecordError as error:
            raise RecordError(f"{os.fspath(path)}: {error}") from None
        return self

    def summary(self) -> str:
        """A table of the modules, with the parameters that each holds itself. A shared one counts once."""
        rows, counted = [("Name", "Module", "Shapes", "Parameters")], set[int]()
        by = "×" if "×".encode(getattr(sys.stdout, "encoding", None) or "utf-8", "ignore") else "x"
        for name, module in self.named_modules():
            own = list(module.parameters(recurse=False))
            count = sum(parameter.size for parameter in own if id(parameter) not in counted)
            counted.update(map(id, own))
            shapes = " ".join(by.join(map(str, parameter.shape)) or "1" for parameter in own)
            rows.append((name, type(module).__name__, shapes, f"{count:,}" if own else ""))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map("{:{}{}}".format, row, "<<<>", widths)).rstrip() for row in rows]
        total = sum(parameter.size for parameter in self.parameters())
        trainable = sum(parameter.size for parameter in self.parameters() if parameter.requires_grad)
        stored = sum(item.size * item.dtype.size for item in (*self.parameters(), *self.buffers()))
        return "\n".join([*lines, f"{total:,} parameters, {trainable:,} trainable; {stored:,} bytes with buffers"])

    def extra_repr(self) -> str:
        """The settings that its `repr` shows."""
        return ""

    @reprlib.recursive_repr()
    def __repr__(self) -> str:
        children = [f"({name}): {child!r}" for name, child in self._members().items() if isinstance(child, Module)]
        lines = "".join("\n  " + child.replace("\n", "\n  ") for child in children)
        return f"{type(self).__name__}({self.extra_repr()}{lines}{chr(10) * bool(lines)})"


def revision(module: Module | None = None) -> object:
    """A token that equals a later one only if the module's weights, layers, settings and mode are still the same.

    Keep it beside what was computed with the module, such as a key-value cache. It holds no weights alive. With
    no module it costs next to nothing, and any write to any tensor or module changes it.
    """
    if module is None:
        return edits.mark, changes.mark
    items = [item for _, item in module._walk()]
    return edits.mark, [item.training if isinstance(item, Module) else weakref.ref(item._node) for item in items]


redirect(
    Module,
    zero_grad=NO_STORED_GRADIENTS,
    **dict.fromkeys(("float", "half"), "Write `module.to(dtype=...)`, with `cb.f32` or `cb.f16`."),
    **dict.fromkeys(("cpu", "cuda"), "Modules start on the best device. To move one, write `module.to(device)`."),
)
