"""`tiledsl fmt`."""

import random
import re
from pathlib import Path

import pytest

from tiledsl.cli.formatter import format_text
from tiledsl.ir.text import parse_kernel, print_kernel

ROOT = Path(__file__).parents[2]
SAMPLES = [ROOT / "tests/ir/text/every_operation.tile", ROOT / "examples/matmul.tile"]
UNTIDY = """\ufeff
tile   1 # é\r
kernel k ( x :f32[ N ],\r
# between\r
`a  #b` : f32[N]facts( ) ){\r
\r
\tgrid n in tiles (N,128){
y:f32[128]=load(x [n],fill = - inf)#one
z=-y- -1e-3*(y**2.0)   #two



print( z,format="a ,b # {}" )
   # last

}
}"""
TIDY = """tile 1  # é
kernel k(x: f32[N],
  # between
  `a  #b`: f32[N] facts()) {
  grid n in tiles(N, 128) {
    y: f32[128] = load(x[n], fill=-inf)  #one
    z = -y - -1e-3 * (y ** 2.0)          #two

    print(z, format="a ,b # {}")
    # last
  }
}
"""


def test_a_file_is_checked_then_rewritten(tiledsl):
    Path("k.tile").write_bytes(UNTIDY.encode())
    assert tiledsl("fmt --check k.tile").exit_code == 1 and Path("k.tile").read_bytes() == UNTIDY.encode()
    assert tiledsl("fmt k.tile").exit_code == 0 and Path("k.tile").read_bytes() == TIDY.encode()
    assert tiledsl("fmt --check k.tile").exit_code == 0


@pytest.mark.parametrize("path", SAMPLES, ids=lambda path: path.stem)
def test_spacing_is_forgotten_and_meaning_and_comments_are_kept(path):
    text, rng = path.read_text(encoding="utf-8"), random.Random(0)
    formatted = format_text(text)
    spread = re.sub(r'("[^"\n]*"|`[^`\n]*`|#.*)|[ ,()\[\]]', lambda m: m[1] or " " * rng.randrange(3) + m[0], text)
    assert format_text(spread) == format_text(formatted) == formatted
    printed = print_kernel(parse_kernel(text))
    assert print_kernel(parse_kernel(formatted)) == printed == format_text(printed)
    assert re.findall("#.*", formatted) == re.findall("#.*", text)


@pytest.mark.parametrize(
    "name, data, status",
    [
        ("k.tile", b"tile 1\nkernel k() {\n x = = 1\n}", 1),
        ("k.tile", b"tile 1\nkernel k()  {\n", 1),
        ("k.tile", b"tile  9\n", 1),
        ("k.tile", b"\xff", 1),
        ("k.tile", b"", 1),
        ("k.py", b"x=1", 2),
    ],
)
def test_a_bad_file_is_kept_and_the_others_are_formatted(tiledsl, name, data, status):
    Path(name).write_bytes(data)
    Path("good.tile").write_bytes(UNTIDY.encode())
    result = tiledsl(f"fmt {name} good.tile")
    assert result.exit_code == status and "error[" in result.stderr
    assert (Path(name).read_bytes(), Path("good.tile").read_bytes()) == (data, TIDY.encode())


def test_a_failed_write_keeps_the_file(tiledsl, monkeypatch):
    Path("k.tile").write_bytes(UNTIDY.encode())
    before = set(Path().iterdir())

    def fill_the_disk(path, data):
        path.touch()
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", fill_the_disk)
    result = tiledsl("fmt k.tile")
    assert result.exit_code == 2 and "No space" in result.stderr
    assert Path("k.tile").read_bytes() == UNTIDY.encode() and set(Path().iterdir()) == before
