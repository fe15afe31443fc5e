"""Each mistake is the body of a grid. `#!` marks the line that must be blamed, and gives the code and some words."""

import re
import textwrap

import pytest

import tiledsl as tile
from tests.frontend.described import array, traced
from tiledsl.diagnostics import Code
from tiledsl.frontend import ScalarArgument, function_from_source

IN_THE_GRID = """
y = x[0:4, 0:4] + nothing  #! UNKNOWN_NAME `nothing`

y = 1 // 0  #! PYTHON_EXCEPTION ZeroDivisionError

y = tile.program_id(0)  #! PYTHON_EXCEPTION no attribute 'program_id'

y = tile.trans(t)  #! PYTHON_EXCEPTION use `.T`

y = t.to(tile.float16)  #! PYTHON_EXCEPTION `.astype(dtype)`

y = t.exp()  #! PYTHON_EXCEPTION the function `tile.exp`

y = x.dtype.element_ty  #! PYTHON_EXCEPTION is its `.dtype`

y = x.stride(0)  #! PYTHON_EXCEPTION any strides work

y = t.sum(0, keep_dims=True)  #! PYTHON_EXCEPTION use `keepdims=`

y = tile.load(x.at[0, 0], other=1)  #! PYTHON_EXCEPTION use `fill=`

y = tile.store(x.at[0, 0])  #! PYTHON_EXCEPTION `tile.store(x, index, value, mask=None)`

def load(a): pass
load(t, other=1)  #! PYTHON_EXCEPTION TypeError: load() got an unexpected keyword argument 'other' None

y = range(n, num_stages=3)  #! PYTHON_EXCEPTION with_options(stages=

y = tile.load(x.at[0:4, 0:4], t > 0)  #! OPERANDS looks like a mask

y = tile.gather(x, (i, i), i < n)  #! OPERANDS `mask=...`

y = tile.gather(t, tile.arange(4), 0)  #! OPERANDS take_along_axis

y = tile.scan(t, 0, max)  #! OPERANDS `fn, tiles, axis`

y = tile.reduce(lambda a, b, c, d: (a, b), (t, t), 0)  #! OPERANDS must take two arguments

x[0:4, 0:4] = x[tile.arange(4)[:, None], tile.arange(4)[None, :]]  #! SHAPE write `x[rows, columns]`

tile.from_source("def helper(t): pass")(t)  #! STRUCTURE `@tile.function`, not `@tile.kernel`

y = tile.zeroes(4)  #! PYTHON_EXCEPTION did you mean `zeros`

j = t.astype(tile.int32)
for k in range(n):
    j = j + k  #! CARRIED_TYPE `.astype("int32")`; loop indices and sizes are int64
y = j

y = x + 1  #! PYTHON_EXCEPTION index the array

y = t + tile.span(0, 4)  #! OPERANDS `.index`

y = t.astype(tile.float16) + t.astype(tile.bfloat16)  #! DTYPE float16 and bfloat16

y = t.astype(tile.uint32) + n  #! DTYPE uint32 and int64

y = t.astype(tile.float8_e5m2) * 2  #! DTYPE storage

y = t.astype(tile.int8) + 300  #! DTYPE 300 is not a value of int8

y = t & t  #! DTYPE float32

y = t.astype("float128")  #! DTYPE not a dtype

y = t + t[:3]  #! SHAPE (4, 4) and (3, 4)

y = t @ t[:3]  #! SHAPE inner sizes

y = t @ t.astype(tile.float16)  #! DTYPE must match

y = t.reshape(3, -1)  #! SHAPE cannot reshape

y = t.astype(t)  #! DTYPE t is not a dtype

y = t.sum(axis=2)  #! SHAPE axis 2

y = t[4]  #! INDEX outside

y = t[2:2]  #! SHAPE empty

t[0] = 1  #! MUTATION immutable

y = x[-1, 0]  #! INDEX negative

y = x[0, 0, 0]  #! INDEX too many

y = x[0.5, 0]  #! INDEX integer

y = x[i : i + 4, 0]  #! NOT_CONSTANT tile.span

y = x[:, 0]  #! NOT_CONSTANT literal in place of `M`

y = tile.zeros((n,))  #! NOT_CONSTANT n: tile.Const[int]

y = math.exp(t[0, 0])  #! NOT_CONSTANT in place of `math`

y = tile.zeros((8, 65536))  #! LIMIT 524288

y = tile.load(x.view(tile.float8_e4m3fn), (0, 0), fill=-math.inf)  #! DTYPE float8_e4m3fn

y = tile.load(x, (0, 0), mask=1)  #! DTYPE mask

x.view(tile.int32)[0, 0] = t[0, 0]  #! DTYPE does not convert

x[0, 0:3] = t[0]  #! SHAPE does not broadcast

tile.atomic_xor(x, (0, 0), 1)  #! DTYPE atomic xor

tile.atomic_add(x[0, 0], 1)  #! OPERANDS x.at

y = tile.scratch(4, tile.int32)  #! STRUCTURE before the grid

y = tile.reduce(lambda a, b: a > b, t, 0)  #! DTYPE returns bool

y = tile.span(0, x[0, 0].astype(tile.int32))  #! NOT_CONSTANT a stop may vary

y = x[tile.arange(1024), tile.arange(512)]  #! LIMIT tile.gather

if t > 0:  #! SHAPE ambiguous
    pass

if n > 0:
    y = 1
x[0, 0] = y  #! UNASSIGNED `y` may be unassigned

for k in range(n):
    y = k
x[0, 0] = y  #! UNASSIGNED `y` may be unassigned

for k in (1, 2):
    if n > k:
        break
    y = k
x[0, 0] = y  #! UNASSIGNED `y`

x[0, 0] = y  #! UNASSIGNED before it is assigned
y = 1

for k in range(n):
    t = t.astype(tile.float16)  #! CARRIED_TYPE `t` is float32 of shape (4, 4)

for k in range(n):
    t = t[:2]  #! CARRIED_TYPE (2, 4)

if n:  #! CARRIED_TYPE `t` is
    t = t[0]
x[0, 0] = t.sum()

y = "a" if n else "b"  #! CARRIED_TYPE 'a'

weights = (1, 2)
for k in range(2):
    y = weights[k]  #! NOT_CONSTANT tile.unroll

size = 4
for k in range(n):
    y = tile.zeros(size)  #! NOT_CONSTANT `size`
    size *= 2

found = []
for k in range(n):  #! MUTATION `found`
    found.append(k)

table = {"inner": [0]}
if n:  #! MUTATION `table`
    table["inner"][0] = 1

if n:
    break  #! STRUCTURE `break`

if n:
    return  #! STRUCTURE `return`

return t  #! STRUCTURE returns nothing

carried += 1  #! STRUCTURE `carried` cannot be carried

for j in tile.grid(2):  #! STRUCTURE inside another
    pass

assert t.shape == (4, 5), f"{t} is wrong"  #! ASSERTION t is wrong

while True:  #! LIMIT iterations
    pass

y = [0 for _ in iter(int, 1)]  #! LIMIT iterations

def forever():
    return forever()  #! LIMIT recursion
forever()
"""

WHOLE_KERNELS = """
x[0, 0] = 1  #! STRUCTURE outside the grid

for i in tile.grid(x.view(tile.int32)[0, 0]):  #! STRUCTURE axis 0 of the grid
    pass

y = list(tile.grid(2))  #! STRUCTURE `for` statement

with tile.role("a", warps=1):
    y = x[0, 0]
with tile.role("b", warps=1):
    z = y + 1  #! STRUCTURE `y` is used outside the role

queue = tile.pipeline(2, a=((8, 8), tile.float32))
with tile.role("a", warps=1):
    y = queue.wait().b  #! UNKNOWN_NAME no field `b`
"""

PREAMBLE = "carried = 0\nfor i in tile.grid(2):\n    t = x[0:4, 0:4]\n"
BODIES = [PREAMBLE + textwrap.indent(case, "    ") for case in IN_THE_GRID.strip().split("\n\n")]
BODIES += WHOLE_KERNELS.strip().split("\n\n")


def failure(body):
    source = "def kernel(x, n):\n" + textwrap.indent(body, "    ")
    with pytest.raises(tile.Error) as caught:
        traced(function_from_source(source), x=array("M", "N"), n=ScalarArgument(tile.int64))
    (diagnostic,) = caught.value.diagnostics
    return diagnostic, source.splitlines()[diagnostic.line - 1]


@pytest.mark.parametrize("body", BODIES, ids=lambda body: re.search("#! (.*)", body)[1])
def test_mistakes(body):
    diagnostic, line = failure(body)
    code, words = re.search(r"#! (\w+) (.*)", body).groups()
    assert diagnostic.code == Code[code], diagnostic
    assert words in f"{diagnostic.message} {diagnostic.help}"
    assert "#!" in line


def test_columns_count_characters():
    diagnostic, line = failure('y = "é", x[-1, 0]')
    assert line[diagnostic.column - 1 : diagnostic.location.end_column - 1] == "x[-1, 0]"


def test_nesting_is_limited():
    body = "".join(f"{' ' * depth}if x[0, {depth}] > 0:\n" for depth in range(40)) + " " * 40 + "pass"
    assert failure(body)[0].code == Code.LIMIT


def test_an_endless_plain_helper_meets_the_limit_on_operations(monkeypatch):
    monkeypatch.setattr("tiledsl.frontend.context.MAX_OPERATIONS", 500)

    def grow(t):
        while True:
            t = t + t

    with pytest.raises(tile.Error, match="500 operations"):
        traced(lambda x: grow(x[0:4]), x=array("N"))


def plain(t):
    return t if t > 0 else -t


@tile.function
def outer(t):
    for _ in range(2):
        if t < 9:
            t = [plain(t) for _ in "a"][0]  # noqa: RUF015
    return t


def test_errors_carry_the_chain_of_calls():
    def kernel(x):
        for i in tile.grid(2):
            x[i] = outer(x[i])

    with pytest.raises(tile.Error, match=r"@tile\.function") as caught:
        traced(kernel, x=array("N"))
    location, lines = caught.value.diagnostics[0].location, []
    while location:
        assert location.file == __file__
        lines.append(location.line)
        location = location.caller
    starts = [function.__code__.co_firstlineno for function in (plain, outer.__wrapped__, kernel)]
    assert lines == [starts[0] + 1, starts[1] + 4, starts[2] + 2]


def test_a_failed_assert_explains_a_later_error():
    def kernel(a, b):
        assert a.shape == b.shape, "the sizes differ"
        for _ in tile.grid(1):
            a[:] = b[:]

    with pytest.raises(tile.Error, match="the sizes differ"):
        traced(kernel, a=array("A", sizes=(4,)), b=array("B", sizes=(5,)))


def test_operations_outside_a_kernel():
    with pytest.raises(tile.Error, match="only inside a kernel") as caught:
        tile.zeros(4)
    assert caught.value.diagnostics[0].file == __file__
    assert tile.cdiv(7, 2) == 4
