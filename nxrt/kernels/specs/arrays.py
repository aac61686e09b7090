"""Selection, scatters, scans, transforms and pooling. `primitives/calls.py` defines each result."""

from typing import Annotated

from nxrt.dtypes import DType
from nxrt.kernels.specs import Function, Hint, In, Indices, InOut, Out, Scratch, Size, Spec
from nxrt.shape.dim import Dim, ceil_divide, less, minimum, select
from nxrt.target import Target


class TopIndices(Spec):
    """An item is a row, or `block` short rows. It compares `block` elements at once."""

    block = 16
    longest_short_row = 192
    dtype: DType
    largest: bool

    indices: Annotated[Out, DType.int64]
    workspace: Annotated[Scratch, DType.int64] = None
    x: In
    length: Size
    count: Size
    room: Size  # in entries, for the best and their contenders: over `count` by a block or more
    rows: Size
    in_lanes: Size  # whether the rows are short, and at least `block`

    def scratch(self) -> Dim:
        return 4 * self.rows * self.room

    def work(self, target: Target) -> tuple[Dim, Dim]:
        items = select(self.in_lanes, self.rows // self.block, self.rows) * less(0, self.count)
        inserting = self.length * (24 + 4 * self.count)
        return items, select(self.in_lanes, inserting, self.length // 2 + 200 * self.count)

    def build(self, target: Target) -> Function:
        from nxrt.kernels.cpu.topk import top_indices

        return top_indices(self, target)


class Scatter(Spec):
    """An item is one band of the `length` rows, for one group of `count` updates."""

    errors = ("an index is out of range",)
    dtype: DType
    combine: str
    single: bool  # whether a row is one element

    out: InOut
    rows: Indices
    new: In
    length: Size
    count: Size
    width: Size
    bands: Size  # a power of two: the low bits of a row's index give its band
    groups: Hint

    def work(self, target: Target) -> tuple[Dim, Dim]:
        return self.groups * self.bands, self.count * (self.width // 2 + 4) // self.bands + 4

    def build(self, target: Target) -> Function:
        from nxrt.kernels.cpu.scatter import scatter

        return scatter(self, target)


class Unpool(Spec):
    """One item, so that the thread that writes the zeros still has them in its cache."""

    errors = Scatter.errors
    dtype: DType

    out: Out
    places: Indices
    new: In
    length: Size
    count: Size

    def work(self, target: Target) -> tuple[Dim, Dim]:
        return 1, 2 * self.count + self.length // 4

    def build(self, target: Target) -> Function:
        from nxrt.kernels.cpu.scatter import unpool

        return unpool(self, target)


class ScanRows(Spec):
    """An item is `block` of the `lines` rows."""

    block = 8
    dtype: DType
    operation: str
    exclusive: bool
    reverse: bool

    y: Out
    x: In
    lines: Size
    length: Size
    matrices: Hint

    def work(self, target: Target) -> tuple[Dim, Dim]:
        items = self.matrices * ceil_divide(self.lines, self.block) * less(0, self.length)
        return items, self.length * minimum(self.lines, self.block)

    def build(self, target: Target) -> Function:
        from nxrt.kernels.cpu.cumulative import scan_rows

        return scan_rows(self, target)


class ScanColumns(ScanRows):
    """An item is `block` of the `lines` columns of one matrix."""

    block = 512

    def build(self, target: Target) -> Function:
        from nxrt.kernels.cpu.cumulative import scan_columns

        return scan_columns(self, target)


class Count(Spec):
    dtype: DType

    y: Out
    terms: In
    length: Size

    def work(self, target: Target) -> tuple[Dim, Dim]:
        return 1, 4 * self.length

    def build(self, target: Target) -> Function:
        from nxrt.kernels.cpu.cumulative import count

        return count


class Determinant(Spec):
    """An item is a matrix, which the elimination overwrites."""

    dtype: DType

    matrices: InOut
    results: Annotated[Out, DType.float64]
    size: Size
    batch: Hint

    def work(self, target: Target) -> tuple[Dim, Dim]:
        return self.batch, self.size * self.size * (self.size // 16 + 8)

    def build(self, target: Target) -> Function:
        from nxrt.kernels.cpu.determinant import determinant

        return determinant(self, target)


class Fourier(Spec):
    """An item is `block` rows, where `block` is the lesser of `rows` and `most_rows`."""

    most_rows = 8
    dtype: DType

    y: Out
    workspace: Scratch = None
    x: In
    roots: In
    rows: Size
    block: Size
    length: Size
    parts: Size  # 1 for a real signal, 2 for a complex one
    bins: Size
    inverse: Size

    def scratch(self) -> Dim:
        return ceil_divide(self.rows, self.most_rows) * 4 * self.length * self.block

    def work(self, target: Target) -> tuple[Dim, Dim]:
        return ceil_divide(self.rows, self.most_rows), 12 * self.length * self.block

    def build(self, target: Target) -> Function:
        from nxrt.kernels.cpu.fourier import fourier

        return fourier(self, target)


class Regions(Spec):
    """An item is one row of bins of one region."""

    dtype: DType

    out: Out
    x: In
    images: Indices
    height: Size
    width: Size
    channels: Size
    bin_rows: Size
    bin_columns: Size
    regions: Hint

    def work(self, target: Target) -> tuple[Dim, Dim]:
        return self.regions * self.bin_rows, self.bin_columns * (self.channels * 4 + 200)


class AlignRegions(Regions):
    largest: bool
    first: In
    size: In
    samples: In

    def build(self, target: Target) -> Function:
        from nxrt.kernels.cpu.regions import align_regions

        return align_regions(self, target)


class MaxRegions(Regions):
    top: Indices
    bottom: Indices
    left: Indices
    right: Indices

    def build(self, target: Target) -> Function:
        from nxrt.kernels.cpu.regions import max_regions

        return max_regions(self, target)
