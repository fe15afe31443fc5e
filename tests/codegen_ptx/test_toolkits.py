"""Which ptxas is used."""

import pytest

import tiledsl as tile
from tiledsl.codegen_ptx import toolkits


@pytest.fixture
def find(tmp_path, monkeypatch):
    def find(versions, driver, named=None):
        for version in versions:
            (path := tmp_path / version / "bin/ptxas").parent.mkdir(parents=True)
            path.write_text(f"#!/bin/sh\necho V{version}\n")
            path.chmod(0o755)
        monkeypatch.setenv("PATH", "")
        monkeypatch.setenv(toolkits.PTXAS_VARIABLE, str(tmp_path / named / "bin/ptxas") if named else "")
        monkeypatch.setattr(toolkits, "_toolkits", lambda: (tmp_path / version for version in versions))
        monkeypatch.setattr(toolkits, "_driver_major", lambda: driver)
        monkeypatch.setattr(toolkits, "find_tool", toolkits.find_tool.__wrapped__)
        return toolkits.find_ptxas.__wrapped__()

    return find


@pytest.mark.parametrize(
    ("versions", "driver", "named", "chosen", "suits"),
    [
        (["13.0", "12.8"], None, None, (13, 0), True),
        (["13.0", "12.8"], 13, None, (13, 0), True),
        (["13.0", "broken", "12.4", "12.10"], 12, None, (12, 10), True),
        (["13.0", "12.4"], 12, None, (13, 0), False),
        (["13.0", "12.8"], 13, "12.8", (12, 8), True),
        (["12.8", "13.0"], 12, "13.0", (13, 0), False),
    ],
)
def test_the_choice(find, versions, driver, named, chosen, suits):
    ptxas = find(versions, driver, named)
    assert (ptxas.version, toolkits.suits_driver(ptxas)) == (chosen, suits)


@pytest.mark.parametrize(
    ("named", "words"),
    [(None, "too old.*nvidia-cuda-nvcc"), ("12.4", "too old.*TILEDSL_PTXAS"), ("absent", "not run.*TILEDSL_PTXAS")],
)
def test_one_that_will_not_do(find, named, words):
    with pytest.raises(tile.Error, match=f"(?s)E0603.*{words}"):
        find(["12.4"], 12, named)
