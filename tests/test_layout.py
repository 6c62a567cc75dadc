"""The rules of docs/design.md that can be read off the source."""

import ast
import graphlib
import inspect
import re
import subprocess
import sys
from importlib import import_module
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
    "episodes",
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


PUBLIC_IN_PYTHON = {"_replace", "_fields", "_asdict", "_fields_"}


def module_name(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


# The package's own `__init__` is the index of everything, and loads it on demand.
NODES = {
    module_name(path): list(ast.walk(ast.parse(path.read_text(encoding="utf-8"))))
    for path in sorted(ROOT.glob("pertools/**/*.py"))
}
del NODES["pertools"]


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
    assert not wrong, "\n".join(wrong)


def test_no_modules_import_each_other_in_a_circle():
    def home(name):
        while name and name not in NODES:
            name = name.rpartition(".")[0]
        return name

    imports = {module: {*map(home, own_uses(module))} - {module, ""} for module in NODES}
    assert set(graphlib.TopologicalSorter(imports).static_order()) == set(NODES)


def private_names(nodes, context):
    """Those that the code defines, for `ast.Store`, or those that it reads off an object."""
    for node in nodes:
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) == "np":
            continue  # NumPy's own
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, context):
            name = node.attr
        elif context is ast.Store and isinstance(node, ast.FunctionDef | ast.ClassDef):
            name = node.name
        elif context is ast.Store and isinstance(node, ast.Name) and type(node.ctx) is context:
            name = node.id
        else:
            continue
        if re.fullmatch(r"_[^_]\w*", name) and name not in PUBLIC_IN_PYTHON:
            yield name


def test_private_names_stay_in_their_package():
    owners = {}
    for module, nodes in NODES.items():
        for name in private_names(nodes, ast.Store):
            owners.setdefault(name, set()).add(layer(module))
    wrong = []
    for module, nodes in NODES.items():
        own = layer(module)
        read = private_names(nodes, ast.Load)
        wrong += [f"{module}: {name}" for name in read if own not in owners.get(name, [own])]
        imported = (name for name in own_uses(module) if layer(name) not in (own, "_moved"))
        wrong += [f"{module}: {name}" for name in imported if re.search(r"\._\w*[^_]\b", name)]
    assert not wrong, "\n".join(wrong)


def test_only_native_reaches_into_numba_numpy_or_cpython():
    inside = re.compile(r"numba\.core|llvmlite|numpy\._[^_]|ctypes\.pythonapi")
    users = {layer(module) for module, names in USES.items() if any(map(inside.match, names))}
    assert users == {"native"}


def names_of(topic):
    try:
        return reference.names_of(topic)
    except ImportError as error:
        pytest.skip(f"{topic.module} needs an extra: {error}")


@pytest.mark.parametrize("topic", reference.TOPICS, ids=lambda topic: topic.title)
def test_the_reference_lists_every_name(topic):
    page = (ROOT / "docs/reference.md").read_text(encoding="utf-8")
    assert [name for name in names_of(topic) if f"| `{name}` |" not in page] == [], "python -m docs"


@pytest.mark.parametrize("topic", reference.TOPICS, ids=lambda topic: topic.title)
def test_a_public_docstring_names_each_argument(topic):
    missing = []
    for name in names_of(topic):
        value = getattr(import_module(topic.module), name)
        calls = {name: value}
        if inspect.isclass(value):
            methods = inspect.getmembers(value, inspect.isroutine)
            calls |= {f"{name}.{key}": method for key, method in methods if key[0] != "_"}
        for label, call in calls.items():
            is_ours = (getattr(call, "__module__", None) or "").startswith("pertools")
            if is_ours and callable(call) and Exception not in getattr(call, "__mro__", ()):
                text = inspect.getdoc(call) or ""
                arguments = set(inspect.signature(call).parameters) - {"self", "args", "kwargs"}
                if not text or arguments - set(re.findall(r"\w+", text)):
                    missing.append(label)
    assert not missing, "\n".join(missing)


def test_every_public_name_has_a_topic():
    topics = [topic for topic in reference.TOPICS if topic.module == "pertools"]
    listed = {name for topic in topics for name in reference.names_of(topic)}
    modules = {name for name in pt.__all__ if inspect.ismodule(getattr(pt, name))}
    assert modules == {"plots", "presets", "study"}
    assert listed == set(pt.__all__) - modules


def test_heavy_libraries_load_only_when_used():
    script = """
import sys
import pertools as pt
print(*{"numba", "pandas", "scipy", "matplotlib", "torch"} & set(sys.modules))
buffer = pt.ReplayBuffer(4, recorder=pt.Recorder(true_errors=lambda data: data["x"], by="x"))
buffer.add({"x": 1.0})
buffer.update(buffer.sample(2).ids, [1, 2])
print(*{"pandas", "matplotlib", "torch", "pyarrow"} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == []
