"""bf16 on the matrix units. No driver that executes here has it, so `cpu` runs the IR, and lavapipe a disguise."""

import contextlib
import functools
from dataclasses import replace

import numpy as np
import pytest

import cubepy as cb
from cubepy import Array, Const, bf16, f16, f32
from cubepy.backends.shader import build_shader
from cubepy.backends.spirv.assembler import Assembler
from cubepy.backends.spirv.reflection import reflect
from cubepy.backends.vulkan.driver import VulkanDriver
from cubepy.backends.vulkan.physical import PhysicalDevice
from cubepy.dsl.types import FragmentType
from cubepy.kernels.heuristics import matmul
from cubepy.kernels.heuristics.occupancy import has_registers
from cubepy.runtime import compiling
from cubepy.runtime.device import Device
from cubepy.runtime.launch import tiles as tile_launches
from cubepy.runtime.launch.kernel import EMIT_TARGETS
from cubepy.runtime.tuning import results
from examples import tiles
from tests import rigs
from tests.kernels.forcing import for_hardware, multiplying_by, patched
from tests.kernels.test_attention_gradients import drawn, require_gradients
from tests.kernels.test_attention_kernels import require_attention, require_cached
from tests.kernels.test_matmul import operand, require_matmul
from tests.kernels.test_other_gpus import H100, RDNA4, WITH_FRAGMENTS, posing, require_product_and_convolution, rising

GPUS = {"h100": H100, "rdna4": RDNA4, "xe2": WITH_FRAGMENTS["xe2"]}


@contextlib.contextmanager
def on_matrix_units(limits=H100):
    """`cpu` with its race checker. Some kernel must multiply bf16 fragments, and each that does meets `spirv-val`."""
    shaders, real = [], compiling.device_program

    def device_program(kernel, *rest):
        program = real(kernel, *rest)
        if any(dtype == "bf16" for dtype, _ in program.shader.products):
            shaders.append(build_shader(kernel.module, replace(EMIT_TARGETS["spirv"], strict_floats=True)))
        return program

    with posing(limits), Device._open("cpu", "posing", cb.device()._queue.driver, 1, debug=True) as device:
        device._queue.runs_numpy = False
        with patched("cubepy.runtime.queue.device_program", device_program):
            yield
        device.sync()
    assert shaders and all(b"SPV_KHR_bfloat16" in shader.code for shader in shaders)


@pytest.mark.parametrize(
    ("name", "tiling"),
    [
        pytest.param(name, tiling, id=f"{name}-{tiling}", marks=[pytest.mark.exhaustive] * ((name, k) != ("h100", 4)))
        for name, limits in GPUS.items()
        for k, tiling in enumerate(matmul.fragment_tilings(limits, bf16, bf16))
        if has_registers(limits, tiling.registers)
    ],
)
def test_each_tiling_that_can_come_first(rng, name, tiling):
    with on_matrix_units(GPUS[name]):
        require_product_and_convolution(rng, tiling, bf16)


@pytest.mark.parametrize(("depth", "columns", "transposed"), [for_hardware(72, 48, False), (37, 21, True)])
def test_a_matmul_keeps_numbers_beyond_the_range_of_f16(rng, depth, columns, transposed):
    with on_matrix_units():
        a, b = operand(rng, (40, depth), bf16) * 2.0**70, operand(rng, (depth, columns), bf16, transposed) * 2.0**-40
        cb.realize(a, b)
        require_matmul(a, b)


def test_sums_that_are_asked_for_in_f32_are_not_rounded(rng):
    a, b = rng.integers(-255, 256, (2, 40, 40))
    with on_matrix_units():
        np.testing.assert_array_equal(cb.matmul(cb.tensor(a, bf16), cb.tensor(b, bf16), dtype=f32).numpy(), a @ b)


def test_a_winner_that_was_stored_without_them_is_not_looked_up(rng):
    asked = []
    for limits in (replace(H100, bf16_fragments=()), H100):
        with posing(limits), patched(results, "find", lambda _, problem: asked.append(problem)):
            require_matmul(operand(rng, (1, 8), bf16), operand(rng, (8, 4), bf16))
    assert asked[0].startswith("matmul ('bf16', ") and asked[-1] != asked[0]


@pytest.mark.parametrize("name", ["h100", for_hardware("rdna4"), for_hardware("xe2")])
def test_attention(rng, name):
    with on_matrix_units(GPUS[name]):
        plan = require_attention(*rising(rng, 70, 75, 32, 32), bf16, is_causal=True)
    assert plan.kernels[0].startswith("fragment_attention")


@pytest.mark.exhaustive
def test_attention_reads_a_cache(rng):
    with on_matrix_units():
        assert "fragment_attention" in require_cached(rng, 37, bf16)


@pytest.mark.parametrize("dropout_p", [0.0, for_hardware(0.3)])
def test_attentions_gradients(torch, rng, dropout_p):
    with on_matrix_units():
        require_gradients(torch, drawn(rng, 37, 45, 16, 16), bf16, dropout_p=dropout_p, is_causal=True)


@cb.kernel
def chained(x: Array[bf16], y: Array[f16], out: Array[f32]):
    """One product's sums are the next one's left operand, and then its right one. The last is of f16."""
    square = cb.matmul(x[:32, :32], x[:32, :32].T, dtype=f32).astype(bf16)
    signs = cb.where(square > 0, 2, 0).astype(bf16)
    total = cb.matmul(signs, x[:32, :32], dtype=f32) + cb.matmul(x[:32, :32].T, signs, dtype=f32)
    out[:32, :32] = total + cb.matmul(y[:32, :32], y[:32, :32], dtype=f32)


def twos(rng, *shape):
    """Zero and two have the same bits in bf16 and in f16."""
    return 2.0 * rng.integers(-1, 2, shape)


def require_tiles(rng):
    x, y, out = twos(rng, 21, 21), twos(rng, 21, 21), cb.zeros((21, 21))
    tiles.matmul.tiles(1, 2)(cb.tensor(x, bf16), cb.tensor(y, bf16), out, 32, 16, 16)
    np.testing.assert_array_equal(out.numpy(), x @ y)
    chained.tiles(1)(cb.tensor(x, bf16), cb.tensor(y, f16), out)
    signs = np.where(x @ x.T > 0, 2, 0)
    np.testing.assert_array_equal(out.numpy(), signs @ x + x.T @ signs + y @ y)


@cb.kernel
def by_hand(x: Array[bf16], copied: Array[bf16], out: Array[f32], n: Const[int], lanes: Const[int]):
    """`x @ x.T + x @ 2`, from the array and from shared memory that is filled `lanes` at a time."""
    a_type, b_type = cb.fragment_type("a", bf16, n, n), cb.fragment_type("b", bf16, n, n)
    tile, lefts = cb.shared(bf16, (n + 1, n + 8)), cb.local(a_type, 2)
    for k in range(cb.UNIT_POS, n * n // lanes, cb.CUBE_DIM):
        row, column = divmod(k * lanes, n)
        tile.vectors(lanes)[((row + 1) * (n + 8) + column) // lanes] = x.vectors(lanes)[k]
    cb.sync_cube()
    lefts[1] = cb.load_fragment(a_type, x, 0, n)
    right = cb.load_fragment(b_type, tile, n + 8, n + 8, transposed=True)
    sums = cb.mma(lefts[0], right, cb.fragment_type("sum", f32, n, n)(0))
    cb.store_fragment(cb.mma(lefts[1], b_type(2), cb.mma(lefts[1], right, sums)), out, 0, n)
    cb.store_fragment(right, copied, 0, n)


def require_by_hand(x, lanes):
    copied, out = cb.zeros(x.shape, bf16), cb.zeros(x.shape)
    by_hand[1, cb.device().limits.plane_size or 32](cb.tensor(x, bf16), copied, out, len(x), lanes)
    np.testing.assert_array_equal(out.numpy(), x @ x.T + x @ np.full(x.shape, 2))
    np.testing.assert_array_equal(copied.numpy(), x.T)


def test_tiles(rng):
    with on_matrix_units():
        require_tiles(rng)


@rigs.needs("fragments", "bf16_fragments")
def test_fragments_by_hand_on_each_device(device, rng):
    size = next((m for m, n, k, _ in device.limits.bf16_fragments if m == n == k), 16)
    require_by_hand(rng.integers(-255, 256, (size, size)), 1)


def test_only_spirv_can_say_them_and_it_declares_what_it_needs(cpu):
    x = cb.zeros((16, 16), bf16)
    emit = functools.partial(by_hand[1, 32].emit, x=x, copied=x.copy(), out=cb.zeros((16, 16)), n=16, lanes=1)
    interface = reflect(emit("spirv"), None)
    assert set(interface.features) == {"fragments", "bf16_fragments"}
    assert {("a", "bf16", 16, 16), ("b", "bf16", 16, 16)} < set(interface.fragments)
    with pytest.raises(cb.DeviceError, match="needs matrix fragments of bf16, which msl lacks"):
        emit("msl")
    with pytest.raises(cb.DeviceError, match="for f16, and 16x16x16 into f32, 8x8x8 into f32 for bf16"):
        require_by_hand(np.zeros((24, 24)), 1)


def test_a_bundle_does_without_them(cpu, rng, tmp_path):
    x, weight = rng.integers(-3, 4, (2, 40, 40)).astype(np.float32)
    held = cb.tensor(weight, bf16)
    cb.deploy.export(lambda x: cb.matmul(x.astype(bf16), held, dtype=f32), (x,), path := tmp_path / "m.cube")
    np.testing.assert_array_equal(cb.deploy.load(path, rigs.open_device("vulkan-bare"))(x), x @ weight)


def _as_f16(type_):
    if isinstance(type_, FragmentType):
        return replace(type_, element=_as_f16(type_.element))
    return f16 if type_ is bf16 else type_


@pytest.fixture
def disguised(vulkan):
    """A driver that is told f16 wherever a shader would say bf16. On `twos`, that runs all but the type's encoding."""
    if not vulkan.limits.fragments:
        rigs.lacking("matrix fragments", "use a GPU with matrix units, or Mesa 26's software driver")
    physical = PhysicalDevice(vulkan._queue.driver._physical.handle)
    physical.target = replace(physical.target, features=(*physical.target.features, "bf16_fragments"))
    physical.limits = replace(physical.limits, bf16_fragments=physical.limits.fragments)
    type_, constant, probe = Assembler.type, Assembler.constant, tile_launches._probe

    def probe_in_f16(driver, kinds, k):
        found = probe(driver, list(map(_as_f16, kinds)), k)
        return found and found._replace(type=kinds[k])

    with (
        patched(Assembler, "type", lambda self, kind: type_(self, _as_f16(kind))),
        patched(Assembler, "constant", lambda self, kind, value: constant(self, _as_f16(kind), value)),
        patched(tile_launches, "_probe", probe_in_f16),
        Device._open("vulkan", f"{vulkan.name}, disguised", VulkanDriver(physical)) as device,
    ):
        yield device


@pytest.mark.parametrize("lanes", [1, 2, 8])
def test_the_shader_of_fragments_by_hand(disguised, rng, lanes):
    size = next(m for m, n, k, _ in disguised.limits.fragments if m == n == k)
    require_by_hand(twos(rng, size, size), lanes)


@pytest.mark.slow
def test_the_shader_of_a_matmul(disguised, rng):
    a, b = twos(rng, 19, 24), twos(rng, 24, 13)
    with multiplying_by(list(matmul.fragment_tilings(disguised.limits, bf16, bf16))[-2]):
        np.testing.assert_array_equal((cb.tensor(a, bf16) @ cb.tensor(b, bf16)).numpy(), a @ b)


@pytest.mark.exhaustive
def test_the_shaders_of_tiles(disguised, rng):
    require_tiles(rng)
