import os
import shutil
import subprocess
import sys

import pytest

import tiledsl as tile
from tiledsl import cache
from tiledsl.cache import keys, records, store
from tiledsl.ir import dtypes

KEY, VALUE = cache.key_of("key"), {"numbers": list(range(50)), "text": "é\ud800"}


def noise(size):
    return os.urandom(size).hex()


def test_a_value_comes_back_under_its_own_kind_and_key():
    assert cache.read("a", KEY) is None and cache.write("a", KEY, VALUE)
    assert [cache.read("a", KEY), cache.read("b", KEY), cache.read("a", cache.key_of("other"))] == [VALUE, None, None]


def test_every_truncation_and_every_changed_byte_is_a_miss(entries):
    cache.write("a", KEY, VALUE)
    (path,) = entries.iterdir()
    whole = path.read_bytes()
    for at in range(len(whole)):
        for damaged in whole[:at], whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :]:
            path.write_bytes(damaged)
            assert cache.read("a", KEY) is None
    assert cache.write("a", KEY, VALUE) and cache.read("a", KEY) == VALUE


def test_an_entry_under_another_name_is_a_miss(entries):
    cache.write("a", KEY, VALUE)
    (entries / f"{KEY}.a").rename(entries / f"{KEY}.b")
    assert cache.read("b", KEY) is None


@pytest.mark.parametrize("handling", ["SIG_IGN", "SIG_DFL"], ids=["the disk fills", "the writer is killed"])
def test_a_write_that_stops_part_way_keeps_the_old_value(entries, handling):
    cache.write("a", KEY, VALUE)
    script = (
        "import os, resource, signal\nfrom tiledsl import cache\n"
        f"signal.signal(signal.SIGXFSZ, signal.{handling})\n"
        "resource.setrlimit(resource.RLIMIT_CORE, (0, 0))\nresource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))\n"
        f"print(cache.write('a', {KEY!r}, os.urandom(9000).hex()))"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    leftovers = list(entries.glob("*.partial"))
    assert (done.stdout, len(leftovers)) == (("False\n", 0) if handling == "SIG_IGN" else ("", 1))
    assert cache.read("a", KEY) == VALUE
    for path in leftovers:
        os.utime(path, (0, 0))
    store.trim(store.limit())
    assert [path.name for path in entries.iterdir()] == [f"{KEY}.a"]


def test_the_limit_holds_and_spares_what_is_in_use(entries, monkeypatch):
    monkeypatch.setenv("TILEDSL_CACHE_SIZE", "100K")
    cache.write("a", KEY, VALUE)
    for number in range(40):
        key = cache.key_of(number)
        assert cache.write("b", key, noise(6000))
        os.utime(entries / f"{key}.b", (number, number))
        assert cache.read("a", KEY) == VALUE
        assert sum(path.stat().st_size for path in entries.iterdir()) <= 100 << 10
    assert cache.read("b", cache.key_of(0)) is None and cache.read("b", cache.key_of(35))
    assert not cache.write("b", KEY, noise(200_000)) and cache.read("a", KEY) == VALUE


def test_trimming_leaves_other_files_alone(entries):
    cache.write("a", KEY, VALUE)
    (entries / "notes.txt").write_text("mine")
    store.trim(0)
    assert [path.name for path in entries.iterdir()] == ["notes.txt"]


def test_a_limit_of_zero_turns_the_cache_off(entries, monkeypatch):
    cache.write("a", KEY, VALUE)
    monkeypatch.setenv("TILEDSL_CACHE_SIZE", "0")
    assert cache.read("a", KEY) is None and not cache.write("b", KEY, VALUE) and len(list(entries.iterdir())) == 1


def test_sizes(monkeypatch):
    assert [store.parse_size(text, "it") for text in ("12", "1.5k", "2 GiB", "3MB")] == [12, 1536, 2 << 30, 3 << 20]
    monkeypatch.setenv("TILEDSL_CACHE_SIZE", "-1")
    with pytest.raises(tile.Error, match="TILEDSL_CACHE_SIZE must be a size"):
        cache.read("a", KEY)


def test_keys_tell_apart_what_python_takes_for_equal():
    values = [0, False, 0.0, -0.0, "0", None, (0,), [0], {0: 0}, float("nan"), -float("nan"), tile.int8, "int8", b"0"]
    values += [range(1), range(2), {0}, frozenset({0})]
    assert len({cache.key_of(value) for value in values}) == len(values)


def test_copies_of_the_source_agree_until_one_is_edited(tmp_path):
    copy = shutil.copytree(keys._PACKAGE, tmp_path / "copy", ignore=shutil.ignore_patterns("__pycache__"))
    before = keys.source_digest(copy)
    assert before == keys.source_digest(shutil.copytree(copy, tmp_path / "elsewhere"))
    with open(copy / "passes" / "plan.py", "a") as file:
        file.write("\n")
    assert keys.source_digest(copy) != before


def test_every_dtype_can_be_stored():
    every = tuple(dtypes.BY_SHORT_NAME.values())
    assert records.decode(records.encode(every)) == every
