"""Decides which tokens a run must compute, as one byte of `TokenFlags` for each.

A token is needed if an attention can see its key, or if something outside the region depends on
its row. Where the region is read in a way that is not understood, this declines.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Collection, Sequence

import numpy as np

from nxrt import primitives as p
from nxrt.compiler.rewrite.padding.magnitudes import Magnitudes
from nxrt.compiler.rewrite.padding.masks import MASKED, VISIBLE, Masks, compact, label
from nxrt.compiler.rewrite.padding.region import Region
from nxrt.compiler.rewrite.padding.tokens import Digit, Place
from nxrt.dtypes import DType
from nxrt.errors import Decline
from nxrt.kernels.specs.attention import TokenFlags
from nxrt.primitives import tensor as t
from nxrt.primitives.tensor import Tensor
from nxrt.primitives.views import is_rearrangement

_LARGEST_ENTRY = 4096.0
"""Each run checks the entries against this, unless the weights give a bound below it."""
_HIGHEST_PENALTY = 1e30
_LOWEST = float(np.finfo(np.float32).min)


class Needs:
    def __init__(
        self, region: Region, outputs: Sequence[Tensor], zeroable: Collection[int]
    ) -> None:
        """`zeroable` has the positions of the outputs that may hold zeros for the padding."""
        self._region, self._tokens = region, region.tokens
        self._magnitudes = Magnitudes(self._tokens.plain)
        self._masks = Masks(self._tokens, self._magnitudes)
        self._needed: list[Tensor] = []
        self._blind: list[Tensor] = []
        self._unsafe: list[Tensor] = []
        self._finite: list[Tensor] = []
        """The tensors whose skipped rows would have been multiplied by 0."""
        self.fillers: dict[Tensor, float] = {}
        """The exits that hold a known number in every skipped row."""
        self.zeroed = [i for i, x in enumerate(outputs) if x in region.places and not self._fill(x)]
        readers = [self._reader(*use) for use in region.exits()]
        if not set(self.zeroed) <= set(zeroable):
            raise Decline("it goes on to nodes outside the partition")
        attentions: list[Tensor] = [x for x in region.members if isinstance(x, t.Attention)]
        attentions += dict.fromkeys(x for x in readers if x is not None)
        masks = {x: self._masks.of(x) for x in attentions}
        if any(x.inputs[3] in region.later for x in attentions):
            raise Decline("a mask is computed from the tokens that it hides")
        self._check_entries()
        self._thresholds: dict[Tensor, float] = {}
        for x, mask in masks.items():
            threshold = self._masks.threshold(x, mask)
            self._thresholds[mask.penalty] = max(threshold, self._thresholds.get(mask.penalty, 0))
            if x in region.places:
                self._magnitudes.known[x] = self._magnitudes.of(x.inputs[2]) * 1.01
        for x in self._finite:
            if self._magnitudes.of(x) == math.inf:
                raise Decline(f"nothing shows that the result of {label(x)} is finite")
        kinds = ((mask.penalty, x in region.places, _zeroes_nan(x)) for x, mask in masks.items())
        for kind in dict.fromkeys(kinds):
            self._check_queries(*kind)

    def flags(self) -> Tensor:
        """`[sequences, tokens]`."""
        # For each key, the least that any query is penalised for it.
        least = {x: p.reduce("maximum", x, [1, 2], keep=False) for x in self._thresholds}
        seen = [~(least[x] <= -threshold) for x, threshold in self._thresholds.items()]
        conditions = {
            TokenFlags.NEEDED: seen + self._needed,
            TokenFlags.BLIND: self._blind,
            TokenFlags.UNSAFE: self._unsafe,
            TokenFlags.REAL: [~(x <= -MASKED) for x in least.values()],
        }
        parts = (
            p.cast(functools.reduce(operator.or_, each), DType.uint8) * int(flag)
            for flag, each in conditions.items()
            if each
        )
        total = functools.reduce(operator.or_, parts)
        return p.broadcast_to(total, (self._tokens.batch, self._tokens.length))

    def _check_queries(self, penalty: Tensor, has_tokens: bool, zeroes_nan: bool) -> None:
        """`has_tokens` says whether the queries are the region's tokens."""
        peak = p.reduce("maximum", penalty, [3])
        is_finite = (peak <= _HIGHEST_PENALTY) & (peak >= (-math.inf if zeroes_nan else _LOWEST))
        axes = [1, 3] if has_tokens else [1, 2, 3]
        blind, unsafe = (_any(x, axes) for x in (peak < -VISIBLE, ~is_finite))
        if has_tokens:
            self._blind.append(p.reshape(blind, (blind.shape[0], blind.shape[2])))
            self._unsafe.append(p.reshape(unsafe, (unsafe.shape[0], unsafe.shape[2])))
        else:
            self._unsafe.append(p.reshape(blind | unsafe, (blind.shape[0], 1)))

    def _check_entries(self) -> None:
        """A bound that a run checks holds for one sequence, so no other entry may rest on it."""
        unbounded = [
            (x, place)
            for x, place in self._region.entries()
            if x.dtype.is_float
            and p.known_scalar(x) is None
            and self._magnitudes.of(x) > _LARGEST_ENTRY
        ]
        for x, place in unbounded:
            self._magnitudes.known[x] = _LARGEST_ENTRY
            peak = self._by_token("maximum", abs(compact(x)), x, place)
            self._unsafe.append(~(peak <= _LARGEST_ENTRY))

    def _by_token(self, op: str, small: Tensor, whole: Tensor, place: Place) -> Tensor:
        """Reduces `small`, which broadcasts to the shape of `whole`, to `[sequences, tokens]`."""
        x, split = self._tokens.spread(small, whole, place)
        others = [axis for axis in range(x.rank) if axis not in (split.sequence, split.token)]
        x = p.reduce(op, x, others, keep=False)
        return x if split.sequence < split.token else p.transpose(x, (1, 0))

    def _need_where(self, condition: Tensor, whole: Tensor, place: Place) -> None:
        self._needed.append(
            self._by_token("maximum", p.cast(condition, DType.uint8), whole, place) > 0
        )

    def _fill(self, x: Tensor) -> bool:
        """Whether the graph itself overwrites the padding: `x * mask`, or `where(mask, x, 0)`."""
        places, chain = self._region.places, [x]
        while is_rearrangement(chain[-1]) and chain[-1].source in places:
            chain.append(chain[-1].source)
        x = chain[-1]
        if x not in self.fillers and (filler := self._filler(x, places[x])) is not None:
            self.fillers[x] = filler
        if x in self.fillers:
            self.fillers |= dict.fromkeys(chain, self.fillers[x])
        return x in self.fillers

    def _filler(self, x: Tensor, place: Place) -> float | None:
        """What `x` holds in the rows that its mask clears. The other rows become needed."""
        op = x.op if isinstance(x, t.Map) else None
        entries = [y for y in x.inputs if y not in self._region.places]
        if op == "multiply" and len(entries) == 1:
            weights = compact(entries[0])
            if weights.shape[place.token.axis] != 1:
                self._need_where(p.apply("not_equal", weights, 0), x, place)
                self._finite += [y for y in x.inputs if y not in entries]
                return 0
        if op == "where" and len(entries) == 2 and entries[0] is x.source:
            kept, number = compact(x.source), p.known_scalar(entries[1])
            if number is not None:
                self._need_where(~kept if entries[1] is x.inputs[1] else kept, x, place)
                return number
        return None

    def _reader(self, reader: Tensor, position: int) -> Tensor | None:
        """Notes the rows that a reader outside needs. Gives it back if it is an attention."""
        x, region = reader.inputs[position], self._region
        place = region.places[x]
        if self._fill(x):
            return None
        if (chosen := region.chosen_tokens(reader)) is not None:
            (first, count), token = chosen, p.iota(self._tokens.length, 1, 2)
            self._needed.append((token >= first) & (token < first + count))
            return None
        if isinstance(reader, t.Attention) and position in (1, 2):
            wanted = region.attention_place(reader)
            is_keys = self._tokens.shape(reader.inputs[3])[-1] == self._tokens.length
            if is_keys and wanted and self._tokens.in_result(reader, position, place) == wanted:
                return reader
        if isinstance(reader, t.MatMul) and position == 1 and reader.source not in region.later:
            # Weights of `[sequences, n, tokens]` pool the rows.
            in_batch = place.sequence is None or place.sequence.axis < reader.batch_rank
            if in_batch and reader.depth_rank == 1 and place.token.axis == x.rank - 2:
                weights = reader.source
                place = Place(place.sequence, Digit(weights.rank - 1, place.token.unit))
                self._need_where(p.apply("not_equal", compact(weights), 0), weights, place)
                self._finite.append(x)
                return None
        raise Decline(f"{label(reader)} reads its rows")


def _zeroes_nan(attention: Tensor) -> bool:
    return isinstance(attention, t.Attention) and attention.zero_nan


def _any(x: Tensor, axes: Sequence[int]) -> Tensor:
    return p.reduce("maximum", p.cast(x, DType.uint8), axes) > 0
