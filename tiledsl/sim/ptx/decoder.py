"""Statements to a Program. Calls are inlined, so a thread's whole place in the kernel is the index of one step."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache

import numpy as np

from .architectures import check_instruction
from .control_flow import rank_steps
from .errors import EmulationError, Position
from .instructions import rule_for
from .instructions.runtime import EXTERNAL_FUNCTIONS
from .operands import PRED, TYPES, DType, Operands, RegisterFile, displaced, parse_literal, width_of
from .parser import Declaration, Function, Label, Module, Scope, Statement, parse, split_operands
from .program import EXIT, Program, Step, Symbol
from .spaces import SHARED_START


@lru_cache(maxsize=64)
def decode(ptx: str, symbol: str | None = None) -> Program:
    module = parse(ptx)
    entries = [each for name, each in module.functions.items() if each.is_entry and symbol in (None, name)]
    if len(entries) != 1:
        raise EmulationError("invalid", f"the PTX must define exactly one kernel, and defines {len(entries)}")
    return _Decoder(module).program(entries[0])


class _Decoder:
    def __init__(self, module: Module) -> None:
        self.module = module
        self.file = RegisterFile()
        self.steps: list[Step] = []
        self.sizes = {"param": 0, "local": 0, "shared": SHARED_START, "global": 0}
        self.local_bytes = 0
        self.dynamic_alignment = 16
        self.data = bytearray()
        self.pointers: dict[int, int] = {}
        self.static: dict[Declaration, Symbol] = {}
        # Labels of different scopes and calls share names, so each definition is a Label object of its own.
        self.places: dict[Label, int] = {}
        self.branches: list[tuple[Step, Label]] = []
        self.calls: list[tuple[str, Label, Position | None]] = []

    def program(self, entry: Function) -> Program:
        for variable in self.module.variables:
            self.file.names[variable.name] = self._variable(variable, variable.space)
        parameters = [self._variable(parameter, "param") for parameter in entry.parameters]
        with self._bound(dict(zip((parameter.name for parameter in entry.parameters), parameters, strict=True))):
            self._scope(entry.body)
        self.steps.append(
            Step("exit", self.steps[-1].line if self.steps else 1, None, None, False, [], [], target=EXIT)
        )
        for step, label in self.branches:
            step.target = self.places[label]
        origins: dict[Position | int, int] = {}
        ranks, loop_ends, joins = rank_steps(self.steps)
        return Program(
            steps=self.steps,
            registers=self.file.values,
            specials=self.file.specials,
            addresses=self.file.addresses,
            parameters=parameters,
            directives=entry.directives,
            data=bytes(self.data),
            pointers=self.pointers,
            local_bytes=_aligned(self.local_bytes, 16),
            dynamic_start=_aligned(self.sizes["shared"], self.dynamic_alignment),
            ranks=ranks,
            loop_ends=loop_ends,
            joins=joins,
            origins=np.array([origins.setdefault(step.position or step.line, len(origins)) for step in self.steps]),
        )

    @contextmanager
    def _bound(self, bindings: Mapping[str, int | Symbol | Label]) -> Iterator[None]:
        names = self.file.names
        hidden = {name: names[name] for name in bindings if name in names}
        names.update(bindings)
        yield
        for name in bindings:
            del names[name]
        names.update(hidden)

    def _scope(self, scope: Scope) -> None:
        stack_top = self.sizes["local"]
        bindings: dict[str, int | Symbol | Label] = {}
        for item in scope.items:
            if isinstance(item, Label):
                if item.name in bindings:
                    raise EmulationError("invalid", f"the label `{item.name}` is defined twice in one scope")
                bindings[item.name] = Label(item.name, item.targets)
            elif isinstance(item, Declaration) and item.space == "reg":
                names = [item.name] if item.numbered is None else [f"{item.name}{n}" for n in range(item.numbered)]
                first = self.file.allocate(width_of(_type(item)), len(names))
                bindings.update(zip(names, range(first, first + len(names)), strict=True))
            elif isinstance(item, Declaration):
                # The parameters of a call belong to the thread, as its local memory does.
                bindings[item.name] = self._variable(item, "local" if item.space == "param" else item.space)
        with self._bound(bindings):
            for item in scope.items:
                if isinstance(item, Statement):
                    position = self.calls[0][2] if self.calls else item.position
                    try:
                        self._statement(item, position)
                    except EmulationError as error:
                        raise error.at(item.line, position) from None
                elif isinstance(item, Scope):
                    self._scope(item)
                elif isinstance(item, Label):
                    self.places[self._label(item.name)] = len(self.steps)
        self.sizes["local"] = stack_top

    def _variable(self, variable: Declaration, space: str) -> Symbol:
        if variable in self.static and space in ("shared", "global", "const"):
            return self.static[variable]
        dtype = _type(variable)
        alignment, size = variable.alignment or dtype.itemsize, variable.length * dtype.itemsize
        if space == "shared" and not size:
            self.dynamic_alignment = max(self.dynamic_alignment, alignment)
            return Symbol("dynamic", 0, 0)
        space = "global" if space == "const" else space
        if space not in self.sizes:
            raise EmulationError("unsupported", f"a .{space} variable outside a function").at(variable.line)
        symbol = self.static[variable] = Symbol(space, _aligned(self.sizes[space], alignment), size)
        self.sizes[space] = symbol.offset + size
        self.local_bytes = max(self.local_bytes, self.sizes["local"])
        if space == "global":
            self.data += bytes(symbol.offset - len(self.data))
            for text in variable.initial:
                self._initialise(text, dtype, variable.line)
            self.data += bytes(symbol.offset + size - len(self.data))
        return symbol

    def _initialise(self, text: str, dtype: DType, line: int) -> None:
        bits = parse_literal(text, dtype)
        if bits is None:
            name, offset = displaced(text.removeprefix("generic(").replace(")", ""))
            symbol = self.file.names.get(name)
            if not isinstance(symbol, Symbol) or symbol.space != "global" or dtype.itemsize != 8:
                raise EmulationError("unsupported", f"the initialiser `{text}`").at(line)
            self.pointers[len(self.data)] = symbol.offset + offset
        self.data += (bits or 0).to_bytes(dtype.itemsize, "little")

    def _label(self, name: str) -> Label:
        label = self.file.names.get(name)
        if not isinstance(label, Label):
            raise EmulationError("invalid", f"there is no label `{name}`")
        return label

    def _statement(self, statement: Statement, position: Position | None) -> None:
        operands = Operands(self.file, statement.operands, [], [])
        guard, opcode = statement.guard, statement.opcode
        predicate = operands.source(guard.lstrip("!"), PRED) if guard else None
        negated = guard is not None and guard[0] == "!"
        step = Step(opcode, statement.line, position, predicate, negated, operands.reads, operands.writes)
        if opcode in ("bra", "bra.uni"):
            self._branch(step, self._label(operands.expect(1)[0]))
        elif opcode in ("brx.idx", "brx.idx.uni") and not guard:
            self._jump_table(statement, position, *operands.expect(2))
        elif opcode in ("ret", "ret.uni") and self.calls:
            self._branch(step, self.calls[-1][1])
        elif opcode in ("ret", "ret.uni", "exit"):
            step.target = EXIT
            self.steps.append(step)
        elif opcode in ("call", "call.uni"):
            self._call(step, operands)
        else:
            check_instruction(opcode, self.module.target)
            self.steps += rule_for(opcode)(step, operands)

    def _branch(self, step: Step, label: Label) -> None:
        self.steps.append(step)
        self.branches.append((step, label))

    def _jump_table(self, statement: Statement, position: Position | None, index: str, table: str) -> None:
        """One comparison and branch for each entry; an index past the end traps."""
        with self._bound({"%chosen": self.file.allocate(0)}):
            for number, target in enumerate(self._label(table).targets):
                comparison = statement._replace(opcode="setp.eq.u32", operands=["%chosen", index, str(number)])
                self._statement(comparison, position)
                self._statement(statement._replace(guard="%chosen", opcode="bra", operands=[target]), position)
        self._statement(statement._replace(opcode="trap", operands=[]), position)

    def _call(self, step: Step, operands: Operands) -> None:
        texts = list(operands.expect(1, 2, 3))
        results = split_operands(texts.pop(0)[1:-1]) if texts[0][0] == "(" and len(texts) > 1 else []
        name, arguments = texts[0], split_operands(texts[1][1:-1]) if len(texts) > 1 else []
        found = [self.file.names.get(text) for text in results + arguments]
        symbols = [symbol for symbol in found if isinstance(symbol, Symbol)]
        if len(symbols) != len(found):
            raise EmulationError("unsupported", "a call whose arguments are not .param variables")
        function = self.module.functions.get(name)
        if function is None and name in EXTERNAL_FUNCTIONS:
            step.effect = EXTERNAL_FUNCTIONS[name](symbols[: len(results)], symbols[len(results) :])
            self.steps.append(step)
            return
        if function is None or any(name == caller for caller, _, _ in self.calls):
            raise EmulationError("unsupported", f"a call of `{name}`, which is recursive or not defined")
        formals = [formal.name for formal in function.results + function.parameters]
        if len(formals) != len(symbols):
            raise EmulationError("invalid", f"`{name}` has {len(formals)} parameters and results, not {len(symbols)}")
        end = Label(name)
        if step.guard is not None:
            step.negated = not step.negated
            self._branch(step, end)
        self.calls.append((name, end, step.position))
        with self._bound(dict(zip(formals, symbols, strict=True))):
            self._scope(function.body)
        self.calls.pop()
        self.places[end] = len(self.steps)


def _type(declaration: Declaration) -> DType:
    if declaration.type not in TYPES:
        raise EmulationError("unsupported", f"a variable of type .{declaration.type}").at(declaration.line)
    return TYPES[declaration.type]


def _aligned(offset: int, alignment: int) -> int:
    return -(-offset // alignment) * alignment
