"""The compiler emits only what some kernel of Triton's exercises, and that has been run on real GPUs."""

import itertools

import pytest

from tests.backends import ARCH_VARIABLE
from tests.blackwell.forms import recorded
from tests.blackwell.programs import PROGRAMS
from tests.fuzz.check import check
from tests.fuzz.generator import generate, has_dot
from tests.fuzz.test_random_kernels import KERNELS
from tests.peers.cases import CASES
from tests.peers.checks import is_right


@pytest.fixture(scope="module")
def exercised(peers):
    with recorded() as forms:
        assert all(is_right(case, peers[name]) for name, case in CASES.items() if case.arch > 90)
    return forms


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_is_right_and_uses_only_the_forms_of_peers(exercised, name):
    with recorded() as forms:
        PROGRAMS[name]()
    assert any("mma" in form for form in forms) and forms - exercised == set()


@pytest.mark.timeout(300 + 10 * KERNELS)
@pytest.mark.parametrize("family", [None, "large tiles"])
def test_random_kernels_are_right_and_use_only_the_forms_of_peers(exercised, monkeypatch, family):
    monkeypatch.setenv(ARCH_VARIABLE, "sm_100+tcgen05")
    cases = (case for seed in itertools.count() if has_dot((case := generate(seed, family=family)).source()))
    with recorded() as forms:
        failures = {case.seed: check(case, ["emulator"]).failure for case in itertools.islice(cases, KERNELS // 4)}
    assert {seed: str(failure) for seed, failure in failures.items() if failure} == {}
    assert forms and forms - exercised == set()
