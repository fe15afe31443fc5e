"""Plans that one environment saves and another opens: `python -m tests.packaging.saved_plans save|open FOLDER`."""

import functools
import sys
from pathlib import Path
from unittest import mock

import tiledsl as tile
from tests.backends import Backend
from tests.surface.cases import CASES
from tiledsl import plans

SAVED = [*((name, "sm_90") for name in CASES), ("attention", "sm_80"), ("attention", "sm_120")]


def save(case, arch, stem):
    compiled = tile.from_source(case.source, arch=arch, **case.options).compile(*case.signature.split())
    stem.with_suffix(".json").write_text(plans.dumps(compiled.plan))
    stem.with_suffix(".tile").write_text(compiled.scheduled_ir)


def follow(case, arch, stem):
    kernel = tile.from_source(case.source, arch=arch, plan=stem.with_suffix(".json"))
    with mock.patch("tiledsl.passes.scheduler.modulo.solver._Search", side_effect=AssertionError("it searched")):
        assert kernel.compile(*case.signature.split()).scheduled_ir == stem.with_suffix(".tile").read_text(), stem
    case.check(functools.partial(Backend("emulator", arch).run, kernel))


if __name__ == "__main__":
    action, folder = sys.argv[1:]
    for name, arch in SAVED:
        {"save": save, "open": follow}[action](CASES[name], arch, Path(folder, f"{name}_{arch}"))
    print(f"{action}: {len(SAVED)} plans, with {sys.executable}")
