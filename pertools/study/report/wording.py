"""Values and lists of names as they stand in a sentence."""

from collections.abc import Iterable
from typing import Any

from pertools.plots.text import level

MAX_LISTED = 6


def setting_text(value: Any) -> str:
    return str(value) if isinstance(value, list | dict) else level(value)


def joined(words: Iterable[object], most: int = MAX_LISTED) -> str:
    """Such as "a, b and 3 more"."""
    texts = [str(word) for word in words]
    if len(texts) > most:
        texts[most - 1 :] = [f"{len(texts) - most + 1:,} more"]
    return " and ".join(filter(None, [", ".join(texts[:-1]), *texts[-1:]]))


def brief_difference(difference: float) -> str:
    """With its sign, and two decimals unless that would show 0 or too many digits."""
    size = abs(difference)
    if not size:
        return "0"
    return format(difference, "+.1g" if size < 0.005 else "+.2f" if size < 100 else "+,.0f")
