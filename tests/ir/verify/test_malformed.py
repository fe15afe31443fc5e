"""IR that no text can express, such as a faulty pass leaves behind. `tests/ir/mistakes` has the rest."""

import pytest

from tiledsl.diagnostics import Code, Error
from tiledsl.ir.nodes import Block, Op, Traversal, Value
from tiledsl.ir.text import parse_kernel
from tiledsl.ir.types import BOOL
from tiledsl.ir.verify import check, verify

TEXT = """tile 1
kernel k(x: i64[N], n: i64) {
  count = mul(N, n)
  grid i in count {
    t = iota(size=4, dtype=i64)
    total = for j in n carry s = i {
      inner = add(s, j)
      yield inner
    }
    store(x[i], neg(total))
    reshape(t, shape=[2, 2])
  }
}"""


def put(items, index, item):
    items[index] = item


DAMAGE = {
    "outside the block that defines it": lambda k, ops: put(ops["neg"].operands, 0, ops["add"].result),
    "`count` is used before it is defined": lambda k, ops: put(ops["mul"].operands, 0, ops["mul"].result),
    "`total` is used before it is defined": lambda k, ops: put(ops["for"].regions[0].yields, 0, ops["for"].result),
    "is defined twice": lambda k, ops: k.body.ops.insert(0, ops["mul"]),
    "does not point back": lambda k, ops: setattr(ops["mul"].result, "op", ops["add"]),
    "no operation `times`": lambda k, ops: setattr(ops["mul"], "name", "times"),
    "but its results are (bool)": lambda k, ops: setattr(ops["reshape"].result, "type", BOOL),
    "but its results are ()": lambda k, ops: ops["mul"].results.clear(),
    "found 0 operands": lambda k, ops: ops["store"].operands.clear(),
    "takes 1 regions": lambda k, ops: ops["grid"].regions.clear(),
    "needs the attribute `size`": lambda k, ops: ops["iota"].attrs.pop("size"),
    "must be of kind dtype": lambda k, ops: ops["iota"].attrs.update(dtype="i64"),
    "must be of kind ints": lambda k, ops: ops["reshape"].attrs.update(shape=[2, 2]),
    "needs the attribute `name`": lambda k, ops: k.body.ops.append(Op("role", [], regions=[Block()])),
    "nested more than": lambda k, ops: ops["for"].regions[0].ops.append(ops["for"]),
    "more than 50000 operations": lambda k, ops: k.body.ops.extend([ops["mul"]] * 50_000),
    "a name of its own": lambda k, ops: setattr(k.params[1], "name", "x"),
    "the size `N`": lambda k, ops: k.sizes.clear(),
    "neither receives nor yields": lambda k, ops: k.body.args.append(Value(BOOL)),
    "`reverse` must name": lambda k, ops: setattr(k, "traversal", Traversal((0,), reverse=(1,))),
    "`band` must be": lambda k, ops: setattr(k, "traversal", Traversal((0,), band=0)),
}


@pytest.mark.parametrize("words", DAMAGE)
def test_damage_is_reported_and_never_raises(words):
    kernel = parse_kernel(TEXT)
    assert verify(kernel) == []
    DAMAGE[words](kernel, {op.name: op for op in kernel.body.walk()})
    assert any(words in found.message for found in verify(kernel))


def test_check_raises_every_error():
    kernel = parse_kernel(TEXT)
    check(kernel)
    kernel.traversal = Traversal((0, 1))
    next(op for op in kernel.body.walk() if op.name == "iota").attrs["size"] = 0
    with pytest.raises(Error) as caught:
        check(kernel)
    assert [found.code for found in caught.value.diagnostics] == [Code.SHAPE, Code.STRUCTURE]
