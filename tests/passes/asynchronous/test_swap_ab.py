"""Which dots are computed transposed."""

from examples.attention import attention
from examples.attention_backward import backward
from tiledsl.ir.text import parse_kernel
from tiledsl.passes.asynchronous.swap_ab import choose_swaps, dots_of, swap_ab
from tiledsl.passes.canonical.canonicalize import clean_up
from tiledsl.passes.canonical.rewrites import simplify_algebra
from tiledsl.targets import find_target

HEADS, ROWS, TARGET = "bf16[B,H,S,128]", "f32[B,H,S]", find_target("sm_90")


def test_the_forward_pass_is_best_as_written():
    assert choose_swaps(simplify_algebra(clean_up(parse_kernel(attention.trace(*[HEADS] * 4)))), 8, TARGET) == ()


def test_the_backward_pass_turns_its_two_score_dots():
    text = backward.trace(*[HEADS] * 4, ROWS, ROWS, "f32[B,H,S,128]", HEADS, HEADS)
    kernel = simplify_algebra(clean_up(parse_kernel(text)))
    flips = choose_swaps(kernel, 8, TARGET)
    assert flips == (0, 1)
    assert [dot.result.shape for dot in dots_of(swap_ab(kernel, flips))[:2]] == [(128, 64)] * 2
