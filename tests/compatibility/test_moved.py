"""The old homes of what stored files name."""

import pickle
import pkgutil
import subprocess
import sys
from pathlib import Path

import pytest

import pertools as pt
from pertools import _moved


@pytest.mark.parametrize("old", ["pertools.gone", "pertools.cli.gone"])
def test_a_pickle_finds_what_has_moved(old, monkeypatch):
    monkeypatch.setitem(_moved.MOVED, old, "pertools")
    _moved.register()
    try:
        assert pickle.loads(f"c{old}\nLinear\n.".encode()) is pt.Linear
        assert not hasattr(sys.modules[old], "Other")
    finally:
        del sys.modules[old]


def test_no_stand_in_hides_a_module_and_each_leads_somewhere():
    for old, present in _moved.MOVED.items():
        path = Path(pt.__file__).parents[1].joinpath(*old.partition(":")[0].split("."))
        assert not path.with_suffix(".py").exists(), old
        assert not (path / "__init__.py").exists(), old
        assert pkgutil.resolve_name(present).__name__ == present


def test_an_old_pickle_opens_before_pertools_is_imported():
    script = "import pickle, sys; print(len(pickle.load(open(sys.argv[1], 'rb'))))"
    stored = Path(__file__).parent / "release_0.1/next_step.pickle"
    assert subprocess.check_output([sys.executable, "-c", script, stored], text=True) == "12\n"
