"""Every player behind one interface. Names that the suite has for devices mean the player on that driver.

`find(name).run(path, calls)` loads a bundle once. A call is a dict of inputs, `Call(entry, inputs)`, `RESET` or
`Seed(n)`. For each it gives a dict of outputs, None or a `Failure`.
"""

import base64
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np

import cubepy as cb
from cubepy.deploy import bundle as bundles
from cubepy.dsl.types import convert, from_storage, storage_dtype, to_storage
from tests.deploy import browser, native

# In the order of `cubepy_status`.
CODES = (
    None, "bad-argument", "bad-bundle", "newer-bundle", "unsupported", "out-of-memory", "device-failed", "kernel-fault"
)  # fmt: skip
ON_THIS_MACHINE = ("vulkan", "wgpu", "vulkan-swiftshader", "chromium")  # "arm64" runs under qemu


class Failure(NamedTuple):
    code: str | None
    message: str


class Call(NamedTuple):
    entry: str
    inputs: dict


class Seed(NamedTuple):
    value: int


RESET = "reset"


def _failure(answers):
    return next((Failure(CODES[status], text) for status, text in answers if status), None)


def _spelled_out(calls):
    return [Call("", each) if isinstance(each, dict) else each for each in calls]


def _dtypes(path):
    """For each entry, those of its inputs and those of its outputs, by name."""
    with bundles.opened(path) as contents:
        firsts = {entry.name: entry.variants[0] for entry in contents.entries}
    return {k: [{x.name: x.dtype for x in ports} for ports in (v.inputs, v.outputs)] for k, v in firsts.items()}


class Native:
    def __init__(self, target, **variables):
        start, environment = native.launcher(target)
        self._launcher = start, environment | variables

    def play(self, *commands):
        return native.play(*self._launcher, *commands)

    def refusals(self, paths):
        """For each file, the failure to load it, or None."""
        return [_failure([answer]) for answer in self.play(*(("load", path) for path in paths))]

    def run(self, path, calls):
        calls, dtypes = _spelled_out(calls), _dtypes(path)
        with tempfile.TemporaryDirectory() as folder:
            scripts = [list(self._commands(f"{folder}/{k}", call, dtypes)) for k, call in enumerate(calls)]
            loaded, *answers = self.play(("open", path), *(command for script in scripts for command in script))
            remaining, results = iter(answers), []
            for call, script in zip(calls, scripts, strict=True):
                own = [next(remaining) for _ in script]
                failure = _failure([loaded, *own])
                has_outputs = isinstance(call, Call) and not failure
                results.append(self._outputs(script, own, dtypes[call.entry][1]) if has_outputs else failure)
            return results

    @staticmethod
    def _commands(stem, call, dtypes):
        if not isinstance(call, Call):
            yield ("reset",) if call == RESET else ("seed", call.value)
            return
        yield "entry", call.entry
        for number, (name, dtype) in enumerate(dtypes[call.entry][0].items()):
            array = np.asarray(call.inputs[name])
            Path(f"{stem}.in.{number}").write_bytes(to_storage(convert(array, dtype), dtype).tobytes())
            yield "shape", name, ",".join(map(str, array.shape))
            yield "set", name, f"{stem}.in.{number}"
        yield ("run",)
        for number, name in enumerate(dtypes[call.entry][1]):
            yield "get", name, f"{stem}.out.{number}"
            yield "axes", name

    @staticmethod
    def _outputs(script, answers, dtypes):
        outputs = {}
        for k, (verb, *operands) in enumerate(script):
            if verb == "get":
                (name, path), shape = operands, tuple(map(int, answers[k + 1][1].split()))
                outputs[name] = from_storage(
                    np.fromfile(path, storage_dtype(dtypes[name])).reshape(shape), dtypes[name]
                )
        return outputs


class Web:
    FAILURE = "(error) => [error.code, error.message]"
    RUN = """
        const model = await load(given.address).catch((error) => error);
        const arrays = { u1: Uint8Array, i1: Int8Array, i4: Int32Array, u4: Uint32Array, f4: Float32Array };
        const decoded = ([name, kind, text, shape]) => {
          const [letters, bytes] = [atob(text), new Uint8Array(atob(text).length)];
          for (let k = 0; k < bytes.length; k++) bytes[k] = letters.charCodeAt(k);
          return [name, { data: new arrays[kind](bytes.buffer), shape }];
        };
        const encoded = ([name, { data, shape }]) =>
          new Promise((resolve) => {
            const onload = ({ target }) => resolve([name, target.result.split(",")[1] ?? "", shape]);
            Object.assign(new FileReader(), { onload }).readAsDataURL(new Blob([data]));
          });
        const call = async ({ entry, inputs, seed }) => {
          if (model instanceof Error) throw model;
          if (!inputs) return seed ? model.seed(BigInt(seed)) : model.reset();
          const outputs = await model.entries[entry].run(Object.fromEntries(inputs.map(decoded)));
          return { outputs: await Promise.all(Object.entries(outputs).map(encoded)) };
        };
    """

    def __init__(self):
        self.browser = browser.shared()

    def refusals(self, paths):
        body = f"return Promise.all(given.map((each) => load(each).then(() => null, {self.FAILURE})));"
        return [found and Failure(*found) for found in self.browser.script(body, list(map(self.browser.serve, paths)))]

    def run(self, path, calls):
        """The calls overlap."""
        calls, dtypes = _spelled_out(calls), _dtypes(path)
        given = {"address": self.browser.serve(path), "calls": [self._encoded(call, dtypes) for call in calls]}
        body = f"{self.RUN} return Promise.all(given.calls.map((each) => call(each).catch({self.FAILURE})));"
        return [
            Failure(*found) if isinstance(found, list) else found and self._decoded(found, dtypes[call.entry][1])
            for call, found in zip(calls, self.browser.script(body, given), strict=True)
        ]

    @staticmethod
    def _kind(dtype):
        """Of the typed array that holds it."""
        return "f4" if dtype.is_float else np.dtype(dtype).str[1:] if dtype.is_integer else "u1"

    def _encoded(self, call, dtypes):
        if not isinstance(call, Call):
            return {} if call == RESET else {"seed": str(call.value)}
        arrays = {k: np.asarray(call.inputs[k]).astype(self._kind(dtype)) for k, dtype in dtypes[call.entry][0].items()}
        inputs = [
            [k, x.dtype.str[1:], base64.b64encode(x.tobytes()).decode(), list(x.shape)] for k, x in arrays.items()
        ]
        return {"entry": call.entry, "inputs": inputs}

    def _decoded(self, found, dtypes):
        return {
            name: np.frombuffer(base64.b64decode(text), self._kind(dtypes[name])).reshape(shape)
            for name, text, shape in found["outputs"]
        }


class Python:
    def refusals(self, paths):
        return list(map(self._refusal, paths))

    @staticmethod
    def _refusal(path):
        try:
            cb.deploy.load(path, "cpu")
        except cb.deploy.BundleError as error:
            return Failure("newer-bundle" if "Upgrade" in str(error) else "bad-bundle", str(error))
        return None

    def run(self, path, calls, device="cpu"):
        bundle = cb.deploy.load(path, device)
        return [self._result(bundle, call) for call in _spelled_out(calls)]

    @staticmethod
    def _result(bundle, call):
        if not isinstance(call, Call):
            return bundle.reset() if call == RESET else bundle.seed(call.value)
        entry = bundle[call.entry]
        try:
            found = entry(**call.inputs)
        except cb.CubeError as error:
            return Failure(type(error).__name__, str(error))
        arrays = found.values() if isinstance(found, dict) else found if isinstance(found, tuple) else [found]
        return dict(zip((spec.name for spec in entry.outputs), arrays, strict=False))  # a call may return nothing


def find(name):
    return Python() if name == "cpu" else Web() if name == "chromium" else Native(name)


def require_all_sizes(model, calls, expected, dynamic_shapes, folder, atol):
    """One bundle gives these outputs in all three players, and is little larger than one for the third call's sizes."""
    fixed = cb.deploy.export(model, calls[2], folder / "fixed.cube")
    variable = cb.deploy.export(model, calls[2], path := folder / "variable.cube", dynamic_shapes=dynamic_shapes)
    print(f"{fixed.file_size:,} bytes, and {variable.file_size:,} with {variable.kernels} kernels")
    assert variable.file_size <= fixed.file_size + 2_000_000
    for results in (
        Python().run(path, calls, "vulkan"),
        *(find(name).run(path, calls) for name in ("vulkan", "chromium")),
    ):
        errors = [
            np.abs(found["output"] - np.asarray(wanted)).max() for found, wanted in zip(results, expected, strict=True)
        ]
        print("largest errors:", errors)
        assert max(errors) <= atol
