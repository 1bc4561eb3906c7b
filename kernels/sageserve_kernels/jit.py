"""Numba decorators, cache invalidation and intrinsics."""

import hashlib
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any, cast

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils, event
from numba.extending import intrinsic

from sageserve_kernels.blocking_hook import require_blocking_allowed
from sageserve_kernels.callee_pipeline import CalleeCompiler

_OPTIONS: dict[str, Any] = {"error_model": "numpy", "no_rewrites": True, "no_cfunc_wrapper": True}


def kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a function that runs without the GIL and without bounds checks."""
    # Numba invalidates its cache by this function's file only, so add a hash of its dependencies to the name.
    function.__qualname__ += f"_{_hash_dependencies(function.__module__)}"
    compiled = numba.njit(nogil=True, _nrt=True, **_OPTIONS)(function)
    # Without a writable directory Numba cannot cache, and each process compiles again.
    with suppress(RuntimeError):
        compiled.enable_caching()
    return cast(Function, compiled)


def inlined[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a function that is inlined into calling kernels. It has no reference counting, so it cannot allocate."""
    return _compile_callee(function, forceinline=True)


def helper[Function: Callable[..., Any]](function: Function) -> Function:
    """Like `inlined`, but without forced inlining. For functions that are long or rarely called."""
    return _compile_callee(function, forceinline=False)


def allocating_helper[Function: Callable[..., Any]](function: Function) -> Function:
    """Like `helper`, but with reference counting, so it can allocate and return arrays."""
    return _compile_callee(function, forceinline=False, counts_references=True)


def _compile_callee[Function: Callable[..., Any]](
    function: Function, forceinline: bool, counts_references: bool = False
) -> Function:
    """Signed integer arguments are widened to int64, or Numba would compile again for each width and each literal."""
    options = {"forceinline": forceinline, "_nrt": counts_references, "no_cpython_wrapper": True, **_OPTIONS}
    dispatcher = numba.njit(pipeline_class=CalleeCompiler, **options)(function)
    get_call_template = dispatcher.get_call_template

    def widen(argument: Any) -> Any:
        argument = numba.types.unliteral(argument)
        return numba.int64 if isinstance(argument, numba.types.Integer) and argument.signed else argument

    dispatcher.get_call_template = lambda args, kwargs: get_call_template(tuple(map(widen, args)), kwargs)
    return cast(Function, dispatcher)


class _BlockingGuard(event.Listener):  # type: ignore[misc]
    """Compiling a kernel, or loading one from the cache, blocks its thread."""

    def on_start(self, _: object) -> None:
        require_blocking_allowed()

    def on_end(self, _: object) -> None: ...


event.register("numba:compiler_lock", _BlockingGuard())


def listen_for_first_compile(notify: Callable[[], object]) -> AbstractContextManager[object]:
    """Call `notify` once, at the block's first miss in Numba's cache, in any thread."""

    class FirstCompile(event.Listener):  # type: ignore[misc]
        def on_start(self, _: object) -> None:
            notify_once()

        def on_end(self, _: object) -> None: ...

    notify_once = cache(notify)
    return cast(AbstractContextManager[object], event.install_listener("numba:compile", FirstCompile()))


@cache
def _hash_dependencies(module_name: str) -> str:
    """Return a hash of the module's constants and, transitively, the source of the compiled code that it imports."""
    digest = hashlib.sha256(Path(__file__).read_bytes())
    for name, value in list(vars(sys.modules[module_name]).items()):
        source = _find_defining_module(value)
        if _is_constant(value) and not name.startswith("__"):
            digest.update(repr(value).encode())
        elif source != module_name and source.startswith("sageserve"):
            digest.update(Path(str(sys.modules[source].__file__)).read_bytes() + _hash_dependencies(source).encode())
    return digest.hexdigest()[:8]


def _is_constant(value: object) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_constant, value))
    return isinstance(value, int | float | str | bytes | np.generic | np.dtype)


def _find_defining_module(value: Any) -> str:
    """Return the module of a compiled helper or a NamedTuple class, a module's own name, or else ""."""
    if isinstance(value, ModuleType):
        return value.__name__
    if isinstance(value, type) and issubclass(value, tuple):
        return value.__module__
    return str(value.py_func.__module__) if hasattr(value, "py_func") else ""


def _emit_address(context: Any, builder: Any, signature: Any, arguments: Any, pointer_type: Any) -> Any:
    data = context.make_array(signature.args[0])(context, builder, arguments[0]).data
    return builder.bitcast(builder.gep(data, [arguments[1]]), pointer_type)


def _prefetch(typing_context: Any, array: Any, index: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        address = _emit_address(context, builder, signature, arguments, cgutils.voidptr_t)
        function_type = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, *[cgutils.int32_t] * 3])
        instruction = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
        read_access, high_locality, data_cache = (cgutils.int32_t(flag) for flag in (0, 3, 1))
        builder.call(instruction, [address, read_access, high_locality, data_cache])
        if isinstance(array.dtype, numba.types.Record):  # a record may span two cache lines
            last_byte = builder.gep(address, [cgutils.intp_t(array.dtype.size - 1)])
            builder.call(instruction, [last_byte, read_access, high_locality, data_cache])

    return numba.void(array, numba.int64), emit


def _read_word(typing_context: Any, array: Any, index: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(_emit_address(context, builder, signature, arguments, ir.IntType(64).as_pointer()), align=1)

    return numba.uint64(array, numba.int64), emit


# prefetch(array, flat_index) starts loading that element. An out-of-range index is harmless.
prefetch: Callable[[Any, Any], None] = intrinsic(_prefetch)
# read_word(bytes, index) loads eight bytes at index, unaligned. All must be in range.
read_word: Callable[[Any, int], Any] = intrinsic(_read_word)
