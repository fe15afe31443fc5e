"""The header and the entry's directives. An LLVM may drop these without a word, and the emulator needs none of them."""

import re

import pytest

import tiledsl as tile
from tests.surface.cases import CASES
from tiledsl.targets import TARGETS


@pytest.mark.parametrize("target", TARGETS.values(), ids=TARGETS)
def test_the_ptx_says_how_it_is_launched(target):
    case, cluster = CASES["product"], 2 if target.features.clusters else 1
    compiled = tile.from_source(case.source, arch=target.name, cluster=cluster).compile(*case.signature.split())
    directives = dict(re.findall(r"^\.(\w+) ([\w.]+)", compiled.ptx, re.MULTILINE))
    assert (directives["target"], float(directives["version"])) == (target.ptx_arch, target.ptx_version / 10)
    assert int(directives["maxntid"]) == compiled.resources.threads and int(directives["minnctapersm"]) >= 1
    assert int(directives.get("reqnctapercluster", 1)) == cluster
    # TMA cannot read a tensor map that has been copied to the stack.
    assert ("cvta.param" in compiled.ptx) == target.copy.is_bulk and ".local" not in compiled.ptx
    assert compiled.cubin.startswith(b"\x7fELF")
