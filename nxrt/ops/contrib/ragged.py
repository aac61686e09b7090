"""Batches whose sequences lie end to end along one axis of tokens, without padding."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from nxrt import primitives as p
from nxrt.dtypes import DType
from nxrt.errors import ShapeError
from nxrt.ops.arguments import expect_rank
from nxrt.primitives import Tensor, calls
from nxrt.primitives.views import buffered
from nxrt.shape import dim
from nxrt.shape.dim import Dim
from nxrt.shape.guards import require

_MAX_CAPTURED = 8


@dataclass(frozen=True)
class Sequences:
    offsets: Tensor
    """Where each starts, then `tokens`. They are int64, and safe to index with."""
    batch: Dim
    tokens: Dim

    @property
    def starts(self) -> Tensor:
        return p.narrow(self.offsets, 0, 0, self.batch)

    @property
    def lengths(self) -> Tensor:
        return p.narrow(self.offsets, 0, 1, self.batch) - self.starts

    @cached_property
    def owners(self) -> Tensor:
        """The sequence of each token."""
        return p.call(calls.Owners(self.batch), [self.offsets], [(DType.int64, (self.tokens,))])[0]

    @property
    def places(self) -> Tensor:
        """The position of each token in its sequence."""
        return p.iota(self.tokens) - p.take(self.offsets, [self.owners])

    def per_sequence(self, x: Tensor, name: str) -> Tensor:
        return p.cast(p.with_shape(x, (self.batch,), name), DType.int64)

    def prefixes(self, x: Tensor, counts: Tensor, capacity: int) -> Tensor:
        """`[batch, capacity, width]`: each sequence's first `counts` rows of `x`, then zeros."""
        require(dim.less(0, self.tokens), "it needs at least one token")
        slot, width = p.iota(capacity, 1, 3), dim.product(x.shape[1:])
        rows = p.minimum(p.along(self.starts, 0, 3) + slot, self.tokens - 1)
        taken = p.take(p.reshape(x, (self.tokens, width)), [rows, p.iota(width)])
        return p.where(slot < p.along(p.minimum(counts, self.lengths), 0, 3), taken, 0)


def ragged(offsets: Tensor, tokens: Dim, name: str) -> Sequences:
    """From offsets that are data. A run fails unless they are sound. A sequence may be empty."""
    expect_rank(offsets, name, 1)
    require(dim.less(1, offsets.size), name + " must hold at least 2 numbers")
    batch, index = dim.maximum(offsets.size - 1, 1), p.iota(offsets.size)
    wide = p.cast(offsets, DType.int64)
    earlier = p.cast(p.take(offsets, [p.maximum(index - 1, 0)]), DType.int64)
    valid = (earlier <= wide) & ((index > 0) | p.equal(wide, 0))
    valid &= (index < batch) | p.equal(wide, tokens)
    problem = f"{name} must start at 0, never fall, and end at the number of tokens"
    return Sequences(buffered(p.check(wide, valid, problem), dense_axes=1), batch, tokens)


def uniform(batch: Dim, tokens: Dim) -> Sequences:
    problem = "cannot divide {} tokens evenly among {} sequences"
    require(dim.less(0, batch), problem, tokens, batch)
    require(dim.equal(tokens % batch, 0), problem, tokens, batch)
    return Sequences(p.iota(batch + 1) * (tokens // batch), batch, tokens)


def check_capacity(capacity: int, name: str = "state_update_capacity") -> None:
    if not 0 <= capacity <= _MAX_CAPTURED:
        raise ShapeError(f"{name} is {capacity} but must be from 0 to {_MAX_CAPTURED}")


def capture_counts(sequences: Sequences, counts: Tensor | None, capacity: int) -> Tensor | None:
    """How many tokens of each sequence go into `state_update`, if any."""
    check_capacity(capacity)
    if (counts is not None) != (capacity > 0):
        raise ShapeError("capture_count must be given exactly when state_update_capacity is set")
    return None if counts is None else sequences.per_sequence(counts, "capture_count")
