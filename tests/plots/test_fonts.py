import warnings

import pandas as pd
import pytest
from fontTools.fontBuilder import FontBuilder
from fontTools.pens.ttGlyphPen import TTGlyphPen
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.font_manager import fontManager

from pertools import plots

NAMES = ["优先", "均匀"]
SUMMARY = pd.DataFrame({"arm": NAMES, "iqm": [1, 2], "low": [0, 1], "high": [2, 3]})
LORENZ = pd.DataFrame({"arm": sorted(NAMES * 2), "items": [0, 1] * 2, "replays": [0, 1] * 2})


@pytest.fixture(autouse=True)
def only_matplotlibs_fonts(monkeypatch):
    own = [font for font in fontManager.ttflist if "mpl-data" in font.fname]
    monkeypatch.setattr(fontManager, "ttflist", own)


def install_font(path, characters):
    names = [".notdef", *(f"uni{ord(c):X}" for c in characters)]
    font = FontBuilder(1000)
    font.setupGlyphOrder(names)
    font.setupCharacterMap(dict(zip(map(ord, characters), names[1:], strict=True)))
    font.setupGlyf({name: TTGlyphPen(None).glyph() for name in names})
    font.setupHorizontalMetrics(dict.fromkeys(names, (1000, 0)))
    font.setupHorizontalHeader(ascent=800, descent=-200)
    font.setupNameTable({"familyName": "Blank Chinese", "styleName": "Regular"})
    font.setupOS2()
    font.setupPost()
    font.save(path)
    fontManager.addfont(path)


def draw(plot, table):
    figure = Figure(dpi=30, layout="constrained")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        ax = plot(table, figure.add_subplot())
        FigureCanvasAgg(figure).draw()
    labels = ax.get_legend().get_texts() if ax.get_legend() else ax.get_yticklabels()
    return [label.get_text() for label in labels], [str(one.message) for one in caught]


@pytest.mark.parametrize(
    ("plot", "table"), [(plots.comparison, SUMMARY), (plots.lorenz_curve, LORENZ)]
)
def test_labels_use_a_font_that_has_them_or_bring_one_warning(plot, table, tmp_path_factory):
    labels, (warning,) = draw(plot, table)
    assert "install one" in warning
    assert len(set(labels)) == 2
    install_font(tmp_path_factory.mktemp("font") / "blank.ttf", "".join(NAMES))
    assert draw(plot, table) == (NAMES, [])


def test_a_report_warns_once(tmp_path):
    lives = pd.DataFrame({"arm": NAMES}).assign(
        expected=1, observed=1, first_replay=0, lifetime=1, stored=True
    )
    with pytest.warns(UserWarning, match="install one") as caught:
        plots.run_report({"lorenz": LORENZ, "items": lives}, tmp_path / "report.html")
    assert len(caught) == 1
