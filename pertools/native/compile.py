"""The three kinds of compiled function, and their cache on disk.

A `@kernel` is called by compiled code, an `@entry` by Python, and a `@hook` by address. The last
two take their types from their annotations.
"""

import copy
import gc
import hashlib
import inspect
import pickle
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, cast

import llvmlite
import numba
from numba.core.caching import FunctionCache
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler
from numba.core.registry import cpu_target
from numba.extending import register_jitable

from pertools.native.structs import HookTable, numba_type
from pertools.support.processes import fork_safe_lock

Function = TypeVar("Function", bound=Callable[..., Any])
_compiling = fork_safe_lock()


class _UnoptimizedLibrary(JITCodeLibrary):
    """LLVM code that is only ever linked into a caller, and is optimized there.

    Numba would optimize it and make machine code of it once more for each level of calls.
    """

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


class _KernelCompiler(Compiler):
    def compile_extra(self, function: Any) -> Any:
        codegen = copy.copy(self.state.targetctx.codegen())
        codegen.set_env = lambda name, environment: None  # It would write to the machine code.
        self.state.library = _UnoptimizedLibrary(codegen, function.__qualname__)
        return super().compile_extra(function)


def kernel(function: Function) -> Function:
    """A function that only other compiled code calls. It is cached as part of its callers."""
    # Unlike njit, this does not compile a second copy for each literal that a caller passes.
    options = {"error_model": "numpy", "no_cfunc_wrapper": True, "pipeline_class": _KernelCompiler}
    return cast(Function, register_jitable(**options)(function))


@cache
def fingerprint() -> str:
    """Differs between any two installations that could not share compiled code."""
    processor = cpu_target.target_context.codegen().magic_tuple()
    settings = numba.config.BOUNDSCHECK, numba.__version__, llvmlite.__version__, processor
    digest, package = hashlib.sha256(repr(settings).encode()), Path(__file__).parents[1]
    for source in sorted([*package.glob("native/*.py"), *package.glob("kernels/*.py")]):
        digest.update(source.read_bytes())
    return digest.hexdigest()[:12]


def _signature(function: Any) -> Any:
    *parameters, result = map(numba_type, inspect.get_annotations(function).values())
    return result(*parameters)


def _compile(decorator: Any, function: Any, **options: Any) -> Any:
    if numba.config.DISABLE_JIT:
        raise RuntimeError("pertools' kernels exist only compiled: unset NUMBA_DISABLE_JIT")
    # Numba names a cache file after the function and watches only that function's own source
    # file. With this name, an edit to any kernel that it calls is a miss too, and machines
    # that share a folder never share a file.
    function.__qualname__ = f"{function.__name__}_{fingerprint()}"

    def compiled(*, cached: bool) -> Any:
        return decorator(_signature(function), cache=cached, error_model="numpy", **options)(
            function
        )

    with _compiling:
        collecting = gc.isenabled()
        try:
            gc.disable()  # Compiling makes millions of objects, and each collection walks them.
            try:
                return compiled(cached=True)
            except (EOFError, pickle.UnpicklingError):  # A crash left a cache file half written.
                FunctionCache(function).flush()
                return compiled(cached=True)
        except (RuntimeError, OSError):  # No folder is writable, or the disk is full.
            return compiled(cached=False)
        finally:
            if collecting:
                gc.enable()


class Entry:
    """A function that Python calls, as `.run(...)`. It compiles at its first use.

    Pass a structure for a structure, and a contiguous array (or None, as empty) for a span.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.run: Callable[..., Any] = self._compile_and_run

    def _compile_and_run(self, *arguments: Any) -> Any:
        self.dispatcher = _compile(numba.njit, self.function, no_cfunc_wrapper=True)
        # There is one signature, so the dispatcher's search for it is skipped.
        self.run = self.dispatcher.get_overload(_signature(self.function))
        return self.run(*arguments)


class Hook:
    """A function that kernels call by address, through a `HookTable`.

    It is compiled once, not again within each caller. A scheme that does not need it never
    enables it, and so never pays for that.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function, self.name = function, function.__name__
        self._compiled: Any = None
        HookTable.signatures[self.name] = _signature(function)

    def address(self) -> int:
        with _compiling:
            self._compiled = self._compiled or _compile(numba.cfunc, self.function)
        return self._compiled.address


entry, hook = Entry, Hook
