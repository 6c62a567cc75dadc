"""Schemes as plain data, for study files, checkpoints and dataframe columns."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from pertools import schemes
from pertools.schemes import Fade, Schedule, Scheme, ShareOfTotal, UntilFull
from pertools.schemes.base import TURNOVER_KEYWORDS, migrate_settings
from pertools.support.checks import suggestion
from pertools.support.imports import find_imported, import_object, import_path

_BASES = (Scheme, Schedule, UntilFull, ShareOfTotal, Fade)
_LATER_KEYWORDS = ("fade", *TURNOVER_KEYWORDS)
BUILT_IN: dict[str, type] = {
    name: kind
    for name, kind in sorted(vars(schemes).items())
    if isinstance(kind, type) and issubclass(kind, _BASES) and kind not in (Scheme, Schedule)
}


def keywords(value: Any) -> dict[str, Any]:
    """The keywords that build this scheme, schedule or rule again."""
    return {f.name: getattr(value, f.name) for f in dataclasses.fields(value) if f.init}


def to_spec(value: Any) -> Any:
    """JSON-ready data: `{"type": "Proportional", "beta": {"type": "Linear", ...}, ...}`."""
    if isinstance(value, _BASES):
        settings = {name: to_spec(setting) for name, setting in keywords(value).items()}
        for name in _LATER_KEYWORDS if isinstance(value, Scheme) else ():
            # Stored checkpoints have none, and their specs are compared.
            if getattr(value, name) == getattr(Scheme, name) == getattr(type(value), name, None):
                settings.pop(name, None)
        kind = type(value)
        is_ours = kind in BUILT_IN.values()
        return {"type": kind.__name__ if is_ours else import_path(kind), **settings}
    if isinstance(value, tuple | list):
        return [to_spec(part) for part in value]
    if isinstance(value, Mapping) and all(type(key) is str and key != "type" for key in value):
        return {"type": "dict", **{key: to_spec(part) for key, part in value.items()}}
    if isinstance(value, np.generic):
        return value.item()
    if value is None or isinstance(value, str | int | float):
        return float(value) if isinstance(value, float) else value
    raise TypeError(
        f"the setting {value!r} cannot be stored: a scheme's fields must be numbers, text, "
        "None, schedules, or tuples or dicts of those"
    )


def from_spec(spec: Any, *, may_import: bool = False) -> Any:
    """The inverse of `to_spec`. Importing runs code, so it happens only with `may_import`."""
    if isinstance(spec, list | tuple):
        return tuple(from_spec(part, may_import=may_import) for part in spec)
    if not isinstance(spec, Mapping):
        return spec
    if "type" not in spec:
        raise ValueError(f'{dict(spec)!r} needs a type, such as type = "Linear"')
    settings = {name: setting for name, setting in spec.items() if name != "type"}
    if spec["type"] == "dict":
        return {name: from_spec(s, may_import=may_import) for name, s in settings.items()}
    kind = find_type(spec["type"], may_import=may_import)
    if issubclass(kind, Scheme):
        settings = migrate_settings(kind, settings)
    known = [f.name for f in dataclasses.fields(kind) if f.init]
    for name in settings:
        if name not in known:
            raise ValueError(f"{kind.__name__} has no setting {name!r}: {suggestion(name, known)}")
    return kind(**{name: from_spec(s, may_import=may_import) for name, s in settings.items()})


def find_type(name: str, *, may_import: bool = False) -> type:
    """The class for a built-in name (in any case, with or without `_`) or an import path."""
    if not isinstance(name, str):
        raise TypeError(f"a type is named by text, not by {name!r}")
    module_name, colon, _ = name.partition(":")
    if not colon:
        plain = name.replace("_", "").replace("-", "").lower()
        for known, kind in BUILT_IN.items():
            if known.lower() == plain:
                return kind
        raise ValueError(f"unknown type {name!r}: {suggestion(name, BUILT_IN)}, or 'module:Class'")
    found = import_object(name) if may_import else find_imported(name)
    if found is None:
        raise ValueError(
            f"cannot find {name!r}: define it at the top level of its module, and import "
            f"{module_name} first"
        )
    if not (isinstance(found, type) and issubclass(found, _BASES)):
        raise TypeError(f"{name!r} is not a subclass of pertools.Scheme or pertools.Schedule")
    return found


def columns(scheme: Scheme) -> dict[str, Any]:
    """The scheme's class as `scheme`, and each of its fields; what is no scalar becomes text."""
    row: dict[str, Any] = {"scheme": type(scheme).__name__}
    for field in dataclasses.fields(scheme):
        value = getattr(scheme, field.name)
        scalar = value is None or isinstance(value, str | int | float)
        row[field.name] = value if scalar else repr(value)
    return row
