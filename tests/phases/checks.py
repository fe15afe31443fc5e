"""What a random kernel of several grids must satisfy, and the mutants of its signals and waits."""

import collections
import contextlib
import dataclasses
import re
from unittest import mock

import numpy as np

import tiledsl as tile
from tests.phases.programs import program
from tiledsl.ir.text import parse_kernel
from tiledsl.runtime import host
from tiledsl.sim import interpreter
from tiledsl.verifier import verify_order

BLOCKS = (1, 2, 3, 7)


def emulated_sms(count):
    return mock.patch.object(host, "HOST_DEVICE", dataclasses.replace(host.HOST_DEVICE, sm_count=count))


def check(seed, backend):
    drawn = program(seed)
    kernel = drawn.kernel(seed=seed, jitter=backend.name == "gpu")
    for launches in [None] if backend.name == "interpreter" else ["separate", "one"]:
        arguments = drawn.arguments()
        with emulated_sms(BLOCKS[seed % len(BLOCKS)]):
            backend.run(kernel.with_options(launches=launches), *arguments)
        for found, expected in zip(arguments, drawn.expected(), strict=False):
            np.testing.assert_array_equal(found.astype(np.int64), expected, err_msg=f"launches={launches}")


def mutants(text):
    """Of a scheduled kernel: each signal and wait dropped, repeated, moved within its role, or made to name others."""
    lines = text.splitlines()
    count = sum("phase(" in line for line in lines)
    for at, line in enumerate(lines):
        if not (found := re.fullmatch(r"( +)(?:signal\(\)|wait_for\(phases=\[(.*)\]\))", line)):
            continue
        rest, numbers = lines[:at] + lines[at + 1 :], [int(n) for n in re.findall(r"\d+", found[2] or "")]
        start = max(n for n in range(at) if lines[n].lstrip().startswith("role "))
        stop = next(n for n in range(at, len(rest)) if rest[n] == found[1][2:] + "}")
        yield rest
        places = [n for n in range(start + 1, stop + 1) if not rest[n - 1].lstrip().startswith("yield")]
        for place in places[:: len(places) // 4 + 1] + places[-2:]:
            yield [*rest[:place], line, *rest[place:]]
        changed = [[n for n in numbers if n != gone] for gone in numbers]
        changed += [[(n + (n == moved)) % count for n in numbers] for moved in numbers]
        for each in changed if numbers else [None]:
            yield [*rest[:at], *([line, line] if each is None else [f"wait_for(phases={each})"]), *rest[at:]]


def is_broken(kernel, drawn):
    """By the scheduled interpreter, which shares nothing with the proof."""
    for seed, blocks in enumerate((3, 7, 2, 3)):
        arguments = drawn.arguments()
        try:
            interpreter.run(
                kernel, {x.name: y for x, y in zip(kernel.params, arguments, strict=True)}, seed=seed, blocks=blocks
            )
        except tile.Error:
            return True
        if not all(np.array_equal(x.astype(np.int64), y) for x, y in zip(arguments, drawn.expected(), strict=False)):
            return True
    return False


def judge_mutants(seed):
    drawn, verdicts = program(seed), collections.Counter()
    text = drawn.kernel(launches="one", arch="sm_90").compile(*drawn.arguments()).scheduled_ir
    assert not is_broken(parse_kernel(text), drawn)
    for mutant in dict.fromkeys("\n".join(lines) + "\n" for lines in mutants(text)).keys() - {text}:
        with contextlib.suppress(tile.Error):
            kernel = parse_kernel(mutant)
            is_proved, breaks = verify_order(kernel).verdict == "proved", is_broken(kernel, drawn)
            assert not (is_proved and breaks), mutant
            verdicts["broken, and refused" if breaks else "harmless, and proved" if is_proved else "refused"] += 1
    return verdicts
