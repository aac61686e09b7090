"""One fused node on a GPU: its weights, its variants, and its `Compute`."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import threading
import weakref
from collections.abc import Iterator, Sequence

from nxrt.abi import guard
from nxrt.abi.gpu import context as ort_context
from nxrt.abi.values import tensor_layout
from nxrt.compiler.arena import Arena
from nxrt.compiler.lowering import Feed
from nxrt.compiler.pipeline import compile_for_cuda
from nxrt.compiler.planner import dumping
from nxrt.compiler.unit import error_in
from nxrt.compiler.weights import Weights
from nxrt.dtypes import Array
from nxrt.ep.cuda.variant import Binding, Variant
from nxrt.ep.variants import MAX_VARIANTS
from nxrt.errors import NxrtError
from nxrt.graph import Graph
from nxrt.runtime.cuda.device import Device
from nxrt.runtime.cuda.driver import DriverError
from nxrt.runtime.error_classes import classified
from nxrt.shape.guards import NeedsValue
from nxrt.system.forks import delaying_forks
from nxrt.system.threads import undisturbed

_MAX_BINDINGS = 256
_ZERO = ctypes.c_int64(0)

Uploads = dict[int, tuple[Array, int]]
"""Each weight and its address on the device, by the weight's `id`."""


def _release(device: Device, uploads: Uploads) -> None:
    for _, address in uploads.values():
        device.memory.free(address)
    device.memory.trim()


class CudaPartition:
    state = 1

    def __init__(self, graph: Graph, device: Device, arena: Arena) -> None:
        """Copies what it needs of the graph's constants before it returns."""
        self.graph, self._device, self._weights = graph, device, Weights(arena)
        self.variants: list[Variant] = []
        self._bindings: dict[tuple[tuple[int, ...], ...], Binding] = {}
        self._uploads: Uploads = {}
        self._lock = threading.Lock()
        weakref.finalize(self, _release, device, self._uploads).atexit = False
        # A weak reference, so that the weights go with the session and not at the next collection.
        this = weakref.proxy(self)
        self._callback = guard.status_callback(lambda _, __, context: this._compute(context), 3)
        self.compute = self._callback.address
        with contextlib.suppress(NeedsValue):
            self._add_variant(None)
        for initializer in graph.constants.values():
            self._weights.keep(initializer)

    @contextlib.contextmanager
    def _naming_errors(self) -> Iterator[None]:
        try:
            yield
        except OverflowError:
            raise error_in(self.graph, "a tensor is too large for a GPU") from None
        except DriverError as error:
            raise error_in(self.graph, str(error)) from None

    def _no_room(self, size: int, purpose: str) -> NxrtError:
        return error_in(self.graph, f"cannot allocate {size:,} bytes of GPU memory for {purpose}")

    def _upload(self, weight: Array) -> int:
        if weight.size and id(weight) not in self._uploads:
            device = self._device
            if not (address := device.memory.reserve(weight.nbytes)):
                raise self._no_room(weight.nbytes, "weights")
            try:
                device.copy("upload", address, weight.ctypes.data, weight.nbytes, 0)
                device.synchronize(0)
            except BaseException:
                device.memory.free(address)
                raise
            self._uploads[id(weight)] = weight, address
        return self._uploads[id(weight)][1] if weight.size else 0

    @undisturbed()
    def _add_variant(self, feeds: Sequence[Feed] | None) -> Variant:
        try:
            with dumping(self.graph) as dump:
                geometry = self._device.geometry
                lowered, planned = compile_for_cuda(self.graph, feeds, self._weights, geometry)
        except NxrtError as error:
            raise error if feeds is None else classified(str(error), self.graph) from None
        with self._naming_errors():
            self.variants.append(Variant(lowered, planned, self._device, self._upload))
            if dump:
                dump.write_code(self._device.listings, "ptx")
        if len(self.variants) > MAX_VARIANTS:
            del self.variants[1]
        return self.variants[-1]

    def _binding(self, feeds: Sequence[Feed]) -> Binding:
        shapes = tuple(feed.shape for feed in feeds)
        known = self._bindings.get(shapes)
        if known and all(feeds[i].element(j) == x for (i, j), x in known.controls.items()):
            return known
        with delaying_forks(), self._lock:
            binding = next(filter(None, (variant.bind(feeds) for variant in self.variants)), None)
            binding = binding or self._add_variant(feeds).bind(feeds)
            assert binding, "a new variant does not accept the inputs it was built for"
            if len(self._bindings) >= _MAX_BINDINGS:
                del self._bindings[next(iter(self._bindings))]
            self._bindings[shapes] = binding
        return binding

    def _read(self, address: int, size: int, stream: int) -> int:
        """A signed integer in device memory, once the stream has run."""
        content = ctypes.create_string_buffer(size)
        try:
            self._device.copy("download", ctypes.addressof(content), address, size, stream)
        finally:
            self._device.synchronize(stream)
        return int.from_bytes(content.raw, "little", signed=True)

    def _feed(self, tensor: int, address: int, stream: int) -> Feed:
        dtype, shape = tensor_layout(tensor)
        assert dtype is not None
        size = dtype.itemsize
        return Feed(shape, functools.cache(lambda i: self._read(address + i * size, size, stream)))

    def _compute(self, context: int) -> None:
        stream = ort_context.stream_of(context)
        inputs = [ort_context.input_of(context, i) for i in range(len(self.graph.inputs))]
        addresses = list(map(ort_context.data_address, inputs))
        with self._naming_errors():
            pairs = zip(inputs, addresses, strict=True)
            binding = self._binding([self._feed(*pair, stream) for pair in pairs])
            for position, shape in enumerate(binding.output_shapes):
                output = ort_context.new_output(context, position, shape)
                addresses.append(ort_context.data_address(output))
            self._run(binding, addresses, stream)

    def _run(self, binding: Binding, tensors: list[int], stream: int) -> None:
        device = self._device
        borrowed: list[int] = []

        def borrow(size: int, purpose: str) -> int:
            if not (address := device.memory.allocate(size)):
                raise self._no_room(size, purpose)
            borrowed.append(address)
            return address

        try:
            for position in _inputs_to_copy(self.graph, tensors, binding.byte_sizes):
                bound, size = tensors[position], binding.byte_sizes[position]
                tensors[position] = borrow(size, f"a copy of {self.graph.inputs[position]!r}")
                device.copy("within", tensors[position], bound, size, stream)
            workspace = borrow(binding.workspace_bytes, "workspace")
            if binding.errors:
                device.copy("upload", workspace, ctypes.addressof(_ZERO), 8, stream)
            device.launch(binding.grids, binding.words(workspace, tensors), stream)
            if binding.errors and (code := self._read(workspace, 8, stream)):
                raise classified(binding.errors[code - 1], self.graph)
        finally:
            try:
                device.synchronize(stream)
            finally:
                for address in borrowed:
                    device.memory.free(address)


def _inputs_to_copy(graph: Graph, addresses: Sequence[int], sizes: Sequence[int]) -> set[int]:
    """The inputs that are unaligned or overlap an output, since kernels trust their addresses.

    Both lists have the inputs first, and then the outputs.
    """
    names, inputs = (*graph.inputs, *graph.outputs), len(graph.inputs)
    unsafe: set[int] = set()
    unfinished: list[tuple[int, int]] = []
    for start, position in sorted((a, i) for i, a in enumerate(addresses) if sizes[i]):
        dtype = graph.types[names[position]].dtype
        if dtype and start % dtype.itemsize:
            if position >= inputs:
                raise NxrtError(f"the output {names[position]!r} is bound to unaligned GPU memory")
            unsafe.add(position)
        unfinished = [span for span in unfinished if span[0] > start]
        for _, other in unfinished:
            first, second = sorted((position, other))
            if first >= inputs:
                pair = f"{names[first]!r} and {names[second]!r}"
                raise NxrtError(f"the outputs {pair} are bound to overlapping memory")
            if second >= inputs:
                unsafe.add(first)
        unfinished.append((start + sizes[position], position))
    return unsafe
