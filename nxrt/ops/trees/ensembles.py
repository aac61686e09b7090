"""The three ops of tree ensembles. Where ONNX is vague, as on two classes, they follow ORT."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from nxrt import primitives as p
from nxrt.dtypes import Array, DType
from nxrt.errors import Decline
from nxrt.graph import Initializer
from nxrt.ops.ml_scores import ML, TRANSFORMS, as_rows, labels_at, side_by_side, transform
from nxrt.ops.reductions import position_of
from nxrt.ops.registry import op
from nxrt.ops.trees.attributes import Floats, Integers, floats, nodes_by_id, nodes_by_position
from nxrt.ops.trees.nodes import Nodes
from nxrt.ops.trees.scores import Scores, scores_of
from nxrt.ops.trees.tables import Weights
from nxrt.primitives import Tensor

_COMBINING = {"AVERAGE": "add", "SUM": "add", "MIN": "minimum", "MAX": "maximum"}
"""In the order of the numbers that `TreeEnsemble` gives them."""


def _features(x: Tensor) -> Tensor:
    """ORT compares an integer with a threshold as a float32."""
    return as_rows(x if x.dtype is DType.float64 else p.cast(x, DType.float32))


def _regress(
    x: Tensor, nodes: Nodes, weights: Weights, targets: int, aggregate: str, base: Array
) -> Tensor:
    if aggregate not in _COMBINING:
        raise Decline(f"aggregate_function must be AVERAGE, SUM, MIN or MAX, not {aggregate!r}")
    if base.size not in (0, targets):
        raise Decline(f"it has {base.size} base values for {targets} targets")
    scores = scores_of(x, nodes, weights, targets, _COMBINING[aggregate])
    y = scores.totals / nodes.roots.size if aggregate == "AVERAGE" else scores.totals
    return scores.or_else(y + p.constant(base) if base.size else y, 0)


@op(domain=ML, wraps=nodes_by_id)
def TreeEnsembleRegressor(
    x: Tensor,
    *,
    n_targets: int,
    target_treeids: Integers,
    target_nodeids: Integers,
    target_ids: Integers,
    target_weights: Floats = (),
    target_weights_as_tensor: Initializer | None = None,
    base_values: Floats = (),
    base_values_as_tensor: Initializer | None = None,
    aggregate_function: str = "SUM",
    post_transform: str = "NONE",
    **lists: Any,
) -> Tensor:
    x = _features(x)
    nodes, ids = nodes_by_id(x.dtype, **lists)
    values = floats(target_weights, target_weights_as_tensor, x.dtype, "target_weights")
    weights = ids.weights(n_targets, target_treeids, target_nodeids, target_ids, values)
    base = floats(base_values, base_values_as_tensor, x.dtype, "base_values")
    y = _regress(x, nodes, weights, n_targets, aggregate_function, base)
    return transform(p.cast(y, DType.float32), post_transform)


@op(domain=ML, since=5, wraps=nodes_by_position)
def TreeEnsemble(
    x: Tensor, *, n_targets: int, aggregate_function: int = 1, post_transform: int = 0, **lists: Any
) -> Tensor:
    if not (0 <= aggregate_function < len(_COMBINING) and 0 <= post_transform < len(TRANSFORMS)):
        raise Decline("its aggregate_function or its post_transform is unknown")
    rows, aggregate = _features(x), list(_COMBINING)[aggregate_function]
    y = _regress(rows, *nodes_by_position(rows.dtype, **lists), n_targets, aggregate, np.zeros(0))
    return p.cast(transform(y, TRANSFORMS[post_transform]), x.dtype)


def _many_classes(scores: Scores, base: Array) -> tuple[Tensor, Tensor]:
    """The best class among those that a leaf or a base value has named, and the scores."""
    y = scores.totals + p.constant(base) if base.size else scores.totals
    return position_of("maximum", y if base.size else scores.or_else(y, -math.inf), 1), y


def _two_classes(
    scores: Scores, base: Array, threshold: float, is_share: bool, name: str
) -> tuple[Tensor, Tensor]:
    """Whether the second class wins, and the transformed scores.

    Converters give all weights to the first class, and mean the second. Then the other score is
    the negative of that one, or what it lacks to 1 if it `is_share`.
    """
    first, second = (p.narrow(scores.totals, 1, i, 1) for i in (0, 1))
    has_first, has_second = (p.narrow(scores.given_tensor(), 1, i, 1) for i in (0, 1))
    if base.size:
        first, second = first + float(base[0]), second if base.size == 1 else first + float(base[1])
    deciding = p.where(has_second, second, p.where(has_first, first, 0))
    shown = p.where(has_second, -second, first) if base.size == 2 else first
    pair = side_by_side(p.where(has_first, shown, 0), p.where(has_second, second, 0))
    both = transform(p.cast(pair, DType.float32), name)
    is_fixed = not isinstance(scores.given, Tensor)
    if base.size == 2 or (is_fixed and np.asarray(scores.given)[1]):
        return deciding > threshold, both
    if name == "PROBIT" or (base.size and not is_fixed):
        raise Decline("ORT leaves one of its two scores unwritten: give each class a weight")
    other = 1 - first if is_share and name != "LOGISTIC" else -first
    alone = p.cast(side_by_side(other, first), DType.float32)
    alone = transform(alone, name if name == "LOGISTIC" else "NONE")
    if is_fixed:
        return first > threshold, alone
    return deciding > threshold, p.where(has_second, both, alone)


@op(domain=ML, wraps=nodes_by_id)
def TreeEnsembleClassifier(
    x: Tensor,
    *,
    class_treeids: Integers,
    class_nodeids: Integers,
    class_ids: Integers,
    class_weights: Floats = (),
    class_weights_as_tensor: Initializer | None = None,
    classlabels_int64s: Integers = (),
    classlabels_strings: tuple[str, ...] = (),
    base_values: Floats = (),
    base_values_as_tensor: Initializer | None = None,
    post_transform: str = "NONE",
    **lists: Any,
) -> tuple[Tensor, Tensor]:
    x, numbers, strings = _features(x), tuple(classlabels_int64s), tuple(classlabels_strings)
    nodes, ids = nodes_by_id(x.dtype, **lists)
    values = floats(class_weights, class_weights_as_tensor, x.dtype, "class_weights")
    classes = len(strings or numbers)
    weights = ids.weights(classes, class_treeids, class_nodeids, class_ids, values)
    base = floats(base_values, base_values_as_tensor, x.dtype, "base_values")
    scores = scores_of(x, nodes, weights, classes, "add")
    if base.size not in (0, classes, 1 if classes == 2 else 0):
        raise Decline(f"it has {base.size} base values for {classes} classes")
    if classes == 2:
        is_single = np.unique(weights.target).size == 1
        is_share = is_single and not (values < 0).any()
        best, y = _two_classes(scores, base, 0.5 * is_share, is_share, post_transform)
        return labels_at(best, numbers if is_single else (0, 1), strings), y
    best, y = _many_classes(scores, base)
    if classes == 1:
        if strings:
            raise Decline("runtimes disagree on the label of a single class")
        best, numbers = y > 0, (0, 1)
    return labels_at(best, numbers, strings), transform(p.cast(y, DType.float32), post_transform)
