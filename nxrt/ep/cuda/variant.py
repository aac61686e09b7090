"""A plan that is loaded on a GPU, and its grids and arguments for one run's shapes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from nxrt.compiler.assemble.memory import plan_workspace
from nxrt.compiler.cuda.launches import Plan
from nxrt.compiler.cuda.source import STATUS
from nxrt.compiler.fusion.storage import Buffer
from nxrt.compiler.launch import Address
from nxrt.compiler.lowering import Feed, Lowered
from nxrt.dtypes import Array
from nxrt.runtime.cuda.device import Device, Grid
from nxrt.shape import dim
from nxrt.shape.dim import Atom, Dim, Expr

_ALIGNMENT = 256
_MAX_BLOCKS = 2**31 - 1
_NOWHERE, _WORKSPACE, _FIRST_INPUT = range(3)
"""What an argument is relative to. The outputs follow the inputs."""


class _Place(NamedTuple):
    base: int
    slot: int = 0
    """Of the workspace, counted from 1."""
    address: int = 0
    """Of a weight."""


class _Sizes:
    """Evaluates expressions for one run."""

    def __init__(self, feeds: Sequence[Feed]) -> None:
        self._feeds = feeds
        self._known: dict[Expr | Atom, int] = {}
        self.controls: dict[tuple[int, int], int] = {}
        """The elements that were read, by input and index."""

    def __call__(self, value: Dim) -> int:
        if not isinstance(value, Expr):
            return value
        if value not in self._known:
            terms = (factor * math.prod(map(self._atom, atoms)) for atoms, factor in value.terms)
            self._known[value] = sum(terms)
        return self._known[value]

    def _atom(self, atom: Atom) -> int:
        if atom not in self._known:
            if atom.op == "size":
                result = self._feeds[atom.source[0]].shape[atom.source[1]]
            elif atom.op == "element":
                position, index, _ = atom.source
                result = self.controls[position, index] = self._feeds[position].element(index)
            else:
                result = int(dim.OPERATIONS[atom.op](*map(self, atom.operands)))
            self._known[atom] = result
        return self._known[atom]


@dataclass(frozen=True)
class Binding:
    """A variant with its sizes evaluated, for all runs with the same shapes and `controls`."""

    controls: dict[tuple[int, int], int]
    output_shapes: list[list[int]]
    workspace_bytes: int
    """The workspace starts with the status word."""
    grids: list[Grid]
    errors: list[str]
    offsets: Array
    bases: Array
    byte_sizes: list[int]
    """Of the inputs and then the outputs."""

    def words(self, workspace: int, tensors: Sequence[int]) -> Array:
        """The parameters of all launches, given the addresses of the inputs and then outputs."""
        words: Array = self.offsets + np.array([0, workspace, *tensors], np.int64)[self.bases]
        return words


class Variant:
    """The loaded kernels, and their arguments as a table of the distinct size expressions."""

    def __init__(
        self, lowered: Lowered, plan: Plan, device: Device, upload: Callable[[Array], int]
    ) -> None:
        self._ranks = [x.rank for x in lowered.inputs]
        self._guards = list(dict.fromkeys(lowered.guards))
        self._input_widths = [x.dtype.itemsize for x in lowered.inputs]
        self._outputs = [(x.shape, x.size * x.dtype.itemsize) for x in lowered.outputs]
        self.plan = plan
        self._functions = [device.load(launch.closure.kernel) for launch in plan.launches]
        slots = plan_workspace([[launch] for launch in plan.launches])
        self._slot_sizes = [slot.byte_sizes for slot in slots]
        places = {x: _Place(_WORKSPACE, n) for n, slot in enumerate(slots, 1) for x in slot.buffers}
        places[STATUS] = _Place(_WORKSPACE)
        for address in (address for launch in plan.launches for address in launch.addresses):
            if address.buffer not in places:
                places[address.buffer] = self._place_of(address.buffer, upload)
        numbers: dict[Dim, int] = {0: 0}
        self._blocks = [numbers.setdefault(x.items, len(numbers)) for x in plan.launches]
        self._block_counts = list(numbers)
        self._arguments = [
            np.array([_word(x, places, numbers) for x in launch.closure.arguments], np.int64)
            for launch in plan.launches
        ]
        self._expressions = list(numbers)

    def _place_of(self, buffer: Buffer, upload: Callable[[Array], int]) -> _Place:
        if buffer.data is not None:
            return _Place(_NOWHERE, address=upload(buffer.data))
        if buffer.kind == "input" and buffer.position in self.plan.quantized:
            return _Place(_NOWHERE, address=upload(self.plan.quantized[buffer.position]))
        return _Place(_FIRST_INPUT + len(self._ranks) * (buffer.kind == "output") + buffer.position)

    def bind(self, feeds: Sequence[Feed]) -> Binding | None:
        """None if the inputs fail a guard. Raises OverflowError for sizes that no GPU has."""
        sizes = _Sizes(feeds)
        if [len(feed.shape) for feed in feeds] != self._ranks or not all(map(sizes, self._guards)):
            return None
        lengths = (-(-max(map(sizes, x)) // _ALIGNMENT) * _ALIGNMENT for x in self._slot_sizes)
        *starts, workspace_bytes = itertools.accumulate(lengths, initial=_ALIGNMENT)
        spans = [math.prod(x.shape) * n for x, n in zip(feeds, self._input_widths, strict=True)]
        spans += (sizes(size) for _, size in self._outputs)
        counts = list(map(sizes, self._block_counts))
        if max(spans) >= 2**63 or max(counts) > _MAX_BLOCKS:
            raise OverflowError

        grids, tables, first_word = [], [np.empty((0, 4), np.int64)], 0
        for function, number, table in zip(
            self._functions, self._blocks, self._arguments, strict=True
        ):
            if counts[number]:
                grids.append(Grid(function, counts[number], first_word))
                tables.append(table)
                first_word += len(table)
        bases, slots, constants, numbers = np.concatenate(tables).T
        needed, repeats = np.unique(numbers, return_inverse=True)
        values = np.array([sizes(self._expressions[x]) for x in needed.tolist()], np.int64)
        offsets = constants + values[repeats] + np.array([0, *starts], np.int64)[slots]
        shapes = [list(map(sizes, shape)) for shape, _ in self._outputs]
        errors = self.plan.errors
        return Binding(
            sizes.controls, shapes, workspace_bytes, grids, errors, offsets, bases, spans
        )


def _word(
    argument: object, places: dict[Buffer, _Place], numbers: dict[Dim, int]
) -> tuple[int, int, int, int]:
    """The terms of a parameter: its base, its slot, a constant, and an expression's number."""
    place = _Place(_NOWHERE)
    if isinstance(argument, Address):
        place, argument = places[argument.buffer], argument.offset * argument.buffer.dtype.itemsize
    if isinstance(argument, Expr):
        return *place, numbers.setdefault(argument, len(numbers))
    assert isinstance(argument, int)
    return place.base, place.slot, place.address + argument, 0
