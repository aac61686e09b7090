"""The ops of `ai.onnx.ml` that encode numeric features, and join them."""

from __future__ import annotations

import numpy as np

from nxrt import primitives as p
from nxrt.dtypes import Array, DType
from nxrt.errors import Decline, ShapeError
from nxrt.graph import Initializer, Node
from nxrt.ops.ml_scores import ML
from nxrt.ops.registry import op
from nxrt.primitives import Tensor
from nxrt.primitives.strings import choose_strings
from nxrt.shape import dim


@op(domain=ML)
def FeatureVectorizer(*inputs: Tensor, inputdimensions: tuple[int, ...]) -> Tensor:
    """Each input is cut, or padded with zeros, to its number of features."""
    if len(inputs) != len(inputdimensions) or min(inputdimensions) < 0:
        raise ShapeError(f"inputdimensions must hold {len(inputs)} sizes")
    parts: list[Tensor] = []
    for x, width in zip(inputs, inputdimensions, strict=True):
        if not x.rank:
            raise ShapeError("a scalar has no features")
        x = x if x.rank > 1 else p.unsqueeze(x, [0])
        rows, given = (parts[0] if parts else x).shape[0], dim.product(x.shape[1:])
        x = p.with_shape(p.reshape(p.cast(x, DType.float32), (x.shape[0], given)), (rows, given))
        kept = dim.minimum(given, width)
        parts.append(p.pad(p.narrow(x, 1, 0, kept), [(0, 0), (0, width - kept)]))
    return p.concatenate(parts, 1)


def _search(x: Tensor, keys: Array) -> tuple[Tensor, Tensor]:
    """Where each element is among sorted `keys`, and whether it is there: a binary search."""
    steps = (keys.size - 1).bit_length()
    table = p.constant(np.pad(keys, (0, 2**steps - keys.size), "edge"))
    position = p.full(x.shape, 0, DType.int64)
    for step in reversed(range(steps)):
        further = position + 2**step
        position = p.where(p.take(table, [further]) <= x, further, position)
    return p.minimum(position, keys.size - 1), p.equal(p.take(table, [position]), x)


@op(domain=ML)
def OneHotEncoder(
    x: Tensor, *, cats_int64s: tuple[int, ...] = (), cats_strings: object = (), zeros: int = 1
) -> Tensor:
    if not cats_int64s or len(set(cats_int64s)) < len(cats_int64s):
        raise Decline("its categories must be different integers")
    # ORT's cast leaves what is no int64 to the CPU. Here, that is no category.
    code, categories = p.cast(x, DType.int64), np.array(cats_int64s)
    if x.dtype.is_float:
        code = p.where(abs(x) < 2.0**63, code, -(2**63))
    if not zeros:
        code = p.check(code, _search(code, np.sort(categories))[1], "a category is unknown")
    return p.cast(p.equal(p.unsqueeze(code, [x.rank]), p.constant(categories)), DType.float32)


def _listed(tensor: Initializer | None, ints: tuple[int, ...], floats: tuple[float, ...]) -> Array:
    if ints or floats or tensor is None:
        return np.array(ints, np.int64) if ints else np.array(floats, np.float32)
    return tensor.read().ravel()


@op("LabelEncoder", domain=ML)
def _name_classes(
    x: Tensor,
    *,
    classes_strings: tuple[str, ...] = (),
    default_int64: int = -1,
    default_string: str = "_Unused",
) -> Tensor:
    count = len(classes_strings)
    index = p.where((x >= 0) & (x < count), x, count)
    return choose_strings((*classes_strings, default_string), index)


@op(domain=ML, since=2)
def LabelEncoder(
    x: Tensor,
    *,
    keys_int64s: tuple[int, ...] = (),
    keys_floats: tuple[float, ...] = (),
    keys_tensor: Initializer | None = None,
    values_int64s: tuple[int, ...] = (),
    values_floats: tuple[float, ...] = (),
    values_strings: tuple[str, ...] = (),
    values_tensor: Initializer | None = None,
    default_int64: int = -1,
    default_float: float = -0.0,
    default_string: str = "_Unused",
    default_tensor: Initializer | None = None,
    node: Node,
) -> Tensor:
    keys = _listed(keys_tensor, keys_int64s, keys_floats)
    values = _listed(values_tensor, values_int64s, values_floats)
    if None in node.attributes.values():
        raise Decline("it holds a tensor of strings: leave it to ORT, or list them")
    if keys.dtype != x.dtype.storage or not 0 < keys.size == len(values_strings or values):
        raise Decline("it needs keys of its input's type, and a value for each")
    # The first of equal keys counts. A NaN sorts last, and is a key only from version 4 on.
    unique, firsts = np.unique(keys, return_index=True)
    numbers = unique[unique == unique]
    index, default = p.full(x.shape, keys.size, DType.int64), keys.size
    if numbers.size:
        position, is_found = _search(x, numbers)
        index = p.where(is_found, p.take(p.constant(firsts, DType.int64), [position]), default)
    if numbers.size < unique.size and node.version >= 4:
        index = p.where(p.equal(x, x), index, int(firsts[-1]))
    if values_strings:
        return choose_strings((*values_strings, default_string), index)
    fallback = default_float if values.dtype.kind == "f" else default_int64
    last = [fallback] if default_tensor is None else default_tensor.read().ravel()[:1]
    if not len(last):
        raise Decline("its default_tensor is empty")
    return p.take(p.constant(np.append(values, np.array(last, values.dtype))), [index])
