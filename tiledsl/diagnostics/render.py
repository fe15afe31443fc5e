"""Diagnostics as text."""

from tiledsl.diagnostics.records import Diagnostic


def render(diagnostic: Diagnostic) -> str:
    lines = [f"{diagnostic.severity}[{diagnostic.code}]: {diagnostic.message}"]
    if diagnostic.location:
        lines.append(f"  --> {diagnostic.location}")
    if diagnostic.help:
        lines.append(f"   = help: {diagnostic.help}")
    return "\n".join(lines)
