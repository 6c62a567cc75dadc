"""The three kinds of compiled function, and their cache on disk."""

import gc
import hashlib
import pickle
from collections.abc import Callable
from functools import cache, cached_property
from pathlib import Path
from typing import Any, TypeVar, cast

import llvmlite
import numba
from numba import types
from numba.core.caching import FunctionCache
from numba.core.registry import cpu_target
from numba.extending import NativeValue, box, models, register_jitable, register_model, unbox

Function = TypeVar("Function", bound=Callable[..., Any])


class _ObjectType(types.Opaque):
    """Any Python object, passed in and out as it is. A result hands over its reference."""


register_model(_ObjectType)(models.OpaqueModel)
unbox(_ObjectType)(lambda kind, pointer, context: NativeValue(pointer))
box(_ObjectType)(lambda kind, pointer, context: pointer)

INT, FLOAT, OBJECT = types.int64, types.float64, _ObjectType("python_object")


def kernel(function: Function) -> Function:
    """A function that only other compiled code calls. It is cached as part of its callers."""
    # Unlike njit, this does not compile a second copy for each literal that a caller passes.
    return cast(Function, register_jitable(error_model="numpy", no_cfunc_wrapper=True)(function))


@cache
def _fingerprint() -> str:
    processor = cpu_target.target_context.codegen().magic_tuple()
    settings = numba.config.BOUNDSCHECK, numba.__version__, llvmlite.__version__, processor
    digest = hashlib.sha256(repr(settings).encode())
    for source in sorted(Path(__file__).parent.glob("*.py")):
        digest.update(source.read_bytes())
    return digest.hexdigest()[:12]


def _compile(decorator: Any, signature: Any, function: Any) -> Any:
    if numba.config.DISABLE_JIT:
        raise RuntimeError("pertools' kernels exist only compiled: unset NUMBA_DISABLE_JIT")
    # Numba names a cache file after the function and watches only that function's own source
    # file. With this name, an edit to any kernel that it calls is a miss too, and machines
    # that share a folder never share a file.
    function.__qualname__ = f"{function.__name__}_{_fingerprint()}"
    collecting = gc.isenabled()
    try:
        gc.disable()  # Compiling makes millions of objects, and each collection would walk them.
        try:
            return decorator(signature, cache=True, error_model="numpy")(function)
        except (EOFError, pickle.UnpicklingError):  # A crash left a cache file half written.
            FunctionCache(function).flush()
            return decorator(signature, cache=True, error_model="numpy")(function)
    except (RuntimeError, OSError):  # No folder is writable, or the disk is full.
        return decorator(signature, error_model="numpy")(function)
    finally:
        if collecting:
            gc.enable()


class Entry:
    """A function that Python calls, as `.run(...)`. It compiles at its first use."""

    def __init__(self, function: Callable[..., Any], signature: Any) -> None:
        self.function, self.signature = function, signature

    @cached_property
    def dispatcher(self) -> Any:
        return _compile(numba.njit, self.signature, self.function)

    @cached_property
    def run(self) -> Callable[..., Any]:
        # There is one signature, so the dispatcher's search for it is skipped.
        return self.dispatcher.get_overload(self.signature)


def entry(result: Any, *arguments: Any) -> Callable[[Callable[..., Any]], Entry]:
    return lambda function: Entry(function, result(*arguments))


class Hook:
    """A function of three integers that kernels call by address.

    It is compiled once, not again within each caller. A scheme that does not need it leaves the
    address 0 and never pays for that.
    """

    def __init__(self, function: Callable[[int, int, int], int]) -> None:
        self.function = function

    @cached_property
    def compiled(self) -> Any:
        return _compile(numba.cfunc, INT(INT, INT, INT), self.function)

    @property
    def address(self) -> int:
        return self.compiled.address
