"""Text files as editors and spreadsheets save them."""

import codecs
from pathlib import Path

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def read_text(path: Path) -> str:
    """The file's text with `\\n` line ends, from UTF-8, UTF-16, UTF-32 or Windows-1252."""
    raw = path.read_bytes()
    encoding = next((name for mark, name in _MARKS if raw.startswith(mark)), "utf-8-sig")
    try:
        text = raw.decode(encoding)
    except UnicodeDecodeError:
        text = raw.decode("cp1252", errors="replace")
    if "\0" in text:
        raise ValueError(
            f"{path} is not a text file, or is UTF-16 without a mark: save it as UTF-8"
        )
    return text.replace("\r\n", "\n").replace("\r", "\n").rstrip("\x1a")
