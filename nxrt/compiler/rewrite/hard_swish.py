"""Takes the division out of a hard swish that is spelled `x * clip(x + 3, 0, 6) / 6`.

In the epilogue of a thin convolution, a division takes as long as all the rest.
"""

from __future__ import annotations

from nxrt import primitives as p
from nxrt.dtypes import DType
from nxrt.primitives.tensor import Map, Tensor
from nxrt.primitives.views import unrepeated


def _is_gated(x: Tensor) -> bool:
    match x:
        case Map(op="multiply", inputs=(a, b)):
            return _is_gate(a, b) or _is_gate(b, a)
    return False


def _is_gate(x: Tensor, gate: Tensor) -> bool:
    match gate:
        case Map(op="minimum", source=Map(op="maximum", source=Map(op="add", inputs=terms))):
            return any(term is x for term in terms)
    return False


def without_division(x: Map) -> Tensor | None:
    """Multiplies by 1/6, as ONNX's HardSwish does. A constant factor after it joins that one."""
    if x.dtype is not DType.float32:
        return None
    match x:
        case Map(op="divide", inputs=(gated, six)) if _is_gated(gated):
            return gated * (1 / 6) if p.known_scalar(six) == 6 else None
        case Map(op="multiply", inputs=(a, b)):
            return _joined(a, b) if _is_scaled(a) else _joined(b, a) if _is_scaled(b) else None
    return None


def _is_scaled(x: Tensor) -> bool:
    is_product = isinstance(x, Map) and x.op == "multiply" and _is_gated(x.source)
    return is_product and p.known_scalar(x.inputs[1]) == p.known_scalar(p.full((), 1 / 6, x.dtype))


def _joined(scaled: Tensor, factor: Tensor) -> Tensor | None:
    if p.known_scalar(factor) is None:
        return None
    return scaled.source * (unrepeated(factor) * (1 / 6))
