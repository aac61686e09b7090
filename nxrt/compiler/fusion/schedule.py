"""The `fuse` pass: turns primitives into an ordered list of steps, and chooses their layouts.

for each tensor that `choose_materialized` picks, in topological order:
    build the expression for one element, down to tensors that are in memory   scalars.py
    lay the result out like its largest input, unless it is a graph output
    make it the epilogue of a product, or else a loop nest         epilogues.py, arrange.py
    on MustStore(x): materialize x first, and try again
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Container, Sequence

from nxrt.compiler.fusion.arrange import plan_nest
from nxrt.compiler.fusion.epilogues import attention_step, fit_epilogue, matmul_step
from nxrt.compiler.fusion.indexing import Axis, AxisSplit, leaves
from nxrt.compiler.fusion.materialize import choose_materialized
from nxrt.compiler.fusion.nest import dominant_access
from nxrt.compiler.fusion.pieces import Piece, stored_pieces
from nxrt.compiler.fusion.scalars import Load, MustStore, Positioned, Scalar, ScalarBuilder
from nxrt.compiler.fusion.steps import CallStep, LoopStep, Step, Store
from nxrt.compiler.fusion.storage import Buffer, Stored, lay_out
from nxrt.compiler.weights import Packing, Weights, constant_keys
from nxrt.dtypes import Array, DType
from nxrt.primitives import tensor as t
from nxrt.primitives.tensor import Tensor, walk
from nxrt.primitives.views import is_rearrangement, permutation
from nxrt.shape.dim import product, typical


def _temporary(tensor: Tensor, reason: str) -> Buffer:
    return Buffer(tensor.dtype, tensor.size, reason=reason)


def _is_counted(tensor: Tensor) -> bool:
    """Whether a constant is quicker to compute than to load."""
    if isinstance(tensor, t.Map) and tensor.op == "convert" and tensor.dtype is DType.int32:
        return isinstance(tensor.source, t.Iota)
    return isinstance(tensor, t.Fill | t.Iota)


def _stride_along(access: Positioned, axis: Axis) -> int:
    """The stride along `axis`. In a gather, that of the axis which is indexed indirectly."""
    stride = abs(typical(access.position.step(axis)))
    if stride or not isinstance(access, Load):
        return stride
    indirect = zip(access.operands, access.strides, strict=True)
    return sum(abs(typical(step)) for index, step in indirect if axis in index.axes)


def _inherited_order(value: Scalar, axes: Sequence[Axis]) -> list[int]:
    """The result's axes, outermost first, as in its main input: channels-last stays so."""
    access = dominant_access(value)
    steps = {
        d: next(filter(None, (_stride_along(access, x) for x in reversed(axis.leaves()))), 0)
        for d, axis in enumerate(axes)
        if access is not None and axis.leaves()
    }
    moved = iter(sorted((d for d in steps if steps[d]), key=lambda d: -steps[d]))
    return [next(moved) if steps.get(d) else d for d in range(len(axes))]


class _Scheduler:
    def __init__(self, weights: Weights, limit: Callable[[Store], None]) -> None:
        self.steps: list[Step] = []
        self._weights, self._limit = weights, limit
        self._stored: dict[Tensor, Stored] = {}
        self._destinations: dict[Tensor, Stored] = {}
        """Tensors to compute straight into an output buffer, which saves a copy."""
        self._pieces: dict[Tensor, Piece] = {}
        self._in_place: set[Piece] = set()
        self._constants: dict[Tensor, str] = {}
        self._results: dict[Tensor, dict[int, Tensor]] = {}

    def schedule(self, outputs: Sequence[Tensor], places: Sequence[Stored]) -> None:
        """Add the steps that leave each output in its place."""
        order = walk(outputs)
        self._constants.update(constant_keys(order))
        materialized = choose_materialized(order, set(outputs), self._constants)
        for tensor in order:
            if isinstance(tensor, t.Result):
                self._results.setdefault(tensor.source, {})[tensor.position] = tensor
        for output, place in zip(outputs, places, strict=True):
            self._set_destination(output, place, materialized)
        stored = materialized.keys() - self._constants.keys() - self._destinations.keys()
        self._pieces = stored_pieces(order, stored)
        for tensor in order:
            if tensor in materialized and tensor not in self._constants:
                self._materialize(tensor, materialized[tensor])
        for output, place in zip(outputs, places, strict=True):
            found = self._find(output)
            is_dense = found is not None and found.is_dense(output.shape, output.rank)
            if not (found and is_dense and found.buffer is place.buffer):
                self._compute(output, place)

    def _set_destination(
        self, tensor: Tensor, place: Stored, materialized: Container[Tensor]
    ) -> None:
        while tensor not in self._destinations:
            self._destinations[tensor] = place
            order = permutation(tensor)
            is_sorted = order is not None and list(order) == sorted(order)
            keeps_order = is_sorted or isinstance(tensor, t.Reshape)
            if not keeps_order or tensor.source not in materialized:
                return
            tensor = tensor.source
            place = lay_out(place.buffer, tensor.shape)

    def _find(self, tensor: Tensor) -> Stored | None:
        """Where a tensor is, if it is in memory already or is a view of one that is."""
        if tensor not in self._stored and (found := self._locate(tensor)) is not None:
            self._stored[tensor] = found
        return self._stored.get(tensor)

    def _locate(self, tensor: Tensor) -> Stored | None:
        if isinstance(tensor, t.Input):
            buffer = Buffer(tensor.dtype, tensor.size, "input", tensor.position)
            return lay_out(buffer, tensor.shape)
        if isinstance(tensor, t.View | t.Reshape):
            source = self._find(tensor.source)
            if source is None:
                return None
            if isinstance(tensor, t.View):
                return source.viewed(tensor)
            return source.reshaped(tensor.source.shape, tensor.shape)
        if tensor in self._constants and not _is_counted(tensor):
            return self._constant(tensor)
        return None

    def _constant(self, tensor: Tensor) -> Stored:
        data = self._weights.packed(tensor, self._constants[tensor])
        return lay_out(Buffer(tensor.dtype, tensor.size, "weight", data=data), tensor.shape)

    def _expand(self, elements: Sequence[tuple[Tensor, Sequence[Axis]]]) -> list[Scalar]:
        builder = ScalarBuilder(self._find)
        while True:
            try:
                return [builder.value(x, tuple(a.index() for a in axes)) for x, axes in elements]
            except AxisSplit:
                builder.restart()
            except MustStore as obstacle:
                self._store(obstacle.tensor, obstacle.reason)
                builder.restart()

    def _store(self, tensor: Tensor, reason: str) -> None:
        """Handles `MustStore`. A reshape is materialized as a row-major copy of its source."""
        if not isinstance(tensor, t.Reshape):
            self._materialize(tensor, reason)
        elif tensor in self._constants:
            self._stored[tensor] = self._constant(tensor)
        else:
            dense = lay_out(_temporary(tensor, reason), tensor.source.shape)
            self._compute(tensor.source, dense)
            self._stored.setdefault(tensor.source, dense)
            self._stored[tensor] = lay_out(dense.buffer, tensor.shape)

    def _materialize(self, tensor: Tensor, reason: str) -> None:
        if self._find(tensor) is not None:
            return
        if isinstance(tensor, t.Call):
            self._call(tensor)
        elif isinstance(tensor, t.Buffered):
            self._buffer(tensor, reason)
        elif isinstance(tensor, t.Assemble):
            self._assemble(tensor, reason)
        else:
            place = self._destinations.get(tensor) or self._inside_whole(tensor)
            self._stored[tensor] = self._compute(tensor, place or _temporary(tensor, reason))

    def _order_of(self, tensor: Tensor) -> list[int]:
        axes = [Axis(size) for size in tensor.shape]
        return _inherited_order(self._expand([(tensor, axes)])[0], axes)

    def _inside_whole(self, tensor: Tensor) -> Stored | None:
        """Its place in the Concat or the padded copy that it is a piece of, if that suits it."""
        piece = self._pieces.pop(tensor, None)
        if piece is None:
            return None
        whole, order = piece.whole, self._order_of(piece.tensor)
        place = self._destinations.get(whole)
        if place is None:
            buffer = _temporary(whole, "its pieces are written into place one by one")
            place = lay_out(buffer, whole.shape, None if whole.dense else order)
        if not piece.fits(place, order[-1]):
            return None
        self._destinations[whole] = place
        self._in_place.add(piece)
        return piece.place_of(tensor, place)

    def _compute(self, tensor: Tensor, place: Stored | Buffer, dense_axes: int = 0) -> Stored:
        """Add a step that writes `tensor` to `place`. A bare buffer gets the best layout."""
        if tensor.size == 0:
            return place if isinstance(place, Stored) else lay_out(place, tensor.shape)
        while True:
            axes = [Axis(size) for size in tensor.shape]
            [value] = self._expand([(tensor, axes)])
            if isinstance(place, Stored):
                target = place
            else:
                tail = range(tensor.rank - dense_axes, tensor.rank)
                order = [d for d in _inherited_order(value, axes) if d not in tail] + list(tail)
                target = lay_out(place, tensor.shape, order)
            position = target.address(tuple(axis.index() for axis in axes))
            try:
                store = Store(value, tuple(leaves(axes)), target.buffer, position)
                self._limit(store)
                self.steps.append(self._step(store))
            except MustStore as obstacle:
                self._store(obstacle.tensor, obstacle.reason)
            else:
                return target

    def _step(self, store: Store) -> Step:
        match fit_epilogue(store):
            case t.MatMul() as matmul, epilogue:
                return matmul_step(matmul, epilogue, self._expand, self._packer)
            case t.Attention() as attention, epilogue:
                return attention_step(attention, epilogue, self._expand)
        return LoopStep(store, plan_nest(store.value, store.position, store.axes))

    def _packer(self, tensor: Tensor) -> Callable[[Packing], Array] | None:
        key = self._constants.get(tensor)
        return None if key is None else functools.partial(self._weights.packed, tensor, key)

    def _buffer(self, tensor: t.Buffered, reason: str) -> None:
        base, grows = tensor.source, False
        while isinstance(base, t.View | t.Reshape) and self._find(base) is None:
            base, grows = base.source, grows or not is_rearrangement(base)
        if grows and not isinstance(base, t.Fill | t.Iota):
            self._materialize(base, "a kernel reads slices or repeats of it through a pointer")
        found = self._find(tensor.source)
        if found is None and self._find(base) is not None and tensor.whole_axes < tensor.rank:
            # No strides fit the axes as they are, but some may once the outer ones are split.
            axes = [Axis(size) for size in tensor.shape]
            [value] = self._expand([(tensor, axes)])
            tail = axes[tensor.rank - tensor.whole_axes :]
            if isinstance(value, Load) and not any(axis.parts for axis in tail):
                strides = tuple(value.position.step(axis) for axis in axes)
                if Stored(value.buffer, strides).is_dense(tensor.shape, tensor.dense_axes):
                    return
        if found is None or not found.is_dense(tensor.shape, tensor.dense_axes):
            found = self._compute(tensor, _temporary(tensor, reason), tensor.dense_axes)
        self._stored[tensor] = found

    def _assemble(self, tensor: t.Assemble, reason: str) -> None:
        place = self._destinations.get(tensor)
        if place is None:
            largest = max(tensor.inputs, key=lambda piece: typical(piece.size))
            order = None if tensor.dense else self._order_of(largest)
            place = lay_out(_temporary(tensor, reason), tensor.shape, order)
        for position, (piece, corner) in enumerate(zip(tensor.inputs, tensor.corners, strict=True)):
            if Piece(tensor, position) not in self._in_place:
                self._compute(piece, place.moved_to(corner))
        self._stored[tensor] = place

    def _call(self, call: t.Call) -> None:
        results = []
        for position, (dtype, shape) in enumerate(call.results):
            read = self._results[call].get(position)
            place = lay_out(Buffer(dtype, product(shape), reason="a kernel writes it whole"), shape)
            if read is not None:
                place = self._stored[read] = self._destinations.get(read, place)
            results.append(place)
        for initial, place in zip(call.inputs[: call.updates], results, strict=False):
            self._compute(initial, place)
        inputs = []
        for source in call.inputs[call.updates :]:
            self._materialize(source, "a kernel reads it through a pointer")
            inputs.append(self._stored[source])
        self.steps.append(CallStep(call, tuple(results), tuple(inputs)))


def fuse(
    outputs: Sequence[Tensor], weights: Weights, limit: Callable[[Store], None] = lambda _: None
) -> list[Step]:
    """The steps that leave each output in its own buffer, in row-major order.

    `limit` raises `MustStore` where a store is too large for one of the device's kernels.
    """
    places = [
        lay_out(Buffer(x.dtype, x.size, "output", position, reason="it is an output"), x.shape)
        for position, x in enumerate(outputs)
    ]
    scheduler = _Scheduler(weights, limit)
    scheduler.schedule(outputs, places)
    return scheduler.steps
