"""Numbers and users' labels as text that fits a figure or a table."""

import math
import numbers
import textwrap
from typing import Any

import numpy as np
import pandas as pd

_SYMBOLS = {"alpha": "α", "beta": "β", "eps": "ε", "name": "arm"}


def number(value: float) -> str:
    """Three significant digits, or every digit of a whole part of up to nine."""
    if not math.isfinite(value):
        return "–" if math.isnan(value) else str(value)
    if 100 <= abs(value) < 1e9:
        return f"{value:,.0f}"
    return f"{value + 0.0:.3g}".replace("e-0", "e-").replace("e+0", "e").replace("e+", "e")


def tick(value: float, _position: object = None) -> str:
    """A short tick label: 0.01, 500, 20k, 3M, 1e-6."""
    for size, suffix in ((1e9, ""), (1e6, "M"), (1e3, "k")):
        if abs(value) >= size:
            text = f"{value / size:.6g}{suffix}" if suffix else f"{value:.6g}"
            break
    else:
        text = f"{value + 0.0:.6g}"
    return text.replace("e-0", "e-").replace("e+0", "e").replace("e+", "e").replace("-", "−")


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


def plain(text: object, width: int = 60, lines: int = 2) -> str:
    """Wrapped text that Matplotlib shows as it is. What is too long loses its middle.

    The labels of a grid differ at their ends, so the end is kept.
    """
    words = " ".join("".join(c if c.isprintable() else " " for c in str(text)).split())
    wrapped = textwrap.wrap(words, width, break_on_hyphens=False)
    if len(wrapped) > lines:
        if lines == 1:
            wrapped = [words[: width // 2] + "…" + words[-(width // 2) :]]
        else:
            wrapped = [*wrapped[: lines - 1], "…" + words[-width:]]
    return "\n".join(wrapped).replace("$", r"\$")
