"""A generated guard on a constant accepts just what the general comparison would."""

from dataclasses import dataclass

import pytest

from tiledsl.jit.guards import LaunchGuards


@dataclass(frozen=True)
class Pair:
    first: object
    second: object = None


@dataclass(frozen=True)
class Other(Pair):
    pass


@pytest.mark.parametrize(
    ("known", "equal", "others"),
    [
        (Pair(0.0), Pair(float("0")), [Pair(-0.0), Pair(0), Pair(False), Pair(0.0, 1), Other(0.0), Pair([]), None]),
        (Pair(Pair(True), (1, 2)), Pair(Pair(True), (1, 2)), [Pair(Pair(1), (1, 2)), Pair(Pair(True), (1, 2.0))]),
        (Pair(float("nan")), Pair(float("nan")), [Pair(1.0), Pair]),
    ],
)
def test_a_dataclass_is_compared_field_by_field(known, equal, others):
    writer = LaunchGuards()
    writer.expect_constant("given", known, "given")
    writer.lines.append("return True")
    accepts = writer.function("accepts(given)")
    assert accepts(known) and accepts(equal) and not any(map(accepts, others))
