"""Finds the images that can live inside the Concat or the padded copy that they are a piece of.

A piece with no other reader is computed straight into its place. One that others read too, such as
a U-Net's skip connection, would be stored and then copied. Its readers take strides, so it can be
stored in its place instead.
"""

from __future__ import annotations

from collections.abc import Container, Sequence
from dataclasses import dataclass

from nxrt.compiler.fusion.storage import Stored
from nxrt.primitives import tensor as t
from nxrt.primitives.tensor import Tensor
from nxrt.shape import dim
from nxrt.shape.dim import Dim, Expr

_SHORTEST_RUN = 16
"""Shorter runs of a piece would share their cache lines with other pieces."""


@dataclass(frozen=True)
class Piece:
    whole: t.Assemble
    position: int

    @property
    def tensor(self) -> Tensor:
        return self.whole.inputs[self.position]

    def fits(self, whole: Stored, innermost: int) -> bool:
        """Whether the axis that the piece would keep innermost is so in the whole, and long."""
        run = self.tensor.shape[innermost]
        return whole.strides[innermost] == 1 and isinstance(run, int) and run >= _SHORTEST_RUN

    def place_of(self, image: Tensor, whole: Stored) -> Stored:
        """Where `image` goes, which is the piece or what the piece transposes."""
        place = whole.moved_to(self.whole.corners[self.position])
        if not isinstance(view := self.tensor, t.View) or view is image:
            return place
        strides = tuple(sum(place.strides[axis] for axis, _ in terms) for terms in view.steps)
        return Stored(place.buffer, strides, place.offset)


def _are_equal(a: Dim, b: Dim) -> bool:
    """Whether they are in every run of this variant."""
    same = dim.equal(a, b)
    return same in same.guards if isinstance(same, Expr) else bool(same)


def _is_whole_view(x: Tensor) -> bool:
    """Whether `x` only transposes its source, or spells its sizes in another way."""
    if not isinstance(x, t.View) or any(offset != 0 for offset in x.offsets):
        return False
    moved = [
        (size, terms) for size, terms in zip(x.source.shape, x.steps, strict=True) if size != 1
    ]
    if any(len(terms) != 1 or terms[0][1] != 1 for _, terms in moved):
        return False
    sizes = {terms[0][0]: size for size, terms in moved}
    is_whole = all(_are_equal(size, sizes.get(axis, 1)) for axis, size in enumerate(x.shape))
    return is_whole and len(sizes) == len(moved)


def stored_pieces(order: Sequence[Tensor], stored: Container[Tensor]) -> dict[Tensor, Piece]:
    """Each image among `stored` that is a piece of a larger one, with the first such place."""
    found: dict[Tensor, Piece] = {}
    for whole in order:
        if isinstance(whole, t.Assemble) and whole.rank >= 4 and whole in stored:
            for position, piece in enumerate(whole.inputs):
                is_view = piece not in stored and _is_whole_view(piece)
                image = piece.source if is_view else piece
                if image in stored and not isinstance(image, t.Assemble | t.Buffered | t.Result):
                    found.setdefault(image, Piece(whole, position))
    return found
