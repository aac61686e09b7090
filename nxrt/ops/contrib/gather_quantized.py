"""Embedding tables that stay packed: only the chosen elements are dequantized."""

from __future__ import annotations

from nxrt import primitives as p
from nxrt.dtypes import DType
from nxrt.errors import Decline, ShapeError
from nxrt.ops.casts import widen
from nxrt.ops.gather import Gather
from nxrt.ops.registry import op
from nxrt.primitives import Tensor
from nxrt.primitives.blocks import repeat_blocks, unpack_bits
from nxrt.primitives.sub_byte import SubByteValue, decode, unwrap
from nxrt.shape import dim
from nxrt.shape.rules import normalize_axis, with_size


def _gathered(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    """Gather, on the packed bytes of a sub-byte constant if each of its rows starts on a byte."""
    if isinstance(x, SubByteValue) and x.packed is not None and axis < x.rank - 1:
        count, length = 8 // x.kind.bits, x.shape[-1]
        if length % count == 0:
            rows = Gather(p.reshape(x.packed, (*x.shape[:-1], length // count)), indices, axis=axis)
            return decode(unpack_bits(rows, x.kind.bits, length), x.kind)
    return Gather(unwrap(x), indices, axis=axis)


@op(domain="com.microsoft", sub_byte=True)
def GatherBlockQuantized(
    data: Tensor,
    indices: Tensor,
    scales: Tensor,
    zero_points: Tensor | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Tensor:
    axis, blocked = (normalize_axis(each, data.rank) for each in (gather_axis, quantize_axis))
    is_bytes, last = data.dtype is DType.uint8 and not isinstance(data, SubByteValue), data.rank - 1
    if is_bytes and bits not in (2, 4, 8):
        raise Decline(f"bits must be 2, 4 or 8, not {bits}")
    count = 8 // bits if is_bytes else 1
    if count > 1 and (blocked != last or axis == last):
        raise Decline("packed bytes must be quantized along the last axis, and gathered on another")
    if block_size < 0 or not (block_size or data.dtype.is_float):
        raise ShapeError(f"block_size cannot be {block_size}")
    if zero_points is not None and data.dtype.is_float:
        raise ShapeError("float data has no zero points")
    shape = with_size(data.shape, last, data.shape[last] * count)
    length = shape[blocked]
    table = with_size(shape, blocked, dim.ceil_divide(length, block_size) if block_size else 1)
    # Unlike Gather, ORT gives zeros for an index that is out of range.
    indices, rows = p.cast(indices, DType.int64), shape[axis]
    is_known = (indices >= -rows) & (indices < rows)
    indices = p.where(is_known, indices, 0)

    def per_element(x: Tensor, fields: int = 1) -> Tensor:
        """The scale or zero point of each gathered element. A byte of `x` holds `fields`."""
        if axis == blocked:
            block = p.checked_index(indices, length) / (block_size or length)
            return _gathered(x, block, axis)
        x = _gathered(x, indices, axis)
        x = unpack_bits(x, bits, table[last]) if fields > 1 else x
        if not block_size:
            return x
        place = blocked + (indices.rank - 1) * (blocked > axis)
        return repeat_blocks(x, block_size, length, place)

    codes = _gathered(data, indices, axis)
    steps = p.cast(unpack_bits(codes, bits, length) if count > 1 else codes, DType.float32)
    if zero_points is not None:
        wanted = with_size(table, last, dim.ceil_divide(table[last], count))
        p.with_shape(unwrap(zero_points), wanted, "zero_points")
        steps -= p.cast(per_element(zero_points, count), DType.float32)
    elif is_bytes:
        steps -= 2 ** (bits - 1)
    if data.dtype.is_float:
        repeats = [
            1 if d != blocked and n == 1 else table[d]
            for d, n in enumerate(scales.shape[: data.rank])
        ]
        scales = p.broadcast_to(p.with_shape(scales, repeats, "scales"), table)
    y = steps * widen(per_element(p.with_shape(scales, table, "scales")))
    is_known = p.reshape(is_known, (*indices.shape, *(1,) * (last - axis)))
    return p.cast(p.where(is_known, y, 0), scales.dtype)
