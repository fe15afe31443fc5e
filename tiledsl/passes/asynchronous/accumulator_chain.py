"""Chain accumulators: pass one from dot to dot as a future, also around a loop, so that the wgmmas run back to back.

    for k in ..., carrying acc:                     for k in ..., carrying future = ready(acc):
        acc = await(dot_async(a, b, acc))     =>        future = dot_async(a, b, future)
                                                        retire(future)
                                                    acc = await(future)

`retire` only says that the operands' slots may be released, so the scheduler can move it below the next dot's issue.
"""

from __future__ import annotations

from tiledsl.ir.nodes import KernelIR, Op, Value, carried, carried_args
from tiledsl.passes.analysis.mma import TensorCores
from tiledsl.passes.rewrite import Rewriter
from tiledsl.targets import Target


def chain_accumulators(kernel: KernelIR, target: Target) -> KernelIR:
    return _ChainAccumulators(kernel, target).run()


class _ChainAccumulators(Rewriter):
    def __init__(self, kernel: KernelIR, target: Target) -> None:
        super().__init__(kernel)
        self.cores = TensorCores.of(kernel.roles[0], target)
        self.carried: set[Value] = set()

    def _only_accumulates(self, value: Value) -> bool:
        users = self.uses.users[value]
        if len(users) != 1 or users[0].name != "dot_async" or users[0].operands[2:] != [value]:
            return False
        return self.uses.block[users[0]] is self.uses.block[value] and self.cores.runs_asynchronously(users[0])

    def _is_awaited_dot(self, value: Value) -> bool:
        wait = value.made_by("await")
        dot = wait.operands[0].made_by("dot_async") if wait else None
        return dot is not None and self.cores.runs_asynchronously(dot)

    def visit(self, op: Op) -> None:
        if op.name == "for":
            self._loop(op)
        elif (
            op.name == "await"
            and op.results
            and self._is_awaited_dot(op.result)
            and (op.result in self.carried or self._only_accumulates(op.result))
        ):
            self.values[op.result] = self.get(op.operands[0])
            self.builder.op("retire", [self.get(op.result)])
        else:
            self.copy(op)

    def _loop(self, op: Op) -> None:
        (body,), initial = op.regions, [self.get(value) for value in carried(op)]
        chained = []
        for number, (arg, last) in enumerate(zip(carried_args(op, body), body.yields, strict=True)):
            alone = self.uses.users[last] == [op] and self.uses.block.get(last) is body
            if alone and self._only_accumulates(arg) and self._is_awaited_dot(last):
                chained.append(number)
                self.carried.add(last)
                initial[number] = self.builder.emit("ready", initial[number])
        with self.new_region(body.args) as new:
            for number in chained:
                new.args[1 + number].type = initial[number].type
            new.yields = self.inline(body)
        self.copy(op, [*map(self.get, op.operands[:3]), *initial], [new])
        for number in chained:
            self.substitute(op.results[number], self.builder.emit("await", self.get(op.results[number])))
