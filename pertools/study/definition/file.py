"""Reading a study from TOML."""

import difflib
import inspect
import os
import re
import sys
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from pertools.study.definition import Study
from pertools.study.definition.grid import Arm
from pertools.study.settings import build, by_name, check_keys, field_names, located, table, text
from pertools.study.workloads import BUILT_IN, Custom, Trace, Workload
from pertools.support.checks import suggestion, whole_number
from pertools.support.text import open_text

FILE_VERSION = 1
BUILT_IN_STUDY = Path(__file__).with_name("built_in.toml")
KEYS = ("version", *inspect.signature(Study).parameters)
_IMPORT_PATH = re.compile(r"[\w.]+:[\w./-]+")


def read(
    path: str | os.PathLike[str] | None = None, *, seeds: int | Iterable[int] | None = None
) -> Study:
    """The `Study` in a TOML file. This imports, and so runs, any module that the file names.

    Args:
        path: The file. By default the built-in study.
        seeds: A count or a list that replaces the file's.
    """
    file = BUILT_IN_STUDY if path is None else Path(path)
    if not file.is_file():
        raise FileNotFoundError(f"there is no study file at {file}")
    with open_text(file) as opened:
        source = opened.read().rstrip("\x1a")
    try:
        settings = tomllib.loads(source)
    except tomllib.TOMLDecodeError as error:
        raise ValueError(f"{file} is not valid TOML: {error}{_hint(source, error)}") from error
    folder = file.resolve().parent
    if _names_code(settings) and str(folder) not in sys.path:
        sys.path.insert(0, str(folder))
    if seeds is not None:
        settings["seeds"] = seeds
    with located(file):
        return _study({"name": file.stem, **settings}, folder)


def _hint(source: str, error: Exception) -> str:
    found = re.search(r"line (\d+)", str(error))
    line = source.split("\n")[int(found[1]) - 1] if found else ""
    if re.search("[“”‘’]", line):
        return ". That line has curly quotes: use straight ones"
    if odd := re.search(r"[^\S \t]|[\u200b\ufeff]", line):
        return f". That line has the invisible character U+{ord(odd[0]):04X}: retype it"
    if "\\" in line:
        return ". Write a path with / or within single quotes"
    return f". That line is {line.strip()!r}" if line.strip() else ""


def _names_code(value: Any) -> bool:
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list):
        return any(map(_names_code, value))
    return isinstance(value, str) and _IMPORT_PATH.fullmatch(value) is not None


def _study(settings: dict[str, Any], folder: Path) -> Study:
    check_keys("a study", settings, KEYS)
    if whole_number("version", settings.pop("version", FILE_VERSION), 1) > FILE_VERSION:
        raise ValueError("this file is for a later version of pertools: upgrade it")
    if "workload" not in settings:
        raise ValueError('a study needs a [workload], such as type = "cliffwalk"')
    tasks = settings["tasks"] if isinstance(settings.get("tasks"), list) else []
    settings["workload"] = _workload(settings["workload"], tasks, folder)
    if isinstance(arms := by_name("arm", settings.get("arms")), list):
        settings["arms"] = [_arm(arm) for arm in arms]
    return Study(**settings)


def _arm(arm: Any) -> Arm:
    if isinstance(arm, str):
        return Arm(None, arm)
    settings = table("an arm", arm)
    if "scheme" not in settings:
        misspelt = difflib.get_close_matches("scheme", [key.lower() for key in settings], n=1)
        if misspelt:
            raise ValueError(f"an arm has no setting {misspelt[0]!r}: did you mean 'scheme'?")
        raise ValueError(f'the arm {settings!r} needs a scheme, such as scheme = "Proportional"')
    return Arm(**settings)


def _workload(section: Any, tasks: list[Any], folder: Path) -> Workload:
    settings = {"type": section} if isinstance(section, str) else table("[workload]", section)
    if "type" not in settings:
        raise ValueError('[workload] needs a type, such as type = "cliffwalk"')
    name = text("the workload's type", settings.pop("type"))
    if ":" in name:
        return Custom(name, **settings)
    kinds = {known.replace("_", ""): kind for known, kind in BUILT_IN.items()}
    kind = kinds.get(re.sub(r"[\W_]", "", name).lower())
    if kind is None:
        raise ValueError(
            f"unknown workload {name!r}: {suggestion(name, BUILT_IN)}, or 'module:function'"
        )
    if kind is Trace:
        known = [name for name in field_names(Trace) if name != "folder"]
        check_keys("the trace workload", settings, known)
        paths: list[Any] = [task.get("path") for task in tasks if isinstance(task, dict)]
        if paths and all(paths):
            settings.setdefault("path", paths[0])
        if "path" not in settings:
            raise ValueError("the trace workload needs a path: a CSV, NPY or Parquet file")
        settings["folder"] = str(folder)
    if inspect.getfullargspec(kind).varkw:  # It checks its keywords itself.
        return kind(**settings)
    return build(kind, f"the {kind.kind} workload", settings)
