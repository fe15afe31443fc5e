"""The algebra and the decisions on its terms, against Python's integers."""

import operator

from hypothesis import given, settings
from hypothesis import strategies as st

from tiledsl.verifier import path_constraints
from tiledsl.verifier.terms import Algebra, Term, term_of

LEAVES = st.sampled_from(["x", "y"]) | st.integers(-5, 5)
TREES = st.recursive(
    LEAVES,
    lambda inner: (
        st.tuples(st.sampled_from(["add", "sub", "mul", "min", "max", "if"]), inner, inner)
        | st.tuples(st.sampled_from(["floordiv", "mod"]), inner, st.sampled_from([-3, -1, 1, 2, 4]))
    ),
    max_leaves=8,
)


def value_of(tree, numbers):
    if not isinstance(tree, tuple):
        return numbers.get(tree, tree)
    functions = vars(operator) | {"min": min, "max": max, "if": lambda a, b: b if a >= 0 else 1 - b}
    return functions[tree[0]](value_of(tree[1], numbers), value_of(tree[2], numbers))


def term_for(tree, algebra):
    if not isinstance(tree, tuple):
        return Term(tree) if isinstance(tree, int) else term_of(algebra.variable(tree, (-20, 20)))
    a, b = term_for(tree[1], algebra), term_for(tree[2], algebra)
    if tree[0] in ("floordiv", "mod"):
        return (algebra.quotient if tree[0] == "floordiv" else algebra.remainder)(a, b.constant)
    functions = vars(operator) | {"mul": algebra.product, "min": algebra.minimum, "max": algebra.maximum}
    return algebra.choice(a, b, -b + 1) if tree[0] == "if" else functions[tree[0]](a, b)


@settings(max_examples=300, deadline=None, derandomize=True)
@given(st.lists(TREES, min_size=1, max_size=4), st.integers(-20, 20), st.integers(-20, 20))
def test_a_path_that_follows_the_numbers_decides_as_they_do(trees, x, y):
    algebra, numbers, constraints = Algebra(), {"x": x, "y": y}, {}
    values = {algebra.variable(name, (-20, 20)): Term(number) for name, number in numbers.items()}
    for tree in trees:
        term, expected, decision = term_for(tree, algebra), value_of(tree, numbers), None
        assert algebra.substitute(term, values) == Term(expected) and term.bounds()[0] <= expected <= term.bounds()[1]
        while decision is None:
            try:
                decision = path_constraints.holds(term, constraints)
            except path_constraints.Undecided as fork:
                constraints = path_constraints.assuming(
                    constraints, fork.test, algebra.substitute(fork.test, values).constant >= 0
                )
        assert decision == (expected >= 0)
