"""Rebuilds a region on *packed* tensors, which hold the needed tokens of all sequences in a row."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from nxrt import primitives as p
from nxrt.compiler.rewrite.padding.masks import compact
from nxrt.compiler.rewrite.padding.needs import Needs
from nxrt.compiler.rewrite.padding.region import Region
from nxrt.compiler.rewrite.padding.tokens import Place
from nxrt.compiler.rewrite.rules import with_inputs
from nxrt.dtypes import DType
from nxrt.kernels.specs.attention import TokenFlags
from nxrt.primitives import calls
from nxrt.primitives import tensor as t
from nxrt.primitives.tensor import Tensor, walk
from nxrt.primitives.views import buffered
from nxrt.shape.dim import Dim
from nxrt.shape.measured import measured
from nxrt.shape.rules import with_size


class Packer:
    def __init__(self, region: Region, needs: Needs) -> None:
        self._region, self._tokens, self._needs = region, region.tokens, needs
        batch, length = self._tokens.batch, self._tokens.length
        self._rows = measured("tokens", batch * length)
        shapes = (1,), (batch, 3), (batch, length), (batch * length,), (batch * length,)
        results = [(DType.int64, shape) for shape in shapes]
        self._flags = buffered(needs.flags(), dense_axes=2)
        found = p.call(calls.FindSpans(self._rows), [self._flags], results)
        _, self._spans, self._row_of, *sources = _from(region.members[0], *found)
        self._sequence_of, self._token_of = (p.narrow(x, 0, 0, self._rows) for x in sources)
        self._packed: dict[tuple[Tensor, Place], Tensor] = {}
        self._unpacked: dict[Tensor, Tensor] = {}

    def rebuild(self, order: Sequence[Tensor], outputs: Sequence[Tensor]) -> list[Tensor]:
        places, done = self._region.places, dict[Tensor, Tensor]()
        for x in order:
            if x in places:
                [self._packed[x, places[x]]] = _from(x, self._member(x))
            elif (chosen := self._region.chosen_tokens(x)) is not None:
                [done[x]] = _from(x, self._few_tokens(x, *chosen))
            else:
                done[x] = with_inputs(
                    x, [self._exit(y) if y in places else done[y] for y in x.inputs]
                )
        results = [self._exit(x) if x in places else done[x] for x in outputs]
        for position in self._needs.zeroed:
            x = outputs[position]
            row_of = p.where((self._flags & int(TokenFlags.REAL)) > 0, self._row_of, -1)
            [results[position]] = _from(x, self._unpack(x, row_of, x.shape))
        return results

    def _member(self, x: Tensor) -> Tensor:
        tokens, place = self._tokens, self._region.places[x]
        shape = tokens.packed_shape(tokens.shape(x), place, self._rows)
        inputs = list(x.inputs)
        for position, wanted in enumerate(self._region.input_places(x)):
            key = inputs[position], wanted
            if key not in self._packed:
                [self._packed[key]] = _from(key[0], self._entry(*key))
            inputs[position] = self._packed[key]
        match x:
            case t.Reshape():
                return p.reshape(inputs[0], shape)
            case t.View():
                whole = tokens.whole_axes(x)
                steps = [
                    {whole[d]: 1} if d in whole else {a: tokens.plain(n) for a, n in terms}
                    for d, terms in enumerate(x.steps)
                ]
                return p.view(inputs[0], shape, steps, [tokens.plain(n) for n in x.offsets])
            case t.Assemble():
                corners = tuple(tuple(map(tokens.plain, corner)) for corner in x.corners)
                return dataclasses.replace(x, shape=shape, inputs=tuple(inputs), corners=corners)
            case t.Attention():
                inputs[3] = p.crop(inputs[3], tokens.shape(inputs[3]))
                inputs.append(buffered(self._spans, dense_axes=2))
                return t.PackedAttention(x.dtype, shape, tuple(inputs), x.zero_nan)
        return dataclasses.replace(x, shape=shape, inputs=tuple(inputs))

    def _entry(self, x: Tensor, place: Place) -> Tensor:
        if isinstance(x, t.Buffered):  # Its reader needs the packed rows in memory too.
            source = self._entry(x.source, place)
            return dataclasses.replace(x, shape=source.shape, inputs=(source,))
        tokens, small = self._tokens, compact(x)
        shape = tokens.packed_shape(tokens.shape(x), place, self._rows)
        if all(small.shape[digit.axis] == 1 for digit in place if digit):
            return p.broadcast_to(p.crop(small, tokens.shape(small)), shape)
        spread, (_, sequence, token) = tokens.spread(small, x, place)
        sources = {sequence: self._sequence_of, token: self._token_of}
        taken = p.take_along(
            spread, {d: p.along(y, token, spread.rank) for d, y in sources.items()}
        )
        axes = {digit.axis for digit in place if digit}
        own = [n if d in axes or small.shape[d] != 1 else 1 for d, n in enumerate(shape)]
        return p.broadcast_to(p.reshape(taken, own), shape)

    def _exit(self, x: Tensor) -> Tensor:
        """`x` in its own shape, with a filler in the rows that were skipped."""
        if x not in self._unpacked:
            if isinstance(x, t.Buffered):
                whole = with_inputs(x, [self._exit(x.source)])
            else:
                whole = self._unpack(x, self._row_of, x.shape)
            [self._unpacked[x]] = _from(x, whole)
        return self._unpacked[x]

    def _few_tokens(self, view: Tensor, first: Dim, count: Dim) -> Tensor:
        assert isinstance(view, t.View)
        x = view.source
        axis = self._region.places[x].token.axis
        row_of = p.narrow(self._row_of, 1, first, count)
        rows = self._unpack(x, row_of, with_size(x.shape, axis, count))
        steps = [dict(terms) for terms in view.steps]
        return p.view(rows, view.shape, steps, with_size(view.offsets, axis, 0))

    def _unpack(self, x: Tensor, row_of: Tensor, shape: Sequence[Dim]) -> Tensor:
        """`row_of` is `[sequences, tokens]`: a packed row of `x`, or -1 for a filler."""
        place, filler = self._region.places[x], self._needs.fillers.get(x, 0)
        sizes, sequence, token = self._tokens.split(self._tokens.shape(x), place)
        packed = p.reshape(
            self._packed[x, place], with_size(with_size(sizes, sequence, 1), token, self._rows)
        )
        counts = with_size(
            with_size((1,) * len(sizes), sequence, row_of.shape[0]), token, row_of.shape[1]
        )
        steps = [{sequence: 1}, {token: 1}]
        rows = p.view(row_of, counts, steps)
        # The condition comes first, so that the spans are found before anything that is packed.
        whole = p.where(rows >= 0, p.take_along(packed, {token: p.maximum(rows, 0)}), filler)
        return p.crop(p.reshape(whole, [self._tokens.plain(n) for n in shape]), shape)


def _from(original: Tensor, *tensors: Tensor) -> tuple[Tensor, ...]:
    """Marks the new tensors as coming from the same node."""
    for fresh in walk(tensors, stop=lambda x: x.origin is not None):
        fresh.origin = original.origin
    return tensors
