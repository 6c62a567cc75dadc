"""One self-contained HTML page of figures and tables."""

import base64
import io
import os
from collections.abc import Callable, Mapping, Sequence
from html import escape
from pathlib import Path
from string import Template
from typing import Any

import matplotlib.style
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine

from pertools.plots.text import cell
from pertools.support.files import atomic_write

WIDTH = 9.0  # inches
DPI = 150
MAX_TABLE_ROWS = 500
Draw = Callable[[Axes], object]

_RC = {"font.size": 9.5, "axes.titlesize": 9.5, "pdf.fonttype": 42, "axes.edgecolor": "#444444"}


def titled(title: str, draw: Draw) -> Draw:
    """A panel under a `plain` title, which takes in its note."""

    def panel(ax: Axes) -> None:
        draw(ax)
        if title:
            remark = ax.get_title("right")
            ax.set_title("", loc="right")
            ax.set_title(title + (remark and f"\n({remark})"), loc="left", size="small")

    return panel


class Page:
    """Collects a report. All text is escaped. With `figures`, each is saved as PNG and PDF too."""

    def __init__(self, title: str, subtitle: str = "", figures: Path | None = None) -> None:
        self._heading = {"title": escape(title), "subtitle": escape(subtitle)}
        self._folder = figures
        self._parts: list[str] = []
        self._links: list[str] = []
        self._folds = False
        self._in_details = False

    def section(self, title: str) -> None:
        anchor = f"part-{len(self._links)}"
        heading = f'<h2 id="{anchor}">{escape(title)}</h2>'
        if self._folds:
            heading = f"{'</details>' * self._in_details}<details><summary>{heading}</summary>"
            self._in_details = True
        self._parts.append(heading)
        self._links.append(f'<a href="#{anchor}">{escape(title)}</a>')

    def fold(self) -> None:
        """Fold later sections away. Their headings then serve as the page's contents."""
        self._folds = True

    def verdicts(self, cells: pd.DataFrame, notes: Mapping[Any, str]) -> None:
        """A table of texts, coloured where they begin "better" or "worse". `notes` are by row."""

        def marked(text: str) -> str:
            verdict = text.partition(" ")[0]
            mark = f' class="{verdict}"' * (verdict in ("better", "worse"))
            return f"<td{mark}>{escape(text)}</td>"

        def row(label: Any, texts: pd.Series) -> str:
            note = f"<small>{escape(notes[label])}</small>" if label in notes else ""
            heading = f'<th scope="row">{escape(str(label))}{note}</th>'
            return f"<tr>{heading}{''.join(map(marked, texts))}</tr>"

        head = "".join(f'<th scope="col">{escape(str(label))}</th>' for label in cells.columns)
        body = "".join(row(label, texts) for label, texts in cells.iterrows())
        self._parts.append(
            f'<div class="table verdicts" tabindex="0"><table><thead><tr><th scope="col">task</th>'
            f"{head}</tr></thead><tbody>{body}</tbody></table></div>"
        )

    def text(self, text: str, *, warning: bool = False) -> None:
        self._parts.append(f"""<p{' class="warning"' * warning}>{escape(text)}</p>""")

    def code(self, title: str, text: str) -> None:
        self._parts.append(
            f'<details class="code"><summary>{escape(title)}</summary><pre>{escape(text)}</pre>'
            "</details>"
        )

    def table(self, table: pd.DataFrame, title: str = "", reading: str = "") -> None:
        if title:
            self._parts.append(f"<h3>{escape(title)}</h3>")
        if reading:
            self.text(reading)
        kinds = [' class="number"' * pd.api.types.is_numeric_dtype(kind) for kind in table.dtypes]

        def row(values: Any, tag: str) -> str:
            cells = zip(values, kinds, strict=True)
            return "".join(f"<{tag}{kind}>{escape(cell(value))}</{tag}>" for value, kind in cells)

        shown = table.head(MAX_TABLE_ROWS).itertuples(index=False)
        body = "".join(f"<tr>{row(values, 'td')}</tr>" for values in shown)
        self._parts.append(
            f'<div class="table" tabindex="0"><table><thead><tr>{row(table.columns, "th")}</tr>'
            f"</thead><tbody>{body}</tbody></table></div>"
        )
        if len(table) > MAX_TABLE_ROWS:
            self.text(f"These are the first {MAX_TABLE_ROWS} of {len(table):,} rows.")

    def figure(
        self,
        name: str,
        title: str,
        reading: str,
        panels: Sequence[Draw],
        *,
        columns: int = 3,
        height: float = 3.0,
        shared_legend: bool = True,
        shared_y: bool = False,
    ) -> None:
        """Draw each panel on its own axes, `height` inches a row. `reading` says how to read it."""
        # Of the user's style only the fonts count, since labels may be in any script.
        fonts = {key: matplotlib.rcParams[key] for key in ("font.family", "font.sans-serif")}
        with matplotlib.style.context(["default", _RC | fonts]):
            figure = _draw(panels, min(columns, len(panels)), height, shared_legend, shared_y)
            image = io.BytesIO()
            figure.savefig(image, format="png", dpi=DPI)
            if self._folder is not None:
                self._folder.mkdir(exist_ok=True)
                (self._folder / f"{name}.png").write_bytes(image.getvalue())
                pdf = self._folder / f"{name}.pdf"
                figure.savefig(pdf, dpi=200, metadata={"CreationDate": None})
        source = "data:image/png;base64," + base64.b64encode(image.getvalue()).decode()
        self._parts.append(
            f'<figure id="{name}"><figcaption><h3>{escape(title)}</h3><p>{escape(reading)}</p>'
            f'</figcaption><div tabindex="0"><img alt="{escape(title)}" src="{source}"></div>'
            "</figure>"
        )

    def write(self, path: str | os.PathLike[str]) -> Path:
        template = Template(Path(__file__).with_name("page.html").read_text(encoding="utf-8"))
        parts = "\n".join(self._parts) + "</details>" * self._in_details
        links = "" if self._folds else "".join(self._links)
        html = template.substitute(self._heading, links=links, parts=parts)
        with atomic_write(path) as file:
            file.write(html.encode(errors="replace"))
        return Path(path).expanduser()


def _draw(
    panels: Sequence[Draw], columns: int, height: float, shared_legend: bool, shared_y: bool
) -> Figure:
    rows = -(-len(panels) // columns)
    layout = ConstrainedLayoutEngine(w_pad=0.08, h_pad=0.07)
    figure = Figure(figsize=(WIDTH, height * rows), dpi=DPI, layout=layout)
    FigureCanvasAgg(figure)
    entries: dict[str, Any] = {}
    axes = [figure.add_subplot(rows, columns, index + 1) for index in range(len(panels))]
    for ax, draw in zip(axes, panels, strict=True):
        draw(ax)
        if len(panels) > 1 and (box := ax.get_legend()):
            if shared_legend:
                labels = (text.get_text() for text in box.get_texts())
                entries |= dict(zip(labels, box.legend_handles, strict=True))
            box.remove()
    if shared_y and (filled := [ax for ax in axes if ax.has_data()]):
        limits = [limit for ax in filled for limit in ax.get_ylim()]
        for ax in filled:
            ax.set_ylim(min(limits), max(limits))
    if entries:
        per_row = max(1, 120 // (8 + max(len(line) for e in entries for line in e.split("\n"))))
        box = figure.legend(
            list(entries.values()), list(entries), loc="outside lower center",
            ncols=per_row, frameon=False, fontsize="small", handlelength=2.6,
        )  # fmt: skip
        figure.set_figheight(figure.get_figheight() + box.get_window_extent().height / DPI)
    # Lay out once, not again for each format.
    layout.execute(figure)
    figure.set_layout_engine(None)
    return figure
