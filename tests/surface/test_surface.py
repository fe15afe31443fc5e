import subprocess
import sys

import pytest

import tiledsl as tile
from tests.surface import listing


@pytest.mark.parametrize("title", listing.SECTIONS)
def test_the_code_has_what_is_listed_and_no_more(title):
    promised, current = listing.stored()[title], [*listing.SECTIONS[title]()]
    if gone := listing.broken(promised, current):
        pytest.fail("\n".join(["Removed or changed:", *gone, "", listing.PROMISE]), pytrace=False)
    due = listing.to_list(title, current, promised, listing.shown_words())
    if added := [line for line in due if line not in promised]:
        advice = "Later releases would have to keep them. Make them private, or run `python -m tests.surface list`."
        pytest.fail("\n".join(["Newly public:", *added, "", advice]), pytrace=False)


@pytest.mark.parametrize(
    ("new", "kept"),
    [
        ("f(x, /, y=(1, 2), *, z=', ')", True),
        ("f(x, /, y=(1, 2), more=0, *, other=1, z=', ', **rest)", True),
        ("g(x, /, y=(1, 2), *, z=', ')", False),
        ("f(x, /, more=0, y=(1, 2), *, z=', ')", False),
        ("f(x, /, y=(1, 3), *, z=', ')", False),
        ("f(x, /, *, y=(1, 2), z=', ')", False),
        ("f(x, /, y=(1, 2), *, z=', ', needed)", False),
        ("f(x, /, y=(1, 2))", False),
        ("f", False),
    ],
)
def test_a_function_may_only_gain_optional_parameters(new, kept):
    assert listing.keeps(new, "f(x, /, y=(1, 2), *, z=', ')") == kept


def test_a_parameter_may_not_take_the_place_of_the_first_of_many():
    assert listing.keeps("f(*axes, order=None)", "f(*axes)") and not listing.keeps("f(order=None, *axes)", "f(*axes)")


@pytest.mark.parametrize(
    ("title", "line", "promised", "listed"),
    [
        ("Python", "Row.shown", [], "Row.shown"),
        ("Python", "Row.hidden", [], None),
        ("Python", "Row.hidden", ["Row.hidden"], "Row.hidden"),
        ("Python", "Tile.__add__", [], "Tile.__add__"),
        ("Python", "Structure.hidden", [], "Structure.hidden"),
        ("Python", "ops.f(x, y=1, *, hidden=(1, 2))", [], "ops.f(x, y=1)"),
        ("Python", "ops.f(*, hidden=1, shown=2, old=3)", ["ops.f(*, old=3)"], "ops.f(*, shown=2, old=3)"),
        ("JSON", "test.shown[].shown", [], "test.shown[].shown"),
        ("JSON", "test.hidden[].shown", [], None),
        ("IR text", "hidden(x)", [], "hidden(x)"),
    ],
)
def test_only_what_is_shown_stored_or_promised_is_listed(title, line, promised, listed):
    assert listing.to_list(title, [line], promised, {"shown"}) == ([listed] if listed else [])


def test_the_package_shows_only_what_is_public():
    assert set(dir(tile)) - set(tile.__all__) == {"__version__", "distributed", "ops", "plans", "profiler", "testing"}
    subprocess.run([sys.executable, "-c", "import tiledsl; tiledsl.plans.loads"], check=True)
