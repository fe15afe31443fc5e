"""The manual's table of operations, which `python -m tests.docs` writes into `docs/ir.md`."""

from __future__ import annotations

from tiledsl.ir.table import OPERATIONS, REQUIRED, Attribute, Declaration, Effect, Operand, is_elementwise, is_scheduled
from tiledsl.ir.text import spelling

MARKER = "<!-- The rest of this page is generated: python -m tests.docs -->"
_PLACEHOLDERS = {"ints": "[INT, ...]", "word": "NAME", "fields": "[FIELD, ...]", "shared_layout": "LAYOUT"}


def _operand(operand: Operand) -> str:
    if operand.default is not None:
        return f"{operand.name}={spelling.spell_number(operand.default)}"
    return operand.name + {"one": "", "optional": "?", "many": "..."}[operand.count]


def _attribute(attribute: Attribute) -> str:
    default = attribute.default
    if default is REQUIRED or default is None:
        placeholder = _PLACEHOLDERS.get(attribute.kind, attribute.kind.upper())
        return f"{attribute.name}={placeholder}{'?' * (default is None)}"
    if isinstance(default, str):
        return f"{attribute.name}={spelling.spell_string(default) if attribute.kind == 'string' else default}"
    return f"{attribute.name}={list(default) if isinstance(default, tuple) else spelling.spell_number(default)}"


def call_form(declaration: Declaration) -> str:
    attributes = (_attribute(attribute) for attribute in declaration.attributes if attribute.kind != "python")
    return f"{declaration.name}({', '.join([*map(_operand, declaration.operands), *attributes])})"


def _row(declaration: Declaration) -> str:
    attributes = declaration.attributes
    choices = [f"`{a.name}` is one of {', '.join(f'`{c}`' for c in a.choices)}." for a in attributes if a.choices]
    notes = ["elementwise"] * (declaration.name in is_elementwise) + ["has blocks"] * bool(declaration.regions)
    notes += [declaration.effect.value] * (declaration.effect is not Effect.NONE)
    cells = f"`{call_form(declaration)}`", " ".join([declaration.doc, *choices]), ", ".join(notes)
    return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"


def operation_tables() -> str:
    """Every operation, as Markdown."""
    lines = []
    for title, scheduled in ("Operations of every kernel", False), ("Operations of explicit schedules", True):
        lines += [f"### {title}", "", "| Operation | Meaning | Notes |", "|---|---|---|"]
        lines += [*(_row(d) for d in OPERATIONS.values() if (d.name in is_scheduled) == scheduled), ""]
    return "\n".join(lines)


def updated(page: str) -> str:
    return f"{page.partition(MARKER)[0]}{MARKER}\n\n{operation_tables()}"
