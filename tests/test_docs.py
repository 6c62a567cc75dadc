"""Runs every example in the README, the docs and the docstrings."""

import doctest
import importlib
import importlib.util
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"(?:<!-- (file: \S+|setup) -->\n+)?```(\w*)\n(.*?)^```", re.S | re.M)
RUNNER = """
import json, pathlib, subprocess, sys
sys.path.insert(0, "")
for note, language, code in json.loads(pathlib.Path(".blocks.json").read_text()):
    if note.startswith("file: "):
        path = pathlib.Path(note.removeprefix("file: "))
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(code, encoding="utf-8")
        __import__("importlib").invalidate_caches()
    elif language == "sh":
        subprocess.run(["bash", "-euo", "pipefail", "-c", code], check=True)
    else:
        exec(compile(code, "example", "exec"), vars(sys.modules["__main__"]))
"""


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_examples_run(page, tmp_path):
    text = page.read_text(encoding="utf-8")
    for module in " ".join(re.findall(r"<!-- needs: (.*?) -->", text)).split():
        if importlib.util.find_spec(module) is None:
            pytest.skip(f"{page.name} needs {module}")
    # The setup commands make or need an environment, so .ci/run or a test of their own runs them.
    blocks = [b for b in BLOCK.findall(text) if b[0] != "setup" and (b[0] or b[1] != "text")]
    assert all(note or language in ("python", "sh") for note, language, _ in blocks)
    for folder in ("experiments", "analysis"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    (tmp_path / ".blocks.json").write_text(json.dumps(blocks))
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    environment = {**os.environ, "PATH": path}
    result = subprocess.run(
        [sys.executable, "-c", RUNNER],
        cwd=tmp_path,
        env=environment,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout[-2000:] + result.stderr[-4000:]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#\s]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize(
    "module",
    [
        ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
        for path in sorted((ROOT / "pertools").rglob("*.py"))
        if ">>> " in path.read_text(encoding="utf-8")
    ],
)
def test_docstring_examples_run(module, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    try:
        imported = importlib.import_module(module)
    except ImportError as error:
        pytest.skip(f"{module} needs an extra: {error}")
    outcome = doctest.testmod(imported)
    assert outcome.attempted
    assert not outcome.failed
