"""Classes and functions by their import path, `package.module:name`."""

import importlib
import sys
from pathlib import Path
from typing import Any

from pertools.support.checks import suggestion


def import_path(thing: Any) -> str:
    return f"{thing.__module__}:{thing.__qualname__}"


def find_imported(path: str) -> Any:
    """What `path` names in a module that is already imported, or None.

    No code runs, so the path may come from a file that is not trusted.
    """
    module, _, name = path.partition(":")
    found: Any = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    return found


def import_object(path: str, *, files: bool = False) -> Any:
    """What `path` names. This runs the module. With `files`, `folder/file.py:name` will do too."""
    module, _, name = path.rpartition(":")
    if files and module.endswith(".py"):
        if not Path(module).is_file():
            raise ValueError(f"there is no file {module!r}")
        sys.path.insert(0, str(Path(module).resolve().parent))
        module = Path(module).stem
    if not (module and name) or module.endswith(".py") or "/" in module:
        raise ValueError(f"{path!r} is not an import path such as 'my_module:name'")
    importlib.invalidate_caches()
    try:
        found: Any = importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ValueError(
            f"cannot import {path!r}: {error}. Put it in the working directory, beside the study "
            "file if there is one, or install it"
        ) from error
    except Exception as error:
        raise ValueError(f"cannot import {module!r}: {type(error).__name__}: {error}") from error
    for part in name.split("."):
        if not hasattr(found, part):
            public = [known for known in dir(found) if not known.startswith("_")]
            raise ValueError(
                f"cannot find {path!r}: {module} has no {name!r}: {suggestion(part, public)}"
            )
        found = getattr(found, part)
    return found
