"""A release's public names and their signatures, as data."""

import inspect
import re
from importlib import import_module
from pathlib import Path

import pertools as pt

PLAIN = int | float | str | tuple | None
# The manual has these words, but for something else.
INTERNAL = re.compile(r".*\.state|pertools\.study:\w+\.(check|run|runs|name)")
# None stands for the module's `__all__`.
MODULES = {
    "pertools": None,
    "pertools.plots": None,
    "pertools.study": None,
    "pertools.schemes.presets": None,
    "pertools.study.statistics": ["summary", "improvement", "factor_effects", "ENOUGH_SEEDS"],
    "pertools.study.export": ["to_csv", "to_latex"],
    "pertools.record": ["load"],
    "pertools.auditing.subjects": ["pertools_subject", "Cpprb", "Tianshou", "TorchRL"],
    "pertools.integrations.sb3": ["PrioritizedDQN"],
}


def parameters(function):
    """Each one's name, kind and default: None if it has none, "..." if it is no plain value."""

    def default(value):
        if value is inspect.Parameter.empty:
            return None
        return repr(value) if isinstance(value, PLAIN) else "..."

    listed = inspect.signature(function).parameters.values()
    return [[p.name, p.kind.name, default(p.default)] for p in listed if p.name != "self"]


def signature(value):
    is_exception = isinstance(value, type) and issubclass(value, Exception)
    return parameters(value) if callable(value) and not is_exception else None


def describe():
    """A method is public if the manual names it."""
    pages = (Path(pt.__file__).parents[1] / "docs").glob("*.md")
    manual = " ".join(page.read_text(encoding="utf-8") for page in pages)
    documented = set(re.findall(r"(?<=[`.])\w+|(?<=def )\w+", manual))
    found = {}
    for module_name, listed in MODULES.items():
        module = import_module(module_name)
        for name in listed or module.__all__:
            value = getattr(module, name)
            path = f"{module_name}:{name}".replace("pertools.schemes.presets:", "pertools:presets.")
            found[path] = signature(value)
            for base in value.__mro__ if isinstance(value, type) else ():
                if base.__module__.startswith("pertools"):
                    for member in sorted(documented & vars(base).keys()):
                        held = getattr(value, member)
                        if not member.startswith("_") and not isinstance(held, PLAIN):
                            found[f"{path}.{member}"] = signature(held)
    return {path: listed for path, listed in found.items() if not INTERNAL.fullmatch(path)}
