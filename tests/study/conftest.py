import sys

import pytest


@pytest.fixture(autouse=True)
def own_imports(monkeypatch, tmp_path):
    """A study file puts its folder on the path; modules from there must not reach other tests."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    before = set(sys.modules)
    yield
    for name in set(sys.modules) - before:
        if str(tmp_path) in str(vars(sys.modules[name]).get("__file__")):
            del sys.modules[name]
