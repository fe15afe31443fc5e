"""Rewriting a function's control flow into calls, so that tracing can decide what each one means.

Every run of statements becomes a function of its own that shares the variables, and a run ends wherever it may jump:

    def first_negative(x):                def first_negative(x):
        for i in range(len(x)):               frame = Frame(lambda: (x, i))
            if x[i] < 0:                      def body(item):
                return i                          nonlocal i; i = item
        return -1                                 def then(): frame.return_(i)
                                                  frame.if_(compare("<", x[i], 0), [then], [], ())
                                              def loop(): frame.for_(callee(range)(len(x)), [body], [], ("i",))
                                              def rest(): frame.return_(-1)
                                              return frame.call([loop, rest])

The calls go to `statements` and `expressions`. Each new node keeps the position of its source. The user's functions
are instrumented first.
"""

from __future__ import annotations
import __future__

import ast
import functools
import inspect
import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import CellType, CodeType, FunctionType
from typing import Any, TypeVar, cast

import tiledsl.frontend.expressions as expressions
import tiledsl.frontend.hooks as hooks
from tiledsl.diagnostics import Code, Error, error
from tiledsl.frontend.context import ACTIVE, fail
from tiledsl.frontend.guards import is_ours
from tiledsl.frontend.instrument import Instrumenter, hook_called, linked
from tiledsl.frontend.locations import BLOCK, THUNK, span_of
from tiledsl.frontend.source import Definition, closure_of, definition_of, nested_code, remember_source
from tiledsl.frontend.statements import Frame

F = TypeVar("F", bound=Callable[..., Any])
N = TypeVar("N", bound=ast.AST)

_FRAME, _NEW_FRAME, _EXPRESSIONS, _ITEM = "<frame>", "<Frame>", "<expressions>", "<item>"
_SUPPORT = {_NEW_FRAME: Frame, _EXPRESSIONS: expressions}
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)
_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


def function(helper: F) -> F:
    """Mark a helper that branches or loops on run-time values. Outside a kernel it is still the plain function."""
    if not isinstance(helper, FunctionType):
        raise fail(Code.OPERANDS, f"`@tile.function` decorates a function, found {type(helper).__name__}")
    remember_source(helper)

    @functools.wraps(helper)
    def call(*args: Any, **options: Any) -> Any:
        return (rewritten(helper) if ACTIVE.get() else helper)(*args, **options)

    return cast(F, call)


def rewritten(original: FunctionType) -> FunctionType:
    """`original` with its control flow rewritten. The two share their globals and closure."""
    if _is_rewritten(original.__code__):
        return original
    code = _compiled(original, original.__code__)
    cells = closure_of(original)
    closure = tuple(cells[name] if name in cells else CellType(_SUPPORT[name]) for name in code.co_freevars)
    result = FunctionType(code, original.__globals__, original.__name__, original.__defaults__, closure)
    result.__kwdefaults__ = original.__kwdefaults__
    return result


def _is_rewritten(code: CodeType) -> bool:
    return any(name in _SUPPORT for name in code.co_freevars)


@functools.lru_cache(maxsize=256)
def _compiled(original: FunctionType, code: CodeType) -> CodeType:
    # Pickling copies a tree several times faster than `copy.deepcopy`.
    node: Definition = pickle.loads(pickle.dumps(definition_of(original)))
    rewriter = _Rewriter(code.co_filename)
    if code.co_flags & _SUSPENDS:
        raise rewriter.refuse(node, "a kernel or a `tile.function` cannot be a generator")
    if isinstance(node, ast.FunctionDef):
        # Under its own name, a function that calls itself would find this definition rather than the decorated one.
        node.name, node.decorator_list = "<rewritten>", []
    node.args.defaults, node.args.kw_defaults = [], [None] * len(node.args.kwonlyargs)
    result = rewriter.visit(node if is_ours(original) else Instrumenter().visit(node))
    body = result if isinstance(result, ast.stmt) else ast.Expr(result)
    enclosing = _at(node, _define("<enclosing>", [*code.co_freevars, *_SUPPORT], [body]))
    flags = code.co_flags & __future__.annotations.compiler_flag
    module = compile(ast.Module([enclosing], []), code.co_filename, "exec", flags, dont_inherit=True)
    found = next(inner for inner in nested_code(module) if inner.co_name in ("<rewritten>", "<lambda>"))
    return linked(found, hooks).replace(co_name=code.co_name, co_qualname=code.co_qualname)


# Reading trees


def _own_children(node: ast.AST) -> Iterable[ast.AST]:
    """The children that belong to the same Python scope as `node`."""
    if isinstance(node, ast.comprehension):
        return [node.iter, *node.ifs]
    return () if isinstance(node, (ast.Name, ast.Constant, *_SCOPES)) else ast.iter_child_nodes(node)


def _own_nodes(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    pending = list(nodes)
    while pending:
        yield (node := pending.pop())
        pending += _own_children(node)


def _bound_by(node: ast.AST) -> str | None:
    match node:
        case ast.Name(id=name, ctx=ast.Store() | ast.Del()) | ast.MatchMapping(rest=str(name)):
            return name
        case ast.alias():
            return node.asname or node.name.partition(".")[0]
        case ast.FunctionDef(name=name) | ast.AsyncFunctionDef(name=name) | ast.ClassDef(name=name):
            return name
        case ast.ExceptHandler() | ast.MatchAs() | ast.MatchStar():
            return node.name
    return None


def _declared(nodes: Iterable[ast.AST], kind: type[ast.Global | ast.Nonlocal]) -> list[str]:
    return sorted({name for node in nodes if isinstance(node, kind) for name in node.names})


def _jumps(node: ast.AST, looped: bool = False) -> bool:
    """Whether control may leave a statement other than through its end."""
    if isinstance(node, ast.Return | ast.Break | ast.Continue):
        return isinstance(node, ast.Return) or not looped
    if isinstance(node, (ast.expr, *_SCOPES)):
        return False
    if isinstance(node, ast.For | ast.While):
        return any(_jumps(part, True) for part in node.body) or any(_jumps(part, looped) for part in node.orelse)
    return any(_jumps(part, looped) for part in ast.iter_child_nodes(node))


# Making trees


def _at(source: ast.AST, node: N) -> N:
    """Give the position of `source`, cut to its first line, to the new nodes of a tree."""
    assert isinstance(source, ast.expr | ast.stmt)
    end = source.end_col_offset if source.end_lineno == source.lineno else source.col_offset + 1
    pending: list[Any] = [node]
    while pending:
        part = pending.pop()
        if not hasattr(part, "lineno"):
            if "lineno" in part._attributes:
                part.lineno = part.end_lineno = source.lineno
                part.col_offset, part.end_col_offset = source.col_offset, end
            pending += ast.iter_child_nodes(part)
    return node


def _load(name: str) -> ast.Name:
    return ast.Name(name, ast.Load())


def _literal(value: Any) -> ast.Constant:
    return ast.Constant(cast(Any, tuple(value)) if isinstance(value, list) else value)


def _tuple(elements: Iterable[ast.expr]) -> ast.Tuple:
    return ast.Tuple(list(elements), ast.Load())


def _call(owner: str, method: str, *args: ast.expr) -> ast.Call:
    return ast.Call(ast.Attribute(_load(owner), method, ast.Load()), list(args), [])


def _parameters(names: Sequence[str], defaults: Sequence[ast.expr] = ()) -> ast.arguments:
    return ast.arguments([], [ast.arg(name) for name in names], None, [], [], None, list(defaults))


def _define(name: str, parameters: Sequence[str], body: list[ast.stmt]) -> ast.FunctionDef:
    generic: dict[str, Any] = {"type_params": []} if "type_params" in ast.FunctionDef._fields else {}
    return ast.FunctionDef(name, _parameters(parameters), body, [], **generic)


def _thunk(body: ast.expr) -> ast.Lambda:
    return ast.Lambda(_parameters([THUNK], [_literal(None)]), body)


class _Rewriter(ast.NodeTransformer):
    def __init__(self, file: str) -> None:
        self._file = file
        self._globals: list[str] = []
        self._first: list[ast.arg] = []
        self._in_scope: list[str] = []
        self._assigned: dict[ast.AST, list[str]] = {}
        self._count = 0

    def refuse(self, node: ast.expr | ast.stmt, message: str) -> Error:
        return error(Code.UNSUPPORTED_PYTHON, message, span_of(self._file, node.lineno, node.col_offset, None, None))

    # Functions

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        own = list(_own_nodes(node.body))
        if any(isinstance(part, ast.Yield | ast.YieldFrom) for part in own):
            return node
        outer = self._globals, self._first, self._in_scope
        self._globals, self._first = _declared(own, ast.Global), [*node.args.posonlyargs, *node.args.args][:1]
        nonlocals = _declared(own, ast.Nonlocal)
        variables = self._variables(node.body)
        # These can change without a statement that names them: through a nested function, or within an expression.
        hidden = {part.target.id for part in own if isinstance(part, ast.NamedExpr)}
        hidden.update(_declared(ast.walk(node), ast.Nonlocal))
        parameters = [part.arg for part in ast.walk(node.args) if isinstance(part, ast.arg)]
        # These builtins see only the variables that the run of statements around them declares.
        looks = any(isinstance(part, ast.Name) and part.id in ("eval", "exec", "locals", "vars") for part in own)
        self._in_scope = [*parameters, *variables] if looks else []
        body: list[ast.stmt] = [ast.Nonlocal(nonlocals)] if nonlocals else []
        for name in variables:
            if name not in nonlocals and name not in parameters:
                body.append(ast.AnnAssign(ast.Name(name, ast.Store()), _literal(None), None, 1))
        cells = _thunk(_tuple(map(_load, variables)))
        frame = ast.Call(_load(_NEW_FRAME), [cells, _literal([name for name in variables if name in hidden])], [])
        body.append(ast.Assign([ast.Name(_FRAME, ast.Store())], frame))
        runs = self._block(node.body, body)
        body.append(ast.Return(_call(_FRAME, "call", runs)))
        node.body = [_at(node, statement) for statement in body]
        self._globals, self._first, self._in_scope = outer
        return node

    def visit_Lambda(self, node: ast.Lambda) -> ast.AST:
        if any(isinstance(part, ast.NamedExpr | ast.Yield | ast.YieldFrom) for part in _own_nodes([node.body])):
            return node
        # The reference to `<expressions>` marks the lambda as rewritten, even if nothing else in it changed.
        marked = ast.Subscript(_tuple([_load(_EXPRESSIONS), self.visit(node.body)]), _literal(1), ast.Load())
        node.body = _at(node, marked)
        return node

    def visit_ClassDef(self, node: ast.ClassDef) -> ast.AST:
        node.body = [self.visit(part) if isinstance(part, ast.FunctionDef) else part for part in node.body]
        return node

    def visit_AsyncFunctionDef(self, node: ast.AsyncFunctionDef) -> ast.AST:
        return node

    def _variables(self, nodes: Iterable[ast.AST]) -> list[str]:
        """The variables that `nodes` assign, in the order of the source."""
        names = dict.fromkeys(name for node in nodes for name in self._assigned_by(node))
        return [name for name in names if name not in self._globals]

    def _assigned_by(self, node: ast.AST) -> list[str]:
        if node not in self._assigned:
            own = [name] if (name := _bound_by(node)) else []
            self._assigned[node] = own + [name for child in _own_children(node) for name in self._assigned_by(child)]
        return self._assigned[node]

    def _block(self, statements: Sequence[ast.stmt], into: list[ast.stmt], parameters: Sequence[str] = ()) -> ast.expr:
        """Append a function for each run of `statements` to `into`, and give the tuple of those functions."""
        runs: list[list[ast.stmt]] = [[]]
        for statement in statements:
            runs[-1].append(statement)
            if _jumps(statement):
                runs.append([])
        names = []
        for run in filter(None, runs):
            variables = list(dict.fromkeys([*self._variables(run), *self._in_scope]))
            body: list[ast.stmt] = [ast.Global(self._globals)] if self._globals else []
            body += [ast.Nonlocal(variables)] if variables else []
            for statement in run:
                result = self.visit(statement)
                body += [_at(statement, part) for part in (result if isinstance(result, list) else [result])]
            self._count += 1
            names.append(f"<run {self._count}>")
            into.append(_at(run[0], _define(BLOCK, parameters, body)))
            into.append(_at(run[0], ast.Assign([ast.Name(names[-1], ast.Store())], _load(BLOCK))))
        return _tuple(map(_load, names))

    def _inline_block(self, statements: list[ast.stmt]) -> list[ast.stmt]:
        if not statements:
            return []
        body: list[ast.stmt] = []
        body.append(ast.Expr(_call(_FRAME, "run", self._block(statements, body))))
        return [_at(statements[0], part) for part in body]

    # Statements

    def visit_If(self, node: ast.If) -> list[ast.stmt]:
        body: list[ast.stmt] = []
        variables = _literal(self._variables([*node.body, *node.orelse]))
        arms = self._block(node.body, body), self._block(node.orelse, body)
        return [*body, _at(node.test, ast.Expr(_call(_FRAME, "if_", self._test(node.test), *arms, variables)))]

    def visit_While(self, node: ast.While) -> list[ast.stmt]:
        body: list[ast.stmt] = []
        variables = _literal(self._variables([node]))
        blocks = self._block(node.body, body), self._block(node.orelse, body)
        test = _thunk(self._test(node.test))
        return [*body, _at(node.test, ast.Expr(_call(_FRAME, "while_", test, *blocks, variables)))]

    def visit_For(self, node: ast.For) -> list[ast.stmt]:
        body: list[ast.stmt] = []
        variables = _literal(self._variables([node.target, *node.body, *node.orelse]))
        bind = self._block([_at(node.target, ast.Assign([node.target], _load(_ITEM)))], body, [_ITEM])
        blocks = bind, self._block(node.body, body), self._block(node.orelse, body)
        return [*body, _at(node.iter, ast.Expr(_call(_FRAME, "for_", self.visit(node.iter), *blocks, variables)))]

    def visit_Break(self, node: ast.Break) -> ast.stmt:
        return ast.Expr(_call(_FRAME, "break_"))

    def visit_Continue(self, node: ast.Continue) -> ast.stmt:
        return ast.Expr(_call(_FRAME, "continue_"))

    def visit_Return(self, node: ast.Return) -> ast.stmt:
        return ast.Expr(_call(_FRAME, "return_", self.visit(node.value) if node.value else _literal(None)))

    def visit_With(self, node: ast.With) -> ast.stmt:
        node.items, node.body = [self.visit(item) for item in node.items], self._inline_block(node.body)
        return node

    def visit_Try(self, node: ast.Try | ast.TryStar) -> ast.stmt:
        if node.finalbody and _jumps(node):
            raise self.refuse(node, "`break`, `continue` and `return` cannot leave a `try` that has a `finally`")
        for handler in node.handlers:
            handler.body = self._inline_block(handler.body)
        node.body, node.orelse, node.finalbody = map(self._inline_block, (node.body, node.orelse, node.finalbody))
        return node

    visit_TryStar = visit_Try

    def visit_Match(self, node: ast.Match) -> ast.stmt:
        node.subject = self.visit(node.subject)
        for case in node.cases:
            case.body = self._inline_block(case.body)
        return node

    def visit_Global(self, node: ast.Global | ast.Nonlocal) -> ast.stmt:
        return ast.Pass()

    visit_Nonlocal = visit_Global

    def visit_Assert(self, node: ast.Assert) -> ast.stmt:
        text = _literal(getattr(node, "text", None) or ast.unparse(node.test))
        message = _thunk(self.visit(node.msg)) if node.msg else _literal(None)
        return _at(node.test, ast.Expr(_call(_EXPRESSIONS, "assert_", self._test(node.test), message, text)))

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.stmt | list[ast.stmt]:
        return self.visit_Assign(_at(node, ast.Assign([node.target], node.value))) if node.value else ast.Pass()

    def visit_Assign(self, node: ast.Assign | ast.AugAssign) -> list[ast.stmt]:
        names = self._variables(node.targets if isinstance(node, ast.Assign) else [node.target])
        self.generic_visit(node)
        return [node, ast.Expr(_call(_FRAME, "label", _literal(names)))] if names else [node]

    visit_AugAssign = visit_Assign

    # Expressions

    def _test(self, node: ast.expr) -> ast.expr:
        """An expression of which only the truth matters, so that `a or b` may mix types."""
        if not isinstance(node, ast.BoolOp):
            return cast(ast.expr, self.visit(node))
        truths = [_at(part, _call(_EXPRESSIONS, "truth", self._test(part))) for part in node.values]
        return self._short_circuit(node, truths)

    def _short_circuit(self, node: ast.BoolOp, operands: Sequence[ast.expr]) -> ast.expr:
        method = "and_" if isinstance(node.op, ast.And) else "or_"
        return _at(node, _call(_EXPRESSIONS, method, *map(_thunk, operands)))

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.expr:
        return self._short_circuit(node, [self.visit(part) for part in node.values])

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        if isinstance(node.op, ast.Not):
            return _at(node, _call(_EXPRESSIONS, "not_", self._test(node.operand)))
        return self.generic_visit(node)

    def visit_IfExp(self, node: ast.IfExp) -> ast.expr:
        arms = _thunk(self.visit(node.body)), _thunk(self.visit(node.orelse))
        return _at(node, _call(_EXPRESSIONS, "conditional", self._test(node.test), *arms))

    def visit_Compare(self, node: ast.Compare) -> ast.expr:
        first, second, *rest = map(self.visit, [node.left, *node.comparators])
        relations = _literal([type(relation).__name__ for relation in node.ops])
        return _at(node, _call(_EXPRESSIONS, "compare", relations, first, second, *map(_thunk, rest)))

    def visit_NamedExpr(self, node: ast.NamedExpr) -> ast.expr:
        if node.target.id in self._globals:
            raise self.refuse(node, "`:=` cannot assign a global in a kernel")
        return _at(node, _call(_FRAME, "assign", _literal(node.target.id), self.visit(node.value)))

    def visit_comprehension(self, node: ast.comprehension) -> ast.AST:
        self.generic_visit(node)
        node.iter = _at(node.iter, _call(_EXPRESSIONS, "counted", node.iter))
        return node

    def visit_Call(self, node: ast.Call) -> ast.expr:
        self.generic_visit(node)
        if isinstance(node.func, ast.Name) and node.func.id == "super" and not node.args and self._first:
            # Without arguments it looks at the innermost function, which is now a run of statements.
            node.args = [_at(node, _load(name)) for name in ("__class__", self._first[0].arg)]
        if hook_called(node) == "compare":
            return _at(node, _call(_EXPRESSIONS, "compare", *node.args))
        if isinstance(node.func, ast.Call) and hook_called(node.func) == "callee":
            node.func.args = [_at(node.func, _call(_EXPRESSIONS, "callee", *node.func.args))]
        elif not hook_called(node):
            node.func = _at(node.func, _call(_EXPRESSIONS, "callee", node.func))
        return node
