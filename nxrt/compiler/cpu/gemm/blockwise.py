"""Plans a product that reads its block-quantized weights without dequantizing them first."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple, cast

from nxrt import primitives as p
from nxrt.compiler.cpu.gemm.blocking import even_share
from nxrt.compiler.cpu.gemm.exact_halves import half_panels
from nxrt.compiler.cpu.gemm.formats import Formats, is_constant
from nxrt.compiler.cpu.gemm.operands import address_of, finishing, walk_table, weight_address
from nxrt.compiler.cpu.gemm.panels import Panels, UnpackedZeros
from nxrt.compiler.fusion.indexing import count
from nxrt.compiler.fusion.scalars import Load
from nxrt.compiler.fusion.steps import MatMulStep
from nxrt.compiler.launch import Launch, launch_of
from nxrt.compiler.weights import Packing
from nxrt.dtypes import DType
from nxrt.kernels.specs import gemm
from nxrt.primitives import tensor as t
from nxrt.primitives.blocks import BlockMatMul, BlockWeights
from nxrt.primitives.tensor import Tensor
from nxrt.primitives.views import buffered
from nxrt.shape import dim
from nxrt.target import Target

ROUNDED_RUN = 32
"""As many products of a 4-bit code and an int8 as an int16 lane can sum in pairs."""
_INPUT_BYTES = 256 << 10
_BLOCKS_PER_CORE = 6
_MAX_ROWS = 96
_STREAMING_ROWS, _STREAMS_PER_CORE, _STREAMED_COLUMNS = 2, 2, 512
_FEWEST_SCALES = 1 << 10
"""From so many, scales that are exact in 16 bits are stored so. They are a fifth of the bytes."""


class Blockwise(t.MatMul):
    """The inputs are `a`, then the codes, the scales and any zeros, each with columns last."""

    weights: BlockWeights


class RoundRuns(NamedTuple):
    """The operation that `gemm.RoundRuns` does."""

    size: int
    per_byte: int
    zero: int


def multiplies_bytes(bits: int, target: Target) -> bool:
    """Whether the CPU can do so without saturating."""
    has_small_dot = bool(target.dot_types) or "ssse3" in target.features
    return DType.uint8 in target.dot_types or (bits < 8 and has_small_dot)


def rounded_runs(a: Tensor, run: int, bits: int, has_zeros: bool) -> Tensor:
    shape = (*a.shape[:-1], a.shape[-1] // run * (run + 8))
    operation = RoundRuns(run, 8 // bits, 0 if has_zeros else 2 ** (bits - 1))
    return p.call(operation, [a], [(DType.int8, shape)])[0]


def panel_width(left: DType, target: Target) -> int:
    return (2 if left is DType.int8 else target.tile_vectors) * target.lanes(DType.float32)


def expand_blockwise(x: BlockMatMul, target: Target, formats: Formats) -> Tensor | None:
    weights, per_word = x.weights, 32 // x.weights.bits
    parts = (weights.codes, weights.scales, weights.zeros)
    tables = [p.transpose(part, (1, 0)) for part in parts if part is not None]
    if weights.block_size % per_word or not all(map(is_constant, tables)) or not weights.codes.size:
        return None
    depth = -(-cast(int, weights.codes.shape[1]) // 4) * per_word
    rounding = min(weights.block_size, ROUNDED_RUN), weights.bits, weights.zeros is not None
    rounds = weights.rounds_input and multiplies_bytes(weights.bits, target)

    def prepare() -> Tensor:
        a = p.pad(x.source, [*[(0, 0)] * (x.rank - 1), (0, depth - x.source.shape[-1])])
        return rounded_runs(a, *rounding) if rounds else a

    is_widened = isinstance(x.source, t.Map) and x.source.op == "convert"
    origin = x.source.source if is_widened else x.source
    a = formats.shared((origin, depth, rounds and rounding), prepare)
    return Blockwise(x.dtype, x.shape, (buffered(a, dense_axes=1), *tables), 0, 1, weights)


def blockwise_launch(step: MatMulStep, target: Target) -> Launch:
    product, rounded = cast(Blockwise, step.product), step.a.dtype is DType.int8
    assert not isinstance(step.b, Load)
    weights, finish = product.weights, finishing(step.epilogue, DType.float32, target)
    width, per_word = panel_width(step.a.dtype, target), 32 // weights.bits
    vectors = width // target.lanes(DType.float32)

    codes = weight_address(step.b(Panels(width, 4)), DType.uint8)
    halves = half_panels(product.inputs[2], width, _FEWEST_SCALES)
    scale_type = halves.dtype if halves else weights.scales.dtype
    scales = zeros = weight_address(step.tables[0](halves or Panels(width)), scale_type)
    if weights.zeros is not None:
        blocks = cast(int, weights.scales.shape[1])
        is_packed = weights.zeros.dtype is DType.uint8
        packing: Packing = (
            UnpackedZeros(width, weights.bits, blocks) if is_packed else Panels(width)
        )
        zeros = weight_address(step.tables[1](packing), weights.zeros.dtype)

    rows, columns = count(step.rows), product.shape[-1]
    words = -(-cast(int, weights.codes.shape[1]) // 4)
    # Every panel reads the whole block of rows again, so that block should stay in cache.
    fitting = _INPUT_BYTES // (words * per_word * step.a.dtype.itemsize)
    block_rows = even_share(rows, min(max(fitting, _MAX_ROWS // 2), _MAX_ROWS), 12)
    row_blocks = dim.ceil_divide(rows, block_rows)
    # A few rows wait on memory, and the start of each item is not prefetched: so make fewer.
    is_streaming = dim.at_most(rows, _STREAMING_ROWS)
    wanted = dim.select(is_streaming, _STREAMS_PER_CORE, _BLOCKS_PER_CORE) * target.cores
    parts = dim.ceil_divide(wanted, dim.maximum(row_blocks, 1))
    room = dim.select(is_streaming, _STREAMED_COLUMNS, gemm.Gemm.block_bytes // (4 * _MAX_ROWS))
    widest = dim.minimum(columns // parts + width - 1, room)
    block_columns = even_share(columns, widest, width)

    run = min(weights.block_size, ROUNDED_RUN) if rounded else weights.block_size
    spec = gemm.Blockwise(
        left=step.a.dtype, vectors=vectors, code=weights.code, bits=weights.bits,
        block_words=weights.block_size // per_word, run_words=run // per_word,
        scale_type=scales.buffer.dtype, zero_type=zeros.buffer.dtype,
        has_zeros=weights.zeros is not None, codes=codes, scales=scales, zeros=zeros,
        a=address_of(step.a), a_rows=walk_table(step.rows, step.a.position), finish=finish.closure,
        rows=rows, columns=columns, words=words, block_rows=block_rows, block_columns=block_columns,
    )  # fmt: skip
    return replace(launch_of(spec, target, finish.errors, finish.nodes), shared_input=step.a.buffer)
