"""The loops of the generated kernels that write and read the ring of `depthwise.py`."""

from __future__ import annotations

from collections.abc import Iterator

from nxrt.dtypes import DType
from nxrt.kernels.dsl.arithmetic import minimum, multiply_add
from nxrt.kernels.dsl.iteration import blocks, sliding
from nxrt.kernels.dsl.memory import load, store
from nxrt.kernels.dsl.shuffles import pinned
from nxrt.kernels.dsl.unroll_and_jam import Progression, Unrolled
from nxrt.kernels.dsl.values import Pointer, Span, Value, Variable, current_target, loop
from nxrt.kernels.specs.depthwise import LINE

_LINE_BITS = LINE.bit_length() - 1


def store_in_ring(pixel: Pointer, plane: Value, channel: Value, values: Value) -> None:
    """Stores whole vectors, since the ring has room for the lanes past the last channel."""
    store(pixel + ((channel >> _LINE_BITS) * plane + (channel & LINE - 1)), values)


def _add_row(sums: list[Variable], row: Pointer, taps: Pointer, across: tuple[int, ...]) -> None:
    """One row of each window. Neighbouring windows share their loads."""
    span = Span(current_target().lanes(DType.float32))
    weights = [load(taps + tap * LINE, span) for tap in range(across[0])]
    for place, readers in sliding(len(sums), *across):
        values = load(row + place * LINE, span)
        for turn, tap in readers:
            sums[turn].value = multiply_add(values, weights[tap], sums[turn].value)


def window_sums(
    ring: Pointer,
    plane: Value,
    taps: Pointer,
    rows: Pointer,
    box: tuple[Value, Value, Value, Value, Value, Value],
    down: tuple[Value, Value, Value],
    across: tuple[int, int, int],
    turns: int,
    multiple: int,
) -> Iterator[tuple[Value, Progression, Value, Span, Unrolled]]:
    """Yields (row, columns, channel, span, sums) for `turns` neighbouring outputs at a time.

    `box` bounds the rows, columns and channels, whose count `multiple` divides. `down` and `across`
    are the window's size, stride and dilation. `rows` has the offset of each row in a plane.
    """
    top, bottom, left, right, first, last = box
    (height, row_stride, row_dilation), (width, stride, _) = down, across
    lanes = current_target().lanes(DType.float32)
    zero = top.constant(0, DType.float32).spread(lanes)
    with loop(0, last - first, LINE) as line, loop(top, bottom) as y:
        pixels, line_taps = ring + (line >> _LINE_BITS) * plane, taps + line * height * width
        starts = rows + (y - top) * row_stride
        for x in blocks(left, right, turns):
            with loop(0, minimum(last - first - line, top.constant(LINE)), lanes) as lane:
                corner = pixels + ((x.first - left) * (stride * LINE) + lane)
                sums = [Variable(zero) for _ in range(len(x))]
                with loop(0, height) as i:
                    row = pinned(corner + load(starts + i * row_dilation))
                    _add_row(sums, row, line_taps + (i * (width * LINE) + lane), across)
                channel = first + line + lane
                span = Span(lanes, last - channel if multiple % lanes else None)
                yield y, x, channel, span, Unrolled([total.value for total in sums])
