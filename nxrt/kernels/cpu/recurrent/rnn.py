"""The recurrence of RNN, GRU and LSTM.

Each step multiplies the hidden state by R and applies the cell while the sums are in cache.
Threads share a step by block of the batch and panels of hidden units. Each keeps to one direction
until that is done, so that it finds the weights in its own cache and need not wait for the other.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

from nxrt.kernels.cpu.gemm.tile import ceil_divide, panel_product
from nxrt.kernels.cpu.recurrent.cells import Cell, Units
from nxrt.kernels.cpu.stages import finish_task, next_task
from nxrt.kernels.dsl.arithmetic import quotient_and_remainder
from nxrt.kernels.dsl.lanewise import lanewise
from nxrt.kernels.dsl.memory import load, prefetch, store
from nxrt.kernels.dsl.scratch import scratch
from nxrt.kernels.dsl.values import Pointer, Span, Value, branch, when, where
from nxrt.kernels.specs.recurrent import Recurrence
from nxrt.target import Target


def recurrence(spec: Recurrence, target: Target) -> Callable[..., int]:
    gates, panel, block_rows = spec.gates, spec.panel, spec.block_rows
    gru = [Cell.linear_gru] if spec.variant else [Cell.gru_gates, Cell.gru_candidate]
    methods = {"rnn": [Cell.rnn], "gru": gru, "lstm": [Cell.lstm]}[spec.cell]
    phases, lanes = len(methods), target.lanes(spec.dtype)
    extra_count = 1 if spec.cell == "gru" and spec.variant else 3
    # The last of two phases multiplies by the last gate alone.
    split = gates - phases + 1
    vectors, span, sums_room = panel // lanes, Span(panel), block_rows * gates * panel
    heights, counter_room = target.tile_heights, spec.counter_room
    rows = heights[vectors - 1] if vectors <= len(heights) else max(8 // vectors, 1)
    shape = dataclasses.replace(target, tile_vectors=vectors, tile_heights=(rows,) * vectors)
    multiply = panel_product(shape, prefetching=False)

    @lanewise
    def finish(
        direction: Value, phase: Value, is_live: Value, sums: Pointer, inputs: Pointer,
        extras: Pointer, previous: Pointer, following: Pointer, memory: Pointer, y: Pointer,
        count: Value, hidden: Value, padded: Value,
    ) -> None:  # fmt: skip
        """One panel of one row, of which `count` units exist."""
        real = Span(panel, count)
        # Each of these loads branches. Apart from them, the gates' arithmetic can overlap.
        from_input = [load(inputs + gate * hidden, real) for gate in range(gates)]
        units = Units(
            from_input.__getitem__,
            lambda gate: load(sums + gate * panel, span),
            lambda gate: load(extras + gate * padded, span),
            load(previous, span),
            memory,
            span,
        )
        with branch(is_live, likely=True) as (live, ended):
            with live:
                side = direction if len(spec.activations) > 1 else direction.constant(0)
                for d, functions in enumerate(spec.activations):
                    for number, method in enumerate(methods):
                        with when((side == d) & (phase == number)):
                            store(following, method(Cell(spec, functions), units), span)
            with ended:
                store(following, units.hidden, span)
        with when(phase == phases - 1):
            store(y, where(is_live, load(following, span), 0), real)

    def kernel(start: int, stop: int, args: Recurrence) -> int:
        directions, batch, hidden, lengths = args.directions, args.batch, args.hidden, args.lengths
        panels, blocks = ceil_divide(hidden, panel), ceil_divide(batch, block_rows)
        padded, parts = panels * panel, ceil_divide(panels, args.task_panels)
        per_stage, size = blocks * parts, directions * batch * padded
        sums, offsets = scratch(args.state, sums_room), scratch(lengths, block_rows)
        for row in range(block_rows):
            offsets[row] = row * padded
        # A lone step cannot update the state in place, so a last stage copies it back.
        stages = args.steps * phases + 1
        direction, directions_left = start // per_stage, directions
        while directions_left:
            counters = args.counters + direction * counter_room
            task = next_task(counters, per_stage, stages)
            if task < 0:
                direction, directions_left = directions - 1 - direction, directions_left - 1
                continue
            stage, rest = quotient_and_remainder(task, per_stage)
            step, phase = quotient_and_remainder(stage, phases)
            block, part = quotient_and_remainder(rest, parts)
            top, bottom = block * batch // blocks, (block + 1) * batch // blocks
            previous = args.spares + (1 - step % 2) * size if step else args.state
            between = args.spares + 2 * size
            source = between if phase else previous
            following = args.spares + step % 2 * size if phase == phases - 1 else between
            for turn in range(part * args.task_panels, min((part + 1) * args.task_panels, panels)):
                # Every other step goes backwards, and begins with the weights that are in cache.
                index = panels - 1 - turn if step % 2 else turn
                left = index * panel
                if step == args.steps:
                    for row in range(direction * batch + top, direction * batch + bottom):
                        for i in range(row * padded + left, row * padded + left + panel):
                            args.state[i] = previous[i]
                    continue
                # The inputs lie far apart and out of cache: ask for them ahead of the product.
                for row in range(top, bottom):
                    time = lengths[row] - 1 - step if direction + args.reverse else step
                    token = (time * batch + row) * directions + direction
                    for gate in range(gates):
                        prefetch(args.inputs + ((token * gates + gate) * hidden + left), True)
                    line = (time * directions + direction) * batch + row
                    prefetch(args.y + (line * hidden + left))
                for gate in range(split * phase, gates if phase else split):
                    matrix = (direction * panels + index) * gates + gate
                    packed = args.weights + matrix * hidden * panel
                    multiply(
                        sums + gate * panel, gates * panel, False,
                        source + (direction * batch + top) * padded, offsets, bottom - top, True,
                        1, offsets, 1, hidden, packed, packed,
                    )  # fmt: skip
                for row in range(top, bottom):
                    is_live = step < lengths[row]
                    time = lengths[row] - 1 - step if is_live and direction + args.reverse else step
                    here = (direction * batch + row) * padded + left
                    token = (time * batch + row) * directions + direction
                    line = (time * directions + direction) * batch + row
                    finish(
                        direction, phase, is_live, sums + (row - top) * gates * panel,
                        args.inputs + (token * gates * hidden + left),
                        args.extras + (direction * extra_count * padded + left),
                        previous + here, following + here, args.memory + here,
                        args.y + (line * hidden + left), min(panel, hidden - left), hidden, padded,
                    )  # fmt: skip
            finish_task(counters)
        return 0

    return kernel
