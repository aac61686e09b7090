"""What the classifiers and regressors of `ai.onnx.ml` share: their input, scores and labels."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from nxrt import primitives as p
from nxrt.dtypes import DType
from nxrt.errors import Decline, ShapeError
from nxrt.ops.normalization import softmax
from nxrt.primitives import Tensor
from nxrt.primitives.strings import choose_strings

ML = "ai.onnx.ml"
TRANSFORMS = ("NONE", "LOGISTIC", "SOFTMAX", "SOFTMAX_ZERO", "PROBIT")
"""By their numbers in ORT's `TreeEnsemble`. ONNX's text has 1 and 2 the other way round."""

_WINITZKI = 0.147
_NEARLY_ZERO = 1e-7


def check_is_table(x: Tensor) -> None:
    if x.rank not in (1, 2):
        raise ShapeError(f"the input must have the shape [C] or [N, C], not rank {x.rank}")


def as_rows(x: Tensor) -> Tensor:
    """A vector is a single row."""
    check_is_table(x)
    return x if x.rank == 2 else p.unsqueeze(x, [0])


def _probit(x: Tensor) -> Tensor:
    """With Winitzki's inverse error function, which has three digits, because ORT's answers do."""
    centred = 2 * x - 1
    log = p.apply("log", (1 - centred) * (1 + centred))
    middle = 2 / (math.pi * _WINITZKI) + 0.5 * log
    square = p.apply("sqrt", middle * middle - log * (1 / _WINITZKI)) - middle
    magnitude = math.sqrt(2) * p.apply("sqrt", square)
    return p.where(centred < 0, -magnitude, magnitude)


def _softmax_of_nonzero(x: Tensor) -> Tensor:
    peak = p.maximum(p.reduce("larger", x, [1]), float(np.finfo(np.float32).min))
    counts, powers = abs(x) > _NEARLY_ZERO, p.apply("exp_nonpositive", x - peak)
    total = p.reduce("add", p.where(counts, powers, 0), [1])
    return p.where(counts, powers, x * p.apply("exp", -peak)) / total


def transform(scores: Tensor, name: str) -> Tensor:
    """A `post_transform` of each row. As in ORT, only PROBIT changes a row of one score."""
    if name not in TRANSFORMS:
        raise Decline(f"post_transform must be one of {', '.join(TRANSFORMS)}, not {name!r}")
    if name == "PROBIT":
        return p.cast(_probit(p.cast(scores, DType.float32)), scores.dtype)
    if name == "NONE" or scores.shape[1] == 1:
        return scores
    if name == "LOGISTIC":
        return p.apply("sigmoid", scores)
    return softmax(scores, [1]) if name == "SOFTMAX" else _softmax_of_nonzero(scores)


def side_by_side(left: Tensor, right: Tensor) -> Tensor:
    """Two columns as one matrix, in a form that fuses with its readers."""
    return p.where(p.iota(2, 1, 2) < 1, left, right)


def labels_at(index: Tensor, numbers: Sequence[int], strings: Sequence[str]) -> Tensor:
    """The label of each row's class, from a column of class numbers."""
    index = p.cast(p.squeeze(index, [1]), DType.int64)
    if strings:
        return choose_strings(strings, index)
    return p.take(p.constant(numbers, DType.int64), [index])
