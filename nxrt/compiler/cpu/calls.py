"""Picks the CPU's kernel for each operation of `primitives/calls.py`, and sizes it from shapes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, cast

from nxrt import primitives as p
from nxrt.compiler.cpu.forests import forest_spec
from nxrt.compiler.cpu.gemm.blockwise import RoundRuns
from nxrt.compiler.cpu.gemm.experts import PackedExperts, experts_spec
from nxrt.compiler.cpu.image_norms import ChannelSums, GroupMoments
from nxrt.compiler.fusion.steps import CallStep
from nxrt.compiler.launch import Launch, Operand, bind, launch_of, operands_of
from nxrt.dtypes import DType
from nxrt.kernels.specs import Spec, arrays, attention, forests, gemm, moments, recurrent
from nxrt.primitives import Tensor, calls
from nxrt.primitives.tensor import Call
from nxrt.shape import dim
from nxrt.shape.dim import product
from nxrt.target import Target

_BANDS, _BAND_BYTES = 8, 128
"""Threads share out a scatter's rows by their low bits too, if a row has this many bytes."""
_TASK_PRODUCTS = 1 << 17
"""Threads share out each step of a recurrence in pieces of about this many multiplications."""


class PackedRecurrence(NamedTuple):
    layer: calls.Recurrence


def pack_recurrence(call: Call, layer: calls.Recurrence) -> list[Tensor]:
    """The call's results, from one whose operands are laid out as `recurrent.Recurrence` needs."""
    state, memory = call.inputs[:2]
    inputs, weights, extras, lengths = (x.source for x in call.inputs[2:])
    (directions, gates, hidden, _), panel = weights.shape, recurrent.Recurrence.panel
    panels = dim.ceil_divide(hidden, panel)

    def padded(x: Tensor) -> Tensor:
        return p.pad(x, [(0, panels * panel - hidden if d == 2 else 0) for d in range(x.rank)])

    weights = p.reshape(padded(weights), (directions, gates, panels, panel, hidden))
    counters = p.full((directions * recurrent.Recurrence.counter_room,), 0, DType.int64)
    updated = [counters, padded(state), padded(memory)]
    read = [inputs, p.transpose(weights, (0, 2, 1, 4, 3)), padded(extras), lengths]
    results = [*((x.dtype, x.shape) for x in updated), call.results[2]]
    _, *states, y = p.call(PackedRecurrence(layer), updated + read, results, updates=3)
    return [*(p.narrow(x, 2, 0, hidden) for x in states), y]


def _choose(operation: object, operands: Sequence[Operand], target: Target) -> Spec:
    match operation, operands:
        case calls.TopIndices(largest), [indices, x]:
            (*outer, length), count = x.shape, indices.shape[-1]
            is_short = dim.at_most(length, arrays.TopIndices.longest_short_row)
            return arrays.TopIndices(
                dtype=x.dtype, largest=largest, indices=indices, x=x,
                rows=product(outer), length=length, count=count,
                room=dim.minimum(2 * count, length) + arrays.TopIndices.block,
                in_lanes=dim.both(is_short, dim.at_most(arrays.TopIndices.block, product(outer))),
            )  # fmt: skip
        case calls.Scatter(axes, separate, combine), [out, rows, new]:
            width = product(out.shape[axes:])
            return arrays.Scatter(
                dtype=out.dtype, combine=combine, single=width == 1,
                out=out, rows=rows, new=new, length=product(out.shape[:axes]), width=width,
                groups=product(rows.shape[:separate]), count=product(rows.shape[separate:]),
                bands=dim.select(dim.less(width * out.dtype.itemsize, _BAND_BYTES), 1, _BANDS),
            )  # fmt: skip
        case calls.Unpool(), [y, places, new]:
            return arrays.Unpool(
                dtype=y.dtype, out=y, places=places, new=new,
                length=product(y.shape), count=product(new.shape),
            )  # fmt: skip
        case calls.Scan(combine, axis, exclusive, reverse), [y, x]:
            outer_size, inner = product(x.shape[:axis]), product(x.shape[axis + 1 :])
            matrices, lines = (1, outer_size) if inner == 1 else (outer_size, inner)
            return (arrays.ScanRows if inner == 1 else arrays.ScanColumns)(
                dtype=x.dtype, operation=combine, exclusive=exclusive, reverse=reverse,
                y=y, x=x, matrices=matrices, lines=lines, length=x.shape[axis],
            )  # fmt: skip
        case calls.Count(), [y, terms]:
            return arrays.Count(dtype=y.dtype, y=y, terms=terms, length=y.shape[0])
        case calls.Determinant(), [x, y]:
            batch, size = product(y.shape), x.shape[-1]
            return arrays.Determinant(dtype=x.dtype, matrices=x, results=y, batch=batch, size=size)
        case calls.Fourier(inverse), [y, x, roots]:
            count, length, parts = product(x.shape[:-2]), *x.shape[-2:]
            return arrays.Fourier(
                dtype=x.dtype, y=y, x=x, roots=roots, inverse=int(inverse),
                rows=count, block=dim.minimum(count, arrays.Fourier.most_rows),
                length=length, parts=parts, bins=y.shape[-2],
            )  # fmt: skip
        case calls.AlignRegions(largest), [y, x, images, first, bin_size, samples]:
            return arrays.AlignRegions(
                dtype=x.dtype, largest=largest, first=first, size=bin_size, samples=samples,
                x=x, height=x.shape[1], width=x.shape[2], channels=x.shape[3], images=images,
                out=y, regions=y.shape[0], bin_rows=y.shape[1], bin_columns=y.shape[2],
            )  # fmt: skip
        case calls.MaxRegions(), [y, x, images, top, bottom, left, right]:
            return arrays.MaxRegions(
                dtype=x.dtype, top=top, bottom=bottom, left=left, right=right,
                x=x, height=x.shape[1], width=x.shape[2], channels=x.shape[3], images=images,
                out=y, regions=y.shape[0], bin_rows=y.shape[1], bin_columns=y.shape[2],
            )  # fmt: skip
        case PackedRecurrence(layer), [counters, state, memory, y, x, weights, extras, lengths]:
            steps, directions, batch, hidden = y.shape
            panels, gates = weights.shape[1], cast(int, weights.shape[2])
            fitting = _TASK_PRODUCTS // recurrent.Recurrence.panel_products(batch, gates, hidden)
            return recurrent.Recurrence(
                dtype=y.dtype, cell=layer.cell, gates=gates, variant=layer.variant,
                activations=layer.activations, clip=layer.clip, keeps_nan=layer.keeps_nan,
                has_peepholes=layer.has_peepholes, reverse=layer.reverse,
                counters=counters, state=state, memory=memory, y=y,
                inputs=x, weights=weights, extras=extras, lengths=lengths,
                steps=steps, directions=directions, batch=batch, hidden=hidden,
                task_panels=dim.clamp(fitting, 1, panels),
            )  # fmt: skip
        case calls.LinearAttention(gated, delta), [y, present, q, k, v, past, decay, beta, scale]:
            batch, tokens, query_heads, depth = q.shape
            return recurrent.LinearAttention(
                gated=gated, delta=delta, y=y, present=present,
                q=q, k=k, v=v, past=past, decay=decay, beta=beta, scale=scale,
                batch=batch, tokens=tokens, query_heads=query_heads, key_heads=k.shape[2],
                heads=v.shape[2], depth=depth, width=v.shape[3], decays=decay.shape[-1],
            )  # fmt: skip
        case calls.DeltaNet(delta, records), [state, y, deltas, q, k, v, decay, beta, qk, offsets]:
            batch, heads, width, depth = state.shape
            return recurrent.DeltaNet(
                delta=delta, records=records, per_key=decay.shape[2] != 1,
                state=state, y=y, deltas=deltas, q=q, k=k, v=v, decay=decay, beta=beta,
                overlaps=qk, offsets=offsets, batch=batch, tokens=v.shape[0],
                key_heads=k.shape[1], heads=heads, depth=depth, width=width,
            )  # fmt: skip
        case calls.ExtendCache(used, grows, keeps_padding), [present, past, new, starts, ends]:
            batch, heads, _, width = present.shape
            return attention.ExtendCache(
                dtype=past.dtype, grows=grows, keeps_padding=keeps_padding,
                present=present, past=past, new=new, starts=starts, ends=ends, used=used,
                batch=batch, heads=heads, held=past.shape[2], tokens=new.shape[1], width=width,
            )  # fmt: skip
        case calls.ExtendWindow(used), [present, past, new, starts, ends, drops]:
            batch, heads, held, width = present.shape
            return attention.ExtendWindow(
                dtype=past.dtype, grows=False, keeps_padding=True, drops=drops,
                present=present, past=past, new=new, starts=starts, ends=ends, used=used,
                batch=batch, heads=heads, held=held, tokens=new.shape[1], width=width,
            )  # fmt: skip
        case calls.FillSlots(), [cache, new, slots]:
            return attention.FillSlots(
                dtype=new.dtype, cache=cache, new=new, slots=slots,
                tokens=new.shape[0], heads=new.shape[1], width=new.shape[2],
            )  # fmt: skip
        case calls.Owners(batch), [out, offsets]:
            return attention.Owners(out=out, offsets=offsets, batch=batch, tokens=out.shape[0])
        case calls.FindSpans(), [count, spans, rows, sequences, tokens, flags]:
            return attention.FindSpans(
                count=count, spans=spans, rows=rows, sequences=sequences, tokens=tokens,
                flags=flags, batch=flags.shape[0], length=flags.shape[1],
            )  # fmt: skip
        case calls.RaggedAttention() as op, [y, q, k, v, offsets, pasts, table, sinks, bias]:
            (heads, tokens, group, depth), batch = q.shape, pasts.shape[0]
            return attention.RaggedAttention(
                cache_type=k.dtype, paged=op.page_size is not None, biased=op.biased,
                softcap=op.softcap, before=op.before, after=op.after,
                y=y, q=q, k=k, v=v, offsets=offsets, pasts=pasts, table=table, sinks=sinks,
                batch=batch, tokens=tokens, heads=heads, group=group, depth=depth,
                channels=y.shape[3], pages=table.shape[1],
                page_size=1 if op.page_size is None else op.page_size,
                tiles=batch + tokens * group // attention.RaggedAttention.tile_rows,
                bias=bias, bias_key_stride=bias.shape[3],
                bias_batch_stride=dim.less(1, bias.shape[0]) * product(bias.shape[1:]),
                bias_head_stride=dim.less(1, bias.shape[1]) * product(bias.shape[2:]),
            )  # fmt: skip
        case calls.Couple(), [y, pairs]:
            return forests.Couple(y=y, pairs=pairs, rows=y.shape[0], classes=y.shape[1])
        case calls.Forest() as forest, _:
            return forest_spec(forest, operands, target)
        case ChannelSums(), [sums, x]:
            return moments.ChannelSums(
                sums=sums, x=x, images=x.shape[0], pixels=product(x.shape[1:-1]),
                channels=x.shape[-1], parts=sums.shape[1],
            )  # fmt: skip
        case GroupMoments(), [mean, means, variance, variances, x, sums]:
            return moments.GroupMoments(
                mean=mean, means=means, variance=variance, variances=variances,
                sums=sums, x=x, images=x.shape[0], pixels=product(x.shape[1:-1]),
                channels=x.shape[-1], parts=sums.shape[1], groups=mean.shape[1],
            )  # fmt: skip
        case PackedExperts() as op, _:
            return experts_spec(op, operands)
        case RoundRuns(run, per_byte, zero), [out, x]:
            runs = product(x.shape) // run
            return gemm.RoundRuns(size=run, per_byte=per_byte, zero=zero, out=out, x=x, runs=runs)
    raise TypeError(f"no CPU kernel does {operation} with {len(operands)} operands")


def call_launch(step: CallStep, target: Target) -> Launch:
    call, operands = step.call, operands_of(step)
    label, nodes = ("", ()) if call.origin is None else (f"{call.origin.label}: ", (call.origin,))
    if isinstance(call.operation, calls.External):
        name, code, numbers, items, cycles = call.operation
        closure = bind(name, (*operands, *numbers), foreign=code)
        return Launch(closure, items, cycles, (f"{label}{name} failed",) * bool(code), nodes)
    spec = _choose(call.operation, operands, target)
    launch = launch_of(spec, target, tuple(label + error for error in spec.errors), nodes)
    if isinstance(call.operation, calls.FindSpans):
        launch.measures = call.operation.total, operands[0]
    return launch
