"""Every player behind one interface. Names that the suite has for devices mean the player on that driver."""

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


def _failure(answers):
    return next((Failure(CODES[status], text) for status, text in answers if status), None)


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
        """Load it once. For each dict of inputs, the dict of outputs or the failure."""
        plans = {tuple(spec.shape for spec in each.inputs): each for each in bundles.read(path).variants}
        chosen = [plans[tuple(np.shape(array) for array in inputs.values())] for inputs in calls]
        with tempfile.TemporaryDirectory() as folder:
            commands = [
                self._commands(f"{folder}/{k}", *each) for k, each in enumerate(zip(chosen, calls, strict=True))
            ]
            loaded, *answers = self.play(("load", path), *(command for each in commands for command in each))
            remaining = iter(answers)
            failures = [_failure([loaded, *(next(remaining) for _ in each)]) for each in commands]
            return [failure or self._outputs(f"{folder}/{k}", chosen[k]) for k, failure in enumerate(failures)]

    @staticmethod
    def _commands(stem, plan, inputs):
        for port in plan.inputs:
            array = to_storage(convert(np.asarray(inputs[port.name]), port.dtype), port.dtype)
            Path(f"{stem}.in.{port.name}").write_bytes(array.tobytes())
        sets = [("set", port.name, f"{stem}.in.{port.name}") for port in plan.inputs]
        gets = [("get", port.name, f"{stem}.out.{port.name}") for port in plan.outputs]
        return [("batch", plan.batch_size), *sets, ("run",), *gets]

    @staticmethod
    def _outputs(stem, plan):
        return {
            name: from_storage(np.fromfile(f"{stem}.out.{name}", storage_dtype(dtype)).reshape(shape), dtype)
            for name, shape, dtype in plan.outputs
        }


class Web:
    FAILURE = "(error) => [error.code, error.message]"
    RUN = """
        const model = await load(given.address).catch((error) => error);
        const arrays = { bool: Uint8Array, i8: Int8Array, u8: Uint8Array, i32: Int32Array, u32: Uint32Array };
        const call = async (inputs) => {
          if (model instanceof Error) throw model;
          const typed = ({ name, dtype }) => [name, (arrays[dtype] ?? Float32Array).from(inputs[name])];
          const outputs = Object.entries(await model.run(Object.fromEntries(model.inputs.map(typed))));
          return Object.fromEntries(outputs.map(([name, { data, shape }]) => [name, [[...data], shape]]));
        };
    """

    def __init__(self):
        self.browser = browser.shared()

    def refusals(self, paths):
        body = f"return Promise.all(given.map((each) => load(each).then(() => null, {self.FAILURE})));"
        return [found and Failure(*found) for found in self.browser.script(body, list(map(self.browser.serve, paths)))]

    def run(self, path, calls):
        """The calls overlap."""
        listed = [{name: np.ravel(array).tolist() for name, array in inputs.items()} for inputs in calls]
        body = f"{self.RUN} return Promise.all(given.calls.map((each) => call(each).catch({self.FAILURE})));"
        return [
            Failure(*found) if isinstance(found, list) else {k: np.reshape(*each) for k, each in found.items()}
            for found in self.browser.script(body, {"address": self.browser.serve(path), "calls": listed})
        ]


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


def find(name):
    return Python() if name == "cpu" else Web() if name == "chromium" else Native(name)
