"""Instrumenting the user's code, so that tracing sees what operator overloading cannot: calls, attributes and `is`.

    def scale(flag):                        def scale(flag):
        if flag is True:                        if hooks.compare(("Is",), hooks.compared(flag), True):
            return os.getenv("SCALE")               return hooks.callee(hooks.attribute(os, "getenv"))("SCALE")

Control flow stays as it is, and outside a trace the result does just what the original does. The code holds `hooks` as
a constant, so it has the closure of the original and can stand in for it.
"""

from __future__ import annotations
import __future__

import ast
import functools
import pickle
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

from tiledsl.frontend.source import first_line, nested_code, same_code, statements_of, texts_of

DESCRIPTIONS = ("shape", "ndim", "dtype", "device")
"""The attributes of an array that do not depend on its contents."""
_HOOKS = "<hooks>"
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


def hook_called(node: ast.AST) -> str | None:
    match node:
        case ast.Call(func=ast.Attribute(value=ast.Constant(value=owner), attr=name)) if owner == _HOOKS:
            return name
    return None


def linked(code: CodeType, hooks: ModuleType) -> CodeType:
    """Instrumented code with the module of hooks in place, which `compile` would not accept as a constant."""
    inner = (linked(value, hooks) if isinstance(value, CodeType) else value for value in code.co_consts)
    marked = (hooks if isinstance(value, str) and value == _HOOKS else value for value in inner)
    return code.replace(co_consts=(*marked, hooks))


def is_instrumented(code: CodeType) -> bool:
    return any(isinstance(value, ModuleType) for value in code.co_consts[-1:])


@functools.lru_cache(maxsize=1024)
def instrumented(function: FunctionType, code: CodeType, hooks: ModuleType) -> CodeType | None:
    """A function's instrumented code, or None if its source is missing or was edited after it was compiled."""
    flags = code.co_flags & __future__.annotations.compiler_flag
    for text in texts_of(function):
        for plain, changed in _versions(text, code.co_filename, code.co_firstlineno, flags):
            if plain.co_firstlineno == code.co_firstlineno and _is_source_of(plain, code):
                return linked(changed, hooks)
    return None


def instrumented_text(text: str, mode: str, hooks: ModuleType) -> CodeType:
    """Compile and instrument the text that is given to `eval` or `exec`, as `mode` says."""
    tree = Instrumenter().visit(ast.parse(text.lstrip(" \t"), "<string>", mode))
    return linked(compile(tree, "<string>", mode, dont_inherit=True), hooks)


def _is_source_of(plain: CodeType, code: CodeType) -> bool:
    # pytest rewrites asserts as it imports a module.
    by_pytest = any("@pytest_ar" in inner.co_names for inner in nested_code(code))
    return plain.co_freevars == code.co_freevars and (
        plain.co_name == code.co_name if by_pytest else same_code(plain, code)
    )


def _versions(text: str, file: str, line: int, flags: int) -> Iterator[tuple[CodeType, CodeType]]:
    for number, statement in enumerate(statements_of(text)):
        if first_line(statement) <= line <= (statement.end_lineno or 0):
            # `math.exp(x)` compiles differently beside its `import`, as in a file, and alone, as in a notebook.
            yield from _compiled(text, file, number, flags, alone=False)
            yield from _compiled(text, file, number, flags, alone=True)


@functools.lru_cache(maxsize=256)
def _compiled(text: str, file: str, number: int, flags: int, alone: bool) -> list[tuple[CodeType, CodeType]]:
    """Each function of a top-level statement, as it is and instrumented."""
    statement, context = statements_of(text)[number], [] if alone else _imports(text)
    changed = Instrumenter().visit(ast.Module([pickle.loads(pickle.dumps(statement))], [])).body
    modules = [ast.Module([*context, *body], []) for body in ([statement], changed)]
    try:
        plain, new = (nested_code(compile(module, file, "exec", flags, dont_inherit=True)) for module in modules)
        return list(zip(plain, new, strict=True))
    except (SyntaxError, ValueError):
        return []


@functools.lru_cache(maxsize=16)
def _imports(text: str) -> list[ast.stmt]:
    found: list[ast.stmt] = []
    pending: list[ast.AST] = list(statements_of(text))
    while pending:
        node = pending.pop()
        if isinstance(node, ast.Import) or (isinstance(node, ast.ImportFrom) and node.module != "__future__"):
            found.append(node)
        elif not isinstance(node, (ast.expr, *_DEFINITIONS)):
            pending += ast.iter_child_nodes(node)
    return found


def _hook(source: ast.AST, name: str, *args: ast.expr) -> ast.Call:
    call = ast.Call(ast.Attribute(ast.Constant(_HOOKS), name, ast.Load()), list(args), [])
    for node in [call, call.func, *ast.iter_child_nodes(call.func), *args]:
        if not hasattr(node, "lineno"):
            ast.copy_location(node, source)
    # Python blames a method call on the last line of the method's name.
    call.func.end_lineno, call.func.end_col_offset = call.lineno, call.col_offset
    return call


def _statement(source: ast.AST, name: str) -> ast.stmt:
    return ast.copy_location(ast.Expr(_hook(source, name)), source)


def _literal(value: Any) -> ast.expr:
    return ast.Constant(value)


class Instrumenter(ast.NodeTransformer):
    def visit_arg(self, node: ast.arg) -> ast.AST:
        return node

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.AST:
        """The annotation is left alone, since Python may keep it as text."""
        node.value = node.value and self.visit(node.value)
        return node

    def visit_Assert(self, node: ast.Assert) -> ast.AST:
        vars(node)["text"] = ast.unparse(node.test)
        return self.generic_visit(node)

    def visit_Import(self, node: ast.Import | ast.ImportFrom) -> list[ast.stmt]:
        return [node, _statement(node, "imported")]

    visit_ImportFrom = visit_Import

    def visit_ExceptHandler(self, node: ast.ExceptHandler) -> ast.AST:
        is_blanket = node.type is None or "Exception" in ast.unparse(node.type)
        self.generic_visit(node)
        node.body[:0] = [_statement(node, "caught")] if is_blanket else []
        return node

    def visit_Match(self, node: ast.Match) -> ast.AST:
        patterns = [part for case in node.cases for part in ast.walk(case.pattern)]
        tested = [part.cls for part in patterns if isinstance(part, ast.MatchClass)]
        tested += [_literal(p.value) for p in patterns if isinstance(p, ast.MatchSingleton) and p.value is not None]
        node.subject = _hook(node.subject, "matched", self.visit(node.subject), *tested)
        for case in node.cases:
            pattern, case.pattern = case.pattern, ast.MatchAs()
            self.generic_visit(case)
            case.pattern = pattern
        return node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        if not (isinstance(node.func, ast.Name) and node.func.id == "super"):
            node.func = _hook(node.func, "callee", node.func)
        return node

    def _unused(self, node: ast.expr) -> Any:
        return self.visit_Attribute(node, False) if isinstance(node, ast.Attribute) else self.visit(node)

    def visit_Attribute(self, node: ast.Attribute, is_used: bool = True) -> ast.AST:
        node.value = self._unused(node.value) if node.attr in DESCRIPTIONS else self.visit(node.value)
        is_mangled = node.attr.startswith("__") and not node.attr.endswith("__")
        if is_mangled or not isinstance(node.ctx, ast.Load):
            return node
        return _hook(node, "attribute", node.value, _literal(node.attr), _literal(is_used))

    def visit_Subscript(self, node: ast.Subscript) -> ast.AST:
        node.value, node.slice = self._noted(node.value, "noted"), self._noted(node.slice, "compared")
        may_be_a_tile = not isinstance(node.slice, ast.Slice | ast.Tuple | ast.Constant)
        return _hook(node, "item", node.value, node.slice) if may_be_a_tile and isinstance(node.ctx, ast.Load) else node

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        match node:
            case ast.Compare(ops=[ast.Is() | ast.IsNot()], comparators=[ast.Constant(value=None)]):
                node.left = self._unused(node.left)
                return node
        node.left, *node.comparators = (self._noted(part, "compared") for part in [node.left, *node.comparators])
        if len(node.ops) > 1:
            if isinstance(node.ops[-1], ast.Is | ast.IsNot) and isinstance(last := node.comparators[-1], ast.Constant):
                node.comparators[-2] = _hook(node, "matched", node.comparators[-2], last)
            return node
        return _hook(node, "compare", _literal((type(node.ops[0]).__name__,)), node.left, *node.comparators)

    def _noted(self, node: ast.expr, hook: str) -> ast.expr:
        result: ast.expr = self.visit(node)
        parts = node.elts if isinstance(node, ast.Tuple) else [node]
        is_slice = any(isinstance(part, ast.Slice) for part in parts)
        return result if is_slice or isinstance(node, ast.Constant) else _hook(node, hook, result)
