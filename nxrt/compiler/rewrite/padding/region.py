"""Finds the *region*: the tensors in which tokens meet only through masked self-attention.

    forwards from an attention: add each tensor that treats every token of the region alone
    backwards: add the first projections, whose results only the region reads

An *entry* is a tensor outside that the region reads. An *exit* is one inside that is read outside.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence

from nxrt.compiler.rewrite.padding.masks import label
from nxrt.compiler.rewrite.padding.tokens import Digit, Place, Tokens, token_inputs
from nxrt.errors import Decline
from nxrt.primitives import tensor as t
from nxrt.primitives.tensor import Tensor
from nxrt.shape import dim

_FEW_TOKENS = 8

Use = tuple[Tensor, int]
"""A reader, and the position of the tensor among its inputs."""


class Region:
    def __init__(self, order: Sequence[Tensor], outputs: Collection[Tensor], first: Tensor) -> None:
        self.tokens = Tokens(*_batch_and_length(first))
        self.places: dict[Tensor, Place] = {}
        self.later: set[Tensor] = set()
        """The tensors that depend on `first`, inside the region or not."""
        self.uses: dict[Tensor, list[Use]] = defaultdict(list)
        for x in order:
            for position, source in enumerate(x.inputs):
                self.uses[source].append((x, position))
        place = self.attention_place(first)
        if place is None or not self._is_self_attention(first):
            raise Decline(f"{label(first)} does not have the sequences on its first axis")
        self.places[first] = place
        self._grow_forwards(order, first)
        self._grow_backwards(order, outputs)
        self.members = [x for x in order if x in self.places]

    def attention_place(self, x: Tensor) -> Place | None:
        """The one place that an attention's kernel takes: sequences first, and heads after them."""
        shape, batch = self.tokens.shape(x), self.tokens.batch
        heads = dim.exact_quotient(shape[0], batch) if x.rank > 2 else None
        if batch == 1:
            return Place(None, Digit(x.rank - 2))
        return None if heads is None else Place(Digit(0, heads), Digit(x.rank - 2))

    def _is_self_attention(self, x: Tensor) -> bool:
        return self.tokens.shape(x.inputs[3])[-2:] == (self.tokens.length,) * 2

    def input_places(self, x: Tensor) -> list[Place]:
        found = (self.tokens.in_input(x, i, self.places[x]) for i in token_inputs(x))
        return [place for place in found if place is not None]

    def _fits(self, x: Tensor, place: Place) -> bool:
        """Whether every input of `x` is in the region at the matching place, or is an entry."""
        for position, source in enumerate(x.inputs):
            holds_tokens = position in token_inputs(x)
            wanted = self.tokens.in_input(x, position, place) if holds_tokens else None
            if holds_tokens and wanted is None:
                return False
            if source in self.later and (wanted is None or self.places.get(source) != wanted):
                return False
        return True

    def _grow_forwards(self, order: Sequence[Tensor], first: Tensor) -> None:
        self.later.add(first)
        for x in order:
            position = next((i for i, source in enumerate(x.inputs) if source in self.later), None)
            if position is None:
                continue
            self.later.add(x)
            if (given := self.places.get(x.inputs[position])) is None:
                continue
            place = self.tokens.in_result(x, position, given)
            if isinstance(x, t.Attention) and not (
                place == self.attention_place(x) and self._is_self_attention(x)
            ):
                continue
            if place is not None and self._fits(x, place):
                self.places[x] = place

    def _grow_backwards(self, order: Sequence[Tensor], outputs: Collection[Tensor]) -> None:
        costly: set[Tensor] = set()
        for x in order:
            if isinstance(x, t.MatMul) or any(source in costly for source in x.inputs):
                costly.add(x)
        for x in reversed(order):
            if x in self.later or x not in costly or x in outputs or isinstance(x, t.Attention):
                continue
            wanted = {self._wanted_by(*use) for use in self.uses[x]}
            if len(wanted) == 1 and (place := wanted.pop()) is not None and self._fits(x, place):
                self.places[x] = place

    def _wanted_by(self, reader: Tensor, position: int) -> Place | None:
        if reader not in self.places or position not in token_inputs(reader):
            return None
        return self.tokens.in_input(reader, position, self.places[reader])

    def entries(self) -> list[tuple[Tensor, Place]]:
        pairs = (zip(x.inputs, self.input_places(x), strict=False) for x in self.members)
        return list(dict.fromkeys(x for pair in pairs for x in pair if x[0] not in self.places))

    def chosen_tokens(self, x: Tensor) -> tuple[dim.Dim, dim.Dim] | None:
        """If `x` is a view of a few tokens, as a classifier takes: the first, and their number."""
        if not (isinstance(x, t.View) and x.source in self.places):
            return None
        axis = self.places[x.source].token.axis
        if self.tokens.shape(x.source)[axis] != self.tokens.length:
            return None
        match x.steps[axis]:
            case ():
                return x.offsets[axis], 1
            case ((own, 1),) if dim.bounds(x.shape[own])[1] <= _FEW_TOKENS:
                return x.offsets[axis], self.tokens.plain(x.shape[own])
        return None

    def exits(self) -> list[Use]:
        return [use for x in self.members for use in self.uses[x] if use[0] not in self.places]


def _batch_and_length(attention: Tensor) -> tuple[dim.Dim, dim.Dim]:
    """The first axis may hold the heads too. The tensor that they were split from tells."""
    batch, length = attention.shape[0] if attention.rank > 2 else 1, attention.shape[-2]
    source = attention.source
    while attention.rank == 3 and not isinstance(source, t.MatMul) and source.inputs:
        source = max(source.inputs, key=lambda x: isinstance(x, t.MatMul | t.Map | t.Reshape))
    if attention.rank == 3 and isinstance(source, t.MatMul):
        rows = dim.exact_quotient(dim.product(source.shape[:-1]), length)
        batch = batch if rows is None else rows
    if any(dim.varies(size) or size == 0 for size in (batch, length)) or length == 1:
        raise Decline(f"{label(attention)} has no batch of sequences")
    return batch, length
