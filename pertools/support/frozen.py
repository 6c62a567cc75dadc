"""Frozen dataclasses whose fields are declared together with their checks."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

REQUIRED = dataclasses.MISSING  # in place of a default


def store(frozen: object, **checked: object) -> None:
    """Keep checked values on a frozen dataclass, so that 1e3 and 1000 are the same setting."""
    for name, value in checked.items():
        object.__setattr__(frozen, name, value)


def setting(default: Any, check: Callable[..., Any], *limits: Any, **options: Any) -> Any:
    """A field of a `Checked` class, which keeps `check(name, value, *limits, **options)`."""
    checks = {"check": lambda name, value: check(name, value, *limits, **options)}
    return dataclasses.field(default=default, metadata=checks)


@dataclass(frozen=True)
class Checked:
    """Checks each field that is a `setting`. One whose default is None may stay None."""

    def __post_init__(self) -> None:
        for base in type(self).__mro__:  # A subclass may give a field another default.
            for name, field in vars(base).get("__dataclass_fields__", {}).items():
                if "check" in field.metadata and not getattr(self, name) is field.default is None:
                    store(self, **{name: field.metadata["check"](name, getattr(self, name))})
