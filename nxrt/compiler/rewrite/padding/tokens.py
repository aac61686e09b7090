"""Follows the sequences and the tokens of a batch from one tensor to the next."""

from __future__ import annotations

from typing import NamedTuple, cast

from nxrt import primitives as p
from nxrt.primitives import tensor as t
from nxrt.primitives.tensor import Tensor
from nxrt.shape import dim
from nxrt.shape.dim import Atom, Dim, Shape


class Digit(NamedTuple):
    """Where a counter lies in a tensor: at an index `i` of `axis`, it is `i // unit % its size`.

    So one axis can hold sequences and heads, or sequences and tokens, as reshapes make them.
    """

    axis: int
    unit: Dim = 1


class Place(NamedTuple):
    sequence: Digit | None
    """None if the batch has a fixed size of 1."""
    token: Digit


class Split(NamedTuple):
    """A shape in which the sequences and the tokens have an axis each."""

    shape: Shape
    sequence: int
    token: int


class Tokens:
    """A batch of `batch` sequences, each padded to `length` tokens."""

    def __init__(self, batch: Dim, length: Dim) -> None:
        self.assumed: list[Dim] = []
        """The conditions under which every size so far equals its `plain` form."""
        self._plain: dict[Dim, Dim] = {}
        self._packed: dict[tuple[Shape, Place, Dim], Shape] = {}
        self._whole: dict[t.View, dict[int, int]] = {}
        self.batch, self.length = self.plain(batch), self.plain(length)

    def plain(self, size: Dim) -> Dim:
        """`size`, given that no free size is broadcast and no reshape is of an empty tensor.

        Exporters write one length in several ways, such as `broadcast(n, min(n, 512))` and `n`.
        """
        if isinstance(size, int):
            return size
        if size not in self._plain:
            if (atom := dim.as_atom(size)) is not None:
                self._plain[size] = self._simplified(atom)
                self.assumed.append(dim.equal(size, self._plain[size]))
            else:
                self._plain[size] = sum(
                    factor * dim.product(self.plain(dim.from_atom(x)) for x in atoms)
                    for atoms, factor in size.terms
                )
        return self._plain[size]

    def _simplified(self, atom: Atom) -> Dim:
        if atom.op == "broadcast":
            return self.plain(next(x for x in atom.operands if _may_equal(x, atom)))
        if atom.op in dim.BUILDERS:
            return dim.BUILDERS[atom.op](*map(self.plain, atom.operands))
        return dim.from_atom(atom)

    def shape(self, x: Tensor) -> Shape:
        return tuple(map(self.plain, x.shape))

    def split(self, shape: Shape, place: Place) -> Split:
        """`shape` must be plain."""
        sizes: list[Dim] = [1] * (place.sequence is None)
        axes = {"sequence": 0}
        digits = [("sequence", place.sequence, self.batch), ("token", place.token, self.length)]
        span = place.sequence.unit * self.batch if place.sequence else 0
        if dim.exact_quotient(place.token.unit, span) is not None:
            digits.reverse()
        for axis, size in enumerate(shape):
            for name, digit, count in digits:
                if digit is not None and digit.axis == axis:
                    sizes += [cast(Dim, dim.exact_quotient(size, digit.unit * count)), count]
                    axes[name], size = len(sizes) - 1, digit.unit
            sizes.append(size)
        return Split(tuple(sizes), **axes)

    def spread(self, small: Tensor, whole: Tensor, place: Place) -> tuple[Tensor, Split]:
        """`small`, which broadcasts to the shape of `whole`, with all its sequences and tokens."""
        axes, own = {digit.axis for digit in place if digit}, self.shape(small)
        shape = tuple(n if d in axes else own[d] for d, n in enumerate(self.shape(whole)))
        split = self.split(shape, place)
        return p.reshape(p.broadcast_to(p.crop(small, own), shape), split.shape), split

    def packed_shape(self, shape: Shape, place: Place, rows: Dim) -> Shape:
        """The plain `shape` with one sequence, of `rows` tokens."""
        if (shape, place, rows) not in self._packed:
            sizes = list(shape)
            for digit, count in ((place.sequence, self.batch), (place.token, self.length)):
                if digit is not None:
                    sizes[digit.axis] = cast(Dim, dim.exact_quotient(sizes[digit.axis], count))
            sizes[place.token.axis] *= rows
            self._packed[shape, place, rows] = tuple(sizes)
        return self._packed[shape, place, rows]

    def in_result(self, x: Tensor, position: int, place: Place) -> Place | None:
        """From the place in an input of `x` to that in `x`. None if `x` mixes or drops tokens."""
        if isinstance(x, t.Reshape):
            return self._reshaped(place, self.shape(x.source), self.shape(x))
        return _moved(place, self._kept_axes(x, position))

    def in_input(self, x: Tensor, position: int, place: Place) -> Place | None:
        """The inverse of `in_result`."""
        if isinstance(x, t.Reshape):
            return self._reshaped(place, self.shape(x), self.shape(x.source))
        return _moved(place, {new: old for old, new in self._kept_axes(x, position).items()})

    def _reshaped(self, place: Place, before: Shape, after: Shape) -> Place | None:
        def find(digit: Digit, count: Dim) -> Digit | None:
            stride = digit.unit * dim.product(before[digit.axis + 1 :])
            for axis, size in enumerate(after):
                unit = dim.exact_quotient(stride, dim.product(after[axis + 1 :]))
                if unit is not None and dim.exact_quotient(size, unit * count) is not None:
                    return Digit(axis, unit)
            return None

        token = find(place.token, self.length)
        sequence = place.sequence and find(place.sequence, self.batch)
        return Place(sequence, token) if token and (sequence or not place.sequence) else None

    def _kept_axes(self, x: Tensor, position: int) -> dict[int, int]:
        """The axes of an input along which `x` treats each index alone, with their axes in `x`."""
        same = {axis: axis for axis in range(x.rank)}
        match x:
            case t.Map() if x.op != "check":  # A check must see every element, to fail the run.
                return same
            case t.Buffered():
                return same
            case t.Reduce():
                return {axis: axis for axis in same if axis not in x.axes}
            case t.Assemble():
                shapes = [self.shape(each) for each in (x, *x.inputs)]
                return {axis: axis for axis in same if len({s[axis] for s in shapes}) == 1}
            case t.MatMul(batch_rank=0, depth_rank=1) if position == 0:
                return {axis: axis for axis in range(x.rank - 1)}
            case t.Attention() if position < 3:
                tokens = x.rank - 1 if position == 1 else x.rank - 2
                return {axis: axis for axis in range(x.rank - 2)} | {tokens: x.rank - 2}
            case t.View():
                return self.whole_axes(x)
        return {}

    def whole_axes(self, x: t.View) -> dict[int, int]:
        """The axes of its source that a view only moves, with their new positions."""
        if x in self._whole:
            return self._whole[x]
        before, after = self.shape(x.source), self.shape(x)
        moving = [axis for terms in x.steps for axis, _ in terms]
        kept = self._whole[x] = {}
        for old, (size, offset, terms) in enumerate(zip(before, x.offsets, x.steps, strict=True)):
            if len(terms) == 1 and offset == 0:
                [(new, step)] = terms
                is_unit = step == 1 or self.plain(step) in (1, 1 - dim.equal(size, 1))
                if is_unit and after[new] == size and moving.count(new) == 1:
                    kept[old] = new
        return kept


def _may_equal(size: Dim, atom: Atom) -> bool:
    return atom.actual is None or dim.actual(size) == atom.actual


def _moved(place: Place, axes: dict[int, int]) -> Place | None:
    if any(digit.axis not in axes for digit in place if digit):
        return None
    sequence, token = place
    moved = sequence and Digit(axes[sequence.axis], sequence.unit)
    return Place(moved, Digit(axes[token.axis], token.unit))


def token_inputs(x: Tensor) -> range:
    """The positions of the inputs of `x` that hold its tokens: not weights, and not logits."""
    return range(
        1 if isinstance(x, t.MatMul) else 3 if isinstance(x, t.Attention) else len(x.inputs)
    )
