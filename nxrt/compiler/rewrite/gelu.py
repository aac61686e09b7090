"""Recognises a GELU that an exporter has spelled out. As one function it takes half the time.

x * (1 + erf(x / sqrt(2))) / 2
x * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x^3))) / 2

The factors may come in any order, and the polynomial in any form.
"""

from __future__ import annotations

import math

import numpy as np
from numpy.polynomial.polynomial import polyadd, polymul

from nxrt import primitives as p
from nxrt.dtypes import Array, DType
from nxrt.primitives.tensor import Map, Tensor

_SLOPE = math.sqrt(2 / math.pi)
_FORMS = {
    "erf": ("gelu", [0, math.sqrt(0.5)]),
    "tanh": ("gelu_tanh", [0, _SLOPE, 0, 0.044715 * _SLOPE]),
}
_ROUNDING = 3e-7
"""How far float32 constants may put a coefficient from its exact value."""
_MOST_DEPTH = 6


def _without_factor(x: Tensor) -> tuple[Tensor, float]:
    if isinstance(x, Map) and x.op in ("multiply", "divide"):
        left, right = map(p.known_scalar, x.inputs)
        if right:
            return x.source, right if x.op == "multiply" else 1 / right
        if left and x.op == "multiply":
            return x.inputs[1], left
    return x, 1


def _polynomial(y: Tensor, x: Tensor, depth: int = _MOST_DEPTH) -> Array | None:
    """The coefficients of `y` in `x`, lowest power first."""
    if y is x:
        return np.array([0.0, 1.0])
    if (number := p.known_scalar(y)) is not None:
        return np.array([number]) if math.isfinite(number) else None
    if not (depth and isinstance(y, Map) and y.op in ("add", "multiply", "divide")):
        return None
    a, b = (_polynomial(source, x, depth - 1) for source in y.inputs)
    if a is None or b is None:
        return None
    if y.op == "divide":
        return a / b if len(b) == 1 and b[0] else None
    return np.asarray((polyadd if y.op == "add" else polymul)(a, b))


def _function(gate: Tensor, x: Tensor) -> str | None:
    """The name of the GELU for which `x * gate` is twice its value."""
    if not (isinstance(gate, Map) and gate.op == "add"):
        return None
    for one, curve in (gate.inputs, gate.inputs[::-1]):
        if isinstance(curve, Map) and curve.op in _FORMS and p.known_scalar(one) == 1:
            (name, wanted), found = _FORMS[curve.op], _polynomial(curve.source, x)
            if found is not None and len(found) == len(wanted):
                return name if np.allclose(found, wanted, _ROUNDING, 0) else None
    return None


def as_gelu(y: Map) -> Tensor | None:
    if y.dtype is not DType.float32 or y.op not in ("multiply", "divide"):
        return None
    product, outer = _without_factor(y)
    if not (isinstance(product, Map) and product.op == "multiply"):
        return None
    for a, b in (product.inputs, product.inputs[::-1]):
        gate, on_gate = _without_factor(a)
        for x, on_x in ((b, 1.0), _without_factor(b)):
            if outer * on_gate * on_x == 0.5 and (name := _function(gate, x)):
                return p.apply(name, x)
    return None
