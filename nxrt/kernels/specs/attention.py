"""Attention, and the caches of keys and values that it reads."""

from enum import IntFlag
from typing import Annotated

from nxrt.dtypes import DType
from nxrt.kernels.specs import Callback, Function, Hint, In, Indices, InOut, Out, Size, Spec, Table
from nxrt.shape.dim import Dim, ceil_divide, minimum
from nxrt.target import Target


class _Attention(Spec):
    """`finish(softmax(adjust(q @ k)) @ v)`, for a batch of matrices."""

    dtype: DType
    zero_nan: bool
    has_mask: bool  # whether `adjust` can hide a block of keys whatever their scores

    adjust: Callback
    finish: Callback
    q: In
    q_batches: Table
    q_stride: Size
    k: In
    k_batches: Table
    k_stride: Size
    v: In
    v_batches: Table
    v_stride: Size
    queries: Size
    keys: Size
    depth: Size
    channels: Size
    batch: Hint


class Decoding(_Attention):
    """An item is `item_queries` queries, counted through the batch. Keys and values are rows."""

    most_queries = 8
    """So many can share one pass over their keys."""
    batch: Size
    item_queries: Size

    def work(self, target: Target) -> tuple[Dim, Dim]:
        per_key = 8 + 2 * (self.depth + self.channels) // target.lanes(self.dtype)
        items = ceil_divide(self.batch * self.queries, self.item_queries)
        return items, self.item_queries * (self.keys + 8) * per_key

    def build(self, target: Target) -> Function:
        from nxrt.kernels.cpu.attention.decoding import decoding

        return decoding(self, target)


class Attention(_Attention):
    """An item is `block_queries` queries, in panels that are `vectors` wide."""

    vectors: int
    k_step: Size  # between the elements of a key
    v_step: Size
    block_queries: Size

    def work(self, target: Target) -> tuple[Dim, Dim]:
        terms = (self.keys + 8) * (self.depth + self.channels + 24) * self.block_queries
        items = self.batch * ceil_divide(self.queries, self.block_queries)
        return items, terms // (2 * target.lanes(self.dtype))

    def build(self, target: Target) -> Function:
        from nxrt.kernels.cpu.attention.tiled import attention

        return attention(self, target)


class PackedAttention(Attention):
    """Each sequence attends within its span. `queries`, `keys` and `adjust` keep the padding.

    The operands and the result are `heads` matrices, with the spans one after another in them.
    """

    spans: Indices  # for each sequence: its start, its end, and its first row in those matrices
    heads: Size


class TokenFlags(IntFlag):
    NEEDED = 1
    BLIND = 2
    """As a query it sees no key clearly, so the hidden keys count for it."""
    UNSAFE = 4
    """Its row may not be finite, which would spread to the whole sequence."""
    REAL = 8
    """No mask marks it as padding. The spans do not depend on this."""


class FindSpans(Spec):
    """One item. A span is the whole sequence if a token in it is blind, or any token is unsafe."""

    dtype = DType.int64

    count: Out
    spans: Out
    rows: Out
    sequences: Out
    tokens: Out
    flags: Annotated[In, DType.uint8]
    batch: Size
    length: Size

    def work(self, target: Target) -> tuple[Dim, Dim]:
        return 1, 4 * self.batch * self.length

    def build(self, target: Target) -> Function:
        from nxrt.kernels.cpu.attention.spans import find_spans

        return find_spans


class RaggedAttention(Spec):
    """An item is a tile of the queries of one sequence that share a key head."""

    tile_rows, dtype = 64, DType.float32
    cache_type: DType
    paged: bool
    biased: bool
    softcap: float

    y: Out
    q: In
    k: Annotated[In, "cache_type"]
    v: Annotated[In, "cache_type"]
    offsets: Indices
    pasts: Indices
    table: Indices
    sinks: In
    bias: In
    batch: Size
    tiles: Size  # for each head
    heads: Size
    group: Size
    depth: Size
    channels: Size
    pages: Size
    page_size: Size
    before: Size
    after: Size
    bias_batch_stride: Size
    bias_head_stride: Size
    bias_key_stride: Size
    tokens: Hint

    def work(self, target: Target) -> tuple[Dim, Dim]:
        keys = self.pages * self.page_size // 2 if self.paged else self.tokens // self.batch
        rows = self.tokens * self.group // self.tiles + 4
        return self.heads * self.tiles, (keys + 8) * (self.depth + self.channels + 24) * rows // 16

    def build(self, target: Target) -> Function:
        from nxrt.kernels.cpu.attention.ragged import ragged_attention

        return ragged_attention(self, target)


class ExtendCache(Spec):
    """An item is `block` rows of one head."""

    block = 256
    dtype: DType
    grows: bool  # if not, `present` starts as a copy of the past, and `past` is only an address
    keeps_padding: bool

    present: Out
    past: In
    new: In
    starts: Indices
    ends: Indices
    heads: Size
    held: Size
    tokens: Size
    used: Size
    width: Size
    batch: Hint

    def work(self, target: Target) -> tuple[Dim, Dim]:
        rows = minimum(self.used if self.grows else self.tokens, self.block)
        return self.batch * self.heads * ceil_divide(self.used, self.block), rows * self.width // 2

    def build(self, target: Target) -> Function:
        from nxrt.kernels.cpu.attention.cache import extend_cache

        return extend_cache(self, target)


class ExtendWindow(ExtendCache):
    """An item is a whole head, since its rows first move `drops` places towards the front."""

    block = 1 << 40
    drops: Indices


class FillSlots(Spec):
    """An item is a head, so that of two tokens with one slot the last wins."""

    dtype: DType

    cache: InOut
    new: In
    slots: Indices
    tokens: Size
    heads: Size
    width: Size

    def work(self, target: Target) -> tuple[Dim, Dim]:
        return self.heads, self.tokens * (self.width // 4 + 8)

    def build(self, target: Target) -> Function:
        from nxrt.kernels.cpu.attention.cache import fill_slots

        return fill_slots


class Owners(Spec):
    """An item is a sequence."""

    out: Annotated[Out, DType.int64]
    offsets: Indices
    batch: Hint
    tokens: Hint

    def work(self, target: Target) -> tuple[Dim, Dim]:
        return self.batch, self.tokens // self.batch + 4

    def build(self, target: Target) -> Function:
        from nxrt.kernels.cpu.attention.cache import owners

        return owners
