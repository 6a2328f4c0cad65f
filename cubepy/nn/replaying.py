"""Replay that the user did not ask for, as in `fit` and `Serving`. It is used only where it cannot change an answer."""

from __future__ import annotations

import logging
import math
import warnings
from collections.abc import Callable, Iterable
from typing import Any

from cubepy.errors import TraceError
from cubepy.kernels.layout import Shape
from cubepy.tensors.jit.jitted import Jitted, NotRepeatable

_LONGEST_PAUSE = 4096  # calls
_log = logging.getLogger("cubepy")


class Replayed:
    """Calls `function`, under `cb.jit` for as long as that pays. `option` is where a user can pass `jit=False`."""

    def __init__(self, function: Callable[..., Any], is_wanted: bool, option: str, dynamic_shapes: Any = None) -> None:
        self._function, self._option = function, option
        self._jitted, self._was_replayed = Jitted(function, is_exact=True, dynamic_shapes=dynamic_shapes), False
        self._pause = 0 if is_wanted else math.inf

    @property
    def replays(self) -> bool:
        return not self._pause

    def result_shapes(self, shapes: tuple[Shape, ...]) -> list[Shape] | None:
        """Those that the last call would have given for arguments of these shapes, if its plan tells."""
        return self._jitted._result_shapes(shapes) if self._was_replayed else None

    def holds_for(self, others: Iterable[tuple[Shape, ...]]) -> bool:
        """False if its plan tells that the last call would have branched otherwise for any of these shapes."""
        return not self._was_replayed or self._jitted._holds_for(others)

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        self._was_replayed = False
        if self._pause:
            self._pause -= 1
            return self._function(*args, **keywords)
        wasted = self._jitted._wasted
        try:
            result = self._jitted(*args, **keywords)
        except NotRepeatable as obstacle:
            self._rest(_LONGEST_PAUSE, str(obstacle))
        except TraceError as error:  # which has changed nothing
            self._pause = math.inf
            advice = f"Pass jit=False to {self._option} if that is meant."
            warnings.warn(f"the model runs without replay, which is slower. {advice} {error}", stacklevel=2)
        else:
            if self._jitted._wasted > max(wasted, 1):
                self._rest(min(4**self._jitted._wasted, _LONGEST_PAUSE), self._jitted._why_wasted)
            self._was_replayed = True
            return result
        return self._function(*args, **keywords)

    def _rest(self, calls: int, reason: str) -> None:
        self._pause = calls
        _log.info("the next %d calls run without replay, because %s", calls, reason)
