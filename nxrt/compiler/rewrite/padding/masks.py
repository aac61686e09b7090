"""Separates an attention's logits into a bounded part and a *penalty*, which needs no score.

    logits = scores * scale + position_bias + (1 - mask) * -10000
             `-------- the rest ----------'   `--- the penalty -'

No spelling of a mask is matched. The penalty is computed in each run, and its values tell which
keys are hidden.
"""

from __future__ import annotations

import dataclasses
import math
from typing import NamedTuple

from nxrt import primitives as p
from nxrt.compiler.rewrite.padding.magnitudes import Magnitudes
from nxrt.compiler.rewrite.padding.tokens import Tokens
from nxrt.compiler.rewrite.rules import with_inputs
from nxrt.errors import Decline
from nxrt.primitives import tensor as t
from nxrt.primitives.tensor import Tensor, walk
from nxrt.primitives.views import unrepeated
from nxrt.shape import dim

MASKED = 1000.0
"""A penalty of at least this much marks a token as padding. A bias stays below it."""
VISIBLE = 100.0
"""A query that has no key with a smaller penalty is *blind*: the hidden keys count for it."""
_UNDERFLOW = 110.0
"""`exp` of minus this is 0 in float32."""
_LINKS = "inputs", "origin"


def compact(x: Tensor, budget: int = 4) -> Tensor:
    """`x` with a size of 1 on each axis that it repeats along, also behind a few maps."""
    if isinstance(x, t.Fill):
        return dataclasses.replace(x, shape=(1,) * x.rank)
    if not (isinstance(x, t.Map) and budget):
        return unrepeated(x)
    parts = [compact(source, budget - 1) for source in x.inputs]
    shape = tuple(1 if all(y.shape[d] == 1 for y in parts) else n for d, n in enumerate(x.shape))
    if shape == x.shape:
        return x
    return dataclasses.replace(
        x, shape=shape, inputs=tuple(p.broadcast_to(y, shape) for y in parts)
    )


class Mask(NamedTuple):
    penalty: Tensor
    """`[sequences, heads, queries, keys]`, where any size may be 1."""
    rest: Tensor
    scores: Tensor


class Masks:
    """Layers that have equal penalties get the same tensor, which a run then computes once."""

    def __init__(self, tokens: Tokens, magnitudes: Magnitudes) -> None:
        self._tokens, self._magnitudes = tokens, magnitudes
        self._first: dict[object, Tensor] = {}
        self._shared: dict[Tensor, Tensor] = {}

    def of(self, attention: Tensor) -> Mask:
        logits = attention.inputs[3]
        scored: list[Tensor] = []
        for x in walk([logits], stop=lambda x: isinstance(x, t.Buffered)):
            if isinstance(x, t.Scores) or any(source in scored for source in x.inputs):
                scored.append(x)
        rest, penalty = self._separate(logits, scored)
        if penalty is None or not any(isinstance(x, t.Input) for x in walk([penalty])):
            raise Decline(f"{label(attention)} has no mask that depends on an input")
        return Mask(self._numbered(penalty), rest, scored[0])

    def threshold(self, attention: Tensor, mask: Mask) -> float:
        """A penalty that gives a key a weight of exactly 0, for any query that is not blind."""
        strongest = _strongest(mask.penalty)
        for closely in (False, True):
            magnitudes = self._magnitudes
            for x in walk([mask.rest], stop=lambda x: isinstance(x, t.Buffered)):
                magnitudes.known.pop(x, None)
            magnitudes.known[mask.scores] = magnitudes.of_scores(attention, closely)
            reach = magnitudes.of(mask.rest)
            if reach == math.inf:
                raise Decline(f"nothing shows that the operands of {label(attention)} are finite")
            needed = max(2.02 * reach + VISIBLE + _UNDERFLOW, MASKED)
            if needed <= (strongest or (math.inf if closely else 0)):
                return needed
        raise Decline(f"the scores of {label(attention)} might outweigh a mask of {-strongest:g}")

    def _separate(self, x: Tensor, scored: list[Tensor]) -> tuple[Tensor, Tensor | None]:
        if x not in scored:
            if self._magnitudes.of(x) < MASKED:
                return x, None
            return p.full(x.shape, 0, x.dtype), self._by_sequence(x)
        is_choice = isinstance(x, t.Map) and x.op == "where" and x.source not in scored
        parts = [self._separate(source, scored) for source in x.inputs[is_choice:]]
        if all(penalty is None for _, penalty in parts):
            return x, None
        rest = with_inputs(x, [*x.inputs[:is_choice], *(each for each, _ in parts)])
        zero = p.full((1,) * 4, 0, x.dtype)
        penalties = [zero if penalty is None else penalty for _, penalty in parts]
        if isinstance(x, t.View | t.Reshape):  # It only regroups the batch axes.
            return rest, penalties[0]
        assert isinstance(x, t.Map)
        if is_choice:
            return rest, p.where(self._by_sequence(x.source), *penalties)
        if x.op == "add" and zero in penalties:
            return rest, penalties[penalties[0] is zero]
        if x.op in ("add", "subtract"):
            return rest, p.apply(x.op, *penalties)
        factor = p.known_scalar(x.inputs[-1])
        if x.op in ("multiply", "divide") and penalties[1] is zero and factor is not None:
            return rest, p.apply(x.op, penalties[0], factor)
        raise Decline(f"{label(x)} changes the mask together with the scores")

    def _by_sequence(self, x: Tensor) -> Tensor:
        """From `[*batch axes, queries, keys]` to the four axes of a penalty."""
        whole, batch = self._tokens.shape(x), self._tokens.batch
        heads = dim.exact_quotient(dim.product(whole[:-2]), batch)
        if heads is None:
            raise Decline(f"the mask of {label(x)} does not follow the sequences")
        small = compact(x)
        small = p.crop(small, self._tokens.shape(small))
        outer, matrix = small.shape[:-2], small.shape[-2:]
        if all(size == 1 for size in outer):
            return p.reshape(small, (1, 1, *matrix))
        if whole[0] == batch and all(size == 1 for size in outer[1:]):
            return p.reshape(small, (batch, 1, *matrix))
        return p.reshape(p.broadcast_to(small, (*whole[:-2], *matrix)), (batch, heads, *matrix))

    def _numbered(self, root: Tensor) -> Tensor:
        """Value numbering: the first tensor seen that is computed as `root` is."""
        for x in walk([root], stop=self._shared.__contains__):
            recipe: object = x
            if (number := p.known_scalar(x)) is not None:
                recipe = x.dtype, x.shape, repr(number)
            elif type(x) in (t.Map, t.View, t.Reshape, t.Buffered, t.Reduce, t.Iota):
                own = (getattr(x, f.name) for f in dataclasses.fields(x) if f.name not in _LINKS)
                recipe = type(x), *own, *(self._shared[source] for source in x.inputs)
            self._shared[x] = self._first.setdefault(recipe, x)
        return self._shared[root]


def _strongest(penalty: Tensor) -> float:
    """The largest constant in a penalty, or 0 if the model is fed the penalty itself.

    It only tells whether there is anything to gain: no result depends on it.
    """
    numbers = (p.known_scalar(x) for x in walk([penalty]) if x.dtype.is_float)
    strongest = max((abs(number) for number in numbers if number is not None), default=0)
    return strongest if strongest >= MASKED else 0


def label(x: Tensor) -> str:
    return x.origin.label if x.origin else "a node"
