"""`tiledsl explain` and `tiledsl guide`, which print pages that ship with the package."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Annotated

import typer

from tiledsl.cli.reporting import as_misuse, working
from tiledsl.diagnostics import Code, error

_HERE = Path(__file__).parent
_INCLUDE = re.compile(r"^<!-- (\S+): (.+) -->$", re.MULTILINE)
_LEGEND = (
    "Lines with `-` are wrong, and those with `+` repair them.\n"
    "Python examples begin with `import numpy as np` and `import tiledsl as tile`."
)


def sections(page: str) -> dict[str, str]:
    """The text under each second-level heading."""
    parts = re.split(r"^## (.+)\n", page, flags=re.MULTILINE)
    return {heading: body.strip() for heading, body in zip(parts[1::2], parts[2::2], strict=True)}


def explanations() -> dict[str, tuple[str, str]]:
    """A title and a text for each code."""
    pages = sections((_HERE / "explanations.md").read_text(encoding="utf-8"))
    return {heading.partition(" ")[0]: (heading.partition(" ")[2], text) for heading, text in pages.items()}


def explain_command(
    code: Annotated[
        str | None, typer.Argument(metavar="[CODE]", help="Such as E0401. Without it, list them all.")
    ] = None,
) -> None:
    """Say what a diagnostic's code means, with a wrong example and its repair."""
    known = explanations()
    if code is None:
        typer.echo("\n".join(f"{name}  {title}" for name, (title, _) in known.items()))
        return
    wanted = code.strip().upper()
    found = next((name for name in known if wanted in (name, name[1:], name[2:])), None)
    with working(), as_misuse():
        if found is None:
            raise error(Code.ARGUMENTS, f"there is no code `{code}`", help="`tiledsl explain` lists them")
    title, text = known[found]
    legend = _LEGEND if "```diff python" in text else _LEGEND.partition("\n")[0] * ("```diff" in text)
    typer.echo(f"{found}: {title}\n\n{text}\n\n{legend}".rstrip())


def guide() -> str:
    """`guide.md`, with the parts that it takes from the manual, the parser and the table of operations."""
    from tiledsl.ir.text.grammar import GRAMMAR
    from tiledsl.ir.text.reference import operation_tables

    def included(match: re.Match[str]) -> str:
        if match[1] == "generated":
            return {"grammar": _readable(GRAMMAR), "operations": operation_tables().strip()}[match[2]]
        # A wheel holds a copy of each page; a checkout has the original.
        path = next(path for path in (_HERE / match[1], _HERE.parents[1] / "docs" / match[1]) if path.exists())
        text = sections(path.read_text(encoding="utf-8"))[match[2]].partition("<!--")[0].strip()
        return re.sub(r"\[([^\]]+)\]\((?:#|[\w./]+\.\w+)[^) ]*\)", r"\1", text)

    return _INCLUDE.sub(included, (_HERE / "guide.md").read_text(encoding="utf-8"))


def _readable(grammar: str) -> str:
    """The rules of statements, without what only lark needs. Precedence is shorter to say in words."""
    rules = grammar[: grammar.index("?expression:")] + grammar[grammar.index("?atom:") : grammar.index("COMPARISON:")]
    rules = re.sub(r"\b_([A-Z]+)\b", lambda word: f'"{word[1].lower()}"', re.sub(r" -> \w+", "", rules))
    return re.sub(r"(?m)^\?|\b_(?=[a-z])", "", rules).replace("UNKNOWN", '"?"').replace("\n\n", "\n").strip()


def guide_command() -> None:
    """Print one page on writing, launching and checking kernels, in Python and as IR text."""
    typer.echo(guide(), nl=False)
