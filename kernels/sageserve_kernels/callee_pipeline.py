"""A Numba pipeline for functions that only kernels call.

Numba optimizes each function and generates its machine code, and then does both again inside every caller, at every
depth. This pipeline leaves a function as LLVM IR, so only the kernel that Python calls pays for those steps.
"""

from typing import Any

from numba.core.codegen import JITCodeLibrary, JITCPUCodegen
from numba.core.compiler import Compiler


class _CodegenWithoutEnvironments:
    """A callee has no machine code in which to store its Python environment, and it never reads one."""

    def __init__(self, codegen: JITCPUCodegen) -> None:
        self._codegen = codegen

    def __getattr__(self, name: str) -> Any:
        return getattr(self._codegen, name)

    def set_env(self, name: str, environment: object) -> None: ...


class _UnoptimizedLibrary(JITCodeLibrary):  # type: ignore[misc]
    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout

    def _optimize_final_module(self) -> None: ...

    def _finalize_final_module(self) -> None:
        self._finalized = True


class CalleeCompiler(Compiler):  # type: ignore[misc]
    def compile_extra(self, function: Any) -> Any:
        codegen = _CodegenWithoutEnvironments(self.state.targetctx.codegen())
        self.state.library = _UnoptimizedLibrary(codegen, function.__qualname__)
        return super().compile_extra(function)
