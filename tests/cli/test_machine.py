"""`tiledsl doctor` and `tiledsl cache`."""

import json
import os
import sys
from pathlib import Path

import pytest

from tiledsl import cache
from tiledsl.cli import installation
from tiledsl.codegen_ptx import toolchain, toolkits
from tiledsl.diagnostics import Code, error
from tiledsl.runtime import driver


@pytest.fixture(autouse=True)
def own_cache(tiledsl, monkeypatch):
    monkeypatch.setenv("TILEDSL_CACHE_DIR", "cache")
    monkeypatch.setenv("TILEDSL_CACHE_SIZE", "1M")


def findings(tiledsl, status):
    result = tiledsl("doctor --json")
    answer = json.loads(result.stdout)
    assert (result.exit_code, answer["healthy"]) == (status, not status), result.stdout
    assert all(each["remedy"] for each in answer["findings"] if each["status"] != "ok")
    return {each["subject"]: each for each in answer["findings"]}


def broken(found):
    return {subject for subject, each in found.items() if each["status"] == "broken"}


@pytest.fixture
def no_driver(monkeypatch):
    def refuse():
        raise error(Code.NO_DRIVER, "the NVIDIA driver found no GPU")

    monkeypatch.setattr(driver, "api", refuse)


def test_a_machine_without_a_gpu_is_healthy(tiledsl, no_driver, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    found = findings(tiledsl, 0)
    assert found["driver"]["status"] == "absent" and "CUDA_VISIBLE_DEVICES" in found["driver"]["remedy"]
    assert "right in the emulator" in found["compiler"]["found"] and found["ptxas"]["found"].startswith("13.")
    text = tiledsl("doctor").stdout
    assert all(each["found"] in text for each in found.values()) and os.environ["TILEDSL_CACHE_SIZE"] == "1M"


@pytest.mark.parametrize("ptxas", ["missing", "not a program"])
def test_every_fault_is_named_with_its_remedy(tiledsl, no_driver, monkeypatch, ptxas):
    if ptxas != "missing":
        Path("bin").mkdir()
        Path("bin/ptxas").write_text("nothing")
    monkeypatch.setenv("PATH", "")
    monkeypatch.setattr(toolkits, "_toolkits", lambda: iter([Path.cwd()]))
    for name in "find_tool", "find_ptxas":
        uncached = getattr(toolkits, name).__wrapped__
        for module in toolkits, toolchain, installation:
            monkeypatch.setattr(module, name, uncached)
    monkeypatch.setitem(sys.modules, "lark", None)
    Path("cache").write_text("a file")
    found = findings(tiledsl, 1)
    assert broken(found) == {"ptxas", "libdevice", "lark", "cache", "compiler"}
    assert "nvidia-cuda-nvcc" in found["ptxas"]["remedy"] and found["nvdisasm"]["status"] == "absent"


def test_an_old_driver_is_blamed_for_a_gpu_that_fails(tiledsl, monkeypatch):
    def gpu(ordinal):
        raise error(Code.DRIVER, "loading failed", help="look at the driver")

    monkeypatch.setattr(driver, "call", {"cuDriverGetVersion": 12040, "cuDeviceGetCount": 1}.get)
    monkeypatch.setattr(driver, "gpu", gpu)
    found = findings(tiledsl, 1)
    assert broken(found) == {"driver", "GPU 0"} and "12.4" in found["driver"]["found"]


@pytest.mark.gpu
def test_a_gpu_is_tried(tiledsl):
    found = {each["subject"]: each for each in json.loads(tiledsl("doctor --json").stdout)["findings"]}
    assert "a kernel was right on it" in found["GPU 0"]["found"] and found["driver"]["status"] == "ok", found


def test_showing_trimming_and_clearing(tiledsl):
    assert "none" in tiledsl("cache").stdout and not Path("cache").exists()
    for number, kind in enumerate(["kernel", "kernel", "tuning"]):
        cache.write(kind, key := cache.key_of(number), number)
        os.utime(f"cache/entries/{key}.{kind}", (number, number))
    assert "12 KiB of 1 MiB" in tiledsl("cache").stdout and "2 kernel, 1 tuning" in tiledsl("cache show").stdout
    assert json.loads(tiledsl("cache trim --json").stdout)["removed"] == 0
    assert json.loads(tiledsl("cache trim --to 4K --json").stdout)["entries"] == {"tuning": 1}
    for line in "cache trim --to much", "cache clear --to 1", "cache burn":
        assert tiledsl(line).exit_code == 2
    assert "removed  1" in tiledsl("cache clear").stdout and not list(Path("cache/entries").iterdir())
