"""The products of a mixture of experts. An expert that no row has chosen is never read.

for each item, a panel of columns:
    for each expert:
        list the rows that chose it, multiply them by its panel, and put each result in its place
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from nxrt.dtypes import DType
from nxrt.kernels.cpu.gemm.blockwise import coded_panel_product
from nxrt.kernels.cpu.gemm.tile import ceil_divide, panel_product
from nxrt.kernels.dsl.arithmetic import quotient_and_remainder
from nxrt.kernels.dsl.lanewise import lanewise
from nxrt.kernels.dsl.memory import load, store
from nxrt.kernels.dsl.scratch import scratch
from nxrt.kernels.dsl.values import Pointer, Span, Value, loop
from nxrt.kernels.specs.experts import BlockwiseExperts, Experts
from nxrt.target import Target

_AHEAD_BYTES = 3 << 10


def experts(spec: Experts, target: Target) -> Callable[..., int]:
    target = target.with_tile(spec.vectors)
    width, most_rows = target.tile_columns(DType.float32), spec.most_rows
    sums_room = most_rows * width

    @lanewise
    def multiply(sums: Pointer, args: Any, offsets: Pointer, height: Value, column: Value) -> None:
        """`column` counts through all the experts."""
        one, stride = height.constant(1), height.constant(width)
        if isinstance(spec, BlockwiseExperts):
            passed = column * ceil_divide(args.lines, height.constant(spec.block_words))
            parts = args.b + column * args.lines * 4, args.scales + passed, args.zeros + passed
            coded = coded_panel_product(spec, target)
            coded(sums, stride, args.a, offsets, height, parts, args.lines)
            return
        panel, one_run, no = args.b + column * args.lines, scratch(offsets, 1), one < 0
        store(one_run, height.constant(0))
        panel_product(target, True, (spec.left, spec.right))(
            sums, stride, no, args.a, offsets, height, no, one, one_run, one, args.lines,
            panel, panel + _AHEAD_BYTES // spec.right.itemsize,
        )  # fmt: skip

    @lanewise
    def scatter(out: Pointer, stride: Value, routes: Pointer, sums: Pointer, height: Value) -> None:
        with loop(0, height) as row:
            results = load(sums + row * width, Span(width))
            store(out + load(routes + row) * stride, results, Span(width))

    def kernel(start: int, stop: int, args: Experts) -> int:
        sums, columns = scratch(args.out, sums_room), args.panels * width
        routes, offsets = scratch(args.choices, most_rows), scratch(args.choices, most_rows)
        for expert in range(args.experts):
            height = 0
            for route in range(args.routes):
                if args.choices[route] == expert:
                    routes[height] = route
                    offsets[height] = quotient_and_remainder(route, args.share)[0] * args.row_length
                    height += 1
                if height == most_rows or (height > 0 and route == args.routes - 1):
                    for column in range(start * width, stop * width, width):
                        multiply(sums, args, offsets, height, expert * columns + column)
                        scatter(args.out + column, columns, routes, sums, height)
                    height = 0
        return 0

    return kernel
