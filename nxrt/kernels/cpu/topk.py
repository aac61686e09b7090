"""TopK, by a threshold filter and a merge sort. An entry is a key, then an index.

while the row has elements left:
    skip the vectors in which nothing beats the threshold
    collect the other elements that beat it behind the best so far, until the room is full
    sort them stably, merge them with the best, and keep `count`
    threshold = the worst of those

Short rows go one to a lane instead, and each element is inserted among the best of its row.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from nxrt.dtypes import DType
from nxrt.kernels.dsl.arithmetic import across_add, across_maximum, maximum, minimum
from nxrt.kernels.dsl.lanewise import lanewise
from nxrt.kernels.dsl.memory import load, load_strided, store, store_strided
from nxrt.kernels.dsl.shuffles import pinned
from nxrt.kernels.dsl.values import (
    Pointer,
    Span,
    Value,
    Variable,
    any_lane,
    loop,
    repeat_while,
    when,
    where,
)
from nxrt.kernels.specs.arrays import TopIndices
from nxrt.target import Target

_ENTRY = Span(2)


def _key(x: Value, largest: bool) -> Value:
    """A signed integer that is greater where `x` is better."""
    signed = DType[f"int{8 * x.dtype.itemsize}"]
    limits, key = np.iinfo(signed.storage), x.bits(signed)
    if x.dtype.is_float:
        key = where(x != x, limits.max, where(key < 0, limits.min - key, key))
    elif x.dtype.kind == "uint":
        key ^= limits.min
    return key if largest else ~key


@lanewise
def _merge(
    out: Pointer, entries: Pointer, first: Value, middle: Value, last: Value, most: Value
) -> None:
    """The best `most` of two neighbouring runs. No branch depends on the keys."""
    a, b, filled = Variable(first), Variable(middle), Variable(first)
    end = where(last < first + most, last, first + most)
    with repeat_while(lambda: (a.value < middle) & (b.value < last) & (filled.value < end)):
        later = (load(entries + 2 * b.value) > load(entries + 2 * a.value)).to(DType.int64)
        # The loser lands one place on, to be overwritten: LLVM would make a branch of a choice.
        for source, place in ((a, later), (b, 1 - later)):
            entry = load(entries + 2 * source.value, _ENTRY)
            store(out + 2 * (filled.value + place), entry, _ENTRY)
        a.value += 1 - later
        b.value += later
        filled.value += 1
    shift = where(a.value < middle, a.value, b.value) - filled.value
    with loop(filled.value, end) as i:
        store(out + 2 * i, load(entries + 2 * (i + shift), _ENTRY), _ENTRY)


def _insert_in_lanes(
    indices: Pointer,
    best: Pointer,
    x: Pointer,
    length: Value,
    count: Value,
    span: Span,
    largest: bool,
) -> None:
    """Ranks a row in each lane. Place `n` of `best` is a vector of keys, then one of indices."""
    with loop(0, length) as i:
        key = _key(load_strided(x + i, length, span), largest).to(best.dtype)
        carried = Variable(key), Variable(i.to(best.dtype).spread(span.count))
        with loop(0, minimum(i, count)) as place:
            held = [best + (2 * place + part) * span.count for part in range(2)]
            beats = key > load(held[0], span)
            for pointer, moving in zip(held, carried, strict=True):
                old = load(pointer, span)
                # If LLVM saw the same address, it would use a masked store, which is slow on AMD.
                store(pinned(pointer), where(beats, moving.value, old), span)
                moving.value = where(beats, old, moving.value)
        with when(i < count):
            for part, moving in enumerate(carried):
                store(best + (2 * i + part) * span.count, moving.value, span)
    with loop(0, count) as place:
        found = load(best + (2 * place + 1) * span.count, span)
        store_strided(indices + place, count, found.to(DType.int64), span)


def _ranked_key(keys: Pointer, size: Value, rank: Value) -> Value:
    """The greatest value that `rank` of the keys reach, bit by bit. `size` is whole blocks."""
    span, bits = Span(TopIndices.block), 8 * keys.dtype.itemsize
    bound = Variable(size.constant(int(np.iinfo(keys.dtype.storage).min), keys.dtype))
    with loop(0, size.constant(bits)) as done:
        trial = bound.value ^ (1 << (bits - 1 - done)).to(keys.dtype)
        reached = Variable(size.constant(0, DType.int32).spread(span.count))
        with loop(0, size, span.count) as i:
            reached.value += (load(keys + i, span) >= trial).to(DType.int32)
        bound.value = where(across_add(reached.value).to(DType.int64) >= rank, trial, bound.value)
    return bound.value


def top_indices(spec: TopIndices, target: Target) -> Callable[..., int]:
    largest, block = spec.largest, spec.block

    @lanewise
    def key_at(x: Pointer) -> Value:
        return _key(load(x), largest).to(DType.int64)

    @lanewise
    def insert_in_lanes(args: TopIndices, row: Value, best: Pointer) -> None:
        best = best.reinterpreted(DType[f"int{8 * max(spec.dtype.itemsize, 4)}"])
        span = Span(target.vector_bytes // best.dtype.itemsize)
        with loop(row, row + block, span.count) as top:
            indices, x = args.indices + top * args.count, args.x + top * args.length
            _insert_in_lanes(indices, best, x, args.length, args.count, span, largest)

    @lanewise
    def first_threshold(
        x: Pointer, length: Value, count: Value, spare: Pointer
    ) -> tuple[Value, Value]:
        """A key that `count` elements beat, if the best of each lane show one, and whether so."""
        found, threshold = Variable(length < 0), Variable(length.constant(0))
        with when((count <= block // 2) & (length >= block)):
            best = Variable(_key(load(x + (length - block), Span(block)), largest))
            # Whole blocks only, counted from the end: no element may stand in two lanes.
            with loop(length % block, length - block, block) as i:
                best.value = maximum(best.value, _key(load(x + i, Span(block)), largest))
            keys, lowest = best.value, int(np.iinfo(best.value.dtype.storage).min)
            rivals = sum((keys.shuffle([i] * block) >= keys).to(keys.dtype) for i in range(block))
            bound = across_maximum(where(count.to(keys.dtype) <= rivals, keys, lowest))
            found.value, threshold.value = bound > lowest, bound.to(DType.int64) - 1
        # For a greater count, the lanes are those of many blocks, and lie in memory.
        lanes = minimum(minimum(4 * count, length), length.constant(2**30)) & -block
        with when((count > block // 2) & (lanes > count)):
            peaks, span = spare.reinterpreted(keys.dtype), Span(block)
            with loop(0, lanes, block) as i:
                store(peaks + i, _key(load(x + i, span), largest), span)
            lane = Variable(length.constant(0))
            with loop(lanes, length & -block, block) as i:
                keys, peak = _key(load(x + i, span), largest), peaks + lane.value
                store(peak, maximum(load(peak, span), keys), span)
                lane.value = where(lane.value + block < lanes, lane.value + block, 0)
            bound = _ranked_key(peaks, lanes, count)
            found.value, threshold.value = bound > lowest, bound.to(DType.int64) - 1
        return threshold.value, found.value

    @lanewise
    def next_contender(x: Pointer, position: Value, length: Value, threshold: Value) -> Value:
        """Skips the whole blocks in which nothing beats `threshold`."""
        place, is_idle = Variable(position), Variable(position == position)
        with repeat_while(lambda: is_idle.value & (place.value + block <= length)):
            keys = _key(load(x + place.value, Span(block)), largest)
            is_idle.value = ~any_lane(keys > threshold.to(keys.dtype))
            place.value += block
        return where(is_idle.value, place.value, place.value - block)

    def kernel(start: int, stop: int, args: TopIndices) -> int:
        length, count, room = args.length, args.count, args.room
        if args.in_lanes:
            # The last item takes the remainder too, as a block that overlaps the one before.
            end = args.rows if stop == args.rows // block else stop * block
            best = args.workspace + 4 * room * block * start
            for top in range(start * block, end, block):
                insert_in_lanes(args, min(top, end - block), best)
            return 0
        entries = args.workspace + 4 * room * start
        spare = entries + 2 * room
        for item in range(start, stop):
            row, position, ranked = args.x + item * length, 0, 0
            threshold, filters = first_threshold(
                row, length, count, args.workspace + 4 * room * start
            )
            while position < length:
                filled = ranked
                while position < length and filled + block <= room:
                    if filters:
                        position = next_contender(row, position, length, threshold)
                    end = min(position + block, length)
                    for i in range(position, end):
                        key = key_at(row + i)
                        entries[2 * filled], entries[2 * filled + 1] = key, i
                        filled += (key > threshold) | (not filters)
                    position = end
                run = 1
                while run < filled - ranked:
                    for first in range(ranked, filled, 2 * run):
                        middle, last = min(first + run, filled), min(first + 2 * run, filled)
                        _merge(spare, entries, first, middle, last, count)
                    if ranked:
                        _merge(spare, entries, 0, ranked, ranked, count)
                    entries, spare, run = spare, entries, 2 * run
                _merge(spare, entries, 0, ranked, filled, count)
                entries, spare, ranked = spare, entries, count
                threshold, filters = entries[2 * count - 2], True
            for i in range(count):
                args.indices[item * count + i] = entries[2 * i + 1]
        return 0

    return kernel
