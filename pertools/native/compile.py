"""The three kinds of compiled function, and their cache on disk.

A `@kernel` is called by compiled code, an `@entry` by Python, and a `@hook` by address. The last
two take their types from their annotations.
"""

import copy
import hashlib
import inspect
import pickle
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import llvmlite
import numba
from llvmlite import binding
from numba.core.caching import FunctionCache
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler
from numba.core.registry import cpu_target
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import lower_builtin

from pertools.native.structs import HookTable, numba_type
from pertools.support.processes import fork_safe_lock

Function = TypeVar("Function", bound=Callable[..., Any])
_compiling = fork_safe_lock()
_OPTIONS: dict[str, Any] = {"error_model": "numpy", "_nrt": False}  # No kernel holds an array.
# Numba's passes for closures, array expressions, literals and the like, which no kernel has.
_IDLE_PASSES = {
    *("with_lifting", "inline_closure_likes", "rewrite_semantic_constants", "dead_branch_prune"),
    *("Rewrite dynamic raises", "make_function_op_code_to_jit_function", "inline_inlinables"),
    *("find_literally", "literal_unroll", "LiteralPropagation", "inline_overloads"),
    *("nopython_rewrites", "generic_rewrites", "reconstruct_ssa", "strip_phis"),
    "ir_legalization",  # It marks where variables die, for reference counting.
}


class _Library(JITCodeLibrary):
    """LLVM code that is optimized once, as a whole. Numba would make three rounds of it."""

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout

    def _optimize_final_module(self) -> None:
        for function in self._final_module.functions:
            # A kernel that was linked in. With any symbol left, the loader would hand this copy,
            # whose arguments LLVM is free to change, to users' compiled code too.
            if function.linkage == binding.Linkage.linkonce_odr:
                function.linkage = "private"
        tuning = binding.create_pipeline_tuning_options(speed_level=3)
        # Unrolled loops take longer to compile, and here are no faster.
        tuning.loop_unrolling = tuning.loop_interleaving = False
        passes = binding.create_pass_builder(self._codegen._tm, tuning)
        passes.getModulePassManager().run(self._final_module, passes)


class _KernelLibrary(_Library):
    """It is only ever linked into a caller, so it needs no machine code of its own."""

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


class _Compiler(Compiler):
    def define_pipelines(self) -> Any:
        (pipeline,) = super().define_pipelines()
        pipeline.passes = [step for step in pipeline.passes if step[0].name() not in _IDLE_PASSES]
        pipeline.finalize()
        return [pipeline]

    def compile_extra(self, function: Any) -> Any:
        self.state.library = self.new_library(function.__qualname__)
        return super().compile_extra(function)

    def new_library(self, name: str) -> _Library:
        library = _Library(self.state.targetctx.codegen(), name)
        library.enable_object_caching()
        return library


class _KernelCompiler(_Compiler):
    def new_library(self, name: str) -> _Library:
        codegen = copy.copy(self.state.targetctx.codegen())
        codegen.set_env = lambda name, environment: None  # It would write to the machine code.
        return _KernelLibrary(codegen, name)


def kernel(function: Function) -> Function:
    """A function that only other compiled code calls. It is cached as part of its callers."""

    @cache  # With a warm cache none is ever needed, and making them all would slow the import.
    def dispatcher() -> Any:
        options = _OPTIONS | {"no_cfunc_wrapper": True, "no_cpython_wrapper": True}
        return numba.njit(function, pipeline_class=_KernelCompiler, **options)

    # A call of the dispatcher itself would compile a copy for each literal that is passed.
    class Call(AbstractTemplate):
        key = staticmethod(function)

        def generic(self, kinds: Any, _: Any) -> Any:
            kinds = tuple(map(numba.types.unliteral, kinds))
            dispatcher().compile(kinds)
            return dispatcher().overloads[kinds].signature

    @lower_builtin(function, numba.types.VarArg(numba.types.Any))
    def call(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        compiled = dispatcher().overloads[signature.args]
        context.add_linking_libs([compiled.library])
        return context.call_internal(builder, compiled.fndesc, signature, values)

    infer_global(function, numba.types.Function(Call))
    return function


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

    options |= _OPTIONS | {"pipeline_class": _Compiler}

    def compiled(*, cached: bool) -> Any:
        return decorator(_signature(function), cache=cached, **options)(function)

    with _compiling:
        try:
            try:
                return compiled(cached=True)
            except (EOFError, pickle.UnpicklingError):  # A crash left a cache file half written.
                FunctionCache(function).flush()
                return compiled(cached=True)
        except (RuntimeError, OSError):  # No folder is writable, or the disk is full.
            return compiled(cached=False)


class entry:
    """A function that Python calls, as `.run(...)`. It compiles at its first use.

    Pass a structure for a structure, and a contiguous array (or None, as empty) for a span.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.run: Callable[..., Any] = lambda *arguments: self.compiled()(*arguments)
        self.dispatcher: Any = None

    def compiled(self) -> Callable[..., Any]:
        """`run` as machine code, within which Python handles no interrupt."""
        if self.dispatcher is None:
            dispatcher = _compile(numba.njit, self.function, no_cfunc_wrapper=True)
            # The dispatcher itself could not tell the types of structures and spans.
            self.run = dispatcher.get_overload(_signature(self.function))
            self.dispatcher = dispatcher
        return self.run


class hook:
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
