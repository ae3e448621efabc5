"""Joins words for messages."""

from collections.abc import Iterable


def listed(words: Iterable[str]) -> str:
    """Such as "a, b and c", with each word once."""
    *others, last = dict.fromkeys(words)
    return f"{', '.join(others)} and {last}" if others else last
