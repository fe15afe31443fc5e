"""The LLVM module around a kernel's instructions: its signature, its attributes and its line table."""

from __future__ import annotations

from tiledsl.codegen_ptx.context import Context
from tiledsl.codegen_ptx.emitter import quoted
from tiledsl.ir.launch import Launch, TensorMapParameter


def module_text(context: Context, launch: Launch) -> str:
    code = context.code
    parameters = [
        f"ptr byval([128 x i8]) align 64 {reg.ref}" if isinstance(parameter, TensorMapParameter) else str(reg)
        for parameter, reg in context.parameters.items()
    ]
    attributes = ["nounwind", *["!dbg !5"] * bool(code.positions)]
    lines = [
        'target triple = "nvptx64-nvidia-cuda"',
        *code.globals,
        f"define ptx_kernel void @{launch.symbol}({', '.join(parameters)}) {' '.join(attributes)} {{",
        *code.allocations,
        *code.lines,
        "ret void",
        "}",
        # LLVM would hoist addresses out of loops with no thought for registers. ptxas hoists what there is room for.
        '!0 = distinct !{!0, !1, !{!"llvm.licm.disable"}}',
        '!1 = !{!"llvm.loop.unroll.disable"}',
        *_annotations(context, launch),
        *_line_table(code.positions, launch.symbol),
    ]
    return "\n".join(lines) + "\n"


def _annotations(context: Context, launch: Launch) -> list[str]:
    """Later LLVMs turn these into attributes such as `"nvvm.maxntid"`, which LLVM 20 would silently ignore."""
    numbers = {"maxntidx": launch.threads}
    if _limits_registers(context):
        numbers["minctasm"] = max(launch.resident, 1)
    if launch.cluster > 1:
        numbers |= {"cluster_dim_x": launch.cluster, "cluster_dim_y": 1, "cluster_dim_z": 1}
    fields = [f'!"{name}", i32 {number}' for name, number in numbers.items()]
    if maps := [f"i32 {n}" for n, each in enumerate(context.parameters, 1) if isinstance(each, TensorMapParameter)]:
        fields.append(f'!"grid_constant", !{{{", ".join(maps)}}}')
    return ["!nvvm.annotations = !{!6}", f"!6 = !{{ptr @{launch.symbol}, {', '.join(fields)}}}"]


def _limits_registers(context: Context) -> bool:
    """Whether ptxas may use every register that the resident blocks leave, instead of guessing at an occupancy."""
    names = "dot_async", "pipeline", "phase"
    return any(op.name in names or op.attrs.get("registers") for op in context.kernel.body.walk())


def _line_table(positions: dict[tuple[str, int, int], str], symbol: str) -> list[str]:
    if not positions:
        return []
    files = {
        file: 100 + len(positions) + 2 * n for n, file in enumerate(dict.fromkeys(file for file, _, _ in positions))
    }
    first = next(iter(files.values()))
    scope = f"file: !{first}, type: !4, spFlags: DISPFlagDefinition, unit: !2"
    lines = [
        "!llvm.dbg.cu = !{!2}",
        "!llvm.module.flags = !{!3}",
        f"!2 = distinct !DICompileUnit(language: DW_LANG_Python, file: !{first}, emissionKind: DebugDirectivesOnly)",
        '!3 = !{i32 2, !"Debug Info Version", i32 3}',
        "!4 = !DISubroutineType(types: !{})",
        f'!5 = distinct !DISubprogram(name: "{symbol}", {scope})',
    ]
    for file, number in files.items():
        # ptxas reads no escapes in a `.file` directive.
        path = quoted(file.replace('"', "'").replace("\\", "/"))
        lines.append(f'!{number} = !DIFile(filename: {path}, directory: "")')
        lines.append(f"!{number + 1} = !DILexicalBlockFile(scope: !5, file: !{number}, discriminator: 0)")
    for (file, line, column), name in positions.items():
        lines.append(f"{name} = !DILocation(line: {line}, column: {min(column, 65535)}, scope: !{files[file] + 1})")
    return lines
