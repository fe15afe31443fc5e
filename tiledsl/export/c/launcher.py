"""The header and the source of a C launcher."""

from __future__ import annotations

import itertools
import re
import textwrap
from collections.abc import Iterable, Sequence
from importlib import resources
from pathlib import Path
from typing import NamedTuple

from tiledsl.diagnostics import Code, error
from tiledsl.export.c.expressions import Evaluator, bits_of
from tiledsl.export.c.spelling import escaped, quoted, scalar_type, stem
from tiledsl.export.overlaps import disjoint_pairs
from tiledsl.ir.launch import (
    MAX_MAP_SIZE,
    MAX_MAP_STRIDE_BYTES,
    AddressParameter,
    Argument,
    Expression,
    Launch,
    LaunchDescription,
    Repeat,
    ScalarParameter,
    TensorMapParameter,
)
from tiledsl.ir.types import ArrayType
from tiledsl.runtime.parameters import BACKED_BYTES, BACKED_FLAG, misjudges_maps
from tiledsl.runtime.programs import order_of
from tiledsl.runtime.workspaces import POOL_KEPT_BYTES
from tiledsl.targets import find_target

SUFFIXES = (".c", ".h")
_SUPPORT = ("errors.c", "numbers.c", "arrays.c", "driver.c")
_FACTS = ("aligned", "whole", "mappable", "even")


class Files(NamedTuple):
    header: str
    source: str
    """It begins with the header's text, so it does not depend on what the header is called."""


def paths_for(path: Path) -> tuple[Path, Path]:
    """The paths of the header and the source, given either or their common stem."""
    base = path.with_suffix("") if path.suffix in SUFFIXES else path
    return Path(f"{base}.h"), Path(f"{base}.c")


def check_name(name: object) -> None:
    if name is not None and not (isinstance(name, str) and re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII)):
        raise error(Code.ARGUMENTS, f"the name of a C launcher must be an identifier, found {name!r}")


def generate(description: LaunchDescription, cubin: bytes, name: str | None = None) -> Files:
    """The functions are called `NAME_launch` and `NAME_error`."""
    check_name(name)
    name = name or stem(description.interface.name, "kernel")
    header, arguments = _header(description, name), description.interface.arguments
    kernels = (
        f"    {{{quoted(k.symbol)}, {k.threads}, {k.shared_bytes}, {k.resident}, {k.cluster}, "
        f"{k.dependent:d}, {k.cooperative:d}}},"
        for k in description.launches
    )
    lines = [
        header,
        *(f"#include <{library}.h>" for library in ("math", "stdarg", "stdatomic", "stdio", "stdlib", "string")),
        "",
        f"#define TD_KERNELS {len(description.launches)}",
        f"#define TD_MAX_RANK {max([1, *(argument.type.rank for argument in arguments)])}",
        f"#define TD_MAX_MAP_SIZE INT64_C({MAX_MAP_SIZE})",
        f"#define TD_MAX_MAP_STRIDE INT64_C({MAX_MAP_STRIDE_BYTES})",
        f"#define TD_MISJUDGES_MAPS {int(misjudges_maps(find_target(description.arch).compute_capability))}",
        f"#define TD_BACKED_BYTES {BACKED_BYTES}",
        f"#define TD_BACKED_FLAG UINT64_C({BACKED_FLAG})",
        f"#define TD_POOL_KEPT_BYTES UINT64_C({POOL_KEPT_BYTES})",
        "",
        *(resources.files(__package__).joinpath("support", file).read_text() for file in _SUPPORT),
        "static const td_kernel td_kernels[] = {",
        *kernels,
        "    {NULL, 0, 0, 0, 0, 0, 0},",
        "};",
        "",
        "static _Alignas(64) const unsigned char td_cubin[] = {",
        *(f"    {','.join(map(str, cubin[at : at + 32]))}," for at in range(0, len(cubin), 32)),
        "};",
        "",
        f"const char *{name}_error(void) {{ return td_message; }}",
        "",
        _prototype(name, arguments, [f"a{number}" for number in range(len(arguments))]) + " {",
        *(f"    {line}" for line in _Body(description).lines),
        "}",
        "",
    ]
    return Files(header, "\n".join(lines))


def _prototype(name: str, arguments: Sequence[Argument], variables: Sequence[str]) -> str:
    types = (
        f"tiledsl_array{a.type.rank}" if isinstance(a.type, ArrayType) else scalar_type(a.type.dtype) for a in arguments
    )
    parameters = (f"{kind} {variable}" for kind, variable in zip(types, variables, strict=True))
    return f"CUresult {name}_launch({', '.join(['CUstream stream', *parameters])})"


def _requirements(argument: Argument) -> str:
    found, notes = argument.type, ["written"] * argument.written
    if isinstance(found, ArrayType):
        notes += [f"address a multiple of {argument.alignment} bytes"] * (argument.alignment > found.dtype.itemsize)
        notes += [f"stride 1 along axis {found.unit_axis}"] * (found.unit_axis is not None)
        notes += ["address and other strides in multiples of 16 bytes"] * found.aligned
        notes += ["that axis a multiple of 16 bytes long"] * found.whole
        notes += ["positive strides and sizes below 2^31"] * found.mappable
        notes += ["address, other strides and that axis in multiples of two elements"] * found.even
        notes += [f"the same array as {found.same_as}"] * bool(found.same_as)
    return escaped("; ".join([str(found), *notes]))


def _header(description: LaunchDescription, name: str) -> str:
    interface, variables = description.interface, list[str]()
    for argument in interface.arguments:
        variable = stem(argument.name, "argument")
        while f"{variable}_" in variables:
            variable += str(len(variables))
        variables.append(f"{variable}_")
    title = f"The kernel `{escaped(interface.name)}` for {escaped(description.arch)}, written by tiledsl."
    lines = [f"/* {title} Link with -lcuda -lm. */", f"#ifndef TILEDSL_{name}_H", f"#define TILEDSL_{name}_H", ""]
    lines += ["#include <cuda.h>", "#include <stdbool.h>", "#include <stdint.h>", ""]
    for rank in sorted({a.type.rank for a in interface.arguments if isinstance(a.type, ArrayType)}):
        layout = f" int64_t shape[{rank}], strides[{rank}];" * bool(rank)
        lines += [f"#ifndef TILEDSL_ARRAY{rank}", f"#define TILEDSL_ARRAY{rank}"]
        lines += ["/* Strides count elements. */"] * bool(rank)
        lines += [f"typedef struct {{ CUdeviceptr data;{layout} }} tiledsl_array{rank};", "#endif", ""]
    notes = [f"{v}: {_requirements(a)}" for v, a in zip(variables, interface.arguments, strict=True)]
    wrapped = (textwrap.wrap(note, 110, subsequent_indent="    ", break_long_words=False) for note in notes)
    lines += ["#ifdef __cplusplus", 'extern "C" {', "#endif", ""]
    lines += [
        "/* Puts the kernel on `stream`, in that stream's context, and does not wait. Any thread may call this.",
        " * Arguments that break a rule below, fail one of the kernel's asserts, or overlap a written array give",
        " * CUDA_ERROR_INVALID_VALUE, and nothing is launched.",
        " *",
        *(f" *   {line}" for note in wrapped for line in note),
        " */",
        _prototype(name, interface.arguments, variables) + ";",
        "",
        "/* Why this thread's last call failed, or an empty string. */",
        f"const char *{name}_error(void);",
        "",
    ]
    return "\n".join([*lines, "#ifdef __cplusplus", "}", "#endif", "#endif", ""])


def _array_of(kind: str, items: Iterable[object]) -> str:
    """A pointer to an array of the items, and their count."""
    listed = list(map(str, items))
    return f"(const {kind}[]){{{', '.join(listed)}}}, {len(listed)}" if listed else "NULL, 0"


class _Body:
    """The statements of the launch function. `aN` is an argument, and `xN` describes it to the support code."""

    def __init__(self, description: LaunchDescription) -> None:
        interface = self._interface = description.interface
        numbers = {argument.name: number for number, argument in enumerate(interface.arguments)}
        self._variables = {name: f"a{number}" for name, number in numbers.items()}
        self._types = {a.name: a.type for a in interface.arguments if isinstance(a.type, ArrayType)}
        self._views = {name: f"x{numbers[name]}" for name in self._types}
        self._addresses = {name: f"a{numbers[name]}.data" for name in self._types}
        self.lines = [
            "td_message[0] = 0;",
            *(f"(void){v};" for n, v in self._variables.items() if n not in self._types),
        ]
        self._evaluate = Evaluator(self._variables, self.lines)
        self._check_arrays()
        self._check_asserts()
        self._check_overlaps()
        self.lines.append(f"td_call call = td_begin(stream, td_cubin, td_kernels, {int(bool(interface.workspaces))});")
        for number, workspace in enumerate(interface.workspaces):
            sizes, variable = self._counts(workspace.sizes), self._addresses.setdefault(workspace.name, f"w{number}")
            allocation = f"td_allocate(&call, {sizes}, {workspace.dtype.itemsize}, {int(workspace.zero)})"
            self.lines.append(f"const CUdeviceptr {variable} = {allocation};")
        self.lines += ["call.is_first_phase = true;"] * bool(description.program)
        self._program(order_of(description), description.launches, 0)
        self.lines += [f"td_release(&call, {self._addresses[each.name]});" for each in interface.workspaces]
        self.lines.append("return td_end(&call);")

    def _counts(self, expressions: Sequence[Expression]) -> str:
        values = (
            self._evaluate(f) if f[-1].dtype.kind == "int" else f"td_count({self._evaluate(f)})" for f in expressions
        )
        return _array_of("int64_t", values)

    def _check_arrays(self) -> None:
        sizes: dict[str, tuple[str, str]] = {}
        alignments = {a.name: max(a.alignment, a.type.dtype.itemsize) for a in self._interface.arguments}
        for name, declared in self._types.items():
            variable, view = self._variables[name], self._views[name]
            layout = f"{variable}.shape, {variable}.strides" if declared.rank else "NULL, NULL"
            fields = f"{quoted(name)}, {declared.rank}, {declared.dtype.itemsize}, {variable}.data, {layout}"
            self.lines.append(f"const td_array {view} = {{{fields}}};")
            for axis, size in enumerate(declared.shape):
                here = (f"{variable}.shape[{axis}]", f"{name}.shape[{axis}]")
                wanted, reason = sizes.setdefault(size, here) if isinstance(size, str) else (f"INT64_C({size})", None)
                if wanted != here[0]:
                    why = f", as `{reason}` is" if reason else ""
                    self.lines.append(f"TD_TRY(td_check_size(&{view}, {axis}, {wanted}, {quoted(why)}));")
            facts = " | ".join(f"TD_{fact.upper()}" for fact in _FACTS if getattr(declared, fact)) or 0
            unit_axis = -1 if declared.unit_axis is None else declared.unit_axis
            self.lines.append(f"TD_TRY(td_check_layout(&{view}, {alignments[name]}, {unit_axis}, {facts}));")
            if declared.same_as:
                self.lines.append(f"TD_TRY(td_check_same(&{view}, &{self._views[declared.same_as]}));")

    def _check_asserts(self) -> None:
        for check in self._interface.checks:
            place = f" ({Path(check.location.file).name}:{check.location.line})" if check.location else ""
            message = "the arguments fail an assertion" + f": {check.message}" * bool(check.message) + place
            holds = self._evaluate(check.condition)
            self.lines.append(f'if (!{holds}) return td_refuse("%s", {quoted(message)});')

    def _check_overlaps(self) -> None:
        views = self._views
        self.lines += [f"TD_TRY(td_check_itself(&{views[a.name]}));" for a in self._interface.arguments if a.written]
        self.lines += [f"TD_TRY(td_check_apart(&{views[a]}, &{views[b]}));" for a, b in disjoint_pairs(self._interface)]

    def _program(self, steps: Sequence[int | Repeat], launches: Sequence[Launch], depth: int) -> None:
        for each in steps:
            if isinstance(each, int):
                self._launch(each, launches[each])
                continue
            start, stop, step = map(outer := self._evaluate, (each.start, each.stop, each.step))
            trips, index = f"td_trips({start}, {stop}, {step})", f"i{depth}"
            self.lines.append(f"for (uint64_t t{depth} = 0; t{depth} < {trips} && !call.status; t{depth}++) {{")
            first, self._evaluate = len(self.lines), outer.inside({each.index: index})
            self.lines += [
                f"const int64_t {index} = (int64_t)((uint64_t){start} + t{depth} * (uint64_t){step});",
                f"(void){index};",
            ]
            self._program(each.body, launches, depth + 1)
            self.lines[first:], self._evaluate = [*(f"    {line}" for line in self.lines[first:]), "}"], outer

    def _launch(self, number: int, launch: Launch) -> None:
        blocks, inside = f"td_blocks(&call, {number}, {self._counts(launch.grid)})", []
        for position, parameter in enumerate(launch.parameters):
            if isinstance(parameter, ScalarParameter):
                bits = bits_of(self._evaluate(parameter.value), parameter.value[-1].dtype)
                inside.append(f"uint64_t p{position} = {bits};")
            elif isinstance(parameter, AddressParameter):
                inside.append(f"uint64_t p{position} = {self._addresses[parameter.array]};")
            else:
                inside += [f"CUtensorMap p{position};", f"td_map(&call, &p{position}, {self._map(parameter)});"]
        pointers = [*(f"&p{position}" for position in range(len(launch.parameters))), "NULL"]
        inside.append(f"td_start(&call, {number}, blocks{number}, (void *[]){{{', '.join(pointers)}}});")
        self.lines += [f"const unsigned blocks{number} = {blocks};", f"if (blocks{number}) {{"]
        self.lines += [*(f"    {line}" for line in inside), "}"]

    def _map(self, parameter: TensorMapParameter) -> str:
        dtype = parameter.view or self._types[parameter.array].dtype
        element = dtype.name.upper() if parameter.adds and dtype.is_float else f"UINT{8 * dtype.itemsize}"
        swizzle = f"{parameter.swizzle}B" if parameter.swizzle else "NONE"
        columns = itertools.zip_longest(parameter.axes, parameter.box, parameter.steps, fillvalue=1)
        sides = (f"{{{axis}, {side}, {step}}}" for axis, side, step in columns)
        kinds = f"CU_TENSOR_MAP_DATA_TYPE_{element}, CU_TENSOR_MAP_SWIZZLE_{swizzle}"
        layout = f"(const td_side[]){{{', '.join(sides)}}}, {self._counts(parameter.extents)}, {parameter.offset:d}"
        rest = f"{self._counts(parameter.strides)}, {self._counts(parameter.corners)}"
        return f"&{self._views[parameter.array]}, {kinds},\n               {layout}, {rest}"
