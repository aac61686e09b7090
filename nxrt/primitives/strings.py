"""String tensors whose elements come from a fixed list, as a classifier's labels do."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from nxrt.dtypes import DType
from nxrt.primitives import maps
from nxrt.primitives.tensor import Tensor


class Strings(Tensor):
    """Its source has, for each element, where that string starts in `text`.

    The compiler never sees one. Only Identity takes it, and the executor hands an output to ORT.
    """

    text: bytes
    """Strings that each end in a NUL."""


def choose_strings(words: Sequence[str], index: Tensor) -> Tensor:
    """`words[index]`, for an int64 index that is in range."""
    encoded = [word.encode("utf-8", "surrogateescape") + b"\0" for word in words]
    starts = list(itertools.accumulate(map(len, encoded[:-1]), initial=0))
    chosen = maps.take(maps.constant(starts, DType.int64), [index])
    return Strings(DType.int64, index.shape, (chosen,), b"".join(encoded))
