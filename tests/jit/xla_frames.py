"""A stand-in for XLA's side of the FFI, which builds call frames and serves the API."""

import ctypes
from ctypes import addressof, c_int, c_int64, c_void_p

from tiledsl.jit.jax_op import c_api, registry

CONTEXT = 0xC0DE
CODES = {dtype: code for code, dtype in c_api.DTYPES.items()}


class FakeXla:
    """`allocate(size)` gives an address or None. It asks for the handler's metadata first, as XLA does."""

    def __init__(self, handler, minor=c_api.MINOR, stream=None, allocate=None):
        self.handler, self.stream, self.allocate = handler, stream, allocate
        self.errors, self.held, self.sizes, self._kept = {}, {}, [], []
        functions = {
            name: kind(getattr(self, f"_{name}")) for name, kind in c_api.Api._fields_ if hasattr(self, f"_{name}")
        }
        self.api = c_api.new(c_api.Api, api_version=c_api.new(c_api.Version, minor_version=minor), **functions)
        self.metadata = c_api.new(c_api.Metadata, traits=1)
        query = c_api.new(c_api.Extension, type=c_api.METADATA_EXTENSION, metadata=addressof(self.metadata))
        assert self.call(c_api.new(c_api.CallFrame, extension_start=addressof(query), api=addressof(self.api))) is None

    def _error(self, message):
        self.errors[handle := max(self.errors, default=0) + 8] = message
        return handle

    def _Error_Create(self, address):
        return self._error(c_api.ErrorCreate.from_address(address).message.decode())

    def _Error_GetDetails(self, address):
        details = c_api.ErrorDetails.from_address(address)
        details.message = self._keep(self.errors[details.error].encode())

    def _Error_Destroy(self, address):
        del self.errors[c_api.ErrorDestroy.from_address(address).error]

    def _Stream_Get(self, address):
        request = c_api.StreamGet.from_address(address)
        request.stream = self.stream
        return None if request.ctx == CONTEXT else self._error("wrong context")

    def _DeviceMemory_Allocate(self, address):
        request = c_api.Allocate.from_address(address)
        request.data = self.allocate(request.size)
        if not request.data or request.ctx != CONTEXT or request.alignment > 16:
            return self._error("out of memory")
        self.held[request.data] = request.size
        self.sizes.append(sum(self.held.values()))
        return None

    def _DeviceMemory_Free(self, address):
        request = c_api.Free.from_address(address)
        return None if self.held.pop(request.data, None) == request.size else self._error("bad free")

    def _keep(self, thing):
        self._kept.append(thing)
        return thing

    def _list(self, kind, items):
        return self._keep((kind * len(items))(*items))

    def _pointers(self, structures):
        return self._list(c_void_p, [addressof(self._keep(each)) for each in structures])

    def _text(self, text):
        buffer = self._keep(ctypes.create_string_buffer(f"{text} and no null".encode()))
        return self._pointers([c_api.ByteSpan(addressof(buffer), len(text))])

    def _buffers(self, arrays):
        buffers = [
            c_api.new(
                c_api.Buffer, dtype=CODES[x.dtype], data=x.address, rank=len(x.shape), dims=self._list(c_int64, x.shape)
            )
            for x in arrays
        ]
        types = self._list(c_int, [c_api.BUFFER] * len(arrays))
        return c_api.new(c_api.Args, size=len(arrays), types=types, args=self._pointers(buffers))

    def frame(self, function, inputs, outputs):
        """The arrays are `DeviceArray`s."""
        self.key = self._keep(registry.Registration(function)).key
        types = self._list(c_int, [c_api.STRING])
        attrs = c_api.new(c_api.Attrs, size=1, types=types, names=self._text("key"), attrs=self._text(self.key))
        args, rets = (self._buffers([x._array for x in arrays]) for arrays in (inputs, outputs))
        fields = {"api": addressof(self.api), "ctx": CONTEXT, "stage": c_api.EXECUTE}
        return c_api.new(c_api.CallFrame, args=args, rets=rets, attrs=attrs, **fields)

    def call(self, frame):
        """The message of the handler's error, or None."""
        fault = self.handler.pointer(ctypes.byref(frame))
        return fault and self.errors.pop(fault)
