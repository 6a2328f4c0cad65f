"""Text from a file, made safe to print."""

from __future__ import annotations

import unicodedata


def shown(text: str) -> str:
    """On one line, and with nothing that a terminal would obey."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def shown_lines(text: str) -> str:
    """The same, but keeping its lines and tabs."""
    return "".join(each if each in "\n\t" else shown(each) for each in text)


def shown_prose(text: str) -> str:
    """Escapes only control characters, since many scripts and emoji need joiners and unusual spaces."""
    return "".join(shown_lines(each) if unicodedata.category(each) == "Cc" else each for each in text)
