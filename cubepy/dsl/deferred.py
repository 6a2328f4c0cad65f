"""Reads annotations alike on every Python. From 3.14 they are evaluated when first read, and that can fail."""

from __future__ import annotations

import contextlib
import inspect
import sys
from typing import Any

if sys.version_info >= (3, 14):
    from annotationlib import Format

    def annotations_of(owner: Any) -> dict[str, Any]:
        """Their values. If one cannot be evaluated yet, their texts, as under `from __future__ import annotations`."""
        try:
            return inspect.get_annotations(owner)
        except Exception:  # evaluating one may raise anything
            return inspect.get_annotations(owner, format=Format.STRING)

    def signature_of(function: Any, *, follow_wrapped: bool = True) -> inspect.Signature:
        """Also where an annotation names what only a type checker imports."""
        return inspect.signature(function, follow_wrapped=follow_wrapped, annotation_format=Format.FORWARDREF)

else:
    annotations_of, signature_of = inspect.get_annotations, inspect.signature


def annotation_closure(function: Any) -> dict[str, Any]:
    """The present values of the enclosing functions' variables that deferred annotations name."""
    found = {}
    if (annotate := getattr(function, "__annotate__", None)) is not None:
        for name, cell in zip(annotate.__code__.co_freevars, annotate.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # it is still unassigned
                found[name] = cell.cell_contents
    return found
