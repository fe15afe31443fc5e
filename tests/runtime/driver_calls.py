"""What the launcher asks of the driver. `test_driver.py` runs these against the fake one, in a process of their own."""

import contextlib
import gc
import struct
import sys
import threading
import types
import weakref
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

import tiledsl as tile
from tests.runtime.fake_driver import read
from tiledsl import ops
from tiledsl.diagnostics import Code, Error, Location, Related
from tiledsl.integrations.launching import largest_cluster, target_of
from tiledsl.ir import dtypes, launch
from tiledsl.ir.launch import AddressParameter, ScalarParameter, Step, TensorMapParameter
from tiledsl.runtime import device, dlpack, driver, to_device
from tiledsl.runtime.argument_buffers import KNOWN_MAPS, TensorMap
from tiledsl.runtime.checks import common_device
from tiledsl.runtime.gpu import GpuLauncher
from tiledsl.runtime.interop import read_array, stream_handle
from tiledsl.runtime.occupancy import clusters_at_once
from tiledsl.runtime.workspaces import workspaces_of

MAP = ".align 64 .b8 {}[128]"
DEFINED_AT = Location("kernel.py", 3)


@pytest.fixture
def fake(request):
    fake = request.config.fake_driver
    gc.collect()
    fake.calls.clear()
    fake.launches.clear()
    yield fake
    fake.capturing = None
    assert fake.thread.contexts == [] and fake.thread.capture_mode == 0


def size(axis, array="x"):
    return (Step("size", dtypes.int64, (array, axis)),)


def scalar(name, dtype=dtypes.int64):
    return (Step("argument", dtype, (name,)),)


def constant(value):
    return (Step("constant", dtypes.int64, (value,)),)


def prepare(fake, arguments, parameters=(), grid=(), body="", workspaces=(), resident=0, shared_bytes=0, **options):
    """A launcher for hand-written PTX. Each parameter is a PTX declaration and its description."""
    header = ", ".join(f".param {text.format(f'p{number}')}" for number, (text, _) in enumerate(parameters))
    text = f".version 8.3\n.target sm_90a\n.address_size 64\n.visible .entry k({header})\n{{\n{body}\nret;\n}}\n"
    cubin = text.encode() + np.random.bytes(16)
    fake.register(cubin, text)
    one = launch.Launch("k", tuple(parameter for _, parameter in parameters), grid, resident, 32, shared_bytes)
    one = replace(one, **options.pop("changes", {}))
    description = launch.LaunchDescription(launch.Interface("k", (), (), workspaces, DEFINED_AT), "sm_90", (one,))
    return GpuLauncher(description, cubin, driver.gpu(arguments["x"].device), arguments, **options)


def launched(fake, arguments, *args, **kwargs):
    prepare(fake, arguments, *args, **kwargs)(arguments)
    return fake.launches[-1]


def on_gpu(shape=(4, 64), ordinal=0, dtype=np.float16):
    return to_device(np.zeros(shape, dtype), ordinal)._array


def test_scalars_arrive_as_their_bytes(fake):
    values = [-2, -3, True, 1.5, -0.1, 2.5, 2**64 - 1, -7]
    types = [np.int64, np.int32, np.bool_, np.float32, np.float64, ml_dtypes.bfloat16, np.uint64, np.int8]
    arguments = {"x": on_gpu()} | {f"s{number}": value for number, value in enumerate(values)}
    parameters = [
        (f".b{8 * dtype.itemsize} {{}}", ScalarParameter(scalar(f"s{number}", dtypes.BY_NAME[dtype.name])))
        for number, dtype in enumerate(map(np.dtype, types))
    ]
    found = launched(fake, arguments, [*parameters, (".u64 {}", AddressParameter("x"))]).values
    expected = [np.array(value, dtype).tobytes() for value, dtype in zip(values, types, strict=True)]
    assert found == [*expected, struct.pack("<Q", arguments["x"].address)]


@pytest.mark.parametrize("resident, count, blocks", [(0, 5, 20), (2, 5, 6), (2, 1, 4), (0, 0, None), (1, -3, None)])
def test_blocks(fake, resident, count, blocks):
    launcher = prepare(fake, {"x": (x := on_gpu()), "n": 1}, grid=(size(0), scalar("n")), resident=resident)
    launcher({"x": x, "n": count})
    assert [each.blocks for each in fake.launches] == ([blocks] if blocks else [])


def test_large_shared_memory_is_opted_into(fake):
    assert launched(fake, {"x": on_gpu()}, shared_bytes=200_000).shared_bytes == 200_000
    with pytest.raises(Error, match=r"`k`: GPU 0 .* cannot run a block with 300000 bytes"):
        launched(fake, {"x": on_gpu()}, shared_bytes=300_000)


@pytest.mark.parametrize("dtype", [np.uint8, ml_dtypes.bfloat16, np.float32, np.int64])
@pytest.mark.parametrize("swizzle", [0, 32, 64, 128])
def test_tensor_maps_follow_the_array_and_are_reused(fake, dtype, swizzle):
    width = np.dtype(dtype).itemsize
    x, box = to_device(np.zeros((5, 160), dtype)).T._array, ((swizzle or 16) // width, 8)
    launcher = prepare(fake, {"x": x}, [(MAP, TensorMapParameter("x", (0, 1), (size(0), size(1)), box, swizzle))])
    moved = x._replace(address=x.address + 16)
    for array in (x, moved, x):
        launcher({"x": array})
    fake.calls.clear()
    launcher({"x": x})
    first, second, _, third = (each.values[0] for each in fake.launches)
    assert (first.address, first.dtype, first.swizzle) == (x.address, f"u{8 * width}", swizzle)
    assert (first.shape, first.strides, first.box) == ((160, 5), (160 * width,), box)
    assert second == replace(first, address=moved.address) and third == first
    assert not fake.named("cuTensorMapEncodeTiled")


@pytest.mark.parametrize("shape, extents", [((1, 7), (7, 1)), ((0, 8), (8, 1)), ((1, 0), (1, 1)), ((9,), (9,))])
def test_tensor_maps_of_degenerate_arrays_are_legal(fake, shape, extents):
    x, axes = on_gpu(shape), tuple(reversed(range(len(shape))))
    x = x._replace(address=0) if x.is_empty else x
    parameter = TensorMapParameter("x", axes, tuple(map(size, axes)), (8,) * len(shape), 0)
    assert launched(fake, {"x": x}, [(MAP, parameter)]).values[0].shape == extents


@pytest.mark.parametrize("dtype, element", [(np.float32, "f32"), (ml_dtypes.bfloat16, "bf16"), (np.int64, "u64")])
def test_a_map_that_adds_tells_floats_from_integers(fake, dtype, element):
    parameter = TensorMapParameter("x", (0,), (size(0),), (8,), 0, adds=True)
    assert launched(fake, {"x": on_gpu((64,), dtype=dtype)}, [(MAP, parameter)]).values[0].dtype == element


def test_an_extent_may_follow_a_scalar(fake):
    x = on_gpu((64,))
    launcher = prepare(fake, {"x": x, "n": 8}, [(MAP, TensorMapParameter("x", (0,), (scalar("n"),), (8,), 0))])
    for count in (8, 24, -1):
        launcher({"x": x, "n": count})
    assert [each.values[0].shape for each in fake.launches] == [(8,), (24,), (1,)]


@pytest.mark.parametrize("zero, expected", [(True, 0), (False, 0xCDCDCDCD)])
def test_workspaces_live_on_the_stream_for_one_call_even_in_a_capture(fake, zero, expected):
    out = to_device(np.ones(1, np.uint32), 1)
    before, fake.capturing = set(fake.allocations), 77
    body = """.reg .b64 %a, %b; .reg .b32 %v; ld.param.u64 %a, [p0]; ld.param.u64 %b, [p1];
        ld.global.u32 %v, [%a+20]; st.global.u32 [%b], %v;"""
    parameters = [(".u64 {}", AddressParameter(name)) for name in ("w", "x")]
    spaces = [("w", (constant(2), constant(3))), ("none", (constant(-1), constant(-1)))]
    workspaces = tuple(launch.Workspace(name, dtypes.int32, sizes, zero) for name, sizes in spaces)
    launched(fake, {"x": out._array}, parameters, body=body, workspaces=workspaces, stream=77, asserts=())
    fake.capturing = None
    assert out.numpy() == expected and set(fake.allocations) == before
    assert [(call[1], call[3]) for call in fake.named("cuMemAllocFromPoolAsync")] == [(24, 77), (1, 77)]
    assert {call[-1] for name in ("cuMemFreeAsync", "cuMemsetD8Async") for call in fake.named(name)} == {77}


def counter_of(fake, x, stream, capturing=False):
    """The address of the counter that a launch gets, which must be zero."""
    body = """.reg .b64 %a, %v; .reg .pred %p; ld.param.u64 %a, [p0]; ld.global.u64 %v, [%a];
        setp.ne.u64 %p, %v, 0; @%p trap;"""
    parameters = [(".u64 {}", AddressParameter(launch.TILE_COUNTER))]
    spaces = (launch.Workspace(launch.TILE_COUNTER, dtypes.uint64, (), True),)
    fake.capturing = stream if capturing else None
    done = launched(fake, {"x": x}, parameters, body=body, workspaces=spaces, stream=stream)
    fake.capturing = None
    assert not fake.fault
    return int.from_bytes(done.values[0], "little")


def test_a_counter_stays_with_its_stream_or_its_captured_launch(fake):
    x = on_gpu(ordinal=1)
    captured = [counter_of(fake, x, 81, capturing=True) for _ in range(2)]
    fake.calls.clear()
    first, again, other = (counter_of(fake, x, stream) for stream in (81, 81, 82))
    fake.stream_ids[81] = 1081
    assert first == again and len({*captured, first, other, counter_of(fake, x, 81)}) == 5
    assert not fake.named("cuMemsetD8Async") and not fake.named("cuMemAllocFromPoolAsync")


@pytest.mark.parametrize("capturing", [False, True])
def test_when_the_counters_run_out_one_is_lent(fake, monkeypatch, capturing):
    monkeypatch.setattr(workspaces_of(driver.gpu(0)), "_unused", iter(()))
    assert counter_of(fake, on_gpu(), 83, capturing) not in fake.allocations
    assert len(fake.named("cuMemFreeAsync")) == 1


@pytest.mark.parametrize("blocks, on_an_sm, expected", [(1, 2, 6), (2, 1, 1), (2, 2, 3), (4, 4, 3), (8, 1, 1)])
def test_the_driver_is_asked_how_many_clusters_run_at_once(fake, blocks, on_an_sm, expected):
    assert clusters_at_once(driver.gpu(0).device, blocks, on_an_sm) == expected


def test_a_workspace_is_freed_when_a_later_one_fails(fake):
    workspaces = tuple(launch.Workspace(f"w{n}", dtypes.int8, (constant(n),), False) for n in (8, 1 << 40))
    x, before = on_gpu(), set(fake.allocations)
    with pytest.raises(Error, match="OUT_OF_MEMORY"):
        launched(fake, {"x": x}, workspaces=workspaces)
    assert set(fake.allocations) == before


def test_the_arrays_gpu_is_used_whichever_is_current(fake):
    for ordinal in (0, 1):
        x = on_gpu(ordinal=ordinal)
        with driver.gpu(0).current():
            assert launched(fake, {"x": x}).ordinal == ordinal
        thread = threading.Thread(target=launched, args=(fake, {"x": x}))
        thread.start()
        thread.join()
    assert [each.ordinal for each in fake.launches] == [0, 0, 1, 1]


def test_a_warm_launch_makes_two_calls(fake):
    launcher = prepare(fake, arguments := {"x": on_gpu()})
    with driver.gpu(0).current():
        fake.calls.clear()
        launcher(arguments)
        assert [name for name, *_ in fake.calls] == ["cuCtxGetCurrent", "cuLaunchKernelEx"]


def test_other_gpus_are_refused(fake):
    assert device(to_device(np.zeros(1), 2)) == driver.Device("Fake GPU", "sm_86", 3, 2)
    with pytest.raises(Error, match=r"GPU 2 \(Fake GPU\) is sm_86, which cannot run code for sm_90"):
        launched(fake, {"x": on_gpu(ordinal=2)})
    with pytest.raises(Error, match="there is no GPU 6"):
        on_gpu(ordinal=6)


def test_a_trap_is_reported_at_the_assertion_only_when_debugging(fake):
    where = Location("kernel.py", 12)
    with pytest.raises(Error, match="x > 0") as caught:
        launched(fake, {"x": on_gpu()}, body="trap;", asserts=(Related(where, "x > 0"),))
    assert [(d.code, d.location) for d in caught.value.diagnostics] == [(Code.ASSERTION, where)]
    launched(fake, {"x": on_gpu()}, body="trap;")
    with pytest.raises(Error, match="LAUNCH_FAILED"):
        driver.gpu(0).synchronize()


def test_memory_is_freed_with_its_last_view_even_in_a_capture(fake):
    view = to_device(np.zeros((2, 3))).T
    capsule, address = view.__dlpack__(), view._array.address
    del view
    assert address in fake.allocations
    fake.capturing = 5
    del capsule
    assert address not in fake.allocations


class Interface:
    def __init__(self, array, stream):
        self.array = array
        self.__cuda_array_interface__ = {
            **{"version": 3, "typestr": "<f2", "shape": array.shape},
            **{"data": (array.address, False), "strides": None, "stream": stream},
        }


def test_a_producers_stream_is_used_or_waited_for(fake):
    x = read_array(Interface(on_gpu(ordinal=1), 40), "x")
    assert (x.device, x.strides, x.dtype) == (1, (64, 1), dtypes.float16)
    assert launched(fake, {"x": x}).stream == 40 and not fake.named("cuEventRecord")
    assert launched(fake, {"x": x}, stream=50).stream == 50
    assert [stream for _, stream in fake.named("cuEventRecord")] == [40, 50]
    assert [stream for stream, _, _ in fake.named("cuStreamWaitEvent")] == [50, 40]


def test_an_address_that_is_not_on_a_gpu_is_refused(fake):
    with pytest.raises(Error, match="`x` has the address 0x100, which is not on any GPU"):
        read_array(Interface(on_gpu()._replace(address=256), None), "x")


def test_torch_supplies_its_current_stream(fake, monkeypatch):
    torch = type(sys)("torch")
    torch.Tensor, torch._C = type("Tensor", (), {}), type(sys)("_C")
    torch._C._cuda_getCurrentRawStream = lambda ordinal: 900 + ordinal
    monkeypatch.setitem(sys.modules, "torch", torch)
    assert launched(fake, {"x": on_gpu(ordinal=1)._replace(owner=torch.Tensor())}).stream == 901


def test_stream_handles(fake):
    assert stream_handle(driver.api().CUstream(12)) == 12
    assert stream_handle(1.0) is None


@pytest.mark.parametrize("dependent", [False, True])
def test_a_dependent_launch_carries_its_attribute(fake, dependent):
    before = fake.dependent_launches
    launched(fake, {"x": on_gpu()}, changes={"dependent": dependent})
    assert fake.dependent_launches - before == dependent


def test_a_large_cluster_is_opted_into(fake):
    for cluster in (8, 16):
        launched(fake, {"x": on_gpu()}, changes={"cluster": cluster})
        assert [call[1:] for call in fake.named("cuFuncSetAttribute")].count((14, 1)) == (cluster > 8)


@pytest.mark.parametrize("rows, pitch", [(4, 128), (1, 16)])
def test_a_map_with_an_offset_starts_at_its_array(fake, rows, pitch):
    """TMA reads the start of a map for rows that lie outside it, so that must be real memory."""
    x = on_gpu((rows, 64))
    parameter = TensorMapParameter("x", (1, 0), (size(1), constant(8)), (8, 8), 0, offset=True)
    found = launched(fake, {"x": x}, [(MAP, parameter)]).values[0]
    assert (found.address, found.strides) == (x.address, (pitch, 16, 1 << 34))


@pytest.mark.parametrize(
    "major, rows, offset, cleared",
    [(9, 8, True, False), (10, 1023, False, True), (12, 1024, False, False), (12, 1024, True, True)],
)
def test_on_blackwell_a_map_does_not_promise_memory_that_it_lacks(fake, monkeypatch, major, rows, offset, cleared):
    x, gpu = on_gpu((rows, 64)), driver.gpu(0)
    monkeypatch.setattr(gpu, "capability", (major, 0))
    tensor_map = TensorMap(
        TensorMapParameter("x", (1, 0), (size(1), size(0)), (8, 8), 0, offset=offset), 0, gpu, {"x": x}
    )
    with gpu.current():
        tensor_map.encode(x.address)
    assert read(tensor_map.pointer, 2)[1] == 2**64 - 1 - (cleared << 85 - 64)


def test_a_map_is_encoded_once_for_a_layout_and_moved_once_for_an_address(fake):
    x, gpu = on_gpu((1024, 64)), driver.gpu(0)
    tensor_map = TensorMap(TensorMapParameter("x", (1, 0), (size(1), size(0)), (8, 8), 0), 0, gpu, {"x": x})

    def encoded(offset):
        with gpu.current():
            tensor_map.encode(x.address + 16 * offset)
        return read(tensor_map.pointer, 16)

    first, second = encoded(0), encoded(1)
    assert first != second and (encoded(0), encoded(1)) == (first, second)
    assert len(fake.named("cuTensorMapEncodeTiled")) == len(fake.named("cuTensorMapReplaceAddress")) == 1
    tensor_map.lay_out({"x": x._replace(shape=(512, 64))})
    for offset in [*range(KNOWN_MAPS + 1), 0]:
        found = fake.handles[encoded(offset)[0]]
        assert (found.address, found.shape) == (x.address + 16 * offset, (64, 512))
    assert len(fake.named("cuTensorMapEncodeTiled")) == 2
    assert len(fake.named("cuTensorMapReplaceAddress")) == 2 + KNOWN_MAPS


def test_an_empty_array_without_an_address_is_on_any_gpu(fake):
    empty = read_array(Interface(on_gpu((0, 64))._replace(address=0), None), "empty")
    assert common_device({"empty": empty, "x": on_gpu(ordinal=1)}) == 1 and common_device({"empty": empty}) == 0
    with pytest.raises(Error, match="must be on one device"):
        common_device({"empty": empty, "x": read_array(np.zeros(1), "x")})


def test_a_newer_array_interface_is_refused(fake):
    producer = Interface(on_gpu(), None)
    producer.__cuda_array_interface__["version"] = 4
    with pytest.raises(Error, match="`x` uses version 4"):
        read_array(producer, "x")


def test_an_empty_array_is_shared_with_a_null_pointer(fake):
    assert dlpack.read(to_device(np.zeros((0, 3)))).address == 0


def test_a_failed_launch_names_the_kernel_and_its_line(fake):
    with pytest.raises(Error, match=r"`k`: the launch failed: .*INVALID_VALUE") as caught:
        launched(fake, {"x": on_gpu()}, changes={"threads": 2000})
    assert caught.value.diagnostics[0].location == DEFINED_AT


@tile.kernel
def increment(x):
    for n in tile.grid(tile.tiles(x.shape[0], 32)):
        x[n] += 1


@pytest.mark.parametrize("ordinal, arch, target", [(0, "sm_80", "sm_80"), (4, None, "sm_86"), (5, "sm_89", "sm_89")])
def test_code_for_an_older_gpu_runs(fake, ordinal, arch, target):
    x, kernel = to_device(np.zeros(5, np.float32), ordinal), increment.with_options(arch=arch)
    kernel(x)
    assert (x.numpy() == 1).all() and kernel.compile(x).arch == target


def test_a_gpu_that_is_too_old_is_refused(fake):
    with pytest.raises(Error, match="is sm_75, which cannot run code for sm_80"):
        increment(to_device(np.zeros(5), 3))


class Exporter:
    """Like a JAX array, it has DLPack and nothing else."""

    def __init__(self, array):
        self.array = array

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()

    def __dlpack__(self, stream):
        assert stream == 1
        return self.array.__dlpack__(stream=-1)


def test_a_launch_on_an_unknown_librarys_array_is_waited_for(fake):
    x = to_device(np.zeros(5, np.float32))
    for array, waits in [(x, 0), (Exporter(x), 3)]:
        fake.calls.clear()
        for _ in range(3):
            increment(array)
        assert len(fake.named("cuStreamSynchronize")) == waits
    assert (x.numpy() == 6).all()


def test_streams_outside_a_capture_are_not_waited_for(fake):
    x, fake.capturing = read_array(Interface(on_gpu(), 40), "x"), 50
    assert launched(fake, {"x": x}, stream=50).stream == 50 and not fake.named("cuEventRecord")


def test_an_array_without_memory_is_refused(fake):
    x = to_device(np.zeros(5, np.float32))
    for _ in range(3):
        increment(x)
    with pytest.raises(Error, match="`x` has elements but no memory"):
        increment(type(x)(x._array._replace(address=0)))


GREEN, GREEN_STREAM = 0x9000, 0x9100


@contextlib.contextmanager
def green(fake, sms):
    """Makes a context, always with the same handle, and a stream of it."""
    fake.green_sms[GREEN], fake.green_streams[GREEN_STREAM] = sms, GREEN
    yield
    del fake.green_sms[GREEN], fake.green_streams[GREEN_STREAM]


@tile.kernel
def persistent_increment(x):
    tile.traversal(resident=1)
    with tile.role("only", warps=1):
        for n in tile.grid(tile.tiles(x.shape[0], 32)):
            x[n] += 1


@pytest.mark.parametrize("kernel, blocks", [(increment, [4, 4]), (persistent_increment, [1, 2])])
def test_a_warm_launch_stays_in_a_green_context_and_suits_its_sms(fake, kernel, blocks):
    x, on_stream = to_device(np.zeros(128, np.float32)), kernel.with_options(stream=GREEN_STREAM)
    with driver.gpu(0).current():
        for each in (kernel, on_stream) * 3:
            each(x)
        for sms, wanted in enumerate(blocks, 1):
            with green(fake, sms):
                fake.launches.clear()
                on_stream(x)
                with driver.pushed(GREEN):
                    kernel(x)
                    assert device(x).sm_count == sms and device(to_device(np.zeros(1), 1)).sm_count == 3
            assert [(each.context, each.blocks) for each in fake.launches] == [(GREEN, wanted)] * 2
    assert (x.numpy() == 10).all()


def test_a_warm_launch_finds_its_gpu_from_any_context(fake):
    x = to_device(np.zeros(5, np.float32), 1)
    with green(fake, 1):
        for context in [driver.gpu(1).context] * 3 + [driver.gpu(0).context, GREEN]:
            with driver.pushed(context):
                increment(x)
    increment(x)
    assert (x.numpy() == 6).all() and {each.context for each in fake.launches} == {driver.gpu(1).context}


@tile.kernel
def centre(x):
    for m in tile.grid(x.shape[0]):
        x[m, :] = x[m, :] - x[m, :].max()


def test_the_compilers_clusters_shrink_to_fit_and_the_users_are_refused(fake):
    row = np.arange(1 << 17, dtype=np.float32)[None]
    centre(to_device(row))
    with green(fake, 4), driver.pushed(GREEN):
        centre(x := to_device(row))
        with pytest.raises(Error, match="4 SMs of this green context cannot hold a cluster of 8"):
            centre.with_options(split=8)(x)
    assert [each.cluster for each in fake.launches] == [8, 4] and (x.numpy() == row - row.max()).all()


@pytest.mark.parametrize("sms, blocks", [(2, 1), (6, 4), (64, 8), (128, 16)])
def test_operations_ask_which_clusters_fit(fake, sms, blocks):
    x = to_device(np.zeros(1))
    with green(fake, sms):
        assert largest_cluster(x) == 1
        with ops.options(stream=GREEN_STREAM):
            assert largest_cluster(x) == blocks
        with driver.pushed(GREEN):
            assert largest_cluster(x) == blocks


def test_operations_know_the_gpus_of_a_family(fake):
    names = [getattr(target_of(to_device(np.zeros(1), ordinal)), "name", None) for ordinal in (0, 3, 4, 5)]
    assert names == ["sm_90", None, "sm_86", "sm_100"]


def test_a_tegra_gpu_is_refused_a_cubin(fake, tmp_path):
    increment.with_options(arch="sm_86").compile("f32[N]").save(path := tmp_path / "increment.cubin")
    with pytest.raises(Error, match="is sm_87, which cannot run a cubin for sm_86"):
        tile.load_compiled(path)(to_device(np.zeros(8, np.float32), 4))


def waits(fake):
    """Each pair of an earlier stream and one that waits for it."""
    records, waiting = fake.named("cuEventRecord"), fake.named("cuStreamWaitEvent")
    return [(earlier, later) for (_, earlier), (later, _, _) in zip(records, waiting, strict=True)]


def test_results_remember_their_stream_and_keep_it_alive(fake):
    x = Interface(to_device(np.ones((4, 64), np.float16))._array, 40)
    alive, first = weakref.ref(x), ops.add(x, x)
    second = ops.add(first.T, first.T)
    del x, first
    assert [each.stream for each in fake.launches] == [40] * len(fake.launches) and not waits(fake)
    assert alive() and (second.numpy() == 4).all()


@pytest.mark.parametrize("stream", [2, 40])
def test_a_device_array_is_ordered_with_another_librarys_stream(fake, stream):
    out = ops.add(to_device(np.zeros((4, 64), np.float16)), Interface(on_gpu(), stream))
    assert fake.launches[-1].stream == stream and waits(fake) == [(1, stream), (stream, 1)]
    assert out._array.stream is None


def test_a_result_does_not_remember_a_stream_that_differs_between_threads(fake):
    x = Interface(on_gpu(), 2)
    assert ops.add(x, x)._array.stream is None and waits(fake) == [(1, 2), (2, 1)]


def test_cuda_bindings_never_gets_the_ambiguous_handle(fake, monkeypatch):
    workspaces = (launch.Workspace("w", dtypes.int8, (constant(8),), False),)
    launched(fake, {"x": read_array(Interface(on_gpu(), 2), "x")}, workspaces=workspaces, stream=0, asserts=())
    names = "cuMemAllocFromPoolAsync", "cuMemFreeAsync", "cuStreamSynchronize"
    assert [fake.named(name)[-1][-1] for name in names] == [1] * 3 and waits(fake) == [(2, 1), (1, 2)]
    assert stream_handle(driver.api().CUstream(0)) == 0
    monkeypatch.setenv("CUDA_PYTHON_CUDA_PER_THREAD_DEFAULT_STREAM", "1")
    assert stream_handle(driver.api().CUstream(0)) == 2


def test_managed_memory_is_on_the_gpu_that_the_driver_names(fake):
    managed = Exporter(to_device(np.zeros(5), 1))
    managed.__dlpack_device__ = lambda: (dlpack.CUDA_MANAGED, 0)
    assert read_array(managed, "x").device == 1


def test_a_jax_array_is_not_written(fake):
    array = type("ArrayImpl", (Exporter,), {"__module__": "jaxlib._jax"})(to_device(np.zeros(5)))
    with pytest.raises(Error, match="`x` is written, but is read-only"):
        increment(array)


@pytest.mark.parametrize("capturing, pool, is_torchs", [(None, (0, 0), True), (7, (1, 0), True), (7, (0, 0), False)])
def test_scratch_is_torchs_unless_it_knows_nothing_of_the_capture(fake, monkeypatch, capturing, pool, is_torchs):
    block, events, torch = on_gpu(), [], type(sys)("torch")
    torch.Tensor = type("Tensor", (), {})
    torch._C = types.SimpleNamespace(
        _cuda_getCurrentRawStream=lambda _: 7,
        _cuda_getDevice=lambda: 0,
        _cuda_cudaCachingAllocator_raw_alloc=lambda *asked: events.append(asked) or block.address,
        _cuda_cudaCachingAllocator_raw_delete=lambda address: events.append((address, len(fake.launches))),
    )
    segment = {"address": block.address, "total_size": 512, "segment_pool_id": pool}
    torch.cuda = types.SimpleNamespace(get_allocator_backend=lambda: "native", memory_snapshot=lambda: [segment])
    monkeypatch.setitem(sys.modules, "torch", torch)
    x, fake.capturing = on_gpu()._replace(owner=torch.Tensor()), capturing
    workspaces = (launch.Workspace("w", dtypes.int8, (constant(8),), True),)
    done = launched(fake, {"x": x}, [(".u64 {}", AddressParameter("w"))], workspaces=workspaces)
    assert (done.values[0] == struct.pack("<Q", block.address)) == is_torchs
    assert events == [(8, 7), (block.address, is_torchs)]


def test_a_cooperative_launch_that_is_refused_takes_fewer_blocks(fake, monkeypatch):
    from tests.phases.test_language import tree_sum

    monkeypatch.setattr(fake, "most_cooperative_blocks", 1)
    for _ in range(3):
        tree_sum.with_options(launches="one")(x := to_device(np.ones(256, np.float32)), 8)
        assert x.numpy()[0] == 256
    assert [each.blocks for each in fake.launches] == [1] * 3 and "cuMemsetD8Async" not in fake.calls[-12:]


def test_only_the_first_of_separate_launches_waits_for_all_before_it(fake):
    from tests.phases.test_language import tree_sum

    kernel = tree_sum.with_options(launches="separate", arch="sm_90")
    for levels in 8, 8, 8, 2:
        before = len(fake.launches), fake.dependent_launches
        kernel(x := to_device(np.ones(256, np.float32)), levels)
        assert x.numpy()[0] == 1 << levels
        assert (len(fake.launches), fake.dependent_launches) == (before[0] + levels, before[1] + levels - 1)
