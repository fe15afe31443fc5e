"""Running a kernel with and without timestamps on a GPU."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tiledsl.api import parse
from tiledsl.diagnostics import Code, error
from tiledsl.frontend.arguments import map_elements
from tiledsl.ir.text import print_kernel
from tiledsl.jit.call_site import errors_at_call_site
from tiledsl.jit.compiled import CompiledKernel
from tiledsl.jit.kernel import Kernel
from tiledsl.profiler.log import Track, read_tracks
from tiledsl.profiler.report import Profile
from tiledsl.profiler.sites import instrument
from tiledsl.profiler.summary import summarise
from tiledsl.runtime import DeviceArray, driver, to_device
from tiledsl.runtime.arrays import HOST, Array
from tiledsl.runtime.autotune_copies import AutotuneCopies
from tiledsl.runtime.checks import common_device
from tiledsl.runtime.timing import Replay, stopwatch
from tiledsl.testing.roofline import peaks
from tiledsl.testing.survey import Survey

BLOCKS, RECORDS = 8, 32768
MOST_RECORDS = 1 << 24
"""For one role, over all recorded blocks."""
WITHOUT_GPU = "`tiledsl plan` shows the schedule and its predicted time, and needs no GPU"
_BURST_SECONDS = 3e-3
_LEAST_NANOSECONDS = 20_000
"""The least total time of the recorded roles from which the global timer can give the SM clock's rate."""


@errors_at_call_site
def profile(
    kernel: Kernel,
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    *,
    blocks: int = BLOCKS,
    records: int = RECORDS,
) -> Profile:
    """Where the cycles of `kernel(*args, **kwargs)` go. The arrays end as that one call would leave them.

    `blocks` blocks of the launch are recorded, with room for `records` timestamps of each role.
    """
    if not isinstance(kernel, Kernel):
        raise error(Code.ARGUMENTS, f"expected a kernel, found {type(kernel).__name__}")
    if not isinstance(args, tuple | list) or not isinstance(kwargs, Mapping | None):
        message = "`profile` takes the kernel's arguments as a tuple, and its keywords as a dict"
        raise error(Code.ARGUMENTS, message, help='as in `profile(matmul, (a, b, c), {"BM": 64})`')
    check_room(blocks, records)
    return _profile(kernel, tuple(args), dict(kwargs or {}), blocks, records)


def check_room(blocks: int, records: int) -> None:
    for name, value in ("blocks", blocks), ("records", records):
        if type(value) is not int or value < 1:
            raise error(Code.OPTION, f"`{name}` must be an integer of at least 1, found {value!r}")
    if blocks * records > MOST_RECORDS:
        raise error(Code.OPTION, f"`blocks` times `records` must be at most {MOST_RECORDS}, found {blocks * records}")


def _profile(kernel: Kernel, args: tuple[Any, ...], kwargs: dict[str, Any], blocks: int, records: int) -> Profile:
    binder = kernel._source.binder
    arguments = binder.read(args, kwargs)[1]
    if (device := common_device(arguments)) == HOST:
        message = f"a profile is taken on a GPU, but `{kernel.name}` was given no arrays on one"
        raise error(Code.DEVICE, message, help=f"move them there with `tile.to_device`; {WITHOUT_GPU}")
    gpu, compiled = driver.gpu(device), kernel.compile(*args, **kwargs)
    if compiled.plan.phases:
        message = f"`{kernel.name}` has several grids, and a profile is of one"
        raise error(Code.STRUCTURE, message, help="profile each as a kernel of its own, which this one may then call")
    instrumented = instrument(compiled._scheduled, blocks, records)
    # The schedule is complete, so compiling its text changes no layout and no placement.
    stamped = parse(print_kernel(instrumented.kernel), arch=kernel._options.arch, debug=kernel._options.debug)
    log = to_device(np.zeros(np.prod(instrumented.log_shape), np.uint64), device)
    # Arrays that the kernel both reads and writes are restored before each launch, so such launches run one at a time.
    survey = Survey(compiled._scheduled)
    changed = sorted(survey.read.intersection(survey.written))
    mirrors = AutotuneCopies(gpu, arguments, changed)

    def mirrored(given: object, name: str) -> object:
        return DeviceArray(array) if isinstance(array := mirrors.arguments[name], Array) else given

    operands = [*(mirrored(arguments[name], name) for name in (str(p.name) for p in compiled._scheduled.params)), log]
    values = binder.bind(args, kwargs)
    values |= {name: map_elements(values[name], name, mirrored) for name in values.keys() - binder.constants}
    call = inspect.BoundArguments(binder.signature, values)
    notes = list(_side_effects(compiled, stamped.compile(*operands)))
    with stopwatch(gpu) as watch:
        plain, stamped = (each.with_options(stream=watch.stream) for each in (kernel, stamped))
        launches: list[Replay] = [lambda: plain(*call.args, **call.kwargs), lambda: stamped(*operands)]
        restore = functools.partial(mirrors.restore, watch.stream)
        for launch in launches:  # This loads the module, which a graph capture could not do.
            restore()
            launch()
        seconds, instrumented_seconds = watch.medians(launches, 0 if changed else _BURST_SECONDS, restore)
    kernel(*args, **kwargs)
    tracks = tuple(read_tracks(log.numpy(), instrumented))
    prediction = compiled.predict(gpu.device.sm_count)
    return Profile(
        kernel.name,
        gpu.device.name,
        compiled.sizes,
        seconds,
        instrumented_seconds,
        prediction.seconds,
        prediction.bottleneck,
        _hertz(tracks, gpu),
        {role.name: role for role in summarise(tracks, instrumented.sites, compiled.plan)},
        (*notes, *_gaps(tracks)),
        tracks,
        instrumented.sites,
    )


def _hertz(tracks: Sequence[Track], gpu: driver.Gpu) -> float:
    nanoseconds = sum(track.end.nanoseconds - track.start.nanoseconds for track in tracks)
    if nanoseconds >= _LEAST_NANOSECONDS:
        return 1e9 * sum(track.end.cycles - track.start.cycles for track in tracks) / nanoseconds
    return peaks(gpu)[0]


def _side_effects(plain: CompiledKernel, stamped: CompiledKernel) -> Iterator[str]:
    if (spilled := stamped.resources.spill_bytes - plain.resources.spill_bytes) > 0:
        yield f"the timestamps make each thread spill {spilled} more bytes, which the profile includes"
    before, after = (sum(each.code == Code.SERIALISED for each in kernel.advice) for kernel in (plain, stamped))
    if after > before:
        yield "the timestamps make ptxas run the dots one at a time, so the profile is not that of the plain kernel"


def _gaps(tracks: Sequence[Track]) -> Iterator[str]:
    if not tracks:
        yield "nothing was recorded, because the grid is empty"
    elif any(track.dropped for track in tracks):
        needed = max(track.end.records for track in tracks)
        yield f"the rows cover only the start of each block; to cover all of it, set `records` to {needed}"
