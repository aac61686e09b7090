"""The CUDA kernels. An item is a block of threads, and scratch space is its shared memory.

Most touch global memory through generated functions, which `build` gets in place of a target.
The arguments of those functions follow the kernel's own in `args`.
"""

from typing import Any

from nxrt.dtypes import DType
from nxrt.kernels.specs import Function, Hint, In, Indices, InOut, Out, Size, Spec
from nxrt.shape.dim import Dim, ceil_divide, floor_divide, minimum


class CudaSpec(Spec):
    framed = False
    threads: int

    def blocks(self) -> Dim:
        raise NotImplementedError


class Elements(CudaSpec):
    """`put(i, compute(i))`. Neighbouring threads take neighbouring elements, `each` in turn."""

    each: int
    dtype: DType
    count: Size

    def blocks(self) -> Dim:
        return ceil_divide(self.count, self.threads * self.each)

    def build(self, generated: Any) -> Function:
        from nxrt.kernels.cuda.loops import elements

        return elements(self, generated)


class Rows(CudaSpec):
    """`run_row(i)`. `lanes` threads, `1 << halvings`, reduce a row together, and then write it."""

    are_columns: bool  # if so, neighbouring threads take neighbouring rows
    halvings: Size
    count: Size
    lanes: Hint
    length: Hint

    def blocks(self) -> Dim:
        in_block = floor_divide(self.threads, self.lanes)
        return ceil_divide(self.count, in_block) * minimum(self.length, 1)

    def build(self, generated: Any) -> Function:
        from nxrt.kernels.cuda.loops import rows

        return rows(self, generated)


class _Product(CudaSpec):
    """`finish(left @ right)`. `_along_` says which way memory runs, so that accesses coalesce."""

    each: int
    dtype: DType
    stretch: int  # if not 0, sums restart after this depth, so that small terms are not lost
    right_along_depth: bool

    rows: Size
    columns: Size
    depth: Size
    batch: Hint


class FewRows(_Product):
    """A block takes `each` rows by `width` columns, and its threads share out the depth."""

    width: int

    def blocks(self) -> Dim:
        strips = ceil_divide(self.rows, self.each) * ceil_divide(self.columns, self.width)
        return self.batch * strips

    def build(self, generated: Any) -> Function:
        from nxrt.kernels.cuda.matmul import few_rows

        return few_rows(self, generated)


class Tiled(_Product):
    """`side` by `side` threads keep `each` by `each` sums apiece, over slabs in shared memory."""

    side: int
    slab_depth: int
    left_along_depth: bool
    result_along_rows: bool

    def blocks(self) -> Dim:
        tile = self.side * self.each
        return self.batch * ceil_divide(self.rows, tile) * ceil_divide(self.columns, tile)

    def build(self, generated: Any) -> Function:
        from nxrt.kernels.cuda.matmul import tiled

        return tiled(self, generated)


class Attention(CudaSpec):
    """A warp of `lanes` threads takes `each` queries, and a lane one key of the block's tile.

    The keys are cut into `parts`, each for a block. With several, `MergeParts` must follow.
    """

    lanes: int
    each: int
    room: int  # a multiple of `lanes` that bounds `width`
    dtype: DType
    zero_nan: bool

    queries: Size
    keys: Size
    depth: Size
    width: Size
    batch: Size
    parts: Size
    partial: InOut  # for each query and part: the peak, the total, and `width` sums

    def blocks(self) -> Dim:
        strips = ceil_divide(self.queries, self.threads // self.lanes * self.each)
        return self.batch * strips * self.parts * minimum(self.width, 1)

    def build(self, generated: Any) -> Function:
        from nxrt.kernels.cuda.attention import attention

        return attention(self, generated)


class MergeParts(Attention):
    """A thread finishes one element from its partial sums."""

    def blocks(self) -> Dim:
        return ceil_divide(self.batch * self.queries * self.width, self.threads)

    def build(self, generated: Any) -> Function:
        from nxrt.kernels.cuda.attention import merge_parts

        return merge_parts(self, generated)


class _CacheUpdate(CudaSpec):
    """`parts` blocks share out one head's elements."""

    dtype: DType
    present: Out
    starts: Indices
    heads: Size
    held: Size
    width: Size
    parts: Size
    batch: Hint

    def blocks(self) -> Dim:
        return self.batch * self.heads * self.parts


class ExtendCache(_CacheUpdate):
    """Writes the rows from `starts` up to `used`. If it `grows`, it copies the earlier ones too."""

    grows: bool
    keeps_padding: bool
    past: In
    new: In
    ends: Indices
    tokens: Size
    used: Size

    def build(self, generated: Any) -> Function:
        from nxrt.kernels.cuda.caches import extend_cache

        return extend_cache(self)


class EvictRows(_CacheUpdate):
    """Moves `starts` rows to the front, from `drops` rows further on, `each` at a time."""

    each: int
    drops: Indices

    def build(self, generated: Any) -> Function:
        from nxrt.kernels.cuda.caches import evict_rows

        return evict_rows(self)


class ScatterRows(CudaSpec):
    """`out[rows[i]] = new[i]` for distinct rows, with a thread for each element."""

    dtype: DType
    out: InOut
    rows: Indices
    new: In
    length: Size
    width: Size
    count: Size

    def blocks(self) -> Dim:
        return ceil_divide(self.count * self.width, self.threads)

    def build(self, generated: Any) -> Function:
        from nxrt.kernels.cuda.caches import scatter_rows

        return scatter_rows(self)
