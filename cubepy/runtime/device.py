"""Devices: finding them, opening each once, and knowing which is current."""

from __future__ import annotations

import atexit
import contextlib
import contextvars
import ctypes
import difflib
import importlib
import os
import sys
import threading
import warnings
from collections.abc import Callable
from typing import Any

from cubepy.backends.driver import DISCRETE, HOST, INTEGRATED, Adapter, Driver, Limits
from cubepy.errors import DeviceError
from cubepy.runtime.advice import how_to_get
from cubepy.runtime.pool import MemoryUsage
from cubepy.runtime.profiles import find_profile
from cubepy.runtime.queue import Queue
from cubepy.runtime.replay.capture import capturing

# Best first. Each is a module of `backends` with `adapters` and `open_driver`.
_AUTOMATIC_KINDS = ("vulkan", "wgpu", "cpu")
KINDS = (*_AUTOMATIC_KINDS, "metal")  # only by name, until it has passed the suite on Apple hardware
DEFAULT_TASKS_MAX = 64
_GRAPHICS_APIS = ("metal", "vulkan", "dx12", "opengl")
_PREFERENCES = {"discrete": DISCRETE, "integrated": INTEGRATED}

# Called with a device's queue when it syncs, so that later layers can submit what they hold back.
BEFORE_SYNC: list[Callable[[Queue], None]] = []


class Device:
    """A place to run kernels. Get one from `cb.device`; `with device:` makes it current."""

    def __init__(self, kind: str, name: str, queue: Any, profile: str | None = None) -> None:
        self._kind, self._name, self._profile = kind, name, profile
        self._queue: Queue = queue  # or, during an export, a profile's `Destination`
        _owners[queue] = self

    @classmethod
    def _open(
        cls,
        kind: str,
        name: str,
        driver: Driver,
        tasks_max: int = DEFAULT_TASKS_MAX,
        memory_limit: int | None = None,
        debug: bool = False,
        profile: str | None = None,
        fusion: bool = True,
    ) -> Device:
        label = f"the {kind} device ({name})"
        if profile is not None:
            find_profile(profile).restrict(driver)
            label += f" in the {profile} profile"
        queue = Queue(driver, label, tasks_max, memory_limit, audits=debug)
        queue.fuses = fusion
        return cls(kind, name, queue, profile)

    @property
    def kind(self) -> str:
        """Such as "vulkan" or "cpu"."""
        return self._kind

    @property
    def name(self) -> str:
        """What its driver calls it."""
        return self._name

    @property
    def features(self) -> frozenset[str]:
        """Which of "f16", "i64", "f64", "planes", "fragments", "bf16_fragments" and "float_atomics" it has."""
        own = frozenset(self._queue.target.features)
        return own.intersection(find_profile(self._profile).features) if self._profile else own

    @property
    def limits(self) -> Limits:
        """The most units, shared memory and buffers for a kernel, the largest array, and its planes and fragments."""
        return self._queue.limits

    def sync(self) -> None:
        """Run this thread's pending work, and wait for the device. Raises what this thread's kernels reported."""
        if (capture := capturing.get()) is not None:
            capture.refuse_reading()
        for submit_pending in BEFORE_SYNC:
            submit_pending(self._queue)
        self._queue.finish()

    def memory_usage(self) -> MemoryUsage:
        """The bytes `used` by live arrays, and those `reserved` in all."""
        return self._queue.memory_usage()

    def __enter__(self) -> Device:
        _entered.set((*_entered.get(), self))
        return self

    def __exit__(self, *exception: object) -> None:
        _entered.set(_entered.get()[:-1])

    def __deepcopy__(self, memo: object) -> Device:
        return self

    def __repr__(self) -> str:
        return f"<cubepy device {self._kind}: {self._name}{f', {self._profile} profile' * bool(self._profile)}>"


_lock = threading.RLock()
_owners: dict[Queue, Device] = {}
_adapters: dict[tuple[str, str | None], list[Adapter]] = {}
_opened: dict[tuple[Any, ...], Device] = {}
_entered: contextvars.ContextVar[tuple[Device, ...]] = contextvars.ContextVar("cubepy_devices", default=())
_default: Device | None = None
_forked_from_gpu = False


def _require_unforked() -> None:
    if _forked_from_gpu:
        raise DeviceError('a GPU driver cannot be used after a fork. Use the "spawn" start method of multiprocessing.')


def adapters_of(kind: str, graphics_api: str | None = None) -> list[Adapter]:
    if kind != "cpu":
        _require_unforked()
    if (kind, graphics_api) not in _adapters:
        try:
            backend = importlib.import_module(f"cubepy.backends.{kind}")
            found = backend.adapters(graphics_api)
        except (ImportError, OSError, RuntimeError) as error:
            raise DeviceError(f"there is no {kind} device: {str(error).rstrip('.')}. {how_to_get(kind)}") from error
        _adapters[kind, graphics_api] = sorted(found, key=lambda adapter: adapter.rank)
    return _adapters[kind, graphics_api]


def _parse(name: object) -> tuple[str, int]:
    if not isinstance(name, str):
        raise DeviceError(f'a device is named by a string such as "vulkan" or "vulkan:1", not by {name!r}')
    kind, colon, number = name.partition(":")
    if kind not in KINDS or (colon and not (number.isascii() and number.isdigit() and len(number) < 10)):
        close = difflib.get_close_matches(kind.strip().lower(), KINDS, n=1)
        guess = f' Did you mean "{close[0]}"?' if close and kind not in KINDS else ""
        raise DeviceError(
            f'there is no device {name!r}. The kinds are {", ".join(KINDS)}; ":1" picks a second one.{guess}'
        )
    return kind, int(number or 0)


def device(
    name: Any = None,
    *,
    graphics_api: str | None = None,
    prefer: str | None = None,
    profile: str | None = None,
    tasks_max: int = DEFAULT_TASKS_MAX,
    memory_limit: int | None = None,
    fusion: bool = True,
    debug: bool = False,
) -> Device:
    """The device called `name`, such as "vulkan", "vulkan:1", "wgpu", "metal" or "cpu"; or the current one.

    `name` can also be a `wgpu.GPUDevice` to build on. `graphics_api` picks what `wgpu` runs on: "metal",
    "vulkan", "dx12" or "opengl". `prefer` puts "discrete" or "integrated" GPUs first. With `profile="portable"`
    it refuses what a phone may. `tasks_max` is how many launches are queued before they are sent off, and
    `memory_limit` caps the bytes reserved for arrays. `fusion=False` gives each tensor op a kernel of its
    own. `debug` makes `cpu` look for data races. The same arguments give the same object.
    """
    settings = (tasks_max, memory_limit, bool(debug), profile, bool(fusion))
    if name is None and (graphics_api or prefer):
        name = "wgpu" if graphics_api else current_device().kind
    if name is None or isinstance(name, Device):
        if (graphics_api, prefer, *settings) != (None, None, DEFAULT_TASKS_MAX, None, False, None, True):
            raise DeviceError('options need a kind of device, as in cb.device("vulkan", tasks_max=32)')
        return name or current_device()
    is_adopted = isinstance(name, getattr(sys.modules.get("wgpu"), "GPUDevice", ()))
    kind, number = ("wgpu", 0) if is_adopted else _parse(name)
    _check_options(kind, graphics_api, prefer, *settings[:-1])
    with _lock:
        if is_adopted:
            if graphics_api or prefer:
                raise DeviceError("graphics_api and prefer choose a GPU, and a wgpu device has chosen already")
            _require_unforked()
            from cubepy.backends.wgpu.driver import WgpuDriver
            from cubepy.backends.wgpu.physical import adapter_name

            key = (kind, name, *settings)
            if key not in _opened:
                _opened[key] = Device._open(kind, adapter_name(name.adapter), WgpuDriver(name), *settings)
            return _opened[key]
        found = adapters_of(kind, graphics_api)
        order = sorted(range(len(found)), key=lambda k: prefer is not None and found[k].rank != _PREFERENCES[prefer])
        if number >= len(found):
            names = ", ".join(f'"{kind}:{k}" is {found[place].name}' for k, place in enumerate(order))
            api = f" on {graphics_api}" if graphics_api else ""
            reason = names or f"no driver offers one. {how_to_get(kind)}"
            raise DeviceError(f"there is no device {name!r}{api}: {reason}")
        adapter = found[order[number]]
        key = (kind, (order[number], adapter.name), *settings)
        if key not in _opened:
            driver = importlib.import_module(f"cubepy.backends.{kind}").open_driver(adapter, debug)
            _opened[key] = Device._open(kind, adapter.name, driver, *settings)
        return _opened[key]


async def device_async(name: Any = None, **options: Any) -> Device:
    """`cb.device`, without holding up asyncio's event loop while drivers load."""
    import asyncio

    return await asyncio.to_thread(device, name, **options)


def _check_options(
    kind: str,
    graphics_api: object,
    prefer: object,
    tasks_max: object,
    memory_limit: object,
    debug: bool,
    profile: object,
) -> None:
    for option, value in (("tasks_max", tasks_max), ("memory_limit", 1 if memory_limit is None else memory_limit)):
        if type(value) is not int or value < 1:
            raise DeviceError(f"{option} must be a positive integer, not {value!r}")
    if graphics_api is not None and kind != "wgpu":
        raise DeviceError(f'graphics_api is an option of the "wgpu" device, not of "{kind}"')
    if graphics_api not in (None, *_GRAPHICS_APIS):
        raise DeviceError(f"there is no graphics API {graphics_api!r}. Use one of {', '.join(_GRAPHICS_APIS)}.")
    if debug and kind != "cpu":
        raise DeviceError(f'debug is an option of the "cpu" device, not of "{kind}"')
    if prefer not in (None, *_PREFERENCES):
        raise DeviceError(f'prefer must be "discrete" or "integrated", not {prefer!r}')
    if profile is not None:
        find_profile(profile)


def _ranked(kind: str) -> list[tuple[int, str]]:
    """Each adapter's place against the `cpu` device, and its name."""
    try:
        with _lock:
            return [(max(adapter.rank - HOST, -1), f"{kind}:{k}") for k, adapter in enumerate(adapters_of(kind))]
    except DeviceError:
        return []


def devices() -> list[Device]:
    """All that work here, best first: GPUs, then `cpu`, then software drivers. `metal` is left out."""
    working = []
    for _, name in sorted((entry for kind in _AUTOMATIC_KINDS for entry in _ranked(kind)), key=lambda entry: entry[0]):
        with contextlib.suppress(DeviceError):
            working.append(device(name))
    return working


def _choose_default() -> Device:
    if chosen := os.environ.get("CUBEPY_DEVICE"):
        try:
            return device(chosen)
        except DeviceError as error:
            raise DeviceError(f"CUBEPY_DEVICE is {chosen!r}, but {error}") from None
    for kind in _AUTOMATIC_KINDS:
        for rank, name in _ranked(kind):
            if rank < 0:
                try:
                    return device(name)
                except DeviceError as error:
                    warnings.warn(f"cubepy cannot open the GPU {name!r}, and passes it over: {error}", stacklevel=2)
    return device("cpu")


def current_device() -> Device:
    global _default
    if entered := _entered.get():
        return entered[-1]
    if _default is None:
        _default = _choose_default()
    return _default


def chosen_device() -> Device | None:
    """The current device, unless that would mean opening one."""
    return entered[-1] if (entered := _entered.get()) else _default


def set_device(chosen: str | Device) -> None:
    """Choose the device for the whole process, outside any `with device:`."""
    global _default
    _default = device(chosen)


def queue_of(chosen: str | Device | None) -> Queue:
    return (current_device() if chosen is None else device(chosen))._queue


def device_of(queue: Queue) -> Device:
    return _owners[queue]


def _queues() -> list[Queue]:
    """Those that have a driver, which a profile's does not."""
    return [queue for queue in list(_owners) if isinstance(queue, Queue)]


def _after_fork() -> None:
    global _lock, _forked_from_gpu
    _lock, _forked_from_gpu = (
        threading.RLock(),
        _forked_from_gpu or any(key[0] != "cpu" for key in (*_adapters, *_opened)),
    )
    for queue in _queues():
        queue.after_fork()
    # Drivers' exit handlers crash in a child, or tear down what the parent still uses. Once Python has
    # finished, this one runs before them and ends the process.
    if _forked_from_gpu and hasattr(libc := ctypes.CDLL(None), "on_exit"):
        libc.on_exit(libc._exit, None)


@atexit.register
def _finish_at_exit() -> None:
    """Drivers crash if torn down while busy, and a kernel's last words should not be lost."""
    for queue in _queues():
        try:
            queue.look()
            for message in dict.fromkeys(fault.message for fault in queue.reports.unheard()):
                print(f"cubepy: a kernel failed, and nothing read its results:\n{message}", file=sys.stderr)
        except DeviceError:
            continue
        except KeyboardInterrupt:  # the kernel may never end, and no driver can stop one
            with contextlib.suppress(Exception):
                sys.stdout.flush()
                sys.stderr.flush()
            os._exit(130)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
