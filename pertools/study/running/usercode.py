"""Code that a study names: telling when it changed, and taking it to a worker."""

import ast
import atexit
import dataclasses
import dis
import hashlib
import importlib
import importlib.util
import inspect
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import CodeType
from typing import Any

import numpy as np

import pertools

_PLAIN = (bool, int, float, complex, str, bytes, type(None))
_ONLY_REPORTS = ("plots/", "study/report/", "study/statistics/")
_HOOKS = ("__call__", "__post_init__", "__init__")


@dataclass(frozen=True)
class Sources:
    """A module's file and those that it imports from the same folder, by path below `root`."""

    root: str
    files: tuple[tuple[str, bytes], ...]

    def digest(self) -> str:
        # Line ends differ between checkouts of the same code.
        return _digest((name, content.replace(b"\r\n", b"\n")) for name, content in self.files)


def _digest(parts: Iterable[object]) -> str:
    return hashlib.sha256(repr(list(parts)).encode()).hexdigest()


def _is_installed(root: Path) -> bool:
    return root.name in ("site-packages", "dist-packages")


@cache
def own_version() -> str:
    """pertools' version and, where it may be edited, a digest of the code that runs can reach."""
    package = Path(pertools.__file__).parent
    if _is_installed(package.parent):
        return pertools.__version__
    names = sorted(file.relative_to(package).as_posix() for file in package.rglob("*.py"))
    files = ((n, (package / n).read_bytes()) for n in names if not n.startswith(_ONLY_REPORTS))
    return f"{pertools.__version__}+{Sources(str(package), tuple(files)).digest()}"


def read_code(things: Iterable[Any]) -> tuple[tuple[Sources, ...], dict[Any, str]]:
    """The sources behind classes, functions and module names, and a digest of each but ours."""
    modules = {thing: getattr(thing, "__module__", thing) for thing in things}
    sources = {m: _find_sources(m) for m in dict.fromkeys(modules.values()) if not _is_ours(m)}
    digests = {}
    for thing, module in modules.items():
        if module in sources:
            own = sources[module]
            used = set() if own is None else set(_imported(own.files))
            # What is loaded counts too: a file may have been edited since its import.
            loaded = "" if thing == module else _fingerprint(thing, used, with_globals=not own)
            helpers = Sources("", _read(used, _editable_root))
            digests[thing] = (own.digest() if own else "") + helpers.digest() + loaded
    return tuple(filter(None, sources.values())), digests


def _is_ours(module_name: str) -> bool:
    return module_name.partition(".")[0] == "pertools"


def _find_sources(module_name: str) -> Sources | None:
    """None for a script, a notebook or a module without a readable source."""
    file = getattr(sys.modules.get(module_name), "__file__", None)
    if module_name == "__main__" or not file or not file.endswith(".py"):
        return None
    path = Path(file).absolute()
    depth = module_name.count(".") + (path.name == "__init__.py")
    if depth >= len(path.parents):
        return None
    root = path.parents[depth]
    package = module_name.partition(".")[0]
    files = _read(
        [module_name], lambda top: None if _is_installed(root) and top != package else root
    )
    return Sources(str(root), files) if files else None


def _editable_root(package: str) -> Path | None:
    """The folder from which a package is imported, unless it is Python's own or installed."""
    if package in sys.stdlib_module_names or package == "__main__":
        return None
    try:
        spec = importlib.util.find_spec(package)
    except (ImportError, ValueError):
        return None
    place = spec and next(iter(spec.submodule_search_locations or ()), spec.origin)
    root = Path(place).parent if place else None
    return None if root is None or _is_installed(root) else root


def _read(
    modules: Iterable[str], root_of: Callable[[str], Path | None]
) -> tuple[tuple[str, bytes], ...]:
    """These modules' files and all that they import, as far as `root_of` a package finds them."""
    root_of = cache(root_of)
    files: dict[str, bytes] = {}
    waiting = list(modules)
    while waiting:
        name = waiting.pop()
        root = None if _is_ours(name) else root_of(name.partition(".")[0])
        for relative in _files_of(name):
            if root and relative not in files and (root / relative).is_file():
                files[relative] = (root / relative).read_bytes()
                waiting += _imported([(relative, files[relative])])
    return tuple(sorted(files.items()))


def _imported(files: Iterable[tuple[str, bytes]]) -> Iterator[str]:
    for relative, content in files:
        yield from _imports(content, Path(relative).parent.parts)


def _files_of(module_name: str) -> Iterator[str]:
    parts = module_name.split(".")
    for end in range(1, len(parts) + 1):
        yield "/".join([*parts[:end], "__init__.py"])
    yield "/".join(parts) + ".py"


def _imports(source: bytes, package: tuple[str, ...]) -> Iterator[str]:
    try:
        nodes = ast.walk(ast.parse(source))
    except (SyntaxError, ValueError):
        return
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            above = package[: len(package) - node.level + 1] if node.level else ()
            base = [*above, *filter(None, [node.module])]
            yield from (".".join([*base, alias.name]) for alias in node.names)
            if base:
                yield ".".join(base)


def _fingerprint(thing: Any, used: set[str], *, with_globals: bool) -> str:
    """A digest of a function or class as loaded, which in a notebook is all that there is.

    `with_globals` takes in the plain data, functions and classes of its module that it names.
    The other modules that it draws on are added to `used`.
    """
    seen: dict[int, Any] = {}

    def parts(value: Any) -> Iterator[object]:
        value = getattr(value, "__func__", getattr(value, "fget", value))
        if isinstance(value, _PLAIN):
            yield value
        elif isinstance(value, tuple):
            for part in value:
                yield from parts(part)
        elif with_globals and isinstance(value, list | dict) and id(value) not in seen:
            seen[id(value)] = value
            yield from parts(tuple(value.items() if isinstance(value, dict) else value))
        elif with_globals and isinstance(value, np.ndarray) and not value.dtype.hasobject:
            yield value.shape, hashlib.sha256(value.tobytes()).hexdigest()
        elif isinstance(value, frozenset):
            yield sorted(map(repr, value))
        elif isinstance(value, CodeType):
            yield value.co_code, value.co_names
            used.update(_imports_of(value))
            yield from parts(value.co_consts)
        elif inspect.ismodule(value):
            used.add(value.__name__)
        elif id(value) not in seen and getattr(value, "__module__", None) == thing.__module__:
            seen[id(value)] = value
            if inspect.isclass(value):
                # Dataclasses and pickling add members whose names start with two underscores.
                own = {k: v for k, v in vars(value).items() if k[:2] != "__" or k in _HOOKS}
                yield from parts((*value.__bases__, *sorted(own.items())))
            elif dataclasses.is_dataclass(value):
                yield from parts((type(value), tuple(getattr(value, "__dict__", {}).items())))
            elif inspect.isfunction(function := inspect.unwrap(value)):
                keyword_defaults = tuple((function.__kwdefaults__ or {}).items())
                yield from parts((function.__code__, function.__defaults__, keyword_defaults))
                yield from parts(tuple(_named_values(function, with_globals)))
        elif isinstance(home := getattr(value, "__module__", None), str) and id(value) not in seen:
            used.add(home)

    return _digest(parts(thing))


def _imports_of(code: CodeType) -> Iterator[str]:
    module = ""
    for instruction in dis.get_instructions(code):
        if instruction.opname == "IMPORT_NAME":
            yield (module := instruction.argval)
        elif instruction.opname == "IMPORT_FROM":
            yield f"{module}.{instruction.argval}"


def _named_values(function: Any, with_globals: bool) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # The variable has no value yet.
            yield cell.cell_contents
    codes = [function.__code__] if with_globals else []
    for code in codes:
        codes += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
        yield from (function.__globals__.get(name) for name in code.co_names)


_in_use: dict[str, bytes] = {}


def make_importable(sources: Sources) -> None:
    """In a worker: import these very files, from `root` if it has them and else from a copy."""
    root = Path(sources.root)
    if _is_installed(root) or _in_use.items() >= set(sources.files):
        return
    if not all(
        (root / name).is_file() and (root / name).read_bytes() == content
        for name, content in sources.files
    ):
        root = Path(tempfile.mkdtemp(prefix="pertools-code-"))
        atexit.register(shutil.rmtree, root, ignore_errors=True)
        for name, content in sources.files:
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_bytes(content)
    for name, content in sources.files:
        # A worker may have served an earlier study, with another version of the module.
        module = name.removesuffix(".py").removesuffix("/__init__").replace("/", ".")
        sys.modules.pop(module, None)
        _in_use[name] = content
    sys.path.insert(0, str(root))
    importlib.invalidate_caches()
