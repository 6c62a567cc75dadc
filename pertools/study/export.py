"""Tables as CSV and LaTeX, with users' text kept as text."""

import math
import os
from pathlib import Path
from typing import Any

import pandas as pd

from pertools.plots.text import cell

__all__ = ["to_csv", "to_latex"]

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
_GREEK = {
    "α": "alpha", "β": "beta", "γ": "gamma", "δ": "delta", "ε": "varepsilon", "η": "eta",
    "κ": "kappa", "λ": "lambda", "μ": "mu", "ρ": "rho", "σ": "sigma", "τ": "tau", "×": "times",
}  # fmt: skip
_LATEX = str.maketrans(
    {
        **{sign: "\\" + sign for sign in "&%$#_{}"},
        **{letter: f"$\\{name}$" for letter, name in _GREEK.items()},
        **{sign: f"${sign}$" for sign in "<>|"},
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        # Straight after a rule or a row's end, LaTeX reads these as options.
        "[": "{[}",
        "*": "{*}",
        "\n": " ",
        "\r": " ",
        "–": "--",
        "−": "$-$",
    }
)


def to_csv(table: pd.DataFrame, path: str | os.PathLike[str]) -> Path:
    """Write a table as UTF-8 with every digit, and return the path.

    Text that a spreadsheet would run as a formula gets a leading `'`.

    Args:
        table: Any DataFrame. Its row labels are written too, unless they are unnamed row numbers.
        path: The file to write.
    """
    safe = _flat(table).rename(columns=_inert)
    for index, kind in enumerate(safe.dtypes):
        if not pd.api.types.is_numeric_dtype(kind):
            safe.isetitem(index, safe.iloc[:, index].astype(object).map(_inert))
    safe.to_csv(path, index=False, encoding="utf-8", lineterminator="\n")
    return Path(path)


def _flat(table: pd.DataFrame) -> pd.DataFrame:
    """One row of headings, and as first columns the row labels that are more than row numbers."""
    flat = table.reset_index(drop=True)
    if isinstance(flat.columns, pd.MultiIndex):
        flat.columns = [" ".join(map(str, parts)).strip() for parts in flat.columns]
    for depth, name in reversed(list(enumerate(table.index.names))):
        labels = table.index.get_level_values(depth)
        row_numbers = name is None and (labels.empty or labels.inferred_type == "integer")
        repeated = name in flat and pd.Index(flat[name]).equals(labels)
        if not (row_numbers or repeated):
            flat.insert(0, "" if name is None else name, labels, allow_duplicates=True)
    return flat


def _inert(value: Any) -> Any:
    if not isinstance(value, str) or not value.lstrip(" ").startswith(_FORMULA_STARTS):
        return value
    try:
        return value if math.isfinite(float(value)) else "'" + value
    except ValueError:
        return "'" + value


def escaped(text: str) -> str:
    """`text` as LaTeX that prints it."""
    return text.translate(_LATEX)


def to_latex(table: pd.DataFrame, path: str | os.PathLike[str]) -> Path:
    """Write a table as a LaTeX `tabular`, rounded and escaped, and return the path.

    The document needs the package `booktabs`.

    Args:
        table: Any DataFrame. Its row labels are written too, unless they are unnamed row numbers.
        path: The file to write.
    """
    table = _flat(table)
    numeric = [pd.api.types.is_numeric_dtype(kind) for kind in table.dtypes]

    def line(values: Any) -> str:
        texts = [escaped(cell(value)) for value in values]
        signed = [
            "$-$" + text[1:] if number and text[:1] == "-" and text[1:2].isdigit() else text
            for text, number in zip(texts, numeric, strict=True)
        ]
        return " & ".join(signed) + r" \\"

    lines = [
        r"\begin{tabular}{" + "".join("r" if number else "l" for number in numeric) + "}",
        r"\toprule",
        line(table.columns),
        r"\midrule",
        *map(line, table.itertuples(index=False)),
        r"\bottomrule",
        r"\end{tabular}",
    ]
    Path(path).write_text("\n".join(lines) + "\n", encoding="utf-8")
    return Path(path)
