"""Compiler pipelines that optimize a kernel and its callees once, as one LLVM module.

By default, numba optimizes every function several times and generates machine code for it, and then does both again in
each caller that inlines it.
"""

from collections.abc import Iterator
from typing import Any

from llvmlite import binding
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler


class _KernelLibrary(JITCodeLibrary):
    """The LLVM code of one kernel for one signature."""

    def _optimize_functions(self, module: Any) -> None:
        """Remove the stack slots and unused values that make up most of numba's output."""
        module.data_layout = self._codegen._data_layout
        passes = binding.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.add_aggressive_dce_pass()
        passes.add_simplify_cfg_pass()
        passes.add_refprune_pass()
        passes.run(module, self._codegen._pass_builder())


class _CalleeLibrary(_KernelLibrary):
    """Code that is neither linked nor optimized until an `_EntryLibrary` includes it."""

    def finalize(self) -> None:
        self._finalized = True


class _EntryLibrary(_KernelLibrary):
    """Code that Python calls, with all of its direct and indirect callees."""

    def finalize(self) -> None:
        # The linker skips a definition that nothing references yet, so each library must follow all of its callers.
        self._linking_libraries = list(_list_callees_first(self, set()))[-2::-1]
        super().finalize()

    def _optimize_final_module(self) -> None:
        passes, pass_builder = self._codegen._module_pass_manager()
        passes.run(self._final_module, pass_builder)


def _list_callees_first(library: Any, visited: set[Any]) -> Iterator[Any]:
    """Yield the libraries that `library` needs, in post-order, and then `library`."""
    visited.add(library)
    if isinstance(library, _KernelLibrary):  # numba's own libraries already contain their callees
        for callee in library._linking_libraries:
            if callee not in visited:
                yield from _list_callees_first(callee, visited)
    yield library


class EntryCompiler(Compiler):
    """Compiles a kernel to machine code."""

    def compile_extra(self, function: Any) -> Any:
        self.state.library = _EntryLibrary(self.state.targetctx.codegen(), function.__qualname__)
        self.state.library.enable_object_caching()
        return super().compile_extra(function)


class CalleeCompiler(Compiler):
    """Compiles a kernel only as far as LLVM code, for other kernels to include."""

    def compile_extra(self, function: Any) -> Any:
        library = _CalleeLibrary(self.state.targetctx.codegen(), function.__qualname__)
        self.state.library = library
        self.state.flags.no_compile = True
        compiled = super().compile_extra(function)
        # numba looks up a callee by its entry point. There is none, so the library serves as the key.
        self.state.targetctx.insert_user_function(library, compiled.fndesc, [library])
        return compiled._replace(entry_point=library)
