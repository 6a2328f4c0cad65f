"""Says when dynamo leaves a part of a model to PyTorch. A backend is not told, and may not even be called."""

from __future__ import annotations

import inspect
import logging
import warnings
from collections import Counter
from typing import Any

from torch._dynamo import callback_handler, convert_frame, disable
from torch._dynamo.eval_frame import innermost_backend
from torch._dynamo.utils import counters


def _breaks() -> Counter[str]:
    return Counter(counters["graph_break"]) + Counter(counters["unimplemented"])


def _compiling_for() -> Any:
    """What one call of `torch.compile` made of its backend and options. None if a break is an error there."""
    frame = inspect.currentframe()
    while frame and not (frame.f_globals is vars(convert_frame) and frame.f_code.co_name == "_compile"):
        frame = frame.f_back
    found = frame.f_locals if frame else {}
    return None if found.get("one_graph") else innermost_backend(found.get("compiler_fn"))


class GraphBreaks:
    def __init__(self, backend: Any) -> None:
        self._backend, self._seen = backend, _breaks()

    def watch(self) -> None:
        """It may be needed again, since `torch.compiler.reset` removes callbacks."""
        if self not in callback_handler.end_callbacks:
            callback_handler.register_end_callback(self)

    @disable  # type: ignore[untyped-decorator]  # it also runs within a compiled function that calls `backward()`
    def __call__(self, unused: Any) -> None:
        """After dynamo has traced a function, for any backend."""
        before, self._seen = self._seen, _breaks()
        if not (new := self._seen - before):
            return
        wrapper = _compiling_for()
        if getattr(wrapper, "compiler_fn", wrapper) is not self._backend or hasattr(wrapper, "_has_warned"):
            return
        wrapper._has_warned = True
        message = (
            "torch.compile cannot trace all of this model, so PyTorch runs a part of it on the CPU, and not cubepy. "
            f"Pass fullgraph=True to see where. The first cause: {next(iter(new)).strip().splitlines()[0]}"
        )
        try:
            warnings.warn(message, stacklevel=1)
        except UserWarning:  # which would leave dynamo's callbacks broken
            logging.getLogger("cubepy").warning(message)
