"""Upper bounds on the size of a tensor's elements, from the weights alone.

A masked token has no effect only while its keys and values are finite, since 0 x NaN is NaN, and
while its scores are too small to make up for the mask. These bounds prove both without computing
it. They stay finite through any number of layers, because a norm's result is bounded whatever it
is given.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from nxrt import primitives as p
from nxrt.dtypes import Array, DType
from nxrt.primitives import tensor as t
from nxrt.primitives.evaluate import can_compute, evaluate
from nxrt.primitives.operations import OPERATIONS
from nxrt.primitives.tensor import Tensor, walk
from nxrt.primitives.views import before_views, fixed_shape, is_fixed, unrepeated
from nxrt.shape.dim import Dim, Expr, bounds, product, typical

_LARGEST = 1e28
"""Beyond this a bound counts as infinite. Added to the lowest float32, it is still finite."""
_ROUNDING = 1.01
_LARGEST_TABLE = 1 << 20
"""A larger table, such as a vocabulary's, is not worth reading."""
_MOVES = t.View | t.Reshape | t.Buffered | t.Assemble
_NO_LARGER = {
    "negative", "absolute", "convert", "maximum", "minimum", "larger", "where", "check",
    "gelu", "gelu_tanh",
}  # fmt: skip
_WITHIN_ONE = {"erf", "tanh", "sigmoid", "sin", "cos"}
_ONE_LARGER = {"floor", "ceil", "rint", "softplus"}


def _operands(x: Tensor, op: str) -> tuple[Tensor, ...]:
    return x.inputs if isinstance(x, t.Map) and x.op == op else ()


def _statistic(x: Tensor) -> Tensor:
    """The source of a view that only repeats it along its axes of size 1."""
    if isinstance(x, t.View) and x.rank == x.source.rank and all(n == 0 for n in x.offsets):
        unmoved = tuple(() if n == 1 else ((d, 1),) for d, n in enumerate(x.source.shape))
        return x.source if x.steps == unmoved else x
    return x


def _norm_radius(x: Tensor) -> float | None:
    """`sqrt(n)`, if `x` is `v / sqrt(sum(v * v) / n + epsilon)`. No row of it is longer."""
    match _operands(x, "divide"), _operands(x, "multiply"):
        case (v, root), ():
            root = _statistic(root)
        case (), (v, scale) if inverse := _operands(_statistic(scale), "divide"):
            if p.known_scalar(inverse[0]) != 1:
                return None
            root = inverse[1]
        case _:
            return None
    for shifted in _operands(root, "sqrt"):
        match _operands(shifted, "add"):
            case mean, epsilon if (p.known_scalar(epsilon) or 0) > 1e-30:
                match _operands(mean, "divide"):
                    case t.Reduce(op="add") as total, count if (p.known_scalar(count) or 0) >= 1:
                        if _operands(total.source, "multiply") == (v, v):
                            is_of_rows = x.rank - 1 in total.axes
                            return math.sqrt(p.known_scalar(count) or 0) if is_of_rows else None
    return None


def _constant(x: Tensor) -> Array | None:
    """The elements of a tensor that depends on no input and no free size."""
    is_known = all(can_compute(y) and is_fixed(y) for y in walk([x]))
    return evaluate(x) if is_known and not x.dtype.is_raw_bits else None


def _scalar(x: Tensor, budget: int = 8) -> float | None:
    """The one number in `x`, also where it is computed from a fixed size, as in `sqrt(depth)`."""
    if (number := p.known_scalar(x)) is not None:
        return number
    base = before_views(x)
    if isinstance(base, t.Map) and base.size == 1 and base.dtype.is_float and budget:
        numbers = [_scalar(source, budget - 1) for source in base.inputs]
        function = float if base.op == "convert" else OPERATIONS[base.op].numeric
        if function is None or None in numbers or base.dtype.is_raw_bits:
            return None
        with np.errstate(all="ignore"):
            return float(base.dtype.storage.type(function(*map(np.float64, numbers))))
    if x.dtype is DType.int64 and x.size == 1:
        moves = walk([x], stop=lambda y: isinstance(y, t.Fill) and fixed_shape(y) is not None)
        if all(isinstance(y, _MOVES | t.Constant) and is_fixed(y) for y in moves):
            [size] = p.dims_of(x)
            return size if isinstance(size, int) else None
    return None


def _peak(values: Array) -> float:
    if values.dtype == np.float16:  # NumPy compares halves slowly.
        values = values.astype(np.float32)
    return max(float(values.max(initial=0)), -float(values.min(initial=0)))  # Or NaN, from both.


class Magnitudes:
    """An infinite bound means that an element may be infinite or NaN."""

    def __init__(self, plain: Callable[[Dim], Dim]) -> None:
        self._plain = plain
        self.known: dict[Tensor, float] = {}
        """The bounds so far. A caller adds those of attentions, and those that runs check."""

    def of(self, x: Tensor) -> float:
        for y in walk([x], stop=self._is_settled):
            bound = self._bound(y)
            limit = 65504 if y.dtype is DType.float16 else _LARGEST
            self.known[y] = bound if bound <= limit else math.inf
        return self._given(x)

    def _is_settled(self, x: Tensor) -> bool:
        if isinstance(x, t.Take):
            return x in self.known or typical(x.source.size) > _LARGEST_TABLE
        has_rule = isinstance(x, _MOVES | t.Map | t.Reduce | t.MatMul | t.Constant | t.Fill)
        return x in self.known or not has_rule or x.dtype.is_raw_bits or x.dtype is DType.bool_

    def _given(self, x: Tensor) -> float:
        if x.dtype.is_float:
            return self.known.get(x, math.inf)
        widest = 1.0 if x.dtype is DType.bool_ else 2.0 ** (8 * x.dtype.itemsize)
        return min(self.known.get(x, math.inf), widest)

    def _count(self, size: Dim) -> float:
        return bounds(self._plain(size))[1]

    def _bound(self, x: Tensor) -> float:
        given = [self._given(source) for source in x.inputs]
        if x.size == 1 and (number := _scalar(x)) is not None:
            return abs(number)
        match x:
            case t.Constant():
                return _peak(x.data.read())
            case t.Fill():
                if isinstance(x.value, int | float):
                    return abs(x.value)
                return 2.0**63 if isinstance(x.value, Expr) else math.inf
            case t.Take():
                return given[0]
            case _ if isinstance(x, _MOVES):
                return max(given)
            case t.Map(op="convert") if not x.source.dtype.is_float and x.dtype.is_float:
                return given[0]
            case _ if not x.dtype.is_float:  # Integers may wrap.
                return math.inf
            case t.MatMul():
                depth = product(x.source.shape[-x.depth_rank :])
                return self._count(depth) * given[0] * given[1] * _ROUNDING
            case t.Reduce(op="add"):
                terms = product(x.source.shape[axis] for axis in x.axes)
                return self._count(terms) * given[0] * _ROUNDING
            case t.Map():
                return self._of_map(x, given)
        return math.inf

    def _of_map(self, x: t.Map, given: list[float]) -> float:
        if (radius := _norm_radius(x)) is not None:
            return radius * _ROUNDING if given[0] < math.inf else math.inf
        if math.inf in given:
            return math.inf
        number = _scalar(x.inputs[-1])
        match x.op:
            case "add" | "subtract":
                return sum(given)
            case "multiply":
                return given[0] * given[1]
            case "multiply_add":
                return given[0] * given[1] + given[2]
            case "divide" if number:
                return given[0] / abs(number)
            case "power" | "integer_power" if number in (2, 3, 4):
                return float(given[0] ** int(number))
        if x.op in _NO_LARGER:
            return max(given)
        return (
            _ROUNDING if x.op in _WITHIN_ONE else given[0] + 1 if x.op in _ONE_LARGER else math.inf
        )

    def of_scores(self, attention: Tensor, closely: bool) -> float:
        """Bounds `query @ key`. To do so `closely` takes the singular values of their weights."""
        query, key = attention.inputs[:2]
        depth = self._plain(query.shape[-1])
        rough = self._count(depth) * self.of(query) * self.of(key) * _ROUNDING
        if not (rough <= _LARGEST and self.of(attention.inputs[2]) < math.inf):
            return math.inf
        if not (closely and isinstance(depth, int) and depth):
            return rough
        lengths = self._length(query, query.rank - 1, depth), self._length(key, key.rank - 2, depth)
        return min(rough, math.prod(lengths) * _ROUNDING)

    def _length(self, x: Tensor, axis: int, run: int, budget: int = 16) -> float:
        """Bounds the Euclidean length of each run of `run` elements that `axis` is cut into."""

        def of(y: Tensor, axis: int = axis, run: int = run) -> float:
            return self._length(y, axis, run, budget - 1)

        shape = tuple(map(self._plain, x.shape))
        if not budget:
            pass
        elif isinstance(x, t.Buffered):
            return of(x.source)
        elif isinstance(x, t.View):
            moved = [d for d, terms in enumerate(x.steps) if any(a == axis for a, _ in terms)]
            is_moved = len(moved) == 1 and x.steps[moved[0]] == ((axis, 1),)
            if is_moved and x.offsets[moved[0]] % run == 0:
                return of(x.source, moved[0])
        elif isinstance(x, t.Reshape):
            before, inner = tuple(map(self._plain, x.source.shape)), product(shape[axis + 1 :])
            for d, size in enumerate(before):
                if product(before[d + 1 :]) == inner and size % run == shape[axis] % run == 0:
                    return of(x.source, d)
        elif isinstance(x, t.Constant) and shape[axis] % run == 0:
            runs = np.moveaxis(x.data.read(), axis, -1).reshape(-1, run).astype(np.float64)
            return _peak(np.linalg.norm(runs, axis=1))
        elif isinstance(x, t.MatMul) and axis == x.rank - 1 and x.inputs[1].rank == 2:
            return self._of_projection(x, run, of)
        elif (radius := _norm_radius(x)) is not None and axis == x.rank - 1:
            return radius * _ROUNDING
        elif terms := _operands(x, "add"):
            return sum(map(of, terms))
        elif factors := _operands(x, "multiply"):
            a, b = sorted(factors, key=lambda factor: -typical(unrepeated(factor).size))
            return of(a) * self.of(b)
        return math.sqrt(run) * self.of(x)

    def _of_projection(self, x: t.MatMul, run: int, length: Callable[..., float]) -> float:
        """`(rows * scale + shift) @ weights`, where the scale and the shift are a norm's."""
        rows, (depth, columns) = x.source, fixed_shape(x.inputs[1]) or (0, 0)
        weights = _constant(x.inputs[1]) if depth * columns and columns % run == 0 else None
        if weights is None:
            return math.sqrt(run) * self.of(x)
        weights, shifted = weights.astype(np.float32, copy=False), 0.0
        if (affine := _with_vector(rows, "add")) is not None:
            rows, shift = affine
            shifted = _peak(np.linalg.norm((shift @ weights).reshape(-1, run), axis=1))
        if (affine := _with_vector(rows, "multiply")) is not None:
            rows, weights = affine[0], weights * affine[1][:, None]
        heads = weights.reshape(depth, -1, run).swapaxes(0, 1)
        grams = (heads.swapaxes(1, 2) @ heads).astype(np.float64)
        # No eigenvalue exceeds the Frobenius norm, which squaring twice makes close.
        stretch = _peak(np.linalg.norm(np.linalg.matrix_power(grams, 4), axis=(1, 2))) ** (1 / 8)
        return float(stretch * length(rows, rows.rank - 1, depth) + shifted) * _ROUNDING


def _with_vector(x: Tensor, op: str) -> tuple[Tensor, Array] | None:
    """The operands of `op`, if one of them is the same constant vector in every row."""
    operands = _operands(x, op)
    for rows, other in zip(operands, reversed(operands), strict=True):
        vector = unrepeated(other)
        is_vector = vector.shape == (*(1,) * (x.rank - 1), x.shape[-1])
        if is_vector and (values := _constant(vector)) is not None:
            return rows, values.reshape(-1).astype(np.float32)
    return None
