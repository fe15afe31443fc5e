"""Streams, graphs and a clock for the fake driver, so that `bench` can rehearse. A pytest plugin, like that driver.

Each kernel takes `MILLISECONDS` of the clock for each of its blocks, and is emulated only the first time that its
graph runs.
"""

from ctypes import addressof, c_float, c_int, c_uint64, create_string_buffer, string_at

from tests.runtime import fake_driver
from tests.runtime.fake_driver import FakeDriver, exported, need, put, read

MILLISECONDS = 0.25
ATTRIBUTES = {13: 1_000_000, 36: 2_000_000, 37: 1024}
"""The clocks of the SMs and of memory, in kHz, and the width of the bus."""


class TimingDriver(FakeDriver):
    def __init__(self):
        super().__init__()
        self.clock, self.stamps, self.recording, self.graphs, self.live = 0.0, {}, [], [], set()

    def _made(self, pointer, thing):
        self.live.add(len(self.handles))
        self._handle(pointer, thing)

    def cuDeviceGetAttribute(self, value, attribute, device):
        if attribute in ATTRIBUTES:
            return put(value, ATTRIBUTES[attribute], c_int)
        return super().cuDeviceGetAttribute(value, attribute, device)

    @exported("pu")
    def cuStreamCreate(self, stream, flags):
        self._made(stream, self.ordinal)

    @exported("p")
    def cuStreamDestroy(self, handle):
        self.live.remove(handle)

    @exported("p")
    def cuGraphDestroy(self, handle):
        self.live.remove(handle)

    @exported("p")
    def cuGraphExecDestroy(self, handle):
        self.live.remove(handle)

    @exported("pi")
    def cuStreamBeginCapture(self, stream, mode):
        need(stream in self.live and self.capturing is None)
        self.capturing, self.recording = stream, []

    @exported("pp")
    def cuStreamEndCapture(self, stream, graph):
        need(stream == self.capturing)
        self.capturing = None
        self.graphs.append(self.recording)
        self._made(graph, self.recording)

    @exported("ppp")
    def cuGraphInstantiateWithFlags(self, executable, graph, flags):
        self._made(executable, (self.handles[graph], set()))

    def cuLaunchKernel(self, handle, blocks, *rest):
        *shape, stream, values, extra = rest
        if self.capturing is None:
            return super().cuLaunchKernel(handle, blocks, *rest)
        need(stream == self.capturing)
        # As the driver does, a capture copies the parameters. Eight bytes hold a scalar, or name a fake tensor map.
        function = self.handles[handle]
        count = function.text.partition(function.symbol + "(")[2].partition(")")[0].count(".param")
        words = tuple(string_at(pointer, 8) for pointer in read(values, count))
        self.recording.append((handle, blocks, *shape, stream, words, extra))
        return None

    @exported("pp")
    def cuGraphLaunch(self, executable, stream):
        need(executable in self.live and stream in self.live)
        launches, emulated = self.handles[executable]
        for launch in launches:
            *start, words, extra = launch
            self.clock += MILLISECONDS * launch[1]
            if launch not in emulated:
                emulated.add(launch)
                buffers = list(map(create_string_buffer, words))
                pointers = (c_uint64 * len(words))(*map(addressof, buffers))
                super().cuLaunchKernel(*start, addressof(pointers), extra)

    def cuEventRecord(self, event, stream):
        super().cuEventRecord(event, stream)
        self.stamps[event] = self.clock

    @exported("ppp")
    def cuEventElapsedTime(self, milliseconds, start, stop):
        put(milliseconds, self.stamps[stop] - self.stamps[start], c_float)


pytest_addoption = fake_driver.pytest_addoption


def pytest_configure(config):
    fake_driver.FakeDriver = TimingDriver
    fake_driver.pytest_configure(config)
