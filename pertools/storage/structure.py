"""The nesting of an item (dicts, tuples, NamedTuples), apart from the arrays at its leaves."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import repeat
from typing import Any

from pertools.storage.named_tuples import tuple_class, tuple_name
from pertools.support.checks import suggestion


@dataclass(frozen=True)
class Structure:
    """`kind` is dict, tuple, a NamedTuple class, or None for a leaf."""

    kind: Any = None
    keys: tuple[Any, ...] = ()
    children: tuple["Structure", ...] = ()

    @classmethod
    def of(cls, item: Any, opaque: frozenset[str] = frozenset(), path: str = "") -> "Structure":
        """What lies at an `opaque` path is a leaf, whatever it holds."""
        if path in opaque or not isinstance(item, Mapping | tuple):
            return cls()
        if isinstance(item, Mapping):
            kind, keys, parts = dict, tuple(item), tuple(item.values())
        else:
            kind = type(item) if hasattr(item, "_fields") else tuple  # type: ignore[assignment]
            keys, parts = tuple(getattr(item, "_fields", range(len(item)))), item
        paths = (_joined(path, key) for key in keys)
        return cls(kind, keys, tuple(map(cls.of, parts, repeat(opaque), paths)))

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

    @property
    def is_flat_dict(self) -> bool:
        return self.kind is dict and all(child.kind is None for child in self.children)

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
        leaves = []
        for key, child, part in zip(self.keys, self.children, self._parts(item, path), strict=True):
            if child.kind is None:
                leaves.append(part)
            else:
                leaves += child.flatten(part, _joined(path, key))
        return leaves

    def unflatten(self, leaves: Iterator[Any]) -> Any:
        if self.kind is None:
            return next(leaves)
        parts = [next(leaves) if c.kind is None else c.unflatten(leaves) for c in self.children]
        if self.kind is dict:
            return dict(zip(self.keys, parts, strict=True))
        return tuple.__new__(self.kind, parts)

    def _parts(self, item: Any, path: str) -> Any:
        if self.kind is dict:
            if not isinstance(item, dict | Mapping):
                raise TypeError(self._expected("a dict", item, path))
            if len(item) != len(self.keys) or not all(map(item.__contains__, self.keys)):
                raise ValueError(self._difference(item, path))
            return [item[key] for key in self.keys]
        if not isinstance(item, tuple | list):
            raise TypeError(self._expected("a tuple", item, path))
        if self.kind is not tuple and getattr(item, "_fields", self.keys) != self.keys:
            raise ValueError(self._expected("a NamedTuple", item, path))
        if len(item) != len(self.keys):
            raise ValueError(f"{_subject(path)} has {len(item)} fields, not {len(self.keys)}")
        return item

    def _expected(self, what: str, item: Any, path: str) -> str:
        return (
            f"{_subject(path)} must be {what} with the fields {list(self.keys)}, like the first "
            f"item, not a {type(item).__name__}"
        )

    def _difference(self, item: Mapping[Any, Any], path: str) -> str:
        missing = [_joined(path, key) for key in self.keys if key not in item]
        problems = [f"is missing the field {name!r}" for name in missing]
        problems += [
            f"has the extra field {_joined(path, key)!r}: {suggestion(key, map(str, self.keys))}"
            for key in item
            if key not in self.keys
        ]
        free = f", or storage=Objects({path!r}) for a dict whose keys change" if path else ""
        return f"the item {' and '.join(problems)}; every item needs the same fields{free}"


def _joined(path: str, key: Any) -> str:
    return f"{path}.{key}" if path else str(key)


def _subject(path: str) -> str:
    return f"field {path!r}" if path else "the item"
