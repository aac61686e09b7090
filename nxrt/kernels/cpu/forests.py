"""Finds each row's leaf in each tree, with no branch on the data, by walking or by testing.

A step down a tree is `record = next(record) + (key - start < length)`. Many walks go on at once,
so that none waits for its loads. One row goes down several trees at a time, and a block of rows
goes down one tree, several rows at a time.

Small trees are not walked. Each feature becomes its rank among the bounds that any branch compares
it with, which fits a byte. Then every branch is tested for all rows, a vector of bytes at a time:

    for each branch, parents first:  chain[(chain == its own) & (rank in its interval)] = other

For one row, the lanes are trees instead, and a byte shuffle gives each its branch's rank.

All methods add the leaves' values in the order of the trees, so they give the same bits.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
from llvmlite import ir

from nxrt.dtypes import DType
from nxrt.kernels.dsl import arithmetic
from nxrt.kernels.dsl.arithmetic import minimum
from nxrt.kernels.dsl.lanewise import lanewise
from nxrt.kernels.dsl.lookup import look_up_bytes
from nxrt.kernels.dsl.memory import load, on_stack, prefetch, store
from nxrt.kernels.dsl.scratch import allocate, release
from nxrt.kernels.dsl.values import (
    Pointer,
    Span,
    Value,
    Variable,
    branch,
    intrinsic,
    loop,
    repeat_while,
    when,
    where,
)
from nxrt.kernels.specs.forests import BUCKET, RANKED_ROWS, STREAMS, TABLE, TREE_LANES, Forest
from nxrt.target import Target

_RECORD = 4
_FIRST_TARGET, _FIRST_CHAIN, _TESTS_END, _ACROSS_END = range(4)
_TREES_AT_ONCE = 12
_UNSIGNED = {DType.int32: DType.uint32, DType.int64: DType.uint64}
_UNROLLED_ROWS = 8
_MOST_PREFETCHED = 64
"""With more features than this, a walk reads few of a row's keys."""
_LINE_BYTES, _LINES_PER_ROW = 64, 8


def _key(x: Value, dtype: DType) -> Value:
    bits, limits = x.bits(dtype), np.iinfo(dtype.storage)
    sign = bits >> limits.bits - 1
    key = ((bits & limits.max) ^ sign) - sign
    return where(x != x, limits.min, key)


def _count_at_most(bounds: Pointer, key: Value) -> Value:
    holds = load(bounds, Span(BUCKET)) <= key
    mask = Value(key.builder, key.builder.bitcast(holds.llvm, ir.IntType(BUCKET)), DType.uint16)
    return intrinsic("ctpop", mask.to(DType.int64))


def _number(table: Pointer, position: Value) -> Value:
    return load(table + position).to(DType.int64)


class _Block:
    """Emits the work on the rows from `first` on. `sums` and `keys` are the task's own memory."""

    def __init__(
        self, spec: Forest, args: Forest, first: Value, sums: Pointer, keys: Pointer
    ) -> None:
        self._spec, self._args, self._sums, self._keys = spec, args, sums, keys
        self._x, self._y = args.x + first * args.row_length, args.y + first * args.targets
        self._rows, self._stride = minimum(args.block, args.rows - first), _stride_of(args)
        self._combine = getattr(arithmetic, spec.combine)

    def clear(self) -> None:
        padded = where(self._args.block == 1, 1, (self._rows + STREAMS - 1) & -STREAMS)
        with loop(0, padded * self._stride) as i:
            store(self._sums + i, i.constant(self._spec.identity, self._spec.dtype))

    def write(self) -> None:
        with loop(0, self._rows) as row, loop(0, self._args.targets) as target:
            total = load(self._sums + (row * self._stride + target))
            store(self._y + (row * self._args.targets + target), total)

    def _key_at(self, row: Value, feature: Value) -> Value:
        return _key(load(self._x + (row * self._args.row_length + feature)), self._spec.key_type)

    def _leaf(self, chain: Value, values: Pointer) -> Pointer:
        lanes = self._spec.lanes
        return values + chain.to(DType.int64) * (lanes if lanes < 8 else self._args.width)

    def _add(self, places: Sequence[Pointer], leaves: Sequence[Pointer]) -> None:
        lanes = self._spec.lanes
        span = Span(lanes) if lanes > 1 else None

        def add_from(offset: Value | int) -> None:
            for place, leaf in zip(places, leaves, strict=True):
                total = self._combine(load(place + offset, span), load(leaf + offset, span))
                store(place + offset, total, span)

        if lanes < 8:
            return add_from(0)
        with loop(0, self._args.width, lanes) as offset:
            return add_from(offset)

    def _field(self, tree: Value, field: int) -> Value:
        return _number(self._args.trees, 4 * tree + field)

    def _sums_of(self, tree: Value, row: Value | int) -> Pointer:
        return self._sums + self._field(tree, _FIRST_TARGET) + self._stride * row

    def find_keys(self) -> None:
        """Lays them out as `[groups of rows, features, STREAMS]`."""
        count = self._args.feature_count
        with loop(0, self._rows) as row:
            keys = self._keys + ((row & -STREAMS) * count + (row & STREAMS - 1))
            with loop(0, count) as i:
                store(keys + i * STREAMS, self._key_at(row, _number(self._args.features, i)))

    def _descend(self, trees: Sequence[Value], rows: Sequence[Pointer]) -> list[Pointer]:
        """For each pair of a tree and a row's keys, the values of the leaf that it reaches."""
        unsigned = _UNSIGNED[self._spec.key_type]
        nodes = self._args.nodes.reinterpreted(unsigned)
        places = [Variable(tree * _RECORD) for tree in trees]
        moved = Variable(trees[0].constant(1))
        with repeat_while(lambda: moved.value != 0):
            moved.value = moved.value.constant(0)
            for place, keys in zip(places, rows, strict=True):
                feature, start, length, pair = (load(nodes + place.value + i) for i in range(4))
                is_inside = load(keys + feature).bits(unsigned) - start < length
                following = pair.to(DType.int64) + is_inside.to(DType.int64) * _RECORD
                moved.value |= following ^ place.value
                place.value = following
        return [self._leaf(load(nodes + place.value + 1), self._args.values) for place in places]

    def walk_one_row(self) -> None:
        count = self._args.tree_count
        with loop(0, count, _TREES_AT_ONCE) as first:
            trees = [minimum(first + i, count - 1) for i in range(_TREES_AT_ONCE)]
            for i, leaf in enumerate(self._descend(trees, [self._keys] * _TREES_AT_ONCE)):
                with when(first + i < count, likely=True):
                    self._add([self._sums_of(first + i, 0)], [leaf])

    def walk_rows(self) -> None:
        args, first = self._args, Variable(self._args.tree_count * _RECORD)
        line = _LINE_BYTES // self._spec.key_type.itemsize
        with loop(0, args.tree_count) as tree:
            # Where the rows will touch much of a tree, fetching it in order beats a miss a line.
            last = self._field(tree, _TESTS_END)
            is_dense = last - first.value < self._rows * (_LINES_PER_ROW * line)
            with when(is_dense), loop(first.value, last, line) as place:
                prefetch(args.nodes + place)
            first.value = last
            with loop(0, self._rows, STREAMS) as row:
                keys, sums = self._keys + row * args.feature_count, self._sums_of(tree, row)
                count = args.feature_count
                with when(count <= _MOST_PREFETCHED), loop(count, 2 * count) as feature:
                    prefetch(keys + feature * STREAMS, True)  # Those of the next rows.
                leaves = self._descend([tree] * STREAMS, [keys + i for i in range(STREAMS)])
                self._add([sums + self._stride * i for i in range(STREAMS)], leaves)

    def find_ranks(self, column_stride: int) -> None:
        args, ranks = self._args, self._keys.reinterpreted(DType.int8)
        with loop(0, args.column_count) as column:
            feature = _number(args.columns, 2 * column)
            bounds = args.bounds + _number(args.columns, 2 * column + 1)
            with loop(0, self._rows) as row:
                key = self._key_at(row, feature)
                passed = _count_at_most(bounds, key) * BUCKET
                rank = passed + _count_at_most(bounds + BUCKET + passed, key)
                store(ranks + (column * column_stride + row), rank.to(DType.int8))

    def _run_tests(self, first: Value, last: Value, row: Value | int, lanes: int) -> Value:
        ranks = self._keys.reinterpreted(DType.int8) + row
        chains = Variable(first.constant(0, DType.int8).spread(lanes))
        with loop(first, last) as number:
            test = self._args.tests + 2 * number
            own, other, shift, limit = (
                load(test.reinterpreted(DType.int8) + i) for i in range(4, 8)
            )
            is_inside = load(ranks + load(test), Span(lanes)) + shift <= limit
            chains.value = where((chains.value == own) & is_inside, other, chains.value)
        return chains.value

    def _run_tests_across(self, first: Value, last: Value) -> Value:
        ranks, span = self._keys.reinterpreted(DType.int8), Span(TREE_LANES)
        tables = [load(ranks + TABLE * i, Span(TABLE)) for i in range(self._spec.rank_tables)]
        chains = Variable(first.constant(0, DType.int8).spread(TREE_LANES))
        with loop(first, last) as number:
            test = self._args.across + number * (5 * TREE_LANES)
            column, own, other, shift, limit = (load(test + i * TREE_LANES, span) for i in range(5))
            is_inside = look_up_bytes(tables, column) + shift <= limit
            chains.value = where((chains.value == own) & is_inside, other, chains.value)
        return chains.value

    def test_one_row(self) -> None:
        args, first = self._args, Variable(self._rows.constant(0))
        chains = on_stack(self._keys.reinterpreted(DType.int8), TREE_LANES)
        with loop(0, args.tree_count, TREE_LANES) as start:
            last = self._field(start, _ACROSS_END)
            store(chains, self._run_tests_across(first.value, last))
            first.value, stop = last, minimum(start + TREE_LANES, args.tree_count)

            def leaf_of(tree: Value) -> Pointer:
                chain = load(chains + (tree - start)).bits(DType.uint8).to(DType.int64)
                return self._leaf(self._field(tree, _FIRST_CHAIN) + chain, args.values)

            with branch(self._stride == 1) as (one_target, several):
                with one_target:  # In a register, a sum waits a third as long for the last.
                    total = Variable(load(self._sums))
                    with loop(start, stop) as tree:
                        total.value = self._combine(total.value, load(leaf_of(tree)))
                    store(self._sums, total.value)
                with several, loop(start, stop) as tree:
                    self._add([self._sums_of(tree, 0)], [leaf_of(tree)])

    def test_rows(self, lanes: int) -> None:
        args, first = self._args, Variable(self._rows.constant(0))
        chains = on_stack(self._keys.reinterpreted(DType.int8), RANKED_ROWS)
        with loop(0, args.tree_count) as tree:
            last = self._field(tree, _TESTS_END)
            with branch(self._rows > RANKED_ROWS // 2) as (many, few):
                with many:
                    store(chains, self._run_tests(first.value, last, 0, RANKED_ROWS))
                with few, loop(0, self._rows, lanes) as row:
                    store(chains + row, self._run_tests(first.value, last, row, lanes))
            first.value = last
            values = self._leaf(self._field(tree, _FIRST_CHAIN), args.values)
            sums = self._sums_of(tree, 0)
            with loop(0, self._rows, _UNROLLED_ROWS) as row:
                rows = [row + i for i in range(_UNROLLED_ROWS)]
                leaves = [self._leaf(load(chains + i).bits(DType.uint8), values) for i in rows]
                self._add([sums + self._stride * i for i in rows], leaves)


def _stride_of(args: Forest) -> Value:
    """The room for a row's sums. A tree's last vector may reach past the last target."""
    return args.targets + args.width - 1


def forest(spec: Forest, target: Target) -> Callable[..., int]:
    @lanewise
    def blocks(start: Value, stop: Value, args: Forest) -> Value:
        padded = (args.block + STREAMS - 1) & -STREAMS
        room = padded * args.feature_count
        if spec.is_ranked:
            ranks = args.column_count * (RANKED_ROWS // spec.key_type.itemsize)
            room = ranks if spec.rank_tables else where(args.block == 1, room, ranks)
        keys, keys_handle = allocate(args.nodes, room)
        sums, sums_handle = allocate(args.y, padded * _stride_of(args))
        failed = (keys_handle == 0) | (sums_handle == 0)
        with when(~failed, likely=True), loop(start, stop) as item:
            block = _Block(spec, args, item * args.block, sums, keys)
            block.clear()
            with branch(args.block == 1) as (one, several):
                with one:
                    if spec.rank_tables:
                        block.find_ranks(column_stride=1)
                        block.test_one_row()
                    else:
                        block.find_keys()
                        block.walk_one_row()
                with several:
                    if spec.is_ranked:
                        block.find_ranks(RANKED_ROWS)
                        block.test_rows(target.vector_bytes)
                    else:
                        block.find_keys()
                        block.walk_rows()
            block.write()
        release(keys_handle)
        release(sums_handle)
        return failed.to(DType.int64)

    def kernel(start: int, stop: int, args: Forest) -> int:
        return blocks(start, stop, args)

    return kernel
