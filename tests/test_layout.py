"""Imports go one way, and heavy libraries load only when they are used."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

import pertools as pt

PACKAGE = Path(pt.__file__).parent
LAYERS = [
    "_moved",
    "support",
    "kernels",
    "schemes",
    "sampling",
    "storage",
    "episode_ends",
    "checkpoint",
    "tensors",
    "batch",
    "priority_table",
    "priorities",
    "buffer",
    "writers",
    "laber",
    "plots",
    "record",
    "auditing",
    "study",
    "integrations",
    "cli",
    "__main__",
]
# These layers are kept from knowing what lies directly above them, too.
MAY_IMPORT = {
    "kernels": set(),
    "schemes": {"support"},
    "storage": {"support", "kernels"},
    "plots": {"support"},
}


def imported_names(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, "imports are absolute"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("part", sorted(p.stem for p in PACKAGE.iterdir() if p.stem in LAYERS))
def test_a_layer_imports_only_from_those_before_it(part):
    allowed = MAY_IMPORT.get(part, set(LAYERS[: LAYERS.index(part)])) | {part, "__version__"}
    for path in [*PACKAGE.glob(f"{part}.py"), *PACKAGE.glob(f"{part}/**/*.py")]:
        for package, *inside in (name.split(".") for name in imported_names(path)):
            assert package not in ("experiments", "analysis", "tests"), path
            assert package != "pertools" or not inside or inside[0] in allowed, (path, inside)


def test_every_part_has_a_layer():
    parts = {
        path.relative_to(PACKAGE).parts[0].removesuffix(".py") for path in PACKAGE.rglob("*.py")
    }
    assert parts - {"__init__"} == set(LAYERS)


def test_heavy_libraries_load_only_when_used():
    script = """
import sys
import pertools as pt
print(*{"numba", "pandas", "scipy", "matplotlib", "torch"} & set(sys.modules))
buffer = pt.ReplayBuffer(4, recorder=pt.Recorder())
buffer.add({"x": 1.0})
buffer.update(buffer.sample(2).ids, [1, 2])
print(*{"pandas", "matplotlib", "torch", "pyarrow"} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == []


def test_every_public_name_is_typed_and_in_the_reference():
    reference = (PACKAGE.parent / "docs/reference.md").read_text(encoding="utf-8")
    for_type_checkers = {
        name.rpartition(".")[2] for name in imported_names(PACKAGE / "__init__.py")
    }
    assert set(pt.__all__) == {*pt._HOME_OF, *pt._MODULES}
    for name in pt.__all__:
        assert getattr(pt, name).__doc__, name
        assert name in for_type_checkers
        assert f"`{name}" in reference, name
