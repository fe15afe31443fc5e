"""Statements as a kernel.

A statement with a mistake is reported and skipped. The names that it would have defined are marked, and statements
that use them are skipped in silence, so each mistake is reported once.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from tiledsl.diagnostics import Code, Error, Location, error
from tiledsl.ir.nodes import Block, KernelIR, Op, Traversal, Value
from tiledsl.ir.table import OPERATIONS
from tiledsl.ir.text import hints, literals, spelling
from tiledsl.ir.text.expressions import Expressions
from tiledsl.ir.text.grammar import Node
from tiledsl.ir.text.literals import AlreadyReported, Numeral
from tiledsl.ir.text.outline import Mistakes, Statement, outline
from tiledsl.ir.types import BOOL, INDEX, ArrayType, TileType, Type


def parse(text: str, file: str) -> KernelIR:
    mistakes = Mistakes()
    statements = outline(text, file, mistakes)
    parser = _Parser(mistakes)
    for statement in statements:
        parser.statement(statement)
    if not parser.kernel and not mistakes.found:
        help = "a kernel begins with `kernel name(x: f32[N]) {`"
        mistakes.add(error(Code.SYNTAX, "the text holds no kernel", Location(file, 1), help))
    if mistakes.found or not parser.kernel:
        raise mistakes.as_error()
    return parser.kernel


@dataclass(frozen=True)
class _Axis:
    """What follows `in`. With a `size` it came from `tiles`, and the name stands for a span."""

    name: Node
    start: Value
    stop: Value
    step: Value
    size: int | None
    location: Location


def _types(types: Sequence[Type]) -> str:
    return f"({', '.join(map(str, types))})" if types else "nothing"


def _counted(items: Sequence[object], noun: str) -> str:
    return f"{len(items)} {noun}{'s' * (len(items) != 1)}"


def _hint(target: Node) -> TileType | None:
    return literals.read_type(target.parts[1]).tile if target.parts[1] else None


class _Parser(Expressions):
    def __init__(self, mistakes: Mistakes) -> None:
        super().__init__()
        self.mistakes = mistakes
        self.kernel: KernelIR | None = None

    # Names

    @contextmanager
    def scope(self, block: Block) -> Iterator[Block]:
        self.names = self.names.new_child()
        try:
            with self.builder.inside(block):
                yield block
        finally:
            self.out_of_scope.update(self.names.maps[0])
            self.names = self.names.parents

    def declare(self, name: Node, value: Value) -> Value:
        """Name a parameter, or the argument of a block."""
        if name.text in self.names.maps[0]:
            raise error(Code.SYNTAX, f"the name `{name.text}` is used twice here", name.location)
        self.names[name.text] = value
        return value

    def assign(self, name: Node, value: Value) -> None:
        if name.text not in self.names.maps[0] and self.names.get(name.text):
            help = "choose another name; to change a value in a loop, `carry` it and `yield` the new one"
            raise error(Code.MUTATION, f"`{name.text}` is defined outside this block", name.location, help)
        self.names[name.text] = value
        value.name = value.name or name.text

    def argument(self, target: Node, type: Type) -> Value:
        name, spelled, layout = target.parts
        value = Value(type, name.text)
        self.annotate(value, spelled, layout)
        self.builder.block.args.append(self.declare(name, value))
        return value

    # Statements

    def statement(self, statement: Statement) -> None:
        if self.mistakes.full:
            return
        node = statement.node
        targets = node.parts[0].parts if node and node.kind == "assign" else ()
        try:
            if node is None:
                raise AlreadyReported
            results = self.action(node.parts[1] if targets else node, statement, targets)
            if targets and len(targets) != len(results):
                message = f"found {_counted(targets, 'name')} for {_counted(results, 'result')}"
                raise error(Code.OPERANDS, message, node.parts[0].location)
            for (name, spelled, layout), value in zip((target.parts for target in targets), results, strict=False):
                self.annotate(value, spelled, layout)
                self.assign(name, value)
        except Error as fault:
            self.mistakes.add(fault)
            self.recover(statement, targets)
        except AlreadyReported:
            self.recover(statement, targets)

    def recover(self, statement: Statement, targets: Sequence[Node]) -> None:
        """Mark what a failed statement would have defined, and check the blocks of it that were not reached."""
        self.names.update({target.parts[0].text: None for target in targets})
        if declared := re.search(rf"\b(pipeline|layout)\s+({spelling.NAME})", statement.code):
            (self.names if declared[1] == "pipeline" else self.layouts).setdefault(declared[2], None)
        elif not statement.node:
            for name in re.findall(spelling.NAME, statement.code.partition("=")[0] * ("=" in statement.code)):
                self.names.setdefault(name, None)
        for section in (statement, *statement.sequels):
            if section.body is not None:
                with self.scope(Block()):
                    for name in re.findall(spelling.NAME, f"{statement.code} {section.code}"):
                        self.names[name] = self.names.get(name)
                    self.contents(section)

    def action(self, node: Node, statement: Statement, targets: Sequence[Node]) -> list[Value]:
        sequel = {"if": "else", "while": "do", "regions": "do"}.get(node.kind)
        for number, section in enumerate(statement.sequels):
            if not section.node:
                raise AlreadyReported
            if section.node.kind != sequel or (number and node.kind != "regions"):
                raise error(Code.SYNTAX, f"`{section.node.kind}` cannot follow this block", section.location)
        match node.kind:
            case "version":
                raise error(Code.SYNTAX, "the version belongs on the first line only", node.location)
            case "layout":
                if node.parts[0].text in self.layouts:
                    raise error(Code.SYNTAX, f"the layout `{node.parts[0].text}` is declared twice", node.location)
                self.layouts[node.parts[0].text] = literals.read_layout(node.parts[1])
                return []
            case "kernel":
                self.define_kernel(node, statement)
                return []
            case "call" if node.parts[0].text == "traversal":
                self.traversal(node)
                return []
            case "yield":
                raise error(Code.STRUCTURE, "`yield` must be the last statement of its block", node.location)
            case "pipeline":
                return [self.pipeline(node, named=bool(targets))]
            case "grid" | "for" | "while" | "if" | "role" | "regions":
                op: Op = getattr(self, f"{node.kind}_")(node, statement)
                return op.results
            case "NAME" | "NUMBER" if not targets:
                raise literals.expected("a statement, such as a call or `name = ...`", node)
        return self.results(node, _hint(targets[0]) if len(targets) == 1 else None)

    def contents(self, section: Statement) -> Node | None:
        """Build all of a block but its `yield`, and give that. A block is read once."""
        body, section.body = section.body or [], None
        last = body[-1].node if body else None
        ending = last if last and last.kind == "yield" else None
        for statement in body[:-1] if ending else body:
            self.statement(statement)
        return ending

    def body(self, section: Statement, wanted: Sequence[Type] | None) -> None:
        """Build the current block. It must yield the `wanted` types, if those are known."""
        unreadable = any(not s.node and "yield" in s.code for s in section.body or ())
        misplaced = any(s.node and s.node.kind == "yield" for s in (section.body or [])[:-1])
        ending, block = self.contents(section), self.builder.block
        try:
            if unreadable or misplaced or self.mistakes.full:
                raise AlreadyReported
            for position, part in enumerate(ending.parts if ending else ()):
                hint = wanted[position] if wanted and position < len(wanted) else None
                block.yields.append(self.value(part, hint if isinstance(hint, TileType) else None))
            found = [value.type for value in block.yields]
            if wanted is not None and found != list(wanted):
                message = f"the block must yield {_types(wanted)}, but yields {_types(found)}"
                raise error(Code.CARRIED_TYPE, message, (ending or section).location, hints.for_yield(wanted, found))
        except (Error, AlreadyReported) as fault:
            if wanted is None:
                raise
            if isinstance(fault, Error):
                self.mistakes.add(fault)
            block.yields = [Value(type) for type in wanted]

    # Declarations

    def define_kernel(self, node: Node, statement: Statement) -> None:
        name, parameters = node.parts
        kernel = self.kernel = KernelIR(name.text, [], {}, Block(), location=statement.location)
        with self.scope(kernel.body):
            for parameter in parameters.parts:
                name, dtype, sizes, facts = parameter.parts
                try:
                    for size in sizes.parts:
                        if size.kind == "NAME" and size.text not in kernel.sizes:
                            kernel.sizes[size.text] = self.declare(size, Value(INDEX, size.text))
                    type = literals.read_parameter_type(dtype, sizes, facts)
                    if isinstance(type, ArrayType) and type.same_as is not None:
                        self.look_up(Node("NAME", facts.location, text=type.same_as))
                    kernel.params.append(self.declare(name, Value(type, name.text)))
                except Error as fault:
                    self.mistakes.add(fault)
                    self.names[name.text] = None
            self.body(statement, [])

    def traversal(self, call: Node) -> None:
        if not self.kernel:
            raise AlreadyReported
        if self.builder.block is not self.kernel.body or self.kernel.traversal:
            raise error(Code.STRUCTURE, "`traversal` comes at most once, directly in the kernel", call.location)
        self.kernel.traversal = literals.read_record(Traversal, call.parts[1], "traversal")

    def pipeline(self, node: Node, named: bool) -> Value:
        name, depth, arguments = node.parts
        declaration = OPERATIONS["pipeline"]
        fields, keywords = self.split(declaration, arguments)
        written = {
            "name": name.text,
            "depth": literals.read_int(depth),
            "fields": tuple(literals.read_field(field, self.layouts) for field in fields),
        }
        for twice in keywords.keys() & written.keys():
            raise error(Code.OPERANDS, f"`{twice}` is given twice", keywords[twice].location)
        value = self.emit("pipeline", [], node.location, self.attributes(declaration, keywords) | written).result
        if not named:
            self.assign(name, value)
        return value

    # Operations with regions

    def role_(self, node: Node, statement: Statement) -> Op:
        name, arguments = node.parts
        positional, keywords = self.split(OPERATIONS["role"], arguments)
        if positional or "name" in keywords:
            raise literals.expected("attributes such as `warps=4`", arguments)
        attributes = self.attributes(OPERATIONS["role"], keywords) | {"name": name.text}
        with self.scope(Block()) as block:
            self.body(statement, [])
        return self.emit("role", [], node.location, attributes, [block])

    def axis(self, node: Node) -> _Axis:
        name, source = node.parts
        function = source.parts[0].text if source.kind == "call" else None
        if function not in ("range", "tiles"):
            if function and function not in OPERATIONS:
                raise literals.unknown("operation", source.parts[0], [*OPERATIONS, "range", "tiles"])
            nodes = [source]
        else:
            nodes, _ = literals.split_arguments(source.parts[1], f"argument of `{function}` called", ())
        if not (2 if function == "tiles" else 1) <= len(nodes) <= 3:
            forms = "(stop, size) or (start, stop, size)" if function == "tiles" else "(stop) or (start, stop, step)"
            raise error(Code.OPERANDS, f"`{function}` takes {forms}", source.location)
        bounds = [self.value(part, INDEX) for part in nodes]
        for part, bound in zip(nodes, bounds, strict=True):
            if bound.type != INDEX:
                raise error(Code.DTYPE, f"a bound must be {INDEX}, found {bound.type}", part.location)
        size = None
        if function == "tiles":
            if (size := int(bounds[-1].constant or 0)) < 1:
                raise error(Code.NOT_CONSTANT, "the size of tiles must be a positive constant", nodes[-1].location)
        elif len(bounds) < 3:
            bounds.append(self.settle(Numeral(1, None, source.location)))
        if len(bounds) < 3:
            bounds.insert(0, self.settle(Numeral(0, None, source.location)))
        return _Axis(name, bounds[0], bounds[1], bounds[2], size, source.location)

    def bind_axis(self, axis: _Axis, position: Value) -> None:
        if axis.size is not None:
            position.name = f"{axis.name.text}_start"
            position = self.emit("span", [position, axis.stop], axis.location, {"size": axis.size}).result
        position.name = axis.name.text
        self.declare(axis.name, position)

    def initial(self, carries: Node) -> list[Value]:
        return [self.value(carry.parts[1], _hint(carry.parts[0])) for carry in carries.parts]

    def carry(self, targets: Sequence[Node], initial: Sequence[Value]) -> list[Type]:
        return [self.argument(target, value.type).type for target, value in zip(targets, initial, strict=True)]

    def for_(self, node: Node, statement: Statement) -> Op:
        axis, initial = self.axis(node.parts[0]), self.initial(node.parts[1])
        with self.scope(Block([Value(INDEX)])) as block:
            self.bind_axis(axis, block.args[0])
            self.body(statement, self.carry([carry.parts[0] for carry in node.parts[1].parts], initial))
        return self.emit("for", [axis.start, axis.stop, axis.step, *initial], node.location, regions=[block])

    def grid_(self, node: Node, statement: Statement) -> Op:
        axes, counts = [], []
        for part in node.parts[0].parts:
            axes.append(axis := self.axis(part))
            count = axis.stop
            if axis.start.constant != 0:
                count = self.emit("sub", [count, axis.start], axis.location).result
            if axis.step.constant != 1:
                count = self.emit("cdiv", [count, axis.step], axis.location).result
            counts.append(count)
        initial = self.initial(node.parts[1])
        with self.scope(Block([Value(INDEX, f"{axis.name.text}_number") for axis in axes])) as block:
            for axis, position in zip(axes, block.args, strict=True):
                if axis.step.constant != 1:
                    position = self.emit("mul", [position, axis.step], axis.location).result
                if axis.start.constant != 0:
                    position = self.emit("add", [axis.start, position], axis.location).result
                self.bind_axis(axis, position)
            self.body(statement, self.carry([carry.parts[0] for carry in node.parts[1].parts], initial))
        return self.emit("grid", [*counts, *initial], node.location, regions=[block])

    def while_(self, node: Node, statement: Statement) -> Op:
        condition, carries = node.parts
        if bool(condition) == bool(statement.sequels):
            help = "write `while condition {`, or `while {` with a block that yields it and then `} do {`"
            raise error(Code.SYNTAX, "a `while` needs either a condition or a `do` block", node.location, help)
        initial, targets = self.initial(carries), [carry.parts[0] for carry in carries.parts]
        with self.scope(Block()) as test:
            self.carry(targets, initial)
            if condition:
                test.yields = [self.value(condition)]
            else:
                self.body(statement, [BOOL])
        section = statement if condition else statement.sequels[0]
        if not condition and section.node and section.node.parts[0]:
            targets = list(section.node.parts[0].parts)
            if len(targets) != len(initial):
                message = f"found {_counted(targets, 'name')} for {_counted(initial, 'carried value')}"
                raise error(Code.OPERANDS, message, section.location)
        with self.scope(Block()) as block:
            self.body(section, self.carry(targets, initial))
        return self.emit("while", initial, node.location, regions=[test, block])

    def if_(self, node: Node, statement: Statement) -> Op:
        condition = self.value(node.parts[0])
        with self.scope(Block()) as then:
            self.body(statement, None)
        if then.yields and not statement.sequels:
            raise error(Code.CARRIED_TYPE, "an `if` that yields needs an `else` that yields too", node.location)
        with self.scope(Block()) as otherwise:
            for section in statement.sequels:
                self.body(section, [value.type for value in then.yields])
        return self.emit("if", [condition], node.location, regions=[then, otherwise])

    def regions_(self, node: Node, statement: Statement) -> Op:
        call, first = node.parts
        operands, attributes = self.arguments(call)
        values = [self.settle(operand) for operand in operands]
        types, blocks = [value.type for value in values], []
        sections = [(statement, first), *((s, s.node.parts[0]) for s in statement.sequels if s.node)]
        for section, targets in sections:
            with self.scope(Block()) as block:
                for position, target in enumerate(targets.parts):
                    if not (type := _hint(target) or spelling.implied_argument(types, position)):
                        raise literals.expected("a type after this name", target)
                    self.argument(target, type)
                self.body(section, None)
            blocks.append(block)
        return self.emit(call.parts[0].text, values, call.location, attributes, blocks)
