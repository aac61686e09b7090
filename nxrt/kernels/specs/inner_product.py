"""Float32 products with constant weights, on a CPU whose adders work beside its multipliers."""

from dataclasses import replace
from typing import Annotated

from nxrt.dtypes import DType
from nxrt.kernels.specs import Function, Hint, In, Prefetched, Size, Table
from nxrt.kernels.specs.gemm import Gemm
from nxrt.program import Kernel
from nxrt.shape.dim import Dim, clamp
from nxrt.target import Target


class InnerProduct(Gemm):
    """`a @ b` by Winograd's inner product. Each run of a row of `a` is whole chunks."""

    dtype, tile_rows, chunk = DType.float32, 4, 8
    most_rows, block_depth, block_bytes = 160, 256, 240 << 10
    least_size = 96
    """The depth and the width from which it pays."""
    strip = 64
    """How many columns go to the epilogue at once."""

    right: DType  # float32, or the type of `MatmulHalves`

    a: In
    a_rows: Table
    segments: Table  # where each run starts in a row
    segment_length: Size
    b: Annotated[In, "right"]  # in panels
    terms: In  # the mean square of `b`, then the sums of its pairs: [blocks of depth, columns]
    out: Prefetched  # as in `Matmul`
    out_rows: Table
    out_itemsize: Size
    residual: Prefetched
    residual_rows: Table
    depth: Size
    block_length: Size  # of the depth
    finish_instructions: Hint

    def work(self, target: Target) -> tuple[Dim, Dim]:
        results = clamp(self.rows, self.tile_rows, self.block_rows) * self.block_columns
        steps = self.depth + self.finish_instructions
        return self.blocks(), 2 * results * steps // (5 * target.lanes(self.dtype))

    def kernel(self) -> Kernel:
        """A step has the same name in listings and profiles on every CPU."""
        name = "matmul" if self.right is self.dtype else "matmul_halves"
        return replace(super().kernel(), name=name)

    def build(self, target: Target) -> Function:
        from nxrt.kernels.cpu.gemm.inner_product import inner_product

        return inner_product(self, target)
