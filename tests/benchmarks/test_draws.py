import pytest

from benchmarks import draws


@pytest.mark.parametrize("draw", [draws.gemms, draws.attentions, draws.row_widths])
def test_a_seed_names_one_draw(draw):
    assert draw(1) == draw(1) != draw(2)


def test_a_draw_has_every_kind_of_work():
    gemms, attentions = draws.gemms(1, 300), draws.attentions(1, 100)
    assert len(gemms) == 300 and {shape.stored for shape in gemms} == {"MK NK", "MK KN", "KM KN"}
    assert {shape.batch > 1 for shape in gemms} == {shape.backward for shape in attentions} == {False, True}
    assert {shape.mask for shape in attentions} == {"none", "causal", "padded"}
