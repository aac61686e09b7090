"""The products of a mixture of experts."""

from typing import Annotated

from nxrt.dtypes import DType
from nxrt.kernels.specs import Function, In, Indices, Out, Size, Spec
from nxrt.kernels.specs.gemm import BlockCoded
from nxrt.shape.dim import Dim, minimum
from nxrt.target import Target


class Experts(Spec):
    """Row `r` of `out` is row `r // share` of `a` times the matrix `choices[r]`.

    An item is one panel of every matrix that was chosen, so items are equal whatever the choices.
    """

    most_rows = 96
    left: DType
    right: DType
    vectors: int

    out: Annotated[Out, DType.float32]  # its rows are whole panels
    a: Annotated[In, "left"]
    choices: Indices
    b: Annotated[In, "right"]
    routes: Size
    share: Size
    row_length: Size  # of `a`
    experts: Size
    panels: Size  # of each expert
    lines: Size  # of each panel

    def work(self, target: Target) -> tuple[Dim, Dim]:
        rows = self.routes + 3 * minimum(self.routes, self.experts)
        return self.panels, rows * self.row_length * self.vectors // 2

    def build(self, target: Target) -> Function:
        from nxrt.kernels.cpu.gemm.experts import experts

        return experts(self, target)


class BlockwiseExperts(Experts, BlockCoded):
    """`b` holds codes, and a line is a 32-bit word for each column."""
