"""What `kernel.compile` returns."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tiledsl.diagnostics import Code, Diagnostic, error
from tiledsl.files import write_file
from tiledsl.ir.launch import LaunchDescription
from tiledsl.ir.phases import is_phased
from tiledsl.ir.text import print_kernel
from tiledsl.jit.call_site import errors_at_call_site
from tiledsl.jit.sizes import checked_sizes, checked_tables, pitches_of, size_names, sizes_of
from tiledsl.jit.specialization import Specialization
from tiledsl.passes.plan import AutoSize, Plan
from tiledsl.runtime.arrays import Arguments, Array

if TYPE_CHECKING:
    from tiledsl.compiler import Compilation, Resources
    from tiledsl.passes.scheduler.cost_model import Estimate


@dataclass(frozen=True)
class Prediction:
    """What the cost model expects of one launch."""

    seconds: float
    bottleneck: str
    flop: float
    bytes: float
    """That must cross to or from global memory."""
    prologue: float
    epilogue: float
    """The shares of a grid iteration's time that come before its first loop and after its last; 0 if it has no loop."""
    _work: Mapping[str, float] = field(repr=False, compare=False)
    """The model's own terms, which `benchmarks/cost_model.py` fits prices to."""


class CompiledKernel:
    """One specialization of a kernel in every form that it takes on the way to a cubin."""

    def __init__(
        self,
        specialization: Specialization,
        compilation: Compilation,
        arguments: Arguments | None = None,
        tiles: Mapping[str, int] | None = None,
    ) -> None:
        self._arguments = {k: v.disowned() if isinstance(v, Array) else v for k, v in (arguments or {}).items()}
        self._pitches = pitches_of(self._arguments)
        self._specialization, self._compilation = specialization, compilation
        self._scheduled, self._description = compilation.scheduled, compilation.description
        self.name: str = specialization.kernel.name
        self.arch: str = compilation.description.arch
        self.constants: dict[str, Any] = dict(specialization.constants)
        """The value of every constant, including those left to their defaults or to the compiler."""
        self.sizes: dict[str, int] = sizes_of(specialization.kernel, self._arguments)
        """The sizes and integer scalars of the real arguments that it was compiled for, by their names in `ir`."""
        self.plan: Plan = replace(compilation.plan, sizes=tuple(AutoSize(*each) for each in (tiles or {}).items()))

    @cached_property
    def advice(self) -> list[Diagnostic]:
        """With real arguments, it includes what holds only at their sizes."""
        advice, kernel = list(self._compilation.advice), self._specialization.kernel
        if all(param.name in self._arguments for param in kernel.params) and not is_phased(kernel):
            from tiledsl.advice.calls import Called, advise_on_call

            built, chosen = self._compilation, frozenset(each.size for each in self.plan.sizes)
            expected = self._estimate(self.sizes, self._pitches)
            call = Called(kernel, self._scheduled, built.target, built.warps, self._arguments, expected, chosen)
            advice += advise_on_call(call)
        return advice

    def _estimate(self, sizes: Mapping[str, Any], pitches: Mapping[str, int], sm_count: int | None = None) -> Estimate:
        from tiledsl.passes.scheduler.cost_model import Call

        model = self._compilation.model
        return model.predict(Call(sizes, pitches, model.target.cluster_sms(sm_count)))

    def __repr__(self) -> str:
        return f"<{self.name} compiled for {self.arch}>"

    @errors_at_call_site
    def predict(self, sm_count: int | None = None, /, **sizes: Any) -> Prediction:
        """What the cost model expects of a launch. `sizes` add to, and replace, those of the real arguments.

        They may also give, as a NumPy array or a list, the contents of an integer array that loops take bounds from.
        """
        kernel = self._specialization.kernel
        tables = checked_tables(kernel, sizes)
        known = self.sizes | checked_sizes(kernel, {k: v for k, v in sizes.items() if k not in tables}) | tables
        if missing := [name for name in size_names(kernel) if name not in known]:
            advice = f"give each by name, as in `predict({missing[0]}=4096)`"
            raise error(Code.ARGUMENTS, f"a prediction needs the sizes {', '.join(missing)}", help=advice)
        if sm_count is not None and (type(sm_count) is not int or sm_count < 1):
            raise error(Code.ARGUMENTS, f"the number of SMs must be an integer from 1, found {sm_count!r}")
        found = self._estimate(known, {} if sizes.keys() - tables else self._pitches, sm_count)
        return Prediction(
            found.seconds, found.bottleneck, found.flop, found.bytes, found.prologue, found.epilogue, found.work
        )

    @errors_at_call_site
    def save(self, path: str | os.PathLike[str], /, *, name: str | None = None) -> None:
        """Write the cubin for `tile.load_compiled`, or if `path` ends in `.c` or `.h`, both files of a C launcher.

        `name` replaces the kernel's own in the C functions, `NAME_launch` and `NAME_error`.
        """
        from tiledsl.export import c, cubins

        if not isinstance(path, str | os.PathLike) or "\0" in os.fspath(path):
            raise error(Code.ARGUMENTS, f"`save` takes a path, found {path!r}")
        if Path(path).suffix in c.SUFFIXES:
            texts = c.generate(self._exported(), self.cubin, name)
            for file, text in zip(c.paths_for(Path(path)), texts, strict=True):
                write_file(file, text)
        elif name is None:
            write_file(Path(path), cubins.pack(self.cubin, self._exported()))
        else:
            raise error(Code.ARGUMENTS, "`name` is for a C launcher, whose path ends in `.c`")

    def _exported(self) -> LaunchDescription:
        self._specialization.ownership.check_every_call()
        return self._description

    @property
    def ir(self) -> str:
        return print_kernel(self._specialization.kernel)

    @property
    def scheduled_ir(self) -> str:
        return print_kernel(self._scheduled)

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
    def sass(self) -> str:
        """The machine code, with its source lines. It needs the extra `tiledsl[sass]`, or a CUDA toolkit."""
        from tiledsl.export.sass import disassemble

        return disassemble(self.cubin)

    @property
    def resources(self) -> Resources:
        return self._compilation.resources
