"""Compact tables for notebooks. They set no colour, so they suit a light theme and a dark one."""

import numbers
from collections.abc import Iterable, Sequence
from html import escape

MAX_ROWS = 30
_MAX_TEXT = 300
_STYLE = "text-align:left;padding:.15em .8em;border-bottom:1px solid #8884"


def _text(value: object) -> str:
    if isinstance(value, numbers.Real):
        number = float(value)
        text = f"{number:,.0f}" if 100 <= abs(number) < 1e15 else f"{number:.3g}"
        return "–" if text == "nan" else text
    text = str(value)
    text = escape(text if len(text) <= _MAX_TEXT else text[:_MAX_TEXT] + "…")
    return text.replace("$", "<span>$</span>")  # MathJax would read $...$ as a formula.


def html_table(title: str, rows: Iterable[Sequence[object]], header: Sequence[str] = ()) -> str:
    """All text is escaped. Past `MAX_ROWS`, the rest are counted."""
    shown = list(rows)
    if len(shown) > MAX_ROWS:
        shown[MAX_ROWS:] = [[f"and {len(shown) - MAX_ROWS:,} more"]]

    def line(cells: Sequence[object], tag: str) -> str:
        inner = "".join(f'<{tag} style="{_STYLE}">{_text(cell)}</{tag}>' for cell in cells)
        return f"<tr>{inner}</tr>" if cells else ""

    return (
        f'<div class="tex2jax_ignore mathjax_ignore"><b>{_text(title)}</b>'
        f'<table style="border-collapse:collapse;color:inherit"><thead>{line(header, "th")}</thead>'
        f"<tbody>{''.join(line(row, 'td') for row in shown)}</tbody></table></div>"
    )
