"""Reading a study from TOML."""

import inspect
import os
import re
import sys
import tomllib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from pertools.study.definition import Study
from pertools.study.definition.grid import Arm
from pertools.study.definition.suite import suite
from pertools.study.settings import build, by_name, check_keys, field_names, located, table, text
from pertools.study.workloads import BUILT_IN, Custom, Trace, Workload
from pertools.support.checks import suggestion, whole_number
from pertools.support.text import read_text

FILE_VERSION = 1
KEYS = ("version", *inspect.signature(Study).parameters)
_IMPORT_PATH = re.compile(r"""["'][\w.]+:[\w./-]+["']""")


def read(
    path: str | os.PathLike[str] | None = None,
    *,
    seeds: int | Iterable[int] | None = None,
    arms: Sequence[str] | None = None,
    controls: bool | None = None,
) -> Study:
    """The `Study` in a TOML file. This imports, and so runs, any module that the file names.

    Args:
        path: The file. By default the built-in study.
        seeds: A count or a list that replaces the file's, and its `max_seeds`.
        arms: Schemes, by name or import path, that replace the file's arms. The file's baseline
            holds if it is among them.
        controls: Replaces the file's.
    """
    given: dict[str, Any] = {"seeds": seeds, "arms": arms, "controls": controls}
    given = {key: value for key, value in given.items() if value is not None}
    if path is None:
        return suite(**given)
    file = Path(path)
    if not file.is_file():
        raise FileNotFoundError(f"there is no study file at {file}")
    source = read_text(file)
    try:
        settings = tomllib.loads(source)
    except tomllib.TOMLDecodeError as error:
        found = re.search(r"line (\d+)", str(error))
        line = source.split("\n")[int(found[1]) - 1 if found else -1]
        raise ValueError(f"{file} is not valid TOML: {error}: {line!r}") from error
    folder = file.resolve().parent
    if _IMPORT_PATH.search(f"{source} {arms}") and str(folder) not in sys.path:
        sys.path.insert(0, str(folder))
    if seeds is not None:
        settings.pop("max_seeds", None)
    if arms is not None:
        _drop_arms(settings, kept=[Arm(None, arm).name for arm in arms])
    if controls and isinstance(settings.get("controls"), dict):
        del given["controls"]  # The file turns them on already, and says how.
    with located(file):
        return _study({"name": file.stem, **settings, **given}, folder)


def _drop_arms(settings: dict[str, Any], kept: list[str]) -> None:
    named = settings.get("baseline")
    listed = named if isinstance(named, list) else [named]
    settings["baseline"] = [name for name in listed if name in kept] or None
    if isinstance(settings.get("grid"), dict) and isinstance(settings["grid"].get("scheme"), list):
        del settings["grid"]["scheme"]


def _study(settings: dict[str, Any], folder: Path) -> Study:
    check_keys("a study", settings, KEYS)
    if whole_number("version", settings.pop("version", FILE_VERSION), 1) > FILE_VERSION:
        raise ValueError("this file is for a later version of pertools: upgrade it")
    tasks = by_name("task", settings.get("tasks"))
    if isinstance(tasks, list):
        settings["tasks"] = tasks
    else:
        tasks = []
    typed = [task for task in tasks if isinstance(task, dict) and "type" in task]
    if "workload" in settings:
        untyped = [task for task in tasks if task not in typed]
        settings["workload"] = _workload(settings["workload"], untyped, folder)
    for task in typed:
        with located(f"task {task.get('name')!r}"):
            task["type"] = _workload({"type": task["type"]}, [task], folder)
    if isinstance(arms := by_name("arm", settings.get("arms")), list):
        settings["arms"] = [_arm(arm) for arm in arms]
    return Study(**settings)


def _arm(arm: Any) -> Arm:
    if isinstance(arm, str):
        return Arm(None, arm)
    settings = table("an arm", arm)
    if "scheme" not in settings:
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
