"""Help for the arguments that many functions share, written once."""

import inspect
import re
import textwrap
from collections.abc import Mapping
from typing import Any


def add_help(target: Any, shared: Mapping[str, str]) -> None:
    """Complete the `Args:` that end a docstring, in the order of the signature."""
    summary, _, listed = inspect.cleandoc(target.__doc__ or "").partition("\n\nArgs:")
    own = dict(re.findall(r"^    (\S+): (.*(?:\n {8}.*)*)", listed, re.MULTILINE))
    lines = [summary, "", "Args:"]
    for name in inspect.signature(target).parameters:
        if text := own.get(name) or shared.get(name):
            lines += textwrap.wrap(
                " ".join([f"{name}:", *text.split()]),
                96,
                initial_indent=" " * 4,
                subsequent_indent=" " * 8,
            )
    target.__doc__ = "\n".join(lines)
