"""Matrix products and convolutions."""

import math
from typing import Annotated

from nxrt.dtypes import DType
from nxrt.kernels.specs import Callback, Function, Hint, In, Out, Prefetched, Size, Spec, Table
from nxrt.shape.dim import Dim, ceil_divide, clamp, minimum
from nxrt.target import WINOGRAD_POINTS, Target, depth_group


class Gemm(Spec):
    """An item is a block of the result. Its sums stay in the thread's scratch for `finish`."""

    most_rows = 144
    block_bytes = 72 << 10
    copied_bytes = 32 << 10
    """For a panel of the right operand that is copied or decoded during the run."""

    finish: Callback  # the epilogue, which stores the block
    rows: Size
    columns: Size
    block_rows: Size
    block_columns: Size

    def blocks(self) -> Dim:
        row_blocks = ceil_divide(self.rows, self.block_rows)
        return row_blocks * ceil_divide(self.columns, self.block_columns)


class Matmul(Gemm):
    """`a @ b`, for a batch of matrices.

    A row of `a` is `segment_count` runs of `depth` elements: one run for a matrix, and one for
    each line of a convolution's window. The tables of batches and rows are for `offset_at`.
    """

    left: DType
    right: DType
    dtype: DType  # of the sums
    packed: bool  # if `b` is not in panels, each panel is copied when it is needed
    vectors: int  # the width of a panel

    a: Annotated[In, "left"]
    a_batches: Table
    a_rows: Table
    segments: Table  # where each run starts in a row
    b: Annotated[In, "right"]
    b_batches: Table
    b_row_stride: Size
    b_column_stride: Size
    out: Prefetched  # what the epilogue writes, and below what it adds; their tables count bytes
    out_rows: Table
    out_itemsize: Size
    residual: Prefetched
    residual_rows: Table
    segment_count: Size
    depth: Size
    block_segments: Size
    block_depth: Size
    batch: Hint
    finish_instructions: Hint

    def work(self, target: Target) -> tuple[Dim, Dim]:
        # Few rows wait on memory rather than on arithmetic.
        rows = clamp(self.rows, target.with_tile(self.vectors).tile_rows, self.block_rows)
        steps = self.segment_count * self.depth // depth_group(self.left) + self.finish_instructions
        cycles = rows * self.block_columns * steps // (2 * target.lanes(self.dtype))
        return self.batch * self.blocks(), cycles

    def build(self, target: Target) -> Function:
        from nxrt.kernels.cpu.gemm.matmul import matmul

        return matmul(self, target)


class MatmulHalves(Matmul):
    """A float32 product whose weights are stored in 16 bits. It sums as `Matmul` does."""

    few_rows = 2
    """So few widen the weights in registers. More share a widened copy of each panel."""


class MatmulI16(Matmul):
    """A float32 product on int16. Each row and column has a scale for each block of the depth.

    The kernel rounds `a`. `b` is `ScaledPanels`, and `b_column_stride` their stored depth.
    """

    most_rows, most_columns, most_depth = 96, 384, 384
    block_bytes = 4 * most_rows * most_columns
    row_room = most_depth + 96
    """The codes of a row, and the zeros that its last vectors may write past them."""
    left_norm, right_norm = 32_750, 65_500
    """The norms of a block's codes, before rounding adds at most 20. Their product is then under
    2**31, and by Cauchy-Schwarz so is every partial sum."""


class BlockCoded(Spec):
    """A product whose weights are panels of 32-bit words of codes, and tables for their blocks."""

    left: DType  # float32, or int8 as `RoundRuns` writes it
    code: str
    bits: int
    block_words: int
    run_words: int  # how many are summed before their scale is applied; at most a block
    scale_type: DType
    zero_type: DType
    has_zeros: bool  # if not, the zero point is the middle code
    vectors: int

    scales: Annotated[In, "scale_type"]
    zeros: Annotated[In, "zero_type"]


class Blockwise(Gemm, BlockCoded):
    """`a @ b`, where `b` is block-quantized."""

    a: Annotated[In, "left"]
    a_rows: Table
    codes: Annotated[In, DType.uint8]
    words: Size  # in one column

    def work(self, target: Target) -> tuple[Dim, Dim]:
        rows = minimum(self.rows, self.block_rows) + 3
        terms = rows * self.block_columns * self.words * (32 // self.bits)
        per_cycle = target.lanes(DType.float32) * (4 if self.left is DType.int8 else 2)
        return self.blocks(), terms // per_cycle

    def build(self, target: Target) -> Function:
        from nxrt.kernels.cpu.gemm.blockwise import blockwise

        return blockwise(self, target)


class RoundRuns(Spec):
    """An item is `size` floats, which become `size` int8s, their scale, and a word for the zeros.

    That is their scaled sum. If all weights have one `zero`, it is what the integer sums start
    from instead, which saves the product a step.
    """

    size: int
    per_byte: int  # how many codes a byte of the weights holds
    zero: int  # or 0 if they have a table of them

    out: Annotated[Out, DType.int8]
    x: Annotated[In, DType.float32]
    runs: Hint

    def work(self, target: Target) -> tuple[Dim, Dim]:
        return self.runs, self.size

    def build(self, target: Target) -> Function:
        from nxrt.kernels.cpu.gemm.blockwise import round_runs

        return round_runs(self, target)


class Winograd(Gemm):
    """A 3 x 3 convolution of a channels-last image. A row is a tile, and a column a filter."""

    dtype = DType.float32
    out_of_memory: int  # the number of that error
    vectors: int

    outputs: Size  # the side of the square of results that one tile gives
    is_transformed: Size  # if 0, the tile is large and each item transforms the plain panels
    transformed: In  # panels of weights for each point
    weights: In  # the plain panels
    gains: In
    image: In
    image_stride: Size
    row_stride: Size
    pixel_stride: Size
    height: Size
    width: Size
    channels: Size
    pad_top: Size
    pad_left: Size
    out_height: Size
    out_width: Size
    out: Prefetched  # as in `Matmul`
    out_rows: Table
    out_itemsize: Size

    @staticmethod
    def factors(outputs: int) -> list[list[float]]:
        """The matrix `G`, which takes three taps to their value at each point."""
        finite = [0, *(sign * x for x in WINOGRAD_POINTS[outputs] for sign in (1, -1))]
        gaps = (math.prod(x - other for other in finite if other != x) for x in finite)
        rows = ([x**k / gap for k in range(3)] for x, gap in zip(finite, gaps, strict=True))
        return [*rows, [0, 0, 1]]

    def work(self, target: Target) -> tuple[Dim, Dim]:
        points = (self.outputs + 2) * (self.outputs + 2)
        terms = points * self.block_rows * self.block_columns * self.channels
        return self.blocks(), terms // (2 * target.lanes(self.dtype))

    def build(self, target: Target) -> Function:
        from nxrt.kernels.cpu.gemm.winograd import winograd

        return winograd(self, target)
