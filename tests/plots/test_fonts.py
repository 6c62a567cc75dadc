import warnings

import matplotlib
import pandas as pd
import pytest
from fontTools.fontBuilder import FontBuilder
from fontTools.pens.ttGlyphPen import TTGlyphPen
from matplotlib.font_manager import fontManager

from pertools import plots

NAMES = ["优先", "均匀"]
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


def test_a_report_draws_labels_in_the_users_fonts(tmp_path):
    with pytest.warns(UserWarning, match="missing from font"):
        plots.run_report({"lorenz": LORENZ}, tmp_path / "report.html")
    install_font(tmp_path / "blank.ttf", "".join(NAMES))
    fonts = {"font.family": ["DejaVu Sans", "Blank Chinese"]}
    with matplotlib.rc_context(fonts), warnings.catch_warnings(action="error"):
        plots.run_report({"lorenz": LORENZ}, tmp_path / "report.html")
