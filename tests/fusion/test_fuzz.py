import pytest

from tests.fusion.fuzz.check import fault_of
from tests.fusion.fuzz.generator import generate

ONCE_FAILING = [
    432,
    2103,
    2241,
    4036,
    50052,
    50292,
    50296,
    50327,
    51091,
    51510,
    51772,
    52091,
    52299,
    52307,
    52381,
    52455,
]


@pytest.mark.parametrize("seed", [*range(40), *ONCE_FAILING])
def test_a_random_formula_and_its_gradients_agree_with_float64(seed):
    assert fault_of(generate(seed)) is None


@pytest.mark.parametrize("seed", range(1000, 1008))
def test_so_do_its_compiled_kernels(seed):
    assert fault_of(generate(seed), "emulator") is None


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(1000, 1032))
def test_on_a_gpu(seed):
    assert fault_of(generate(seed), "gpu") is None
