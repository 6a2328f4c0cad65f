"""Picks the quickest of several ways to do one thing, by trying them.

A library op asks `choose`, which costs a look-up unless the user is within `cb.tuning()`, or `cb.jit` is planning for
a GPU with no measured defaults:

    def launch(tiling, problem):
        tiling.launch(problem)

    key = (dtype, bucket(rows), bucket(columns), bucket(depth))
    if tiling := choose(queue, "matmul", key, flops, tilings_for_limits, launch, problem):
        launch(tiling, problem)

It may ask while a plan is being made or a function captured. Plans remember its answers, so `epoch` tells when
they must be made again.
"""

from cubepy.runtime.tuning.library import awaits_tuning, choose, default_tuning, dtype_key, tuned_plan, tunes_by_default
from cubepy.runtime.tuning.session import ON_NEW_EPOCH, bucket, epoch, load_tuning, save_tuning, tuning

__all__ = [
    "ON_NEW_EPOCH",
    "awaits_tuning",
    "bucket",
    "choose",
    "default_tuning",
    "dtype_key",
    "epoch",
    "load_tuning",
    "save_tuning",
    "tuned_plan",
    "tunes_by_default",
    "tuning",
]
