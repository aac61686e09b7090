"""Gives each fused step a CPU kernel and its arguments."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from nxrt.compiler.cpu.attention import attention_launches
from nxrt.compiler.cpu.calls import call_launch
from nxrt.compiler.cpu.depthwise import chain_launch
from nxrt.compiler.cpu.gemm.blocking import choose_blocks, fitting_tile
from nxrt.compiler.cpu.gemm.blockwise import Blockwise, blockwise_launch
from nxrt.compiler.cpu.gemm.exact_halves import half_panels
from nxrt.compiler.cpu.gemm.inner_product import as_inner_product, has_enough_rows
from nxrt.compiler.cpu.gemm.int16 import int16_blocks, runs_in_int16, scaled_panels
from nxrt.compiler.cpu.gemm.operands import (
    address_of,
    finishing,
    segments_of,
    stream,
    walk_table,
    weight_address,
)
from nxrt.compiler.cpu.gemm.pairs import SafePairs
from nxrt.compiler.cpu.gemm.panels import Panels, RoundedPanels
from nxrt.compiler.cpu.gemm.thin import is_thin, thin_launch
from nxrt.compiler.cpu.gemm.winograd import Winograd, winograd_launch
from nxrt.compiler.cpu.gemm.winograd_line import WinogradLine, winograd_line_launch
from nxrt.compiler.cpu.loops.launches import loop_launch
from nxrt.compiler.fusion.indexing import Affine, Axis, count
from nxrt.compiler.fusion.scalars import Load, reachable
from nxrt.compiler.fusion.steps import (
    AttentionStep,
    CallStep,
    ChainStep,
    Epilogue,
    LoopStep,
    MatMulStep,
    Step,
)
from nxrt.compiler.launch import Address, Launch, Nested, Wave, launch_of
from nxrt.dtypes import Array, DType
from nxrt.kernels.specs import gemm
from nxrt.primitives import Tensor
from nxrt.primitives.control import Control
from nxrt.shape.dim import Dim, Shape
from nxrt.target import Target, depth_group


def _residual(epilogue: Epilogue) -> tuple[Address, Shape] | None:
    """The first operand of the epilogue that is as large as its result."""
    store = epilogue.store
    for x in reachable([store.value]):
        is_alike = x.dtype is store.buffer.dtype
        if isinstance(x, Load) and is_alike and x.position.axes == set(store.axes):
            return stream(epilogue, x.buffer, x.position)
    return None


def _right_operand(
    step: MatMulStep, target: Target, segments: int
) -> tuple[Address, Shape, Dim, Dim]:
    """Its address, the walk table of its batches, and its two strides if it is not packed."""
    if isinstance(step.b, Load):
        if not step.a.dtype is step.b.dtype is step.product.dtype:
            raise TypeError(f"a product of {step.a.dtype} and {step.b.dtype} needs packed weights")
        row_stride, column_stride = (step.b.position.step(axis) for axis in step.b_axes)
        batches = walk_table(step.batch, step.b.position)
        return address_of(step.b), batches, row_stride, column_stride
    left, right = (operand.dtype for operand in step.product.inputs)
    width = target.tile_columns(step.product.dtype)
    if left is DType.uint8 and target.sums_byte_pairs:
        panels = step.b(SafePairs(width, target.lanes(DType.int32), segments))
    elif left is DType.bfloat16 and right is DType.float32:
        panels, right = step.b(RoundedPanels(width)), left
    elif halves := half_panels(step.product.inputs[1], width):
        panels, right = step.b(halves), halves.dtype
    else:
        panels = step.b(Panels(width, depth_group(left)))
    return *_packed_operand(step, panels, right), 0, 0


def _packed_operand(step: MatMulStep, panels: Array, right: DType) -> tuple[Address, Shape]:
    axes = [Axis(size) for size in step.product.shape[: step.product.batch_rank]]
    steps = zip(axes, panels.shape, panels.strides, strict=False)
    moving = ((axis, stride) for axis, n, stride in steps if n > 1 and axis.size != 1)
    stored = Affine(tuple((axis, stride // right.itemsize) for axis, stride in moving))
    return weight_address(panels, right), walk_table(axes, stored)


def _matmul(step: MatMulStep, target: Target) -> list[Launch]:
    dtype, left, columns = step.product.dtype, step.a.dtype, step.product.shape[-1]
    finish = finishing(step.epilogue, dtype, target)
    group = depth_group(left)
    batch, rows = count(step.batch), count(step.rows)
    (segments, depth), packed = segments_of(step), not isinstance(step.b, Load)
    runs, rounds = len(segments), runs_in_int16(step, target, len(segments), depth)
    cpu, target = target, fitting_tile(target, dtype, columns, DType.int16 if rounds else left)
    if not rounds:
        b, b_batches, b_row_stride, b_column_stride = _right_operand(step, target, runs)
        blocks = choose_blocks(target, dtype, group, batch, rows, columns, runs, depth, packed)
    else:
        assert callable(step.b) and isinstance(columns, int) and isinstance(depth, int)
        packing = scaled_panels(target, runs, depth)
        b, b_batches = _packed_operand(step, step.b(packing), DType.int16)
        b_row_stride, b_column_stride = 0, packing.stored_depth
        blocks = int16_blocks(target, batch, rows, columns, runs, depth)
    store = step.epilogue.store
    out, out_rows = stream(step.epilogue, store.buffer, store.position)
    residual, residual_rows = _residual(step.epilogue) or (out, (0, 0, 0))
    is_halved = left is step.product.inputs[1].dtype is DType.float32 is not b.buffer.dtype
    spec = (gemm.MatmulI16 if rounds else gemm.MatmulHalves if is_halved else gemm.Matmul)(
        left=left, right=b.buffer.dtype, dtype=dtype, packed=packed, vectors=target.tile_vectors,
        a=address_of(step.a), a_batches=walk_table(step.batch, step.a.position),
        a_rows=walk_table(step.rows, step.a.position), segments=segments,
        b=b, b_batches=b_batches, b_row_stride=b_row_stride, b_column_stride=b_column_stride,
        out=out, out_rows=out_rows, out_itemsize=store.buffer.dtype.itemsize,
        residual=residual, residual_rows=residual_rows,
        finish=finish.closure, finish_instructions=finish.instructions,
        batch=batch, rows=rows, columns=columns, segment_count=len(segments), depth=depth,
        block_rows=blocks.rows, block_columns=blocks.columns,
        block_segments=blocks.segments, block_depth=blocks.depth,
    )  # fmt: skip
    choices: list[tuple[gemm.Gemm, Dim]] = [(spec, 1)]
    if inner := as_inner_product(spec, step, cpu):
        choices = [(inner, is_tall := has_enough_rows(rows)), (spec, 1 - is_tall)]
    launches = [(launch_of(x, target, finish.errors, finish.nodes), on) for x, on in choices]
    return [replace(x, items=x.items * on, shared_input=step.a.buffer) for x, on in launches]


def _launches(step: Step, target: Target) -> list[Launch]:
    match step:
        case LoopStep():
            return [loop_launch(step, target)]
        case MatMulStep(product=WinogradLine()):
            return [winograd_line_launch(step, target)]
        case MatMulStep(product=Winograd()):
            return [winograd_launch(step, target)]
        case MatMulStep(product=Blockwise()):
            return [blockwise_launch(step, target)]
        case MatMulStep() if is_thin(step, target):
            return [thin_launch(step, target)]
        case MatMulStep():
            return _matmul(step, target)
        case ChainStep():
            return [chain_launch(step, target)]
        case AttentionStep():
            return attention_launches(step, target)
        case CallStep():
            return [call_launch(step, target)]


def _marked(launch: Launch, step: Step, plan: Callable[[Sequence[Tensor]], list[Wave]]) -> Launch:
    """Marks control flow and plain copies for the assembler. `plan` compiles each body."""
    if isinstance(step, CallStep) and isinstance(control := step.call, Control):
        launch.nested = Nested(control, tuple(plan(body.outputs) for body in control.bodies))
    elif isinstance(step, LoopStep):
        launch.copied_input = step.store.copied_input
    return launch


def choose_kernels(
    steps: Sequence[Step], target: Target, plan_body: Callable[[Sequence[Tensor]], list[Wave]]
) -> list[Launch]:
    """Where a step has several launches, the sizes of each run choose one."""
    launches = []
    for step in steps:
        alternatives = _launches(step, target)
        alternatives[0].step = step
        launches += [_marked(launch, step, plan_body) for launch in alternatives]
    return [launch for launch in launches if launch.items != 0]
