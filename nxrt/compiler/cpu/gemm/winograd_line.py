"""Decides where Winograd's method pays along one axis, and prepares its weights and its launch."""

from __future__ import annotations

from typing import cast

from nxrt import primitives as p
from nxrt.compiler.cpu.gemm.blocking import balanced_rows, even_share, fitting_tile
from nxrt.compiler.cpu.gemm.operands import address_of, finishing, walk_table, weight_address
from nxrt.compiler.cpu.gemm.panels import Panels
from nxrt.compiler.cpu.gemm.winograd import Winograd, is_ordinary
from nxrt.compiler.cpu.gemm.winograd_weights import ChannelGains, TransformedLine, tap_groups
from nxrt.compiler.fusion.scalars import Load
from nxrt.compiler.fusion.steps import MatMulStep
from nxrt.compiler.launch import Launch, launch_of
from nxrt.dtypes import DType
from nxrt.kernels.specs.winograd_line import WinogradLine as Spec
from nxrt.primitives import tensor as t
from nxrt.primitives.tensor import Tensor
from nxrt.primitives.views import buffered
from nxrt.shape import dim
from nxrt.shape.window import Window
from nxrt.target import Target

_LEAST_SPEEDUP = 1.25
_LEAST_FILTERS = 16
_FREE_LENGTH = 256
_LEAST_FREE_TAPS = 5
"""A free line may be short, and with fewer taps the weights would grow nearly fourfold."""
_SPREAD_CYCLES, _COLLECT_CYCLES, _GUARD_CYCLES = 20, 12, 100
"""For one tile: for each vector of channels, for each vector of filters, and once."""
_WEIGHT_CYCLES = 0.4
_BLOCK_OVERHEAD = 4
"""What reading the weights for one more block costs, in tiles."""
_MOST_WEIGHT = 1e10


class WinogradLine(Winograd):
    """Channels-last lines of pixels, convolved with constant `[taps * channels, filters]`."""


def _most_rows(channels: int, window: Window) -> int:
    """How many rows of interleaved tiles fit an item's scratch memory."""
    extra = tap_groups(window.size) * window.dilation
    if channels > Spec.most_channels or extra > Spec.most_extra_tiles:
        return 0
    fitting = Spec.inputs_room // (8 * (channels + 48)) - extra
    return min(fitting, Spec.most_tiles) // window.dilation


def _sliding_axis(x: t.Conv) -> int | None:
    """The only axis along which the window has taps, if the pixels of a line follow each other."""
    sliding = [d for d, w in enumerate(x.windows) if (w.size, w.before, w.after) != (1, 0, 0)]
    if len(sliding) != 1 or x.groups != 1 or any(w.stride != 1 for w in x.windows):
        return None
    return sliding[0] if all(size == 1 for size in x.shape[3 + sliding[0] :]) else None


def _pays(x: t.Conv, window: Window, target: Target, direct_speed: float) -> bool:
    (filters, channels), taps = cast(tuple[int, ...], x.inputs[1].shape[:2]), window.size
    lanes, length = target.lanes(DType.float32), window.count
    if taps < (3 if isinstance(length, int) else _LEAST_FREE_TAPS):
        return False
    most_tiles = _most_rows(channels, window) * window.dilation
    if channels < max(lanes, 16) or filters < _LEAST_FILTERS or most_tiles < target.tile_rows:
        return False
    length = length if isinstance(length, int) else _FREE_LENGTH
    tiles = -(-length // (Spec.outputs * window.dilation)) * window.dilation
    products, pairs = 6 * tap_groups(taps) + 1 + (taps - 1) // 4, channels * filters
    direct = taps * pairs * (length / (2 * lanes * direct_speed) + _WEIGHT_CYCLES)
    transforms = (channels * _SPREAD_CYCLES + filters * _COLLECT_CYCLES) / lanes + _GUARD_CYCLES
    own = products * pairs * (max(tiles, target.tile_rows) / (2 * lanes) + _WEIGHT_CYCLES)
    return (own + tiles * transforms) * _LEAST_SPEEDUP < direct


def expand_winograd_line(x: t.Conv, target: Target, direct_speed: float) -> Tensor | None:
    """For constant float32 weights. `direct_speed` is as in `choose_outputs`."""
    axis = _sliding_axis(x)
    if axis is None or not _pays(x, window := x.windows[axis], target, direct_speed):
        return None
    values = p.value_of(x.inputs[1])
    if not is_ordinary(values) or max(values.max(), -values.min()) > _MOST_WEIGHT:
        return None
    image, weights = (p.move_axis(source, 1, -1) for source in x.inputs)
    image = p.squeeze(image, range(axis + 2, image.rank - 1))
    batch, filters, *space = x.shape
    matrix = p.transpose(p.reshape(weights, (filters, window.size * image.shape[-1])), (1, 0))
    operands = buffered(image, whole_axes=image.rank, dense_axes=1), matrix
    shape = (batch, *space[: axis + 1], filters)
    y = WinogradLine(x.dtype, shape, operands, 0, 1, (window,), Spec.outputs)
    return p.move_axis(p.unsqueeze(y, range(axis + 2, x.rank - 1)), -1, 1)


def winograd_line_launch(step: MatMulStep, target: Target) -> Launch:
    product, pack = cast(WinogradLine, step.product), step.b
    assert not isinstance(pack, Load)
    [window], (*outer, out_length, columns) = product.windows, product.shape
    length, channels = product.source.shape[-2], cast(int, product.source.shape[-1])
    line_axes = step.rows[: len(step.rows) - (length != 1)]
    finish = finishing(step.epilogue, DType.float32, target)
    target = fitting_tile(target, DType.float32, columns, DType.float32)
    width, lines = target.tile_columns(DType.float32), dim.product(outer)

    rows = dim.ceil_divide(out_length, Spec.outputs * window.dilation)
    block_rows = even_share(rows, _most_rows(channels, window), 1)
    # Each block of columns transforms the pixels again, so only idle cores get one.
    parts = target.cores // dim.maximum(lines * dim.ceil_divide(rows, block_rows), 1)
    block_columns = dim.ceil_divide(columns, dim.maximum(parts, 1) * width) * width
    others = lines * dim.ceil_divide(columns, block_columns)
    overhead = -(-_BLOCK_OVERHEAD // window.dilation)
    block_rows = balanced_rows(rows, block_rows, 1, others, overhead, target.cores)

    forms = TransformedLine(window.size, width), Panels(width), ChannelGains(window.size)
    transformed, weights, gains = (weight_address(pack(form), DType.float32) for form in forms)
    spec = Spec(
        vectors=target.tile_vectors, finish=finish.closure,
        transformed=transformed, weights=weights, gains=gains, image=address_of(step.a),
        line_offsets=walk_table(line_axes, step.a.position), lines=lines,
        pixel_stride=0 if length == 1 else step.a.position.step(step.rows[-1]),
        length=length, out_length=out_length, channels=channels, before=window.before,
        taps=window.size, groups=tap_groups(window.size), dilation=window.dilation,
        rows=rows, columns=columns, block_rows=block_rows, block_columns=block_columns,
    )  # fmt: skip
    return launch_of(spec, target, finish.errors, finish.nodes)
