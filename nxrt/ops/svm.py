"""Support vector machines, as libsvm and ORT evaluate them: a kernel matrix, then a product."""

from __future__ import annotations

import itertools

import numpy as np

from nxrt import primitives as p
from nxrt.dtypes import Array, DType
from nxrt.errors import Decline, ShapeError
from nxrt.graph import LongList
from nxrt.ops.ml_scores import ML, as_rows, labels_at, side_by_side, transform
from nxrt.ops.reductions import position_of
from nxrt.ops.registry import op
from nxrt.primitives import Tensor, calls

Floats = tuple[float, ...] | LongList

_LEAST_PROBABILITY = 1e-7


def _matrix(values: Floats, rows: int, name: str) -> Array:
    if rows < 1 or not len(values) or len(values) % rows:
        raise ShapeError(f"the {len(values)} numbers of {name} do not make {rows} rows")
    return np.asarray(values, np.float32).reshape(rows, -1)


def _similarities(x: Tensor, vectors: Array, kind: str, parameters: tuple[float, ...]) -> Tensor:
    """`[rows, vectors]`: the kernel function of each row and each support vector."""
    if len(parameters) not in (0, 3):
        raise Decline("kernel_params must hold gamma, coef0 and the degree")
    gamma, offset, degree = parameters or (0.0, 0.0, 0.0)
    x = as_rows(p.cast(x, DType.float32))
    x, columns = p.with_shape(x, (x.shape[0], vectors.shape[1]), "X"), p.constant(vectors.T.copy())
    if kind == "RBF":
        # Not as a product: |x|^2 - 2 x.v + |v|^2 cancels where features are far from 0.
        distance = p.unsqueeze(x, [2]) - columns
        return p.apply("exp", -gamma * p.reduce("add", distance * distance, [1], keep=False))
    if kind == "LINEAR":
        return p.matmul(x, columns)
    y = p.matmul(x, columns) * gamma + offset
    if kind == "SIGMOID":
        return p.apply("tanh", y)
    if kind != "POLY":
        raise Decline(f"kernel_type must be LINEAR, POLY, RBF or SIGMOID, not {kind!r}")
    return y * y if degree == 2 else y * y * y if degree == 3 else p.apply("power", y, degree)


@op(domain=ML)
def SVMRegressor(
    x: Tensor,
    *,
    coefficients: Floats,
    rho: tuple[float, ...],
    kernel_params: tuple[float, ...] = (),
    kernel_type: str = "LINEAR",
    n_supports: int = 0,
    one_class: int = 0,
    post_transform: str = "NONE",
    support_vectors: Floats = (),
) -> Tensor:
    if post_transform != "NONE" or not rho:
        raise Decline("ORT ignores its post_transform, and needs its rho: leave it to ORT")
    weights = _matrix(coefficients, 1, "coefficients")
    if n_supports:
        vectors = _matrix(support_vectors, n_supports, "support_vectors")
        x = _similarities(x, vectors, kernel_type, kernel_params)
    y = _similarities(x, weights, "LINEAR", ()) + rho[0]
    return p.where(y > 0, p.full((), 1, y.dtype), -1) if one_class else y


def _pair_weights(coefficients: Array, counts: tuple[int, ...]) -> Array:
    """`[pairs, vectors]`. The vectors of class `i` have a coefficient for each other class."""
    ends = list(itertools.accumulate(counts, initial=0))
    pairs = list(itertools.combinations(range(len(counts)), 2))
    weights = np.zeros((len(pairs), ends[-1]), np.float32)
    for row, (i, j) in zip(weights, pairs, strict=True):
        for own, other in ((i, j - 1), (j, i)):
            row[ends[own] : ends[own + 1]] = coefficients[other, ends[own] : ends[own + 1]]
    return weights


def _most_voted(decisions: Tensor, classes: int) -> Tensor:
    """Each pair votes for its first class if its decision is positive, or else for its second."""
    if classes == 2:
        return ~(decisions > 0)
    first, second = np.eye(classes, dtype=np.float32)[np.array(np.triu_indices(classes, 1))]
    votes = p.matmul(p.cast(decisions > 0, DType.float32), p.constant(first - second))
    return position_of("maximum", votes + p.constant(second.sum(0)), 1)


def _probabilities(decisions: Tensor, slopes: Floats, offsets: Floats, classes: int) -> Tensor:
    slope, offset = (p.constant(np.asarray(x, np.float32)) for x in (slopes, offsets))
    wins = p.apply("sigmoid", -(decisions * slope + offset))
    wins = p.clip(wins, _LEAST_PROBABILITY, 1 - _LEAST_PROBABILITY)
    return p.call(calls.Couple(), [wins], [(DType.float32, (wins.shape[0], classes))])[0]


@op(domain=ML)
def SVMClassifier(
    x: Tensor,
    *,
    coefficients: Floats,
    rho: Floats,
    classlabels_ints: tuple[int, ...] = (),
    classlabels_strings: tuple[str, ...] = (),
    kernel_params: tuple[float, ...] = (),
    kernel_type: str = "LINEAR",
    post_transform: str = "NONE",
    prob_a: Floats = (),
    prob_b: Floats = (),
    support_vectors: Floats = (),
    vectors_per_class: tuple[int, ...] = (),
) -> tuple[Tensor, Tensor]:
    labels, counts = (tuple(classlabels_ints), tuple(classlabels_strings)), tuple(vectors_per_class)
    classes = len(labels[1] or labels[0])
    pairs = classes * (classes - 1) // 2
    if classes < 2 or not len(rho):
        raise Decline("it needs rho, and two classes or more")
    if not sum(counts):
        weights = _matrix(coefficients, classes, "coefficients")
        y = _similarities(x, weights, "LINEAR", ()) + float(np.asarray(rho)[0])
        best = position_of("maximum", y, 1)
        if classes == 2 and not len(prob_a):  # ORT then takes any high score for the second's.
            peak = p.take_along(y, {1: best})
            best = p.where(peak >= 0.5 if (weights >= 0).all() else peak > 0, 1, best)
        return labels_at(best, *labels), transform(y, post_transform)

    is_complete = len(rho) == pairs and len(prob_a) == len(prob_b) and len(prob_a) in (0, pairs)
    fits = len(counts) == classes and len(coefficients) == (classes - 1) * sum(counts)
    if not (is_complete and fits and min(counts) >= 0):
        raise ShapeError(f"the lengths of its lists do not fit {classes} classes")
    vectors = _matrix(support_vectors, sum(counts), "support_vectors")
    weights = _pair_weights(_matrix(coefficients, classes - 1, "coefficients"), counts)
    y = p.matmul(
        _similarities(x, vectors, kernel_type, kernel_params), p.constant(weights.T.copy())
    )
    y = y + p.constant(np.asarray(rho, np.float32))
    label = labels_at(_most_voted(y, classes), *labels)
    if len(prob_a):
        return label, transform(_probabilities(y, prob_a, prob_b, classes), post_transform)
    if classes > 2:
        return label, transform(y, post_transform)
    if post_transform == "PROBIT":
        raise Decline("ORT leaves one of its two scores unwritten")
    if post_transform == "LOGISTIC":
        return label, p.apply("sigmoid", side_by_side(-y, y))
    return label, side_by_side(-y if post_transform == "NONE" else 1 - y, y)
