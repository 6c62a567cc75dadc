"""The nesting of an item (dicts, tuples, NamedTuples), apart from the arrays at its leaves."""

from collections import namedtuple
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any
from weakref import WeakValueDictionary

from pertools.support.arrays import as_dict, as_pandas
from pertools.support.checks import a_few, suggestion
from pertools.support.imports import find_imported, import_path

# Classes that this process has named. One made inside a function can be found no other way.
_NAMED: WeakValueDictionary[tuple[str, tuple[str, ...]], type] = WeakValueDictionary()


@dataclass(frozen=True)
class Structure:
    """`kind` is dict, tuple, a NamedTuple class, or None for a leaf."""

    kind: Any = None
    keys: tuple[Any, ...] = ()
    children: tuple["Structure", ...] = ()

    @classmethod
    def of(
        cls,
        item: Any,
        opaque: frozenset[str] = frozenset(),
        path: str = "",
        *,
        batched: bool = False,
    ) -> "Structure":
        """What lies at an `opaque` path is a leaf, whatever it holds.

        A frame in a batch, or an item that is a pandas row, is a dict of its columns unless they
        make one array of numbers.
        """
        if path in opaque:
            return cls()
        table: Any = as_pandas(item) if batched or not path else None
        is_table = table is not None and table.ndim == 1 + batched
        if is_table and table.to_numpy().dtype.kind not in "fiubc":
            item = _by_label(table, path)
        kind: Any
        if (parts := as_dict(item)) is not None:
            kind = dict
        elif isinstance(item, tuple):
            kind = type(item) if hasattr(item, "_fields") else tuple
            parts = dict(zip(getattr(item, "_fields", range(len(item))), item, strict=True))
        else:
            return cls()
        children = [
            cls.of(part, opaque, _joined(path, key), batched=batched) for key, part in parts.items()
        ]
        return cls(kind, tuple(parts), tuple(children))

    def to_data(self) -> Any:
        """Plain data for a checkpoint: None for a leaf."""
        if self.kind is None:
            return None
        kind = self.kind.__name__ if self.kind in (dict, tuple) else tuple_name(self.kind)
        children = [child.to_data() for child in self.children]
        return {"type": kind, "keys": list(self.keys), "children": children}

    @classmethod
    def from_data(cls, data: Any) -> "Structure":
        if data is None:
            return cls()
        keys = tuple(data["keys"])
        kind = {"dict": dict, "tuple": tuple}.get(data["type"]) or tuple_class(data["type"], keys)
        return cls(kind, keys, tuple(map(cls.from_data, data["children"])))

    @cached_property
    def is_flat(self) -> bool:
        return self.kind is not None and all(child.kind is None for child in self.children)

    def names(self, path: str = "") -> list[str]:
        """One for each leaf, such as `obs.image`."""
        if self.kind is None:
            return [path or "item"]
        pairs = zip(self.keys, self.children, strict=True)
        return [name for key, child in pairs for name in child.names(_joined(path, key))]

    def flatten(self, item: Any, path: str = "") -> list[Any]:
        """The leaves in order, or an error that names the field which differs."""
        if self.kind is None:
            return [item]
        parts = self._parts(item, path)
        if self.is_flat:
            return parts
        leaves = []
        for key, child, part in zip(self.keys, self.children, parts, strict=True):
            if child.kind is None:
                leaves.append(part)
            else:
                leaves += child.flatten(part, _joined(path, key))
        return leaves

    def some_leaves(self, item: Any, path: str = "") -> dict[str, Any]:
        """The leaves of a part of an item, by name. A dict may lack keys, or have unknown ones."""
        if self.kind is None or (parts := as_dict(item)) is None:
            return dict(zip(self.names(path), self.flatten(item, path), strict=True))
        children = dict(zip(self.keys, self.children, strict=True))
        leaves: dict[str, Any] = {}
        for key, part in parts.items():
            leaves |= children.get(key, Structure()).some_leaves(part, _joined(path, key))
        return leaves

    def unflatten(self, leaves: Iterator[Any]) -> Any:
        if self.kind is None:
            return next(leaves)
        parts = [next(leaves) if c.kind is None else c.unflatten(leaves) for c in self.children]
        if self.kind is dict:
            return dict(zip(self.keys, parts, strict=True))
        return tuple.__new__(self.kind, parts)

    def _parts(self, item: Any, path: str) -> list[Any]:
        """The item's children. It is copied first, since another thread may be changing it."""
        if self.kind is dict:
            parts = item.copy() if type(item) is dict else self._as_dict(item, path)
            if len(parts) == len(self.keys):
                try:
                    return [parts[key] for key in self.keys]
                except KeyError:
                    pass
            free = f", or storage=Objects({path!r}) for a dict whose keys change" if path else ""
            raise ValueError(
                f"the item {difference(self.keys, parts, path)}; every item needs the same "
                f"fields{free}"
            )
        if not isinstance(item, (tuple, list)):
            raise TypeError(self._expected("a tuple", item, path))
        if self.kind is not tuple and getattr(item, "_fields", self.keys) != self.keys:
            raise ValueError(self._expected("a NamedTuple", item, path))
        values = list(item)
        if len(values) != len(self.keys):
            raise ValueError(f"{_subject(path)} has {len(values)} fields, not {len(self.keys)}")
        return values

    def _as_dict(self, item: Any, path: str) -> dict[Any, Any]:
        if (parts := as_dict(item)) is not None:
            return parts
        if (table := as_pandas(item)) is None:
            raise TypeError(self._expected("a dict", item, path))
        return _by_label(table, path)

    def _expected(self, what: str, item: Any, path: str) -> str:
        return (
            f"{_subject(path)} must be {what} with the fields [{a_few(self.keys)}], like the first "
            f"item, not a {type(item).__name__}"
        )


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    """The same dicts, lists, tuples and NamedTuples, with `function` applied to all else."""
    if isinstance(tree, dict):
        return {key: map_leaves(function, part) for key, part in tree.items()}
    if isinstance(tree, tuple):
        return tuple.__new__(type(tree), [map_leaves(function, part) for part in tree])
    return [map_leaves(function, part) for part in tree] if type(tree) is list else function(tree)


def tuple_name(kind: Any) -> str:
    """The name by which a checkpoint finds a NamedTuple class, without pickle or an import."""
    name = import_path(kind)
    _NAMED[name, tuple(kind._fields)] = kind
    return name


def tuple_class(name: str, fields: tuple[str, ...]) -> type:
    """The class of that name if it is imported, and otherwise a new one with the same fields."""
    found = find_imported(name)
    module, _, path = name.partition(":")
    is_tuple = isinstance(found, type) and issubclass(found, tuple)
    if is_tuple and getattr(found, "_fields", None) == fields:
        return found
    if (known := _NAMED.get((name, fields))) is not None:
        return known
    make: Any = namedtuple
    alike = make(path.rpartition(".")[2], fields, rename=True, module=module)
    alike.__qualname__ = path
    _NAMED[name, fields] = alike
    return alike


def difference(expected: Sequence[Any], given: Any, path: str = "") -> str:
    """Which keys `given` lacks and which it should not have, as in "is missing the field 'a'"."""
    problems = []
    if missing := [_joined(path, key) for key in expected if key not in given]:
        problems.append(f"is missing the field{'s' * (len(missing) > 1)} {a_few(missing)}")
    if extra := [key for key in given if key not in expected]:
        names = a_few([_joined(path, key) for key in extra])
        guess = suggestion(extra[0], expected)
        problems.append(f"has the extra field{'s' * (len(extra) > 1)} {names}: {guess}")
    return " and ".join(problems)


def _by_label(table: Any, path: str) -> dict[Any, Any]:
    labels = table.axes[-1]
    if labels.has_duplicates:
        twice = labels[labels.duplicated()][0]
        raise ValueError(f"{_subject(path)} has the label {twice!r} twice; rename one")
    return dict(table.items())


def _joined(path: str, key: Any) -> str:
    return f"{path}.{key}" if path else str(key)


def _subject(path: str) -> str:
    return f"field {path!r}" if path else "the item"
