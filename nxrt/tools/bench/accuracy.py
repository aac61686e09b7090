"""How far one engine's outputs lie from another's."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike


def relative_error(outputs: Sequence[ArrayLike], expected: Sequence[ArrayLike]) -> float:
    """The largest relative L2 error of any output.

    It is infinite where the counts, the shapes, the NaNs or the infinities disagree.
    """
    if len(outputs) != len(expected):
        return math.inf
    return max(map(_tensor_error, outputs, expected), default=0.0)


def _tensor_error(output: ArrayLike, expected: ArrayLike) -> float:
    actual, wanted = np.asarray(output, np.float64), np.asarray(expected, np.float64)
    if actual.shape != wanted.shape:
        return math.inf
    finite = np.isfinite(actual) & np.isfinite(wanted)
    if not finite.all():
        if not np.array_equal(actual[~finite], wanted[~finite], equal_nan=True):
            return math.inf
        actual, wanted = actual[finite], wanted[finite]
    # np.linalg.norm would wake BLAS threads, which then spin beside the engines.
    distance = math.sqrt(np.square(actual - wanted).sum())
    size = math.sqrt(np.square(wanted).sum())
    return distance / size if size else distance
