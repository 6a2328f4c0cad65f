"""Text from a file, made safe to print."""

from __future__ import annotations


def shown(text: str) -> str:
    """On one line, and with nothing that a terminal would obey."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def shown_lines(text: str) -> str:
    """The same, but keeping its lines and tabs."""
    return "".join(each if each in "\n\t" else shown(each) for each in text)
