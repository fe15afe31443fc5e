import pytest
from hypothesis import given
from hypothesis import strategies as st

from tiledsl.diagnostics import Code, Error
from tiledsl.ir.dtypes import bfloat16, bool_, float32, int64
from tiledsl.ir.text import parse_signature
from tiledsl.ir.types import TileType, described_array


def test_arrays_and_scalars():
    assert parse_signature(" bf16[M,K], bfloat16 [ B, 128 ],f32[], i64, int, float, bool,") == [
        described_array(bfloat16, ("M", "K")),
        described_array(bfloat16, ("B", 128)),
        described_array(float32, ()),
        *map(TileType, (int64, int64, float32, bool_)),
    ]
    assert parse_signature("") == []


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("f32, bf61[M]", "item 2 .* no dtype `bf61`"),
        ("flaot32", "did you mean `float32`"),
        ("f32[M", "expected a type"),
        ("f32[M] f32[N]", "and then a comma"),
        ("f32,,f32", "item 2"),
        ("f32[M,]", "a size is"),
        ("f32[-1]", "a size is"),
        ("f32[2*M]", "a size is"),
        pytest.param(f"f32[{'9' * 5000}]", "18 digits", id="long size"),
        pytest.param(f"f32[{'1,' * 30}1]", "31 axes", id="many axes"),
    ],
)
def test_mistakes(text, message):
    with pytest.raises(Error, match=message) as caught:
        parse_signature(text)
    assert [found.code for found in caught.value.diagnostics] == [Code.SIGNATURE]


@given(st.lists(st.sampled_from(["f32", "[", "]", ",", " ", "M", "7", "٣", "²"]) | st.text(max_size=2)).map("".join))
def test_any_text_gives_types_or_a_signature_error(text):
    try:
        assert len(parse_signature(text)) <= text.count(",") + 1
    except Error as fault:
        assert fault.diagnostics[0].code == Code.SIGNATURE
