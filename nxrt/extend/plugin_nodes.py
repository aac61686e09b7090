"""Lowers the nodes of a plugin's op: asks it for a kernel, and then for the outputs' shapes."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from nxrt.custom_ops import Schema
from nxrt.dtypes import Array, DType
from nxrt.errors import Decline, ShapeError
from nxrt.extend import calls, native, sizes
from nxrt.extend.calls import Layout
from nxrt.extend.contract import MAX_RANK, Attribute, Capability, Code
from nxrt.extend.native import Owned, PluginError
from nxrt.extend.trampoline import Trampoline
from nxrt.graph import Node
from nxrt.primitives import Tensor
from nxrt.shape.dim import Dim, Expr, Shape


class _NeedsSizes(ShapeError):
    pass


def _encoded(name: str, value: Any) -> tuple[Attribute, int, bytes]:
    if isinstance(value, str):
        return Attribute.STRING, len(text := value.encode(errors="surrogateescape")), text
    numbers: Array = np.array(value, ndmin=1)
    if isinstance(value, np.ndarray) or numbers.dtype.kind not in "if":
        raise Decline(f"its attribute {name!r} is of a kind that no plugin takes")
    if numbers.dtype.kind == "f" and numbers.size:
        return Attribute.FLOATS, numbers.size, numbers.astype(np.float32).tobytes()
    return Attribute.INTS, numbers.size, numbers.astype(np.int64).tobytes()


@dataclass(eq=False)
class PluginLowering:
    _schema: Schema
    _path: str
    _capabilities: int
    _factory: Owned
    _op_address: int
    _providers: dict[Hashable, Any]
    """The session's `NxrtProvider` of each factory."""
    _kernels: dict[Hashable, Owned] = field(default_factory=dict)

    def lower(self, node: Node, inputs: Sequence[Tensor | None]) -> list[Tensor | None]:
        inputs = calls.padded(inputs, self._schema.input_count)
        given = [None if x is None else x.dtype for x in inputs]
        types = self._schema.types_for(next(filter(None, given)))
        try:
            kernel = self._kernel(node, given)
            shapes = self._shapes(kernel, [None if x is None else x.shape for x in inputs], given)
            execute = ctypes.cast(kernel.struct.execute, ctypes.c_void_p).value or 0
        except PluginError as error:
            raise PluginError(f"{node.label}: in the plugin {self._path}, {error}") from None
        results = list(zip(types, shapes, strict=True))
        code = Trampoline(Layout.of(inputs, results), self._path, kernel)
        extras = code.extras(execute, kernel.address)
        return list(calls.call(self._schema.op_type, code, inputs, results, extras))

    def _provider(self) -> Owned:
        factory, address = self._factory, ctypes.c_void_p()
        if factory not in self._providers:
            status = factory.struct.create_provider(factory.address, ctypes.byref(address))
            native.check(status, "create_provider")
            self._providers[factory] = Owned("NxrtProvider", address.value, factory)
        provider: Owned = self._providers[factory]
        return provider

    def _kernel(self, node: Node, types: Sequence[DType | None]) -> Owned:
        values = sorted(calls.attribute_values(node).items())
        attributes = tuple((name, *_encoded(name, value)) for name, value in values)
        key = attributes, tuple(types)
        if key not in self._kernels:
            self._kernels[key] = self._create_kernel(attributes, types)
        return self._kernels[key]

    def _create_kernel(
        self, attributes: Sequence[tuple[str, Attribute, int, bytes]], types: Sequence[DType | None]
    ) -> Owned:
        kept: list[Any] = []

        def lend(buffer: Any) -> int:
            kept.append(buffer)
            return ctypes.addressof(buffer)

        def copy(data: bytes) -> int:
            return lend(ctypes.create_string_buffer(data))

        structs = [
            native.new("NxrtAttribute", name=copy(name.encode()), kind=kind, count=n, data=copy(x))
            for name, kind, n, x in attributes
        ]
        described = native.new(
            "NxrtNode",
            op=self._op_address,
            input_types=lend((ctypes.c_int64 * len(types))(*(x.value if x else 0 for x in types))),
            attribute_count=len(structs),
            attributes=lend(native.pointers(structs)),
        )
        provider, address = self._provider(), ctypes.c_void_p()
        references = map(ctypes.byref, (described, address))
        status = provider.struct.create_kernel(provider.address, *references)
        code, message = native.outcome(status)
        if code == Code.UNSUPPORTED:
            raise Decline(f"its plugin declines it: {message}")
        native.check(status, "create_kernel")
        return Owned("NxrtKernel", address.value, provider)

    def _shapes(
        self, kernel: Owned, shapes: Sequence[Shape | None], types: Sequence[DType | None]
    ) -> list[Shape]:
        rule = functools.partial(self._ask_for_shapes, kernel, types)
        if self._capabilities & Capability.SYMBOLIC_SIZES:
            try:
                return rule(shapes)
            except _NeedsSizes:
                pass
        return sizes.at_actual_sizes(rule, shapes)

    def _ask_for_shapes(
        self, kernel: Owned, types: Sequence[DType | None], shapes: Sequence[Shape | None]
    ) -> list[Shape]:
        """Calls `output_shapes`. Each distinct symbolic size goes as its own negative number."""
        symbols = dict.fromkeys(n for shape in shapes for n in shape or () if isinstance(n, Expr))
        tokens: dict[Dim, Dim] = {symbol: -1 - i for i, symbol in enumerate(symbols)}
        output_types = self._schema.types_for(next(filter(None, types)))
        rooms: list[Any] = [(ctypes.c_int64 * MAX_RANK)() for _ in (*types, *output_types)]
        tensors: list[Any] = [
            dtype and native.new("NxrtTensor", dtype=dtype.value, shape=ctypes.addressof(room))
            for dtype, room in zip((*types, *output_types), rooms, strict=True)
        ]
        for shape, tensor, room in zip(shapes, tensors, rooms, strict=False):
            if shape and tensor:
                tensor.rank, room[: len(shape)] = len(shape), [tokens.get(n, n) for n in shape]
        inputs, outputs = tensors[: len(shapes)], tensors[len(shapes) :]
        status = kernel.struct.output_shapes(
            kernel.address, *map(native.pointers, (inputs, outputs))
        )
        code, message = native.outcome(status)
        if code == Code.NEEDS_SIZES and tokens:
            raise _NeedsSizes
        if code != Code.OK:
            raise ShapeError(f"its plugin refuses its shapes: {message}")
        sizes_of, found = {token: size for size, token in tokens.items()}, []
        for tensor, room in zip(outputs, rooms[len(shapes) :], strict=True):
            given = room[: min(tensor.rank, MAX_RANK)]
            if tensor.rank > MAX_RANK or any(n < 0 and n not in sizes_of for n in given):
                raise PluginError(f"output_shapes gave an illegal rank or size: {given}")
            found.append(tuple(sizes_of.get(n, n) for n in given))
        return found
