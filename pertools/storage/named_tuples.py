"""NamedTuple classes by name, so that a checkpoint needs neither pickle nor an import."""

import sys
from collections import namedtuple
from typing import Any
from weakref import WeakValueDictionary

# Classes that this process has named. One made inside a function can be found no other way.
_NAMED: WeakValueDictionary[tuple[str, tuple[str, ...]], type] = WeakValueDictionary()


def tuple_name(kind: Any) -> str:
    name = f"{kind.__module__}:{kind.__qualname__}"
    _NAMED[name, tuple(kind._fields)] = kind
    return name


def tuple_class(name: str, fields: tuple[str, ...]) -> type:
    """The class of that name if it is imported, and otherwise a new one with the same fields."""
    module, _, path = name.partition(":")
    found: Any = sys.modules.get(module)
    for part in path.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    is_tuple = isinstance(found, type) and issubclass(found, tuple)
    if is_tuple and getattr(found, "_fields", None) == fields:
        return found
    if (known := _NAMED.get((name, fields))) is not None:
        return known
    make: Any = namedtuple
    alike = make(path.rpartition(".")[2], fields, rename=True, module=module)
    alike.__qualname__, _NAMED[name, fields] = path, alike
    return alike
