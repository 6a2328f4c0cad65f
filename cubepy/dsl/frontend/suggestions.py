"""What to write instead of a name that does not exist, or a function that cannot run in a kernel."""

from __future__ import annotations

import difflib
import math
from collections.abc import Iterable
from types import FunctionType, MethodType
from typing import Any

from cubepy.dsl import mathematics
from cubepy.dsl.frontend.values import Diagnostic, describe

# The words of CUDA, Numba, Warp and Triton.
_OTHER_FRAMEWORKS = {
    "threadIdx": "cb.UNIT_POS_X",
    "blockIdx": "cb.CUBE_POS_X",
    "blockDim": "cb.CUBE_DIM_X",
    "gridDim": "cb.CUBE_COUNT_X",
    "warpSize": "cb.PLANE_DIM",
    "syncthreads": "cb.sync_cube()",
    "barrier": "cb.sync_cube()",
    "atomicAdd": "cb.atomic_add(array, index, value)",
    "grid": "cb.ABSOLUTE_POS",
    "tid": "cb.index()",
    "program_id": "cb.CUBE_POS",
    "dot": "a @ b",
    "vecdot": "a @ b",
    "length": "cb.vector_norm(v)",
    "norm": "cb.vector_norm(v)",
}
_COMMON_WORDS = ("grid", "tid", "dot", "length", "norm")  # bare, those are the user's own
_NUMPY_COUNTERPARTS = {"absolute": "abs", "power": "pow", "rint": "cb.round", "clip": "min(max(x, low), high)"}
_RANDOM = "Use `cb.random_uniform(seed, counter)`."


def _meant(name: str, candidates: Iterable[str]) -> str | None:
    close = difflib.get_close_matches(name, sorted(c for c in candidates if not c.startswith("_")), n=1, cutoff=0.75)
    return f"Did you mean `{close[0]}`?" if close else None


def _translated(name: str) -> str | None:
    word = _OTHER_FRAMEWORKS.get(name.lstrip("_"))
    return word and f"In cubepy that is `{word}`."


def undefined(name: str, candidates: Iterable[str]) -> Diagnostic:
    from_math = f"Import `math`, and write `math.{name}`." if len(name) > 1 and hasattr(math, name) else None
    translated = None if name in _COMMON_WORDS else _translated(name)
    advice = from_math or translated or _meant(name, candidates)
    return Diagnostic(f"`{name}` is not defined", advice or "Define or import it before the launch.")


def no_attribute(owner: str, name: str, candidates: list[str]) -> Diagnostic:
    is_cubepy = "sync_cube" in candidates  # under whatever name it was imported
    advice = (is_cubepy and _translated(name)) or _meant(name, candidates)
    return Diagnostic(f"`{owner}` has no `{name}`", advice or "Check its spelling.")


def uncallable(callee: Any) -> Diagnostic:
    if not callable(callee):
        advice = "Remove the parentheses. To index, use square brackets; to multiply, `*`."
        return Diagnostic(f"{describe(callee)} cannot be called", advice)
    name = getattr(callee, "__name__", type(callee).__name__)
    module = getattr(callee, "__module__", None) or type(getattr(callee, "__self__", callee)).__module__
    package = module.partition(".")[0]
    if package == "numpy":
        return Diagnostic(
            f"NumPy's `{name}` cannot run in a kernel", _RANDOM if "random" in module else _for_numpy(name)
        )
    if package == "cubepy":
        advice = "Call it before the launch, and pass its result. For scratch space, use `cb.local`."
        own = _OTHER_FRAMEWORKS.get(name)
        return Diagnostic(f"`{name}` runs on the host, not in a kernel", f"Write `{own}`." if own else advice)
    if package in ("random", "_random"):
        return Diagnostic("Python's `random` cannot run in a kernel", _RANDOM)
    if isinstance(callee, FunctionType | MethodType):
        return Diagnostic(f"`{name}` is a plain Python function", "Decorate it with @cb.func.")
    if isinstance(callee, type) and package != "builtins":
        return Diagnostic(f"`{name}` cannot be created in a kernel", "Make it a frozen dataclass or a named tuple.")
    advice = "Write it as a @cb.func helper, or call it before the launch and pass its result."
    return Diagnostic(f"`{name}` is not available in a kernel", advice)


def _for_numpy(name: str) -> str:
    name = name.replace("arc", "a", 1) if name.startswith("arc") else name
    counterpart = f"math.{name}" if hasattr(math, name) else f"cb.{name}" if hasattr(mathematics, name) else None
    counterpart = _NUMPY_COUNTERPARTS.get(name, counterpart)
    return f"Use `{counterpart}`." if counterpart else "Write it as a loop, and get scratch space from `cb.local`."
