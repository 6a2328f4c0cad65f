"""Bundles with several entries, with state, and with random numbers."""

import numpy as np
import pytest

import cubepy as cb
from cubepy import nn
from cubepy.deploy import bundle as bundles
from cubepy.deploy.format.contents import Kind
from cubepy.errors import ArgumentError, ShapeError
from cubepy.tensors.ops.randomness import generator

X = np.float32([1, 2, 3])


@pytest.fixture
def path(tmp_path):
    return tmp_path / "m.cube"


def exported(path, functions, examples, device=None, **options):
    cb.deploy.export(functions, examples, path, **options)
    return cb.deploy.load(path, device)


def registers(xp):
    """Every way for an old or a new value of state to be wanted twice. It means the same in NumPy."""
    a, b, c, twin = (xp.asarray(X * k) for k in (1, 10, 0, 1))  # `twin` is a weight with the bytes of `a`

    def rotate():
        old_a, old_b, old_c = a.copy(), b.copy(), c.copy()
        a[...], b[...], c[...] = old_b, old_c, old_a

    def exchange(x):
        old = a.copy()
        a[...] = x
        return old, a

    def share(x):
        b[...] = x * 2
        c[...] = b
        return c

    def replace(x):
        result = c + 1
        a[...] = c
        c[...] = x * x
        return result

    def add(x):
        a[...] += x * twin
        b[1] = a.sum()
        return a * 2

    def clear():
        b[...] = 0

    def read():
        return a * 3 + 1, b, c

    return {each.__name__: each for each in (rotate, exchange, share, replace, add, clear, read)}


def test_entries_share_state_which_reset_restores_and_export_leaves_alone(device, path):
    functions = registers(cb)
    examples = {name: (X,) * each.__code__.co_argcount for name, each in functions.items()}
    bundle, rng = exported(path, functions, examples), np.random.default_rng(0)
    assert (bundle.entries, bundle.has_state) == (tuple(functions), True)
    np.testing.assert_equal([x.numpy() for x in functions["read"]()], registers(np)["read"]())
    for _ in range(2):
        plain = registers(np)
        for name in ["read", *rng.choice(list(plain), 40).tolist()]:
            inputs = [rng.integers(-3, 4, 3).astype(np.float32) for _ in examples[name]]
            np.testing.assert_equal(bundle[name](*inputs), plain[name](*inputs), name)
            np.testing.assert_equal(bundle["read"](), plain["read"](), name)
        bundle.reset()


class Memory(nn.Module):
    def __init__(self, rng):
        self.project, self.notes = nn.Linear(32, 32), nn.Parameter(rng.standard_normal((32, 32), np.float32))

    def write(self, x):
        self.notes[...] = self.project(x)

    def recall(self, x):
        return self.project(x) @ self.notes.T


def test_weights_are_stored_once_and_state_is_not_quantized(cpu, path, rng):
    model, x = Memory(rng), rng.standard_normal((32, 32), np.float32)
    functions, examples = {"recall": model.recall, "write": model.write}, {"recall": x[:1], "write": x}
    options = {"batch_sizes": {"recall": [2]}, "output_names": {"recall": "y"}, "input_names": {"write": "rows"}}
    report = cb.deploy.export(functions, examples, path, weights="f16", **options)
    assert (report.widths, list(report.errors)) == ({"project.weight": "f16"}, ["recall.y"])
    assert 32 * 32 * (2 + 4) <= report.weights_size <= 32 * 32 * (2 + 4) + 512
    bundle, weight, bias = cb.deploy.load(path), model.project.weight.numpy(), model.project.bias.numpy()
    assert bundle["write"](rows=x) is None and bundle["recall"].batch_sizes == (1, 2)
    projected = x.astype(np.float64) @ weight.astype(np.float16).T + bias
    np.testing.assert_allclose(bundle["recall"](x[:2]), projected[:2] @ projected.T, atol=1e-4)
    assert repr(bundle) == "<cubepy bundle recall(x: f32[1, 32]) -> (y: f32[1, 32]), write(rows: f32[32, 32]) -> ()>"
    with pytest.raises(ArgumentError, match=r"several entries: recall, write. .* bundle\['recall'\]"):
        bundle(x)
    with pytest.raises(ArgumentError, match=r"no entry 'step'\. Its entries are recall, write"):
        bundle["step"]


def test_zeros_take_no_room_and_a_fault_needs_a_reset(device, path):
    table, count = cb.zeros((1024, 512)), cb.tensor(5)

    def note(row):
        count[...] += 1
        table[row] += 1
        return table[row, -1] + table[0, 0], count

    bundle = exported(path, note, np.int32([1023]))
    assert sorted(len(x.data) for x in bundles.read(path).buffers if x.kind == Kind.STATE) == [0, 4]
    for _ in range(2):
        np.testing.assert_equal([bundle([row]) for row in (1023, 1023, 0)], [([1], 6), ([2], 7), ([2], 8)])
        with pytest.raises(ShapeError):  # which is refused before it runs
            bundle([1, 2])
        with pytest.raises(cb.BoundsError):
            bundle([1024])
        with pytest.raises(cb.deploy.BundleError, match=r"Call reset\(\)"):
            bundle([0])
        bundle.reset()


def test_an_update_and_a_replacement_need_no_second_buffer(cpu, path):
    table = cb.zeros((64, 256))
    functions = {"put": lambda row, x: table.__setitem__(row, x), "fill": lambda x: table.__setitem__(..., x * 2)}
    row = np.ones((1, 256), np.float32)
    report = cb.deploy.export(functions, {"put": (np.int32([5]), row), "fill": row}, path)
    assert report.peak_memory < 1.2 * table.size * 4


def test_state_may_be_empty_or_end_within_a_word(cpu, path):
    flags, empty = cb.tensor([True, False, True]), cb.zeros(0)

    def flip():
        flags[...] = ~flags[::-1] | flags[0]
        flags[0], empty[...] = False, empty + 1
        return flags, empty

    bundle = exported(path, flip, ())
    np.testing.assert_equal([bundle(), bundle()], [([False, True, True], []), ([False, False, True], [])])


def test_a_key_value_cache_gives_what_attention_over_all_tokens_gives(device, path, rng):
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    stack, x = nn.TransformerEncoder(layer, 1).eval(), rng.standard_normal((1, 5, 8), np.float32)
    cache = stack.make_cache(batch_size=1, capacity=6)
    functions = dict.fromkeys(("prompt", "step"), lambda x: stack(x, cache=cache))
    bundle = exported(path, functions, {"prompt": x[:, :3], "step": x[:, :1]})
    for _ in range(2):
        found = [bundle["prompt"](x[:, :3]), bundle["step"](x[:, 3:4]), bundle["step"](x[:, 4:])]
        np.testing.assert_allclose(np.hstack(found), stack(cb.tensor(x), is_causal=True).numpy(), atol=1e-5)
        bundle.reset()


def noise():
    return cb.uniform(5), cb.uniform((2, 3))


def test_an_entry_that_needs_another_first_is_named_with_advice_that_works(cpu, path, rng):
    decoder = nn.TransformerDecoder(nn.TransformerDecoderLayer(8, 2, 8, batch_first=True), 1).eval()
    cache = decoder.make_cache(1, 4, memory_capacity=6)
    entries = {"start": lambda memory: decoder.remember(memory, cache), "step": lambda x: decoder(x, None, cache=cache)}
    memory, x = cb.tensor(rng.normal(size=(1, 3, 8))), cb.tensor(rng.normal(size=(1, 1, 8)))
    with pytest.raises(cb.BoundsError, match=r"(?s)the entry `step` fails.*no memory.*call that one before you export"):
        cb.deploy.export(entries, {"start": memory, "step": x}, path)
    entries["start"](memory * 0)
    cb.deploy.export(entries, {"start": memory, "step": x}, path)
    (bundle := cb.deploy.load(path))["start"](memory.numpy())
    np.testing.assert_allclose(bundle["step"](x.numpy()), decoder(x, memory).numpy(), atol=1e-5)


def test_random_numbers_are_those_of_python(device, path):
    functions = {"noise": noise, "jitter": lambda x: x + cb.uniform(3)}

    def draws(noise, jitter):
        return [np.asarray(x).tolist() for _ in range(2) for x in (*noise(), jitter(X))]

    cb.seed(0)
    bundle = exported(path, functions, {"noise": (), "jitter": X})
    assert draws(bundle["noise"], bundle["jitter"]) == draws(**functions) and not bundle.has_state
    for seed in (7, 2**64 - 3):
        cb.seed(seed)
        bundle.seed(seed)
        for _ in range(2):
            assert draws(bundle["noise"], bundle["jitter"]) == draws(**functions)
            bundle.reset()
    with pytest.raises(ArgumentError, match="a seed is an integer"):
        bundle.seed(-1)


def test_the_count_of_draws_carries_into_its_high_word(cpu, path):
    cb.deploy.export(noise, (), path)
    contents, start = bundles.read(path), np.uint64([9, 2**32 - 1]).tobytes()
    buffers = tuple(x._replace(data=start) if x.kind == Kind.RANDOM else x for x in contents.buffers)
    bundle = cb.deploy.Bundle(contents._replace(buffers=buffers), cpu)
    generator.restart(9, 2**32 - 1)
    for _ in range(2):
        np.testing.assert_equal(bundle(), tuple(x.numpy() for x in noise()))


class Mistakes:
    def __init__(self):
        self.memory, self.scale, self.cache = cb.zeros(3), 1.0, None
        self.part = self.memory[:2]

    def read(self, x):
        return x * self.scale + self.memory

    def write(self, x):
        self.memory[...] = x

    def rebind(self, x):
        self.memory = x * 2
        return x

    def set_a_number(self, x):
        self.scale = 2.0
        return x

    def count(self, x):
        self.scale += 1
        return x

    def read_the_count(self, x):
        return x if self.scale < 100 else -x

    def write_a_view(self, x):
        self.part[...] = x[:2]

    def make_state_late(self, x):
        if self.cache is None:
            self.cache = cb.zeros(3)
        self.cache += 1
        return x * self.cache

    def start_once(self, x):
        if self.cache is None:
            self.memory[...], self.cache = x, "started"
        return x * self.memory

    def cache_state(self, x):
        if self.cache is None:
            self.cache = self.memory * 2
        return x * self.cache

    def cache_a_draw(self, x):
        if self.cache is None:
            self.cache = cb.uniform(3)
        return x * self.cache

    def cache_a_table(self, x):
        if self.cache is None:
            self.cache = cb.arange(3) * 2.0
        return x * self.cache


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("read rebind", "`read` reads Python state that `rebind` changes"),
        ("set_a_number read", "`read` reads Python state that `set_a_number` changes"),
        ("count read_the_count", "`read_the_count` reads Python state that `count` changes"),
        ("read write_a_view", "writes a view"),
        ("make_state_late", "changes its own state"),
        ("cache_state write", "changes its own state"),
        ("start_once", "changes its own state"),
        ("cache_a_draw", "changes its own state"),
    ],
)
def test_state_that_the_bundle_would_lose_is_refused(cpu, path, names, message):
    model, names = Mistakes(), names.split()
    with pytest.raises(cb.deploy.ExportError, match=message):
        cb.deploy.export({name: getattr(model, name) for name in names}, dict.fromkeys(names, X), path)
    assert (model.memory.tolist(), model.scale, model.cache) == ([0, 0, 0], 1.0, None)


def test_entries_may_share_a_cache_of_constants(cpu, path):
    bundle = exported(path, dict.fromkeys("ab", Mistakes().cache_a_table), dict.fromkeys("ab", X))
    assert bundle["a"](X).tolist() == bundle["b"](X).tolist() == [0, 4, 12]


@pytest.mark.parametrize(
    ("functions", "examples", "options", "message"),
    [
        ({}, {}, {}, "at least one"),
        ({"": abs}, {"": X}, {}, "each needs a name"),
        ({1: abs}, {1: X}, {}, "an entry's name must be a string"),
        ({"f": abs}, X, {}, "example_inputs is a dict by the same names"),
        ({"f": abs}, {}, {}, "example_inputs lacks 'f'"),
        ({"f": abs}, {"f": X}, {"batch_sizes": [2]}, "batch_sizes is a dict by the same names"),
        ({"f": abs}, {"f": X}, {"output_names": {"g": "y"}}, "output_names has 'g', and the entries are f"),
    ],
)
def test_arguments_that_do_not_match_the_entries_are_named(cpu, path, functions, examples, options, message):
    with pytest.raises(cb.CubeError, match=message):
        cb.deploy.export(functions, examples, path, **options)
