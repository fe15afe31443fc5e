import pytest

from examples import demo


@pytest.mark.gpu
def test_on_a_gpu_it_checks_and_times(capsys):
    demo.on_gpu(demo.find_gpu(), size=128, calls=1)
    printed = capsys.readouterr().out
    assert "matches NumPy" in printed and "TFLOP/s" in printed


def test_without_one_it_checks_builds_and_shows_the_plan(capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    demo.on_cpu()
    printed = capsys.readouterr().out
    assert printed.count("matches NumPy") == 2 and "role loader" in printed
    assert (tmp_path / "build/matmul.cubin").read_bytes().startswith(b"\x7fELF")
