"""Skips the padding of a batch: the tokens that a mask hides from attention, and nothing reads.

    region.py      finds the tensors in which tokens meet only through masked self-attention
    masks.py       splits each attention's logits into a bounded part and the mask's penalty
    magnitudes.py  bounds that part, and proves that the skipped rows would have been finite
    needs.py       builds the flags that say, in each run, which tokens are needed
    packing.py     rebuilds the region on one row for each needed token

The number of those rows is a size that the run measures, so products and loops need no change.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence

from nxrt.compiler.rewrite.padding.needs import Needs
from nxrt.compiler.rewrite.padding.packing import Packer
from nxrt.compiler.rewrite.padding.region import Region
from nxrt.compiler.rewrite.padding.tokens import Tokens
from nxrt.dtypes import DType
from nxrt.errors import Decline
from nxrt.primitives import tensor as t
from nxrt.primitives.tensor import Tensor, walk
from nxrt.shape import dim
from nxrt.shape.guards import assume


def attempts(
    outputs: Sequence[Tensor], zeroable: Collection[int]
) -> Iterator[list[Tensor] | Decline]:
    """For each stack of attentions: the outputs with it packed too, or the reason why it is not."""
    tried: set[Tensor] = set()
    order = walk(outputs)
    while (first := next((x for x in order if _is_candidate(x, tried)), None)) is not None:
        try:
            region = Region(order, outputs, first)
            tried.update(x.inputs[3] for x in region.members if isinstance(x, t.Attention))
            if not any(isinstance(x, t.MatMul) for x in region.members):
                raise Decline("no product would skip it, and packing costs a copy")
            packed = Packer(region, Needs(region, outputs, zeroable)).rebuild(order, outputs)
            if not assume(dim.both(*region.tokens.assumed)):
                raise Decline("an input is empty, or is broadcast")
        except Decline as reason:
            yield reason.with_traceback(None)
        else:
            outputs, order = packed, walk(packed)
            yield packed


def _is_candidate(x: Tensor, tried: set[Tensor]) -> bool:
    """Whether `x` is a masked self-attention. Its logits go into `tried`, to be taken once."""
    if type(x) is not t.Attention or x.dtype is not DType.float32 or x.inputs[3] in tried:
        return False
    tried.add(logits := x.inputs[3])
    queries, keys = logits.shape[-2:]
    is_square = Tokens(1, keys).length == Tokens(1, queries).length
    return is_square and any(isinstance(y, t.Input) for y in walk([logits]))


def skip_padding(outputs: Sequence[Tensor], zeroable: Collection[int] = ()) -> list[Tensor]:
    """The outputs at the positions in `zeroable` get zeros for padding. Others keep every value."""
    packed = [found for found in attempts(outputs, zeroable) if not isinstance(found, Decline)]
    return packed[-1] if packed else list(outputs)
