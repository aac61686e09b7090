"""Operations that no other primitive expresses. `p.call` asks for one; the device picks a kernel.

Each docstring starts with the inputs and the results, in order. All are row-major. A name on both
sides is updated: the result starts as a copy of the input.
"""

from typing import Any, NamedTuple

from nxrt.shape.dim import Dim, Expr


class TopIndices(NamedTuple):
    """`x -> indices`: the best of each row first. The earlier of equals wins; NaN is largest."""

    largest: bool


class Scatter(NamedTuple):
    """`x, rows, new -> x`: `x[rows[i]] = new[i]` in order, with `axes` axes of `x` flattened."""

    axes: int
    separate: int  # updates that differ along this many leading axes never meet
    combine: str  # an elementwise operation, or empty to overwrite
    distinct: bool  # whether no two updates meet at all


class Unpool(NamedTuple):
    """`places, new -> y`: zeros, with `new` at the flat positions `places`."""


class Scan(NamedTuple):
    """`x -> y`: a running "add" or "multiply", strictly in order."""

    operation: str
    axis: int
    exclusive: bool
    reverse: bool


class Count(NamedTuple):
    """`terms -> y`: starts from `terms[0]`, and adds `terms[1]` for each further element."""


class Determinant(NamedTuple):
    """`matrices -> matrices, determinants`, in float64. The first result is only a work area."""


class Fourier(NamedTuple):
    """`x, roots -> y`: the first bins of the unscaled DFT along axis -2, of a 7-smooth length."""

    inverse: bool


class AlignRegions(NamedTuple):
    """`x, images, first, size, samples -> y`: RoiAlign, with channels last.

    The last three inputs are `[regions, (y, x)]`: a corner, a bin's size and its count of samples.
    """

    largest: bool  # the largest weighted corner of any sample, as ONNX defines it, not the mean


class MaxRegions(NamedTuple):
    """`x, images, top, bottom, left, right -> y`: the largest pixel within a bin's edges, or 0."""


class Recurrence(NamedTuple):
    """`state, memory, inputs, weights, extras, lengths -> state, memory, y`: RNN, GRU or LSTM.

    States are `[directions, batch, hidden]`, `inputs` `[steps, batch, directions * gates * hidden]`
    and `weights` `[directions, gates, hidden, hidden]`. `extras`, `[directions, 3 or 1, hidden]`,
    are LSTM's peepholes, or the bias that GRU's reset gate multiplies.
    """

    cell: str
    activations: tuple[Any, ...]  # each function's name and parameters, by direction if they differ
    clip: float | None
    keeps_nan: bool  # if not, clipping turns a NaN into the upper bound
    variant: bool  # `input_forget` or `linear_before_reset`
    has_peepholes: bool
    reverse: int


class LinearAttention(NamedTuple):
    """`q, k, v, past, decay, beta, scale -> y, present`, as `ops.linear_attention` lays out."""

    gated: bool
    delta: bool


class DeltaNet(NamedTuple):
    """`state, q, k, v, decay, beta, q . k, offsets -> state, y, deltas`, for packed sequences."""

    delta: bool
    records: bool  # whether `deltas` is written


class ExtendCache(NamedTuple):
    """`past, new, starts, ends -> present`, as in `ops.contrib.group_query.extend_cache`.

    Unless it `grows`, one more input comes first: the past that `present` updates.
    """

    used: Dim
    grows: bool
    keeps_padding: bool


class ExtendWindow(NamedTuple):
    """`past, past, new, starts, ends, drops -> present`: an `ExtendCache` that does not grow.

    It first evicts the oldest `drops` rows of each batch entry, and moves the others to the front.
    """

    used: Dim


class ExpertProduct(NamedTuple):
    """`a, choices, weights[, scales[, zeros]] -> y`: each row times the matrices that it chose.

    `choices` is `[rows, k]`, and `y` has `k` rows for each of `a`. The rest are constants of
    `[experts, columns, ...]`. Each expert's are as in `BlockWeights`, or else floats.
    """

    bits: int = 0  # of each code, or 0 for floats
    block_size: int = 0  # 0 for one scale in each column
    rounds_input: bool = False


class FillSlots(NamedTuple):
    """`cache, new, slots -> cache`: writes each token to its slot in order, unless that is -1."""


class Owners(NamedTuple):
    """`offsets -> owners`: the number of the packed sequence that each token belongs to."""

    batch: Dim


class FindSpans(NamedTuple):
    """`flags -> count, spans, rows, sequences, tokens`: packs the needed tokens of a batch.

    Each sequence keeps one span of its tokens: `spans` has its start, its end and its first packed
    row. `rows` has each token's packed row, or -1, and the last two results invert that.
    """

    total: Expr  # a measured size, which takes the value in `count`


class RaggedAttention(NamedTuple):
    """`q, k, v, offsets, pasts, table, sinks, bias -> y`: attention within packed sequences.

    `q`, scaled already, and `y` are `[key heads, tokens, group, width]`. `k` and `v` are
    `[*slots, key heads, width]`. `table` has each sequence's pages, or else its first slot.
    `bias` is `[batch or 1, heads or 1, keys, queries]`.
    """

    page_size: Dim | None
    biased: bool
    softcap: float
    before: int  # how many positions a query sees before its own
    after: int


class Forest(NamedTuple):
    """`x, *tables -> y`: a tree ensemble's sums, from the tables of `ops/trees/tables.py`."""

    combine: str  # "add", "minimum" or "maximum"
    is_ranked: bool  # whether a block of rows tests every branch, or else walks
    rank_tables: int  # if not 0, one row does so too


class Couple(NamedTuple):
    """`pairs -> y`: each class's probability, from the chance that the first of each pair wins."""


class External(NamedTuple):
    """A user's kernel or a plugin's, which gets its results, its inputs and then `numbers`.

    A `Control` has one with no `code`, since the executor runs its bodies.
    """

    name: str
    code: Any
    numbers: tuple[Dim | tuple[Dim, ...], ...]
    items: Dim
    cycles: Dim
