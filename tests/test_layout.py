"""The rules of docs/design.md that can be read off the source."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

import pertools as pt
from docs import reference

ROOT = Path(pt.__file__).parents[1]
# Each imports only from those before it.
LAYERS = [
    "_moved",
    "support",
    "native",
    "kernels",
    "schemes",
    "sampling",
    "storage",
    "episode_ends",
    "checkpoint",
    "buffer",
    "views",
    "writers",
    "serving",
    "plots",
    "record",
    "auditing",
    "integrations",
    "study",
    "cli",
    "__main__",
]
# These are kept from knowing some of those before them, too.
MAY_IMPORT = {
    "native": {"support"},
    "kernels": {"native"},
    "schemes": {"support"},
    "storage": {"support", "native", "kernels"},
    "plots": {"support"},
}


def module_name(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


# The package's own `__init__` is the index of everything, and loads it on demand.
NODES = {
    module_name(path): list(ast.walk(ast.parse(path.read_text(encoding="utf-8"))))
    for path in sorted(ROOT.glob("pertools/**/*.py"))
}
INDEX = NODES.pop("pertools")


def layer(name):
    return name.split(".")[1]


def used_names(nodes):
    """Full names: what is imported, anywhere in the file, and what is read from that."""
    imported = {}
    for node in nodes:
        if isinstance(node, ast.Import):
            for alias in node.names:
                yield alias.name
                top = alias.name.partition(".")[0]
                imported[alias.asname or top] = alias.name if alias.asname else top
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, "imports are absolute"
            for alias in node.names:
                imported[alias.asname or alias.name] = f"{node.module}.{alias.name}"
                yield f"{node.module}.{alias.name}"
    for node in nodes:
        if isinstance(node, ast.Attribute):
            first, _, rest = ast.unparse(node).partition(".")
            if first in imported and re.fullmatch(r"[\w.]+", rest):
                yield f"{imported[first]}.{rest}"


USES = {module: set(used_names(nodes)) for module, nodes in NODES.items()}


def own_uses(module):
    return {name for name in USES[module] if re.match(r"pertools\.(?!__\w+__)", name)}


def test_a_layer_imports_only_from_those_before_it():
    assert {layer(module) for module in NODES} <= set(LAYERS)
    wrong = []
    for module in NODES:
        own = layer(module)
        allowed = {own, *MAY_IMPORT.get(own, LAYERS[: LAYERS.index(own)])}
        wrong += [f"{module}: {name}" for name in own_uses(module) if layer(name) not in allowed]
        outside = filter(re.compile(r"(experiments|analysis|tests|docs)\b").match, USES[module])
        wrong += [f"{module}: {name}" for name in outside]
    assert wrong == []


def names_of(topic):
    try:
        return reference.names_of(topic)
    except ImportError as error:
        pytest.skip(f"{topic.module} needs an extra: {error}")


@pytest.mark.parametrize("topic", reference.TOPICS, ids=lambda topic: topic.title)
def test_the_reference_lists_every_name(topic):
    page = (ROOT / "docs/reference.md").read_text(encoding="utf-8")
    assert [name for name in names_of(topic) if f"| `{name}` |" not in page] == [], "python -m docs"


def test_every_public_name_has_a_topic_and_is_known_to_type_checkers():
    topics = [topic for topic in reference.TOPICS if topic.module == "pertools"]
    listed = {name for topic in topics for name in reference.names_of(topic)}
    assert listed == set(pt._HOME_OF)
    assert set(pt.__all__) == {*pt._HOME_OF, *pt._MODULES}
    assert set(pt.__all__) <= {name.rpartition(".")[2] for name in used_names(INDEX)}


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
