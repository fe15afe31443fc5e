"""What `kernel.compile` returns."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from tiledsl.calling.variants import Variant
from tiledsl.diagnostics import Diagnostic
from tiledsl.ir.launch import LaunchDescription
from tiledsl.ir.text import print_kernel

if TYPE_CHECKING:
    from tiledsl.compiler import Compilation


class CompiledKernel:
    """One variant of a kernel in every form that it takes on the way to a cubin."""

    def __init__(self, variant: Variant, compilation: Compilation) -> None:
        self._variant, self._compilation = variant, compilation
        self.name: str = variant.kernel.name
        self.constants: dict[str, Any] = dict(variant.constants)
        """The value of every constant, including those left to their defaults or to the compiler."""
        self.plan = compilation.plan
        self.advice: list[Diagnostic] = list(compilation.advice)
        self.description: LaunchDescription = compilation.description

    def __repr__(self) -> str:
        return f"<{self.name} compiled for {self.description.arch}>"

    @property
    def ir(self) -> str:
        return print_kernel(self._variant.kernel)

    @property
    def scheduled_ir(self) -> str:
        return print_kernel(self._compilation.scheduled)

    @property
    def llvm(self) -> str:
        return self._compilation.llvm

    @property
    def ptx(self) -> str:
        return self._compilation.ptx

    @property
    def cubin(self) -> bytes:
        return self._compilation.cubin

    @property
    def resources(self) -> Any:
        return self._compilation.resources
