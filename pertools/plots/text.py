"""Numbers and users' labels as text that fits a figure or a table."""

import math
import numbers
import re
import textwrap
import unicodedata
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

_SYMBOLS = {"alpha": "α", "beta": "β", "eps": "ε", "name": "arm"}
_EXPONENT = r"\.?0*e\+?(-?)0?"  # with its padding: 1.500e+07 is 1.5e7


def number(value: float) -> str:
    """Three significant digits, or every digit of a whole part of up to nine."""
    if not math.isfinite(value):
        return "–" if math.isnan(value) else str(value)
    if 100 <= abs(value) < 1e9:
        return f"{value:,.0f}"
    return re.sub(_EXPONENT, r"e\1", f"{value + 0.0:.3g}")


def tick(value: float, _position: object = None) -> str:
    """A short tick label: 0.01, 500, 20k, 3M, 1e-6."""
    text = f"{value:.4e}" if 0 < abs(value) < 0.00099 else f"{value + 0.0:.6g}"
    if 1e3 <= abs(value) < 1e9:
        text = f"{value / 1e3:.6g}k" if abs(value) < 1e6 else f"{value / 1e6:.6g}M"
    return re.sub(_EXPONENT, r"e\1", text).replace("-", "−")


def cell(value: Any) -> str:
    if isinstance(value, bool | np.bool_):
        return "yes" if value else "no"
    if isinstance(value, numbers.Integral):
        return f"{value:,}"
    if isinstance(value, numbers.Real):
        return number(float(value))
    return "–" if value is None or value is pd.NA else str(value)


def level(value: Any) -> str:
    """A setting's value, unrounded."""
    if pd.isna(value):
        return "none"
    return f"{value:g}" if isinstance(value, float) else str(value)


def setting(name: str) -> str:
    return _SYMBOLS.get(name, name.replace("_", " "))


def _cut(text: str, width: int) -> str:
    return text if len(text) <= width else f"{text[: width // 2]}…{text[1 - (width + 1) // 2 :]}"


def plain(text: object, width: int = 60, lines: int = 2) -> str:
    """Wrapped text that Matplotlib shows as it is. A long one gives up part of its middle."""
    words = " ".join("".join(c if c.isprintable() else " " for c in str(text)).split())
    # Chinese characters and the like are twice as wide.
    wide = sum(unicodedata.east_asian_width(c) in "WF" for c in words)
    width = max(4, width * len(words) // (len(words) + wide)) if wide else width
    wrapped = textwrap.wrap(words, width, break_on_hyphens=False)
    if len(wrapped) > lines:
        wrapped = [*wrapped[: lines - 1], _cut(" ".join(wrapped[lines - 1 :]), width)]
    return "\n".join(wrapped).replace("$", r"\$")


def _without_shared_settings(labels: list[object]) -> list[str]:
    """Leave out each `key=value` that several labels have, and none with another value."""
    words = [str(label).split() for label in labels]
    uses = Counter(word for label in words for word in label[1:] if "=" in word)
    values = Counter(word.partition("=")[0] for word in uses)
    shared = {word for word in uses if uses[word] > 1 and values[word.partition("=")[0]] == 1}
    lean = [" ".join(word for word in label if word not in shared) for label in words]
    return lean if len(set(lean)) == len(lean) else list(map(str, labels))


def distinct(labels: Sequence[object], width: int, lines: int) -> list[str]:
    """`plain` labels, numbered where shortening made different ones alike."""
    short = {label: plain(label, width, lines) for label in labels}
    if any("…" in text for text in short.values()):
        lean = _without_shared_settings(list(short))
        short = {label: plain(text, width, lines) for label, text in zip(short, lean, strict=True)}
    uses = Counter(short.values())
    numbered = {
        label: text if uses[text] == 1 else f"{text} #{index}"
        for index, (label, text) in enumerate(short.items(), 1)
    }
    return [numbered[label] for label in labels]
