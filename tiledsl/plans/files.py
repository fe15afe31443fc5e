"""A plan as JSON: `{"format": "tiledsl plan", "version": 1, "plan": {...}}`.

The dataclasses' type hints are the schema, so a field that has a default can be added without a new version. A file
supplies only numbers and strings, and never the name of a class.
"""

from __future__ import annotations

import dataclasses
import difflib
import functools
import json
import math
import os
import types
import typing
from typing import Any

from tiledsl.diagnostics import Code, Error, Location, error
from tiledsl.passes.plan import Plan

FORMAT, VERSION = "tiledsl plan", 1
MAX_CHARACTERS = 4_000_000
MAX_ITEMS = 10_000
MAX_STRING = 10_000
MAX_INTEGER = 1 << 40
_RANGES = {
    "time": (-MAX_INTEGER, MAX_INTEGER),
    **dict.fromkeys(("initiation_interval", "band"), (1, MAX_INTEGER)),
    # Whoever reads a plan does some work for each of these.
    **dict.fromkeys(("warps", "depth", "groups", "cluster", "across", "replicas", "slices"), (1, 256)),
}
"""Of the integer fields that may not be just anything from 0."""
_NOUNS = {int: "an integer", float: "a number", bool: "true or false", str: "a string", type(None): "null"}


class _Malformed(Exception):
    pass


def dumps(plan: Plan) -> str:
    if not isinstance(plan, Plan):
        raise error(Code.ARGUMENTS, f"`dumps` takes a plan, such as `compiled.plan`, found {type(plan).__name__}")
    try:
        return json.dumps({"format": FORMAT, "version": VERSION, "plan": dataclasses.asdict(plan)}, indent=1) + "\n"
    except TypeError as fault:
        raise error(Code.ARGUMENTS, f"a plan holds only numbers, strings and tuples: {fault}") from None


def loads(text: str, file: str = "<plan>") -> Plan:
    """The plan that `dumps` wrote. Whether it fits a kernel is checked when that kernel is compiled."""
    if not isinstance(text, str):
        raise error(Code.ARGUMENTS, f"`loads` takes a string, found {type(text).__name__}")
    if len(text) > MAX_CHARACTERS:
        raise error(Code.LIMIT, f"`{file}` is longer than the {MAX_CHARACTERS} characters that a plan may have")
    try:
        document = json.loads(text.removeprefix("\ufeff"), object_pairs_hook=_without_repeats)
        plan: Plan = _read(_contents(document, file), Plan, "plan")
    except json.JSONDecodeError as fault:
        raise _not_a_plan(file, f"it is not JSON ({fault.msg})", Location(file, fault.lineno, fault.colno)) from None
    except RecursionError:
        raise error(Code.LIMIT, f"`{file}` is nested too deeply to be a plan") from None
    except ValueError:
        raise _not_a_plan(file, "it holds a number with too many digits") from None
    except _Malformed as fault:
        raise _not_a_plan(file, str(fault)) from None
    return plan


def load(path: str | os.PathLike[str]) -> Plan:
    file = os.fspath(path)
    try:
        with open(file, encoding="utf-8") as stream:
            text = stream.read(MAX_CHARACTERS + 1)
    except UnicodeDecodeError:
        raise _not_a_plan(file, "it is not UTF-8 text") from None
    except (OSError, ValueError) as fault:
        raise error(Code.TARGET, f"cannot read the plan `{file}`: {getattr(fault, 'strerror', fault)}") from None
    return loads(text, file)


def _not_a_plan(file: str, reason: str, location: Location | None = None) -> Error:
    return error(Code.SYNTAX, f"`{file}` is not a plan: {reason}", location, "`tiledsl plan --save FILE` writes one")


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members: dict[str, Any] = {}
    for name, value in pairs:
        if name in members:
            raise _Malformed(f"an object has the key {_shown(name)} twice")
        members[name] = value
    return members


def _contents(document: object, file: str) -> object:
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise _Malformed(f'it must be an object with "format": "{FORMAT}"')
    version = document.get("version")
    if type(version) is int and version > VERSION:
        message = f"`{file}` is in version {_shown(version)} of the format, and this tiledsl reads version {VERSION}"
        raise error(Code.FORMAT_VERSION, message, help="upgrade tiledsl, or save the plan again")
    if type(version) is not int or version != VERSION:
        raise _Malformed(f"`version` must be {VERSION}, found {_shown(version)}")
    if document.keys() != {"format", "version", "plan"}:
        raise _Malformed("its keys must be `format`, `version` and `plan`")
    return document["plan"]


def _shown(value: object) -> str:
    text = "a list" if isinstance(value, list) else "an object" if isinstance(value, dict) else json.dumps(value)
    return text if len(text) <= 40 else f"{text[:40]}..."


def _read(value: Any, hint: Any, path: str) -> Any:
    origin, parts = typing.get_origin(hint), typing.get_args(hint)
    if origin in (types.UnionType, typing.Union):
        if type(value) in parts:
            return _read(value, type(value), path)
        return _read(value, next((part for part in parts if part not in _NOUNS), parts[0]), path)
    if origin is tuple:
        wanted = f"a list of at most {MAX_ITEMS} items" if parts[-1] is ... else f"a list of {len(parts)} items"
        if isinstance(value, list) and (len(value) <= MAX_ITEMS if parts[-1] is ... else len(value) == len(parts)):
            hints = parts[:1] * len(value) if parts[-1] is ... else parts
            return tuple(_read(item, hints[number], f"{path}[{number}]") for number, item in enumerate(value))
    elif origin is typing.Literal:
        wanted = f"one of {', '.join(map(json.dumps, parts))}"
        if any(type(value) is type(part) and value == part for part in parts):
            return value
    elif isinstance(hint, type) and dataclasses.is_dataclass(hint):
        wanted = "an object"
        if isinstance(value, dict):
            return _record(value, hint, path)
    elif type(value) is hint or (hint is float and type(value) is int):
        wanted = _range_missed(value, path.rpartition(".")[2])
        if not wanted:
            return float(value) if hint is float else value
    else:
        wanted = _NOUNS[hint]
    raise _Malformed(f"`{path}` must be {wanted}, found {_shown(value)}")


def _range_missed(value: object, field: str) -> str:
    if type(value) is int:
        least, most = _RANGES.get(field, (0, MAX_INTEGER))
        return "" if least <= value <= most else f"from {least} to {most}"
    if isinstance(value, float) and not math.isfinite(value):
        return "finite"
    return f"at most {MAX_STRING} characters" if isinstance(value, str) and len(value) > MAX_STRING else ""


_hints = functools.cache(typing.get_type_hints)


def _record(members: dict[str, Any], kind: Any, path: str) -> Any:
    fields = {field.name: field for field in dataclasses.fields(kind)}
    for name in members:
        if name not in fields:
            close = difflib.get_close_matches(name[:100], fields, 1)
            advice = f"did you mean `{close[0]}`?" if close else "a newer tiledsl may have written it"
            raise _Malformed(f"`{path}` has no field {_shown(name)}; {advice}")
    for name, field in fields.items():
        if name not in members and field.default is field.default_factory is dataclasses.MISSING:
            raise _Malformed(f"`{path}` lacks `{name}`")
    return kind(**{name: _read(value, _hints(kind)[name], f"{path}.{name}") for name, value in members.items()})
