"""Models whose right answers are plain, and which a test can watch or hold still."""

import threading

import numpy as np

PATIENCE = 30  # seconds, after which a wait counts as a hang
FOR_EVER = 1e6  # a batch timeout that no test outlasts


def rows(first, count=1, width=3):
    """Rows that no other request has."""
    return np.arange(first * width, (first + count) * width, dtype=np.float32).reshape(count, width)


def expected(x):
    return 2 * x + 1


class Watched:
    """Keeps its batches, refuses negative numbers, and while `held` waits for `release`."""

    def __init__(self, held=False):
        self.batches, self.entered, self._released = [], threading.Event(), threading.Event()
        if not held:
            self.release()

    def release(self):
        self._released.set()

    def hold(self, serving):
        """The future of a request that keeps the worker busy."""
        future = serving.submit(rows(0, serving.batch_size))
        assert self.entered.wait(PATIENCE)
        return future

    def __call__(self, x):
        self.batches.append(x.copy())
        self.entered.set()
        assert self._released.wait(PATIENCE)
        if (x < 0).any():
            raise ValueError(f"negative: {x.min():g}")
        return expected(x)

    @property
    def sizes(self):
        return [len(batch) for batch in self.batches]
