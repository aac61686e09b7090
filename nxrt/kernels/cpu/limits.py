"""Kernels that do nothing but arithmetic, or nothing but read, to find a machine's limits."""

from __future__ import annotations

from collections.abc import Callable

from nxrt.dtypes import DType
from nxrt.kernels.dsl.arithmetic import multiply_add
from nxrt.kernels.dsl.lanewise import lanewise
from nxrt.kernels.dsl.memory import load, store
from nxrt.kernels.dsl.values import Pointer, Span, Value, Variable, loop
from nxrt.kernels.specs.limits import MultiplyAdds, Reads
from nxrt.target import Target


def multiply_adds(spec: MultiplyAdds, target: Target) -> Callable[..., int]:
    span = Span(target.lanes(DType.float32))

    @lanewise
    def advance(data: Pointer, count: Value) -> None:
        places = [data + span.count * chain for chain in range(spec.streams)]
        sums = [Variable(load(place, span)) for place in places]
        half = count.constant(0.5, DType.float32).spread(span.count)
        with loop(0, count):
            for total in sums:
                total.value = multiply_add(total.value, half, half)
        for place, total in zip(places, sums, strict=True):
            store(place, total.value, span)

    def kernel(args: MultiplyAdds) -> int:
        advance(args.data, args.count)
        return 0

    return kernel


def reads(spec: Reads, target: Target) -> Callable[..., int]:
    span = Span(target.lanes(DType.float32))

    @lanewise
    def add_up(data: Pointer, count: Value) -> None:
        zero = count.constant(0, DType.float32).spread(span.count)
        sums = [Variable(zero) for _ in range(spec.streams)]
        with loop(0, count & -span.count, span.count) as position:
            for stream, total in enumerate(sums):
                total.value += load(data + (count * stream + position), span)
        store(data, sum((total.value for total in sums), zero), span)

    def kernel(args: Reads) -> int:
        add_up(args.data, args.count)
        return 0

    return kernel
