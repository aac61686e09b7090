"""The ops of `ai.onnx.ml` that scikit-learn pipelines put around their tensors."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from nxrt import primitives as p
from nxrt.dtypes import DType
from nxrt.errors import Decline, ShapeError
from nxrt.ops.casts import as_float
from nxrt.ops.ml_scores import ML, check_is_table, labels_at
from nxrt.ops.normalization import softmax, to_unit_length
from nxrt.ops.reductions import position_of
from nxrt.ops.registry import op
from nxrt.primitives import Tensor
from nxrt.shape import dim
from nxrt.shape.guards import assume


def _per_feature(values: Sequence[float], x: Tensor, what: str) -> Tensor:
    if len(values) == 1:
        return p.constant(values[0], x.dtype)
    check_is_table(x)
    return p.with_shape(p.constant(values, x.dtype), x.shape[-1:], what)


@op(domain=ML)
def Scaler(x: Tensor, *, offset: tuple[float, ...], scale: tuple[float, ...]) -> Tensor:
    x = x if x.dtype.is_float else p.cast(x, DType.float32)
    y = (x - _per_feature(offset, x, "offset")) * _per_feature(scale, x, "scale")
    return p.cast(y, DType.float32)


@op(domain=ML)
def Normalizer(x: Tensor, *, norm: str = "MAX") -> Tensor:
    check_is_table(x)
    x = as_float(x)
    if norm in ("L1", "L2"):
        return p.cast(to_unit_length(x, int(norm[1]), -1), DType.float32)
    if norm != "MAX":
        raise Decline(f"norm must be MAX, L1 or L2, not {norm!r}")
    peak = p.maximum(p.reduce("larger", x, [-1]), float(np.finfo(np.float32).min))
    return p.cast(x / p.where(p.equal(peak, 0), 1, peak), DType.float32)


@op(domain=ML)
def Binarizer(x: Tensor, *, threshold: float = 0.0) -> Tensor:
    return p.cast(as_float(x) > threshold, x.dtype)


def _imputed(values: Sequence[float], x: Tensor, what: str) -> Tensor:
    """Unless there is a value for each feature, ORT uses the first for all."""
    if len(values) > 1:
        check_is_table(x)
        values = values if assume(dim.equal(x.shape[-1], len(values))) else values[:1]
    return _per_feature(values, x, what)


@op(domain=ML)
def Imputer(
    x: Tensor,
    *,
    imputed_value_floats: tuple[float, ...] = (),
    imputed_value_int64s: tuple[int, ...] = (),
    replaced_value_float: float = 0.0,
    replaced_value_int64: int = 0,
) -> Tensor:
    if x.dtype.is_integer:
        values = _imputed(imputed_value_int64s, p.cast(x, DType.int64), "imputed_value_int64s")
        missing = p.equal(p.cast(x, DType.int64), replaced_value_int64)
    else:
        values = _imputed(imputed_value_floats, x, "imputed_value_floats")
        is_nan = math.isnan(replaced_value_float)
        missing = p.apply("not_equal", x, x) if is_nan else p.equal(x, replaced_value_float)
    return p.where(missing, p.cast(values, x.dtype), x)


@op(domain=ML)
def ArrayFeatureExtractor(x: Tensor, indices: Tensor) -> Tensor:
    if not x.rank:
        raise ShapeError("a scalar has no features")
    x = x if x.rank > 1 else p.unsqueeze(x, [0])
    indices = p.along(indices, -1, x.rank)
    inside = (indices >= 0) & (indices < x.shape[-1])
    return p.take_along(x, {x.rank - 1: p.check(indices, inside, "an index is out of range")})


def _scores(
    x: Tensor, coefficients: Sequence[float], intercepts: Sequence[float], count: int
) -> Tensor:
    check_is_table(x)
    if count < 1 or len(coefficients) % count or len(intercepts) not in (0, count):
        raise ShapeError(f"the coefficients and intercepts do not make {count} models")
    x = as_float(x if x.rank == 2 else p.unsqueeze(x, [0]))
    y = p.matmul(x, p.constant(np.reshape(coefficients, (count, -1)).T, x.dtype))
    return p.cast(y + p.constant(intercepts, x.dtype) if intercepts else y, DType.float32)


def _transform(scores: Tensor, name: str) -> Tensor:
    if name == "NONE":
        return scores
    if name not in ("LOGISTIC", "SOFTMAX") or scores.shape[1] == 1:
        raise Decline(f"runtimes disagree on post_transform={name} here: leave it to ORT")
    return softmax(scores, [1]) if name == "SOFTMAX" else p.apply("sigmoid", scores)


@op(domain=ML)
def LinearRegressor(
    x: Tensor,
    *,
    coefficients: tuple[float, ...],
    intercepts: tuple[float, ...] = (),
    post_transform: str = "NONE",
    targets: int = 1,
) -> Tensor:
    return _transform(_scores(x, coefficients, intercepts, targets), post_transform)


@op(domain=ML)
def LinearClassifier(
    x: Tensor,
    *,
    classlabels_ints: tuple[int, ...] = (),
    classlabels_strings: tuple[str, ...] = (),
    coefficients: tuple[float, ...],
    intercepts: tuple[float, ...] = (),
    multi_class: int = 0,
    post_transform: str = "NONE",
) -> tuple[Tensor, Tensor]:
    if len(intercepts) == 1:
        raise Decline("runtimes disagree on two classes with one score: leave it to ORT")
    scores = _scores(x, coefficients, intercepts, len(classlabels_strings or classlabels_ints))
    labels = labels_at(position_of("maximum", scores, 1), classlabels_ints, classlabels_strings)
    return labels, _transform(scores, post_transform)
