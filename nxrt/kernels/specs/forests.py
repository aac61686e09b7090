"""Tree ensembles, whose tables `ops/trees/tables.py` writes, and the probabilities of an SVM."""

from typing import Annotated, Any

from nxrt.dtypes import DType
from nxrt.kernels.specs import Function, Hint, In, Out, Scratch, Size, Spec
from nxrt.shape import dim
from nxrt.shape.dim import Dim
from nxrt.target import Target

STREAMS = 16
"""How many walks go on at once, so that each waits for its loads while the others work."""
RANKED_ROWS = 128
"""How many rows a column of ranks holds."""
BUCKET = 16
"""A rank is found by counting among this many bounds, twice."""
TREE_LANES = 32
"""How many trees one row tests at once."""
TABLE = 16
"""How many of one row's ranks a byte shuffle chooses among."""

Keys = Annotated[Any, "input", "key_type"]
Numbers = Annotated[In, DType.int32]


def leaf_lanes(width: int) -> int:
    """The length of the vectors that add a leaf's `width` values to a row's sums."""
    return min(1 << (width - 1).bit_length(), 8)


class Forest(Spec):
    """`y[row] = combine(values[leaf that the row reaches] for each tree)`, in the trees' order.

    An item is a block of rows. `ops/trees/nodes.py` explains keys and chains.
    """

    dtype: DType
    key_type: DType
    combine: str
    identity: float
    lanes: int
    is_ranked: bool  # whether a block of several rows runs `tests`, or else walks `nodes`
    rank_tables: int  # if not 0, one row runs `across`, with its ranks in so many tables

    y: Out
    x: In
    features: Numbers  # those that any branch tests
    nodes: Keys
    """Records: a place among a row's keys, an interval's start and length, and the next record.

    A key inside the interval takes the record after that one. The roots come first. A leaf has a
    length of 0, its chain for a start, and itself as the next.
    """
    trees: Numbers
    """For each: its first target and chain, its end in `tests` or else `nodes`, and in `across`."""
    values: In  # `[chains, width]`
    columns: Numbers  # for each: a feature, and where its bounds start
    bounds: Keys  # for each column: the last bound of each bucket, then the buckets
    tests: Numbers
    """For each, a column's offset and four signed bytes: `chain, other, shift, limit`.

    Rows in `chain` go to `other` if `rank + shift <= limit`. Chains count from the tree's first.
    """
    across: Annotated[In, DType.int8]
    """The same tests as `[steps, 5, TREE_LANES]`, with a tree in each lane, group after group."""
    rows: Size
    block: Size
    row_length: Size
    targets: Size
    width: Size
    feature_count: Size
    column_count: Size
    tree_count: Size
    row_cycles: Hint

    errors = ("out of memory for a block of rows",)

    def work(self, target: Target) -> tuple[Dim, Dim]:
        return dim.ceil_divide(self.rows, self.block), self.block * self.row_cycles

    def build(self, target: Target) -> Function:
        from nxrt.kernels.cpu.forests import forest

        return forest(self, target)


class Couple(Spec):
    """An item is a row: `y[classes]` from the probability that each pair's first class wins."""

    dtype = DType.float32

    y: Out
    pairs: In
    room: Scratch = None
    rows: Hint
    classes: Size

    def scratch(self) -> Dim:
        return self.rows * self.classes * (self.classes + 1)

    def work(self, target: Target) -> tuple[Dim, Dim]:
        return self.rows, 50 * self.classes * self.classes

    def build(self, target: Target) -> Function:
        from nxrt.kernels.cpu.coupling import couple

        return couple
