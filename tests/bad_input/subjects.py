"""What reads a user's text, the real inputs that are mutated for it, and what must hold of its answer."""

import dataclasses
import functools
import json
import random
import re
import signal
import traceback
from pathlib import Path
from xml.etree import ElementTree

from tests.bad_input import mutations
from tests.plans.samples import sample
from tiledsl import plans
from tiledsl.cli.formatter import format_text
from tiledsl.diagnostics import Code, Error
from tiledsl.diagnostics.render import as_json, render
from tiledsl.ir.text import parse_kernel, parse_signature, print_kernel
from tiledsl.plans import svg, terminal
from tiledsl.targets.hopper import SM_90
from tiledsl.verifier import verify

ROOT = Path(__file__).parents[2]
_FOLDERS = ("benchmarks/mutation/kernels", "examples", "tests/cli/newcomer", "tests/ir/text", "tests/ir/mistakes")
_SIGNATURES = ("bf16[M,K], bf16[K, N], f32[M,N]", "float16[B,H,S,128], i64, float", "bool[], e4m3[0], u8,")


@functools.cache
def _kernels():
    texts = [path.read_text(encoding="utf-8") for name in _FOLDERS for path in sorted((ROOT / name).glob("*.tile"))]
    for page in sorted([*ROOT.glob("docs/*.md"), *ROOT.glob("tiledsl/cli/*.md")]):
        for diff, text in re.findall(r"```(diff )?tile\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL):
            texts.append(re.sub(r"(?m)^-.*\n|^.", "", text) if diff else text)
    return texts


def _check_diagnostics(diagnostics, text):
    for found in diagnostics:
        assert found.code != Code.INTERNAL, found.message
        assert found.line is None or (1 <= found.line <= len(re.split("[\r\n]", text)) and found.column >= 1), found
        shown = render(found)
        assert shown.replace("\n", "").isprintable() and json.dumps(as_json(found), allow_nan=False), shown


def _check(text):
    kernel = parse_kernel(text)
    report = verify(kernel, SM_90)
    _check_diagnostics(report.diagnostics, text)
    assert report.verdict == "proved" or report.diagnostics, "a verdict without a reason"
    json.dumps([dataclasses.asdict(each) for each in report.properties], allow_nan=False)
    if report.properties[0].verdict != "proved":
        return "refused"
    printed = print_kernel(kernel)
    try:
        assert print_kernel(parse_kernel(printed)) == printed, "printed text changes when it is read back"
    except Error as fault:
        raise AssertionError(f"printed text is refused: {fault}") from None
    return report.verdict


def _format(text):
    formatted = format_text(text)
    try:
        assert format_text(formatted) == formatted, "formatting twice differs from formatting once"
    except Error as fault:
        raise AssertionError(f"formatted text is refused: {fault}") from None
    return "accepted"


def _signature(text):
    parse_signature(text)
    return "accepted"


def _plan(text):
    plan = plans.loads(text)
    assert plans.loads(plans.dumps(plan)) == plan, "a plan changes when it is read back"
    terminal.describe(plan).encode()
    ElementTree.fromstring(svg.draw(plan, "title").encode())
    return "accepted"


_RAW = [mutations.in_bytes, mutations.in_tokens]
_STRUCTURAL = [mutations.in_statements, mutations.in_numbers, mutations.in_names, mutations.in_bounds]
SUBJECTS = {
    "check": (_check, _kernels, _RAW + _STRUCTURAL * 2),
    "fmt": (_format, _kernels, _RAW * 3 + _STRUCTURAL),
    "signature": (_signature, lambda: _SIGNATURES, [*_RAW, mutations.in_numbers, mutations.in_names]),
    "plan": (_plan, lambda: [plans.dumps(sample())], _RAW + [mutations.in_json] * 4),
}


def draw(seed):
    """The name of a subject, and a text for it."""
    rng, name = random.Random(seed), list(SUBJECTS)[seed % len(SUBJECTS)]
    _, inputs, changes = SUBJECTS[name]
    text = rng.choice(inputs())
    for _ in range(rng.choice((1, 1, 1, 2, 2, 5))):
        text = rng.choice(changes)(text, rng, rng.choice(inputs()))[:200_000]
    return name, text


class _Hang(BaseException):
    """The verifier catches an `Exception`."""


def _interrupt(*_):
    raise _Hang("no answer in time")


def attempt(name, text, seconds):
    """How the subject answers, and a traceback if that is a fault. `seconds` are of CPU time."""
    earlier = signal.signal(signal.SIGPROF, _interrupt)
    try:
        signal.setitimer(signal.ITIMER_PROF, seconds)
        try:
            return SUBJECTS[name][0](text), None
        except Error as fault:
            assert fault.diagnostics, "an error without a diagnostic"
            _check_diagnostics(fault.diagnostics, text)
            return "refused", None
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)
    except (Exception, _Hang) as fault:
        return "hang" if isinstance(fault, _Hang) else "fault", traceback.format_exc(-12)
    finally:
        signal.signal(signal.SIGPROF, earlier)
