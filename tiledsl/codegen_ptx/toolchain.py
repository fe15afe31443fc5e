"""LLVM, which turns our module into PTX, and ptxas, which turns that into a cubin."""

from __future__ import annotations

import functools
import re
import signal
import subprocess
import tempfile
import threading
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tiledsl.codegen_ptx.ptxas_errata import respell_negations
from tiledsl.codegen_ptx.toolkits import find_ptxas, find_tool
from tiledsl.diagnostics import Code, Error, Location, error
from tiledsl.ir.limits import MAX_PARAMETER_BYTES
from tiledsl.targets import Target

_TOOL_SECONDS = 300
_TENSOR_MAP_BYTES = 128
_LLVM = threading.Lock()
_SIGNALS = {
    "SIGKILL": "the system may have run out of memory; free some, or compile a smaller kernel",
    "SIGXFSZ": "raise the limit on the size of files, `ulimit -f`",
    "SIGXCPU": "raise the limit on CPU time, `ulimit -t`",
    **dict.fromkeys(
        ["SIGSEGV", "SIGABRT", "SIGBUS", "SIGILL", "SIGFPE"],
        "it crashed; check the limits on memory and stack, `ulimit -v` and `ulimit -s`, or else please report this",
    ),
}


def _without_family(target: Target) -> tuple[str, int]:
    """The architecture and PTX version for tools that predate families such as `sm_100f`, which came with CUDA 12.9."""
    return target.ptx_arch.replace("f", "a"), min(target.ptx_version, 87)


def _with_header(ptx: str, arch: str, version: int) -> str:
    header = f".version {version // 10}.{version % 10}\n.target {arch}"
    return re.sub(r"^\.version \S+\n\.target \w+", header, ptx, count=1, flags=re.MULTILINE)


@functools.cache
def _machine(target: Target) -> Any:
    import llvmlite.binding as llvm

    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    has_families = llvm.llvm_version_info >= (21,)
    arch, version = (target.ptx_arch, target.ptx_version) if has_families else _without_family(target)
    triple = llvm.Target.from_triple("nvptx64-nvidia-cuda")
    return triple.create_target_machine(cpu=arch, features=f"+ptx{version}", opt=2)


@functools.cache
def _libdevice(names: frozenset[str], target: Target) -> bytes:
    """The few functions of libdevice that a kernel calls, so that the rest is not optimised only to be dropped."""
    import llvmlite.binding as llvm

    library = llvm.parse_bitcode(
        find_tool("nvvm/libdevice/libdevice.10.bc", "nvidia-nvvm").read_bytes(), llvm.create_context()
    )
    library.triple, library.data_layout = "nvptx64-nvidia-cuda", str(_machine(target).target_data)
    for function in library.functions:
        if not function.is_declaration and function.name not in names:
            function.linkage = "internal"
    passes = llvm.create_new_module_pass_manager()
    passes.add_global_dead_code_eliminate_pass()
    passes.run(library, llvm.create_pass_builder(_machine(target), llvm.create_pipeline_tuning_options()))
    return bytes(library.as_bitcode())


def _check_parameters(module: Any) -> None:
    """ptxas would object too, but only after LLVM has spent minutes on such a kernel."""
    for function in (function for function in module.functions if not function.is_declaration):
        types = [str(argument.type) for argument in function.arguments]
        size = sum(_TENSOR_MAP_BYTES if name == "ptr" else int(name[1:]) // 8 for name in types)
        if size > MAX_PARAMETER_BYTES:
            message = f"the kernel's arguments take {size} bytes, and a launch can pass {MAX_PARAMETER_BYTES}"
            help = "an array takes 8 for its address and for each size and stride, or 128 by TMA; pass fewer arrays"
            raise error(Code.LIMIT, message, help=help)


NEXT_MODULE = "\n; The next module, which is linked with those above\n"


def to_ptx(text: str, target: Target) -> str:
    import llvmlite.binding as llvm

    with _LLVM:
        machine, context = _machine(target), llvm.create_context()
        module, *others = (llvm.parse_assembly(part, context) for part in text.split(NEXT_MODULE))
        for each in module, *others:
            each.data_layout = str(machine.target_data)
            each.verify()
            _check_parameters(each)
        for each in others:
            module.link_in(each)
        if names := frozenset(re.findall(r"^declare \w+ @(__nv_\w+)", text, re.MULTILINE)):
            module.link_in(llvm.parse_bitcode(_libdevice(names, target), context))
            for name in names:
                module.get_function(name).linkage = "internal"
        options = llvm.create_pipeline_tuning_options(speed_level=1)
        options.loop_unrolling = options.loop_vectorization = options.slp_vectorization = False
        builder = llvm.create_pass_builder(machine, options)
        builder.getModulePassManager().run(module, builder)
        ptx = str(machine.emit_assembly(module))
    return respell_negations(_with_header(ptx, target.ptx_arch, target.ptx_version))


@dataclass(frozen=True)
class Assembly:
    cubin: bytes
    registers: int
    spill_bytes: int
    serialised: str | None
    """Why ptxas made every wgmma wait for the one before, if it did."""


def run_tool(tool: Path, arguments: list[str], folder: str) -> subprocess.CompletedProcess[str]:
    try:
        done = subprocess.run(
            [tool, *arguments], cwd=folder, capture_output=True, text=True, errors="replace", timeout=_TOOL_SECONDS
        )
    except (OSError, subprocess.TimeoutExpired) as failure:
        raise error(Code.ASSEMBLER, f"{tool.name} did not finish: {failure}") from None
    if (number := -done.returncode) > 0:
        name = next((known.name for known in signal.Signals if known == number), f"signal {number}")
        message = f"{tool.name} was killed by {name} ({signal.strsignal(number)})"
        said = f": {done.stderr.strip()}" * bool(done.stderr.strip())
        raise error(Code.ASSEMBLER, message + said, help=_SIGNALS.get(name, "another process stopped it; try again"))
    if done.returncode and not done.stderr.strip():
        raise error(Code.ASSEMBLER, f"{tool.name} failed with exit status {done.returncode}, and gave no reason")
    return done


def assemble(ptx: str, target: Target, blocks: int = 0) -> Assembly:
    """With `blocks`, ptxas leaves registers for that many on an SM."""
    ptxas = find_ptxas()
    arch, version = (target.ptx_arch, target.ptx_version) if ptxas.version >= (12, 9) else _without_family(target)
    flags = [f"-arch={arch}", "-v", "-lineinfo", *[f"--minnctapersm={blocks}"] * bool(blocks)]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.ptx").write_text(_with_header(ptx, arch, version))
        done = run_tool(ptxas.path, [*flags, "kernel.ptx", "-o", "kernel.cubin"], folder)
        if done.returncode:
            raise _rejection(done.stderr, ptx)
        cubin = Path(folder, "kernel.cubin").read_bytes()
    registers, spills = (
        re.findall(pattern, done.stderr) for pattern in (r"Used (\d+) registers", r"(\d+) bytes spill stores")
    )
    serialised = re.search(
        r"wgmma.mma_async instructions are serialized due to (.*?)(?: in the function|$)", done.stderr, re.MULTILINE
    )
    return Assembly(cubin, max(map(int, registers)), sum(map(int, spills)), serialised[1] if serialised else None)


def _rejection(report: str, ptx: str) -> Error:
    """ptxas's first complaint, at the source line of the instruction. It is usually about `inline_ptx`."""
    crowded = re.search(r"Insufficient registers \((\d+)\) to compile instruction at line (\d+)", report)
    if crowded:
        message = f"this operation needs more registers at once than the {crowded[1]} that each thread has"
        return error(Code.REGISTERS, message, _source_of(ptx, int(crowded[2])), "use smaller tiles")
    complaint = re.search(r"line (\d+); \w+\s*: (.*)", report)
    if not complaint:
        return error(Code.ASSEMBLER, f"ptxas failed: {report.strip()}")
    return error(Code.ASSEMBLER, f"ptxas refused an instruction: {complaint[2]}", _source_of(ptx, int(complaint[1])))


def _source_of(ptx: str, line: int) -> Location | None:
    files = dict(re.findall(r'\.file\s+(\d+) "(.*)"', ptx))
    places = re.findall(r"\.loc\s+(\d+) (\d+) (\d+)", "\n".join(ptx.splitlines()[:line]))
    return next((Location(files[file], int(row), int(column)) for file, row, column in reversed(places)), None)
