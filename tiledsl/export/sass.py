"""Disassembling a cubin."""

from __future__ import annotations

import tempfile
from pathlib import Path

from tiledsl.codegen_ptx.toolchain import run_tool
from tiledsl.codegen_ptx.toolkits import find_tool
from tiledsl.diagnostics import Code, error


def disassemble(cubin: bytes) -> str:
    """The machine code, with a comment wherever the source line changes."""
    nvdisasm = find_tool("bin/nvdisasm", "nvidia-cuda-nvdisasm")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "k.cubin").write_bytes(cubin)
        done = run_tool(nvdisasm, ["--print-code", "--print-line-info", "k.cubin"], folder)
    if done.returncode:
        raise error(Code.ASSEMBLER, f"nvdisasm failed: {done.stderr.strip()}")
    return done.stdout
