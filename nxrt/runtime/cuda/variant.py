"""A plan that is loaded on a GPU, and the numbers that it comes to for one run's shapes."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from nxrt.compiler.cuda.plan import Plan
from nxrt.compiler.cuda.source import STATUS
from nxrt.compiler.lowering import Feed, Lowered
from nxrt.compiler.memory import plan_workspace
from nxrt.compiler.steps import Address
from nxrt.compiler.storage import Buffer
from nxrt.dtypes import Array
from nxrt.runtime.cuda.device import Device, Grid
from nxrt.shape import dim
from nxrt.shape.dim import Atom, Dim, Expr

_ALIGNMENT = 256
_MAX_BLOCKS = 2**31 - 1
_NOWHERE, _WORKSPACE, _FIRST_INPUT = range(3)
"""What an argument is relative to. The outputs follow the inputs."""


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
    """Serves each run that has the same shapes and `controls`."""

    controls: dict[tuple[int, int], int]
    output_shapes: list[list[int]]
    workspace_bytes: int
    """The workspace starts with the status word."""
    grids: list[Grid]
    errors: list[str]
    offsets: Array
    bases: Array

    def words(self, workspace: int, tensors: Sequence[int]) -> Array:
        """The parameters of all launches, given the addresses of the inputs and then outputs."""
        words: Array = self.offsets + np.array([0, workspace, *tensors], np.int64)[self.bases]
        return words


class Variant:
    def __init__(
        self, lowered: Lowered, plan: Plan, device: Device, upload: Callable[[Array], int]
    ) -> None:
        self._ranks = [x.rank for x in lowered.inputs]
        self._guards = list(dict.fromkeys(lowered.guards))
        self._outputs = [(x.shape, x.size * x.dtype.itemsize) for x in lowered.outputs]
        self.plan = plan
        self._functions = [device.load(launch.closure.kernel) for launch in plan.launches]
        self._slots = plan_workspace([[launch] for launch in plan.launches])
        self._places = {STATUS: (_WORKSPACE, 0)}
        for buffer in {x.buffer for launch in plan.launches for x in launch.addresses} - {STATUS}:
            if buffer.data is not None:
                self._places[buffer] = _NOWHERE, upload(buffer.data)
            elif buffer.kind == "input" and buffer.position in plan.quantized:
                self._places[buffer] = _NOWHERE, upload(plan.quantized[buffer.position])
            elif buffer.kind != "workspace":
                first = _FIRST_INPUT + len(self._ranks) * (buffer.kind == "output")
                self._places[buffer] = first + buffer.position, 0

    def bind(self, feeds: Sequence[Feed]) -> Binding | None:
        """None if this variant does not serve them. Raises OverflowError for absurd sizes."""
        sizes = _Sizes(feeds)
        if [len(feed.shape) for feed in feeds] != self._ranks or not all(map(sizes, self._guards)):
            return None
        places, workspace_bytes = self._lay_out(sizes)
        if any(sizes(size) >= 2**63 for _, size in self._outputs):
            raise OverflowError
        grids: list[Grid] = []
        words: list[tuple[int, int]] = []
        for launch, function in zip(self.plan.launches, self._functions, strict=True):
            if (blocks := sizes(launch.items)) > _MAX_BLOCKS:
                raise OverflowError
            if blocks:
                grids.append(Grid(function, blocks, len(words)))
                words += (_word(x, places, sizes) for x in launch.closure.arguments)
        bases, offsets = np.array(words, np.int64).reshape(-1, 2).T
        shapes = [list(map(sizes, shape)) for shape, _ in self._outputs]
        errors = self.plan.errors
        return Binding(sizes.controls, shapes, workspace_bytes, grids, errors, offsets, bases)

    def _lay_out(self, sizes: _Sizes) -> tuple[dict[Buffer, tuple[int, int]], int]:
        places, end = dict(self._places), _ALIGNMENT
        for slot in self._slots:
            places.update(dict.fromkeys(slot.buffers, (_WORKSPACE, end)))
            end += -(-max(map(sizes, slot.byte_sizes)) // _ALIGNMENT) * _ALIGNMENT
        return places, end


def _word(
    argument: object, places: dict[Buffer, tuple[int, int]], sizes: _Sizes
) -> tuple[int, int]:
    if isinstance(argument, Address):
        base, start = places[argument.buffer]
        return base, start + sizes(argument.offset) * argument.buffer.dtype.itemsize
    assert isinstance(argument, int | Expr)
    return _NOWHERE, sizes(argument)
