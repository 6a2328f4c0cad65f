"""The figures of each epoch."""

from __future__ import annotations

import importlib
from typing import Any


class History(dict[str, list[float]]):
    """By name, such as "loss" or "val_accuracy", a number for each epoch."""

    def plot(self) -> Any:
        """A matplotlib figure with a panel for each quantity, in which training and validation are two lines."""
        pyplot = importlib.import_module("matplotlib.pyplot")
        names = list(dict.fromkeys(name.removeprefix("val_") for name in self))
        figure, panels = pyplot.subplots(1, len(names), figsize=(4 * len(names), 3), squeeze=False, layout="tight")
        for name, panel in zip(names, panels[0], strict=True):
            for key, label in ((name, "training"), (f"val_{name}", "validation")):
                if key in self:
                    panel.plot(range(1, len(self[key]) + 1), self[key], marker=".", label=label)
            panel.set(title=name, xlabel="epoch")
            panel.xaxis.get_major_locator().set_params(integer=True)
            panel.legend()
        return figure
