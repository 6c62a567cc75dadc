"""Finds installed fonts for the characters that Matplotlib's own lacks, such as Chinese."""

import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import cache, wraps
from typing import ParamSpec

from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.font_manager import FontProperties, findfont, fontManager, get_font
from matplotlib.text import Text

P = ParamSpec("P")
MISSING = "\N{REPLACEMENT CHARACTER}"


class MissingFontWarning(UserWarning):
    """No installed font has some character of a label."""


@cache
def _family_with(character: str, installed: int) -> str | None:
    """`installed` counts the fonts, so that one which is added later is found."""
    fonts = sorted(fontManager.ttflist, key=lambda font: (font.style != "normal", font.name))
    for font in fonts:
        # A "last resort" font has a box for everything.
        if "lastresort" not in font.name.lower().replace(" ", ""):
            with suppress(OSError, RuntimeError):
                if get_font(font.fname).get_char_index(ord(character)):
                    return font.name
    return None


def _fallbacks(text: str, font: FontProperties) -> dict[str, str | None]:
    """For each character that `font` lacks, a family that has it."""
    if text.isascii():
        return {}
    own = get_font(findfont(font))
    lacking = (c for c in text if c.isprintable() and not own.get_char_index(ord(c)))
    return {c: _family_with(c, len(fontManager.ttflist)) for c in lacking}


def drawable(text: str) -> str:
    """`text` with a mark for each character that no font has, and each draw would warn about."""
    families = _fallbacks(text, FontProperties())
    return "".join(c if families.get(c, True) else MISSING for c in text)


def fit_fonts(artist: Artist) -> bool:
    """Give each text the fonts that it needs. False if there was none for some character."""
    complete = True
    for text in artist.findobj(Text):
        families = _fallbacks(text.get_text(), text.get_fontproperties()).values()
        if found := list(filter(None, families)):
            text.set_fontfamily(list(dict.fromkeys([*text.get_fontfamily(), *found])))
        complete &= MISSING not in text.get_text()
    return complete


def warn_of_missing_font() -> None:
    warnings.warn(
        f"no font that Matplotlib knows has every character of the labels, so some show as "
        f"{MISSING}: install one, such as Noto Sans CJK, and delete matplotlib.get_cachedir()",
        MissingFontWarning,
        stacklevel=3,
    )


def with_fonts(plot: Callable[P, Axes]) -> Callable[P, Axes]:
    """For a function that draws users' labels and returns its axes."""

    @wraps(plot)
    def draw(*args: P.args, **kwargs: P.kwargs) -> Axes:
        ax = plot(*args, **kwargs)
        if not fit_fonts(ax.figure):
            warn_of_missing_font()
        return ax

    return draw
