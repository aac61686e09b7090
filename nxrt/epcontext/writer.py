"""Writes an archive: each partition's graph, for any release, and its code, for this one."""

from __future__ import annotations

import bisect
import contextlib
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, BinaryIO, cast

import numpy as np

from nxrt.compiler.unit import Unit
from nxrt.compiler.weights import Packed
from nxrt.dtypes import Array
from nxrt.epcontext import objects
from nxrt.epcontext.archive import Span, Writer, to_json
from nxrt.epcontext.compatibility import Info, user_ops
from nxrt.epcontext.constants import ConstantWriter
from nxrt.epcontext.graphs import write_graph
from nxrt.geometry import AnyTarget, GpuTarget
from nxrt.graph import Initializer
from nxrt.jit import cache
from nxrt.jit.devices import cache_for
from nxrt.primitives.tensor import Tensor, walk
from nxrt.program import Foreign, Kernel, Program
from nxrt.runtime.entry_points import EXECUTOR, GPU_EXECUTOR

_SMALL_BYTES = 16 << 10
_SMALL_SHARE = 64
"""A derived weight is stored if it is small, or this many times smaller than its source.

Any other is derived again at load.
"""


class ModelWriter:
    def __init__(self, file: BinaryIO, target: AnyTarget) -> None:
        self._archive, self._target = Writer(file), target
        self._constants = ConstantWriter(self._archive)
        self._code = CodeWriter(self._archive, self._constants, target)
        self._partitions: dict[str, dict[str, Any]] = {}
        self._needs: set[str] = set()

    def add(self, name: str, unit: Unit, programs: Sequence[Program]) -> None:
        holders = unit.weights.holders
        graph = write_graph(unit.graph, lambda x: self._constants.add(x, holders.get(x)))
        self._partitions[name] = {"graph": graph, "code": self._code.add(unit, programs)}
        self._needs |= user_ops(unit.graph)

    def finish(self, options: Mapping[str, str], variants: str) -> tuple[str, Info]:
        """Compiles the kernels. Gives the archive's identity, and its compatibility string."""
        target, kernels = self._target, self._code.kernels
        listed: dict[str, Any] = {"cubins": {}}
        if isinstance(target, GpuTarget):
            listed["cubins"], kernels = self._add_code(kernels, target), {}
            cpu, gpu, entries = target.host, target.name, GPU_EXECUTOR
        else:
            cpu, gpu, entries = target, "", EXECUTOR
        executor = {cache.symbol_of(kernel, cpu): kernel for kernel in entries}
        listed |= {"kernels": self._add_code(kernels | executor, cpu), "executor": list(executor)}
        users = [each.object_code(cpu) for each in self._code.foreign]
        listed["users"] = {
            name: self._archive.add(x) for name, x in dict(filter(None, users)).items()
        }
        index = {
            "options": dict(options),
            "constants": self._constants.entries,
            "partitions": self._partitions,
            "code": self._archive.add(to_json(listed)),
        }
        info = Info.here(cpu, self._needs, holds_users=all(users))
        info = dataclasses.replace(info, gpu=gpu, variants=variants)
        info = info.signed(self._archive.digest(index))
        return self._archive.finish({"info": str(info), **index}), info

    def _add_code(self, kernels: Mapping[str, Kernel], target: AnyTarget) -> dict[str, Span]:
        codes = cache_for(target).object_codes(kernels, target)
        return {symbol: self._archive.add(codes[symbol]) for symbol in kernels}


class CodeWriter:
    """Writes what `read_programs` reads, and gathers the kernels that it names."""

    def __init__(self, archive: Writer, constants: ConstantWriter, target: AnyTarget) -> None:
        self._archive, self._constants, self._target = archive, constants, target
        self.kernels: dict[str, Kernel] = {}
        self.foreign: list[Foreign] = []
        self._symbols: dict[Kernel, str] = {}

    def add(self, unit: Unit, programs: Sequence[Program]) -> Span:
        """Writes weights and programs. With a user's op in them, only their kernels are written."""
        entries = unit.weights.entries
        code = {"weights": [self._weight(key, entries[key]) for key in entries], "programs": []}
        kernels = [x for each in programs for x in each.kernels.values() if isinstance(x, Kernel)]
        storable = [self.symbol(each) for each in kernels if cache.is_storable(each)]
        self.foreign += [each.foreign for each in kernels if each.foreign]
        if len(storable) == len(kernels) and not user_ops(unit.graph):
            arrays = [each.array for each in entries.values()]
            code["programs"] = [self._program(program, arrays) for program in programs]
        return self._archive.add(to_json(code))

    def symbol(self, kernel: Kernel) -> str:
        if kernel not in self._symbols:
            symbol = self._symbols[kernel] = cache_for(self._target).symbol_of(kernel, self._target)
            self.kernels[symbol] = kernel
        return self._symbols[kernel]

    def _weight(self, key: object, packed: Packed) -> dict[str, Any]:
        entry = {"key": objects.encode(key, lambda _: None)}
        array, span = packed.array, self._archive.find(packed.array)
        source = packed.tensor if span is None and array.nbytes > _SMALL_BYTES else None
        if source is not None and array.size * _SMALL_SHARE > cast(int, source.size):
            with contextlib.suppress(objects.Unstorable):
                return entry | {"recipe": self._recipe(source)}
        return entry | {"array": _described(array, span or self._archive.add(array))}

    def _recipe(self, root: Tensor) -> list[Any]:
        """The tensors that `root` is computed from, each naming its inputs by position."""
        positions = {tensor: position for position, tensor in enumerate(walk([root]))}

        def special(value: object) -> Any:
            if isinstance(value, Initializer):
                return {"constant": self._constants.add(value)}
            if isinstance(value, Tensor) and value in positions:
                return {"tensor": positions[value]}
            return None

        return [objects.encode(dataclasses.replace(x, origin=None), special) for x in positions]

    def _program(self, program: Program, weights: list[Array]) -> Any:
        starts = sorted((each.ctypes.data, n) for n, each in enumerate(weights) if each.size)

        def special(value: object) -> Any:
            if isinstance(value, Kernel):
                return {"kernel": self.symbol(value)}
            if not isinstance(value, np.ndarray):
                return None
            if position := bisect.bisect(starts, (value.ctypes.data, len(weights))):
                start, number = starts[position - 1]
                if (offset := value.ctypes.data - start) < weights[number].nbytes:
                    return {"weight": [number, offset, value.dtype.str, value.shape, value.strides]}
            if not value.flags.c_contiguous:
                raise objects.Unstorable("a strided array")
            return {"array": _described(value, self._archive.add(value))}

        return objects.encode(program, special)


def _described(array: Array, span: Span) -> list[Any]:
    return [span, array.dtype.str, array.shape]
