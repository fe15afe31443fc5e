"""The mutation benchmark's small schedules, as text that a test can break."""

from pathlib import Path

import benchmarks.mutation
from tiledsl.ir.text import parse_kernel
from tiledsl.targets.hopper import SM_90
from tiledsl.verifier import verify

TEXTS = {path.stem: path.read_text() for path in sorted(Path(benchmarks.mutation.__file__).parent.glob("kernels/*"))}


def changed(name, *replacements):
    """Each pair of arguments replaces the last occurrence of some text."""
    text = TEXTS[name]
    for old, new in zip(replacements[::2], replacements[1::2], strict=True):
        before, found, after = text.rpartition(old)
        assert found, old
        text = before + new + after
    return text


def check(text):
    kernel = parse_kernel(text)
    return kernel, verify(kernel, SM_90)


def line_of(text, diagnostic):
    return text.splitlines()[diagnostic.line - 1].strip()
