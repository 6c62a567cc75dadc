"""Sphinx's settings. The pages are plain Markdown, and what only the site needs is added here."""

import re
import shutil
from typing import Any

import pertools
from docs.reference import TOPICS, names_of

project = html_title = "pertools"
release = pertools.__version__
root_doc = "README"
include_patterns = ["README.md", "CHANGELOG.md", "docs/*.md", "docs/api/*.rst"]
exclude_patterns = [".*", "build", "experiments", "results", "tests"]
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]

html_theme = "furo"
html_show_copyright = html_show_sphinx = html_copy_source = False
myst_heading_anchors = 3
default_role = "literal"
smartquotes = False

autodoc_member_order = "bysource"
autodoc_typehints = "none"
autodoc_preserve_defaults = True
autodoc_default_options = {
    "members": True,
    "inherited-members": "object, tuple, BaseException, Scheme, DQN, SAC, TD3, DDPG",
}
napoleon_use_ivar = True
toc_object_entries_show_parents = "hide"


def add_navigation(app: Any, name: str, source: list[str]) -> None:
    """The README's table of pages is the site's menu, and the reference leads to the docstrings."""

    def menu(pages: list[str], option: str) -> str:
        return "\n".join(["", "```{toctree}", ":hidden:", option, "", *pages, "```", ""])

    if name == root_doc:
        for caption, links in re.findall(r"^\| \*\*(.+?)\*\* \|(.*)", source[0], re.M):
            source[0] += menu(re.findall(r"\(([\w/-]+)\.md\)", links), f":caption: {caption}")
    elif name == "docs/reference":
        sections = re.split(r"(?m)^(?=## )", source[0])
        for place, topic in enumerate(TOPICS, 1):
            for public in names_of(topic):
                link = f"| {{py:obj}}`~{topic.module}.{public}` |"
                sections[place] = sections[place].replace(f"\n| `{public}` |", f"\n{link}")
        source[0] = "".join(sections) + menu(["api/*"], ":glob:")


def escape_formulas(app: Any, kind: str, name: str, obj: Any, options: Any, lines: Any) -> None:
    """In a docstring |δ| is an absolute value, and an `s` may follow code, as in Markdown."""
    in_example = False
    for place, line in enumerate(lines):
        in_example = line.lstrip().startswith(">>>") or (in_example and bool(line))
        if not in_example:
            parts = re.split(r"(`[^`]+`)", line)
            parts[::2] = [part.replace("|", r"\|") for part in parts[::2]]
            lines[place] = re.sub(
                r"(`[^`]+`)(\w?)", lambda m: m[1] + (m[2] and rf"\ {m[2]}"), "".join(parts)
            )


def write_home(app: Any, error: Exception | None) -> None:
    if error is None:
        shutil.copy(app.outdir / "README.html", app.outdir / "index.html")


def setup(app: Any) -> None:
    app.connect("source-read", add_navigation)
    app.connect("autodoc-process-docstring", escape_formulas, priority=400)
    app.connect("build-finished", write_home)
