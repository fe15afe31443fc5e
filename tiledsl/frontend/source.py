"""Finding the syntax tree of a function, and making a function from text."""

from __future__ import annotations

import ast
import functools
import hashlib
import linecache
import math
import sys
import weakref
from collections.abc import Iterable, Iterator
from types import CellType, CodeType, FunctionType
from typing import Any

from tiledsl.diagnostics import Code, Error, Location, error
from tiledsl.frontend.locations import Locator

Definition = ast.FunctionDef | ast.Lambda

_LINES: weakref.WeakKeyDictionary[FunctionType, list[str]] = weakref.WeakKeyDictionary()


def remember_source(function: FunctionType) -> None:
    """Keep the lines of a function's file as first seen. Decorators call this, since the file may be edited later."""
    _LINES[function] = _lines(function)


def _lines(function: FunctionType) -> list[str]:
    if function in _LINES:
        return _LINES[function]
    linecache.checkcache(function.__code__.co_filename)
    return linecache.getlines(function.__code__.co_filename, function.__globals__)


def is_remembered(function: FunctionType) -> bool:
    return function in _LINES


def texts_of(function: FunctionType) -> Iterable[str]:
    """What may be the text of its module."""
    text = "".join(_lines(function))
    return [text] if text else _typed_text(function.__code__)


def definition_of(function: FunctionType) -> Definition:
    """The tree that `function` was compiled from. It is shared, and must not be changed."""
    code = function.__code__
    for candidate in texts_of(function):
        if found := [node for node in _definitions(candidate).get(code.co_firstlineno, ()) if _made(node, code)]:
            return found[-1]
    message = f"the source of `{code.co_name}` is not available"
    help = "define it in a file or a notebook, or pass its text to `tile.from_source`"
    raise error(Code.NO_SOURCE, message, Location(code.co_filename, code.co_firstlineno), help)


@functools.lru_cache(maxsize=16)
def statements_of(text: str) -> list[ast.stmt]:
    """A module's statements, or none if it does not parse. They are shared, and must not be changed."""
    try:
        return ast.parse(text).body
    except SyntaxError:
        return []


def first_line(node: ast.stmt | ast.expr) -> int:
    """Decorators count, as they do in `co_firstlineno`."""
    return min(part.lineno for part in [node, *getattr(node, "decorator_list", ())])


@functools.lru_cache(maxsize=16)
def _definitions(text: str) -> dict[int, list[Definition]]:
    """The functions of a module by their first line, outer ones before inner."""
    found: dict[int, list[Definition]] = {}
    for node in ast.walk(ast.Module(statements_of(text), [])):
        if isinstance(node, Definition):
            found.setdefault(first_line(node), []).append(node)
    return found


def _made(node: Definition, code: CodeType) -> bool:
    parameters = tuple(p.arg for p in [*node.args.posonlyargs, *node.args.args, *node.args.kwonlyargs])
    if getattr(node, "name", "<lambda>") != code.co_name or code.co_varnames[: len(parameters)] != parameters:
        return False
    if isinstance(node, ast.FunctionDef):
        return True
    # Several lambdas can share a line, so this one's instructions must all lie within the body.
    start, end = (node.body.lineno, node.body.col_offset), (node.body.end_lineno or 0, node.body.end_col_offset or 0)
    spans = [((a, c), (b, d)) for a, b, c, d in code.co_positions() if a and b and c is not None and d]
    return all(start <= first and last <= end for first, last in spans)


def _typed_text(code: CodeType) -> Iterator[str]:
    """Python keeps no source for `python -c` or, before 3.13, the prompt; the command line and the history have it."""
    candidates = []
    if code.co_filename == "<string>" and "-c" in sys.orig_argv[:-1]:
        candidates.append(sys.orig_argv[sys.orig_argv.index("-c") + 1])
    elif code.co_filename == "<stdin>" and (readline := sys.modules.get("readline")):
        history = [readline.get_history_item(n + 1) or "" for n in range(readline.get_current_history_length())]
        for at in reversed(range(len(history))):
            if history[at].lstrip().startswith(f"def {code.co_name}("):
                end = next((n for n in range(at + 1, len(history)) if history[n][:1] not in " \t)#"), len(history))
                starts = range(at, max(at - code.co_firstlineno, -1), -1)
                candidates += ["\n".join(history[start:end]) for start in starts]
    for text in candidates:
        try:
            module = compile(text, code.co_filename, "exec", dont_inherit=True)
        except SyntaxError:
            continue
        if any(same_code(code, other) for other in nested_code(module)):
            yield text


def same_code(a: CodeType, b: CodeType) -> bool:
    def essence(code: CodeType) -> list[object]:
        constants = [c for c in code.co_consts if not isinstance(c, CodeType)]
        return [code.co_name, code.co_code, code.co_names, constants]

    return list(map(essence, nested_code(a))) == list(map(essence, nested_code(b)))


def nested_code(code: CodeType) -> Iterator[CodeType]:
    """`code`, and that of every function defined within it."""
    yield code
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from nested_code(inner)


def closure_of(function: FunctionType) -> dict[str, CellType]:
    return dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))


TEXT = "<text>"
"""The global in which a function that was made from text keeps that text."""


def function_from_source(text: str) -> FunctionType:
    """The last function in `text` that is decorated as a kernel, or else its last function."""
    if not isinstance(text, str):
        raise error(Code.ARGUMENTS, f"the source of a kernel must be a string, found {type(text).__name__}")
    file = f"<source {hashlib.sha256(text.encode(errors='replace')).hexdigest()[:8]}>"
    text = _dedented(text)
    linecache.cache[file] = (len(text), None, text.splitlines(keepends=True), file)
    try:
        module = ast.parse(text, file)
        definitions = [node for node in module.body if isinstance(node, ast.FunctionDef)]
        if not definitions:
            raise error(Code.SYNTAX, "the text defines no function", Location(file, 1))
        chosen = ([node for node in definitions if any(map(_is_kernel, node.decorator_list))] or definitions)[-1]
        # An innermost decorator sees the function before any other wraps it.
        keep = ast.copy_location(ast.Name("<keep>", ast.Load()), chosen)
        chosen.decorator_list.append(keep)
        code = compile(module, file, "exec", dont_inherit=True)
    except SyntaxError as fault:
        raise error(Code.SYNTAX, fault.msg, Location(file, fault.lineno or 1, fault.offset or 1)) from None
    kept: list[FunctionType] = []

    def remember(function: FunctionType) -> FunctionType:
        kept.append(function)
        return function

    namespace: dict[str, Any] = {"__name__": "__main__", "tile": sys.modules["tiledsl"], "math": math, TEXT: text}
    try:
        exec(code, namespace | {"<keep>": remember})
    except Error:
        raise
    except Exception as fault:
        location = Locator().raised_at(fault.__traceback__)
        raise error(Code.PYTHON_EXCEPTION, f"{type(fault).__name__}: {fault}", location) from fault
    return kept[0]


def _dedented(text: str) -> str:
    lines = text.splitlines()
    first = next((line for line in lines if line.strip() and not line.lstrip().startswith("#")), "")
    margin = first[: len(first) - len(first.lstrip())]
    return "".join(line.removeprefix(margin) + "\n" for line in lines)


def _is_kernel(decorator: ast.expr) -> bool:
    target = decorator.func if isinstance(decorator, ast.Call) else decorator
    return "kernel" in (getattr(target, "attr", None), getattr(target, "id", None))
