"""The `chain_layers` pass: joins each depthwise convolution with the product that feeds it.

The tensor between them, the widest in a MobileNet's block, then never goes to memory.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import cast

import numpy as np

from nxrt.compiler.cpu.gemm.thin import fits_registers, is_plain
from nxrt.compiler.fusion.indexing import Affine, Axis, Loop, count, merge_axes, outermost_first
from nxrt.compiler.fusion.scalars import (
    Apply,
    Counted,
    Fold,
    Load,
    Scalar,
    Slide,
    Tile,
    folds_in,
    like,
    reachable,
    replaced,
)
from nxrt.compiler.fusion.steps import (
    AttentionStep,
    CallStep,
    ChainStep,
    LoopStep,
    MatMulStep,
    Side,
    Step,
)
from nxrt.compiler.fusion.storage import Buffer
from nxrt.dtypes import DType
from nxrt.kernels.specs.depthwise import Depthwise
from nxrt.shape import dim
from nxrt.shape.window import Window
from nxrt.target import Target

_MOST_TAPS_ACROSS = 9
"""A row of the window keeps its weights in registers."""
_MOST_REACH, _MOST_STRIDE = 13, 4
"""These keep the smallest band within the ring."""
_FEWEST_CHANNELS = 16
_FEWEST_COLUMNS = 7


def _side(slide: Slide, image: Load) -> Side | None:
    moving = [term for term in slide.position.terms if term[0] is not slide.window]
    axis, stride = moving[0] if moving else (Axis(1), 1)
    size, dilation = slide.window.size, slide.position.step(slide.window)
    if len(moving) > 1 or not all(isinstance(n, int) and n > 0 for n in (size, stride, dilation)):
        return None
    sizes = cast(tuple[int, int, int], (size, stride, dilation))
    window = Window(*sizes, -slide.position.offset, 0, axis.size)
    step = dim.exact_quotient(image.position.step(slide.window), dilation)
    fits = window.stride <= min(window.reach, _MOST_STRIDE) and window.reach <= _MOST_REACH
    if step is None or not fits or (moving and image.position.step(axis) != step * stride):
        return None
    return Side(Loop((axis,)), window, slide.length, step)


def _operands(fold: Fold) -> tuple[Load, Load] | None:
    """The image, and weights that are finite, since they will multiply the padding too."""
    [term] = fold.operands
    if fold.op != "add" or not isinstance(term, Apply) or term.op != "multiply":
        return None
    image, weights = term.operands
    if not (isinstance(image, Load) and isinstance(weights, Load)):
        return None
    if {image.dtype, weights.dtype} != {DType.float32} or weights.buffer.data is None:
        return None
    return (image, weights) if np.isfinite(weights.buffer.data).all() else None


def _chain(
    step: LoopStep, products: Mapping[Buffer, MatMulStep], target: Target
) -> ChainStep | None:
    """Recognises a depthwise convolution along two axes of what one of `products` writes."""
    store, folds = step.store, folds_in(step.store.value)
    if len(folds) != 1 or len(folds[0].slides) != 2 or not (operands := _operands(folds[0])):
        return None
    [fold], (image, weights) = folds, operands
    own, product = weights.axes - set(fold.over), products.get(image.buffer)
    if product is None or len(own) != 1 or fold.axes != set(store.axes):
        return None
    [channel] = own
    down, across = (_side(slide, image) for slide in fold.slides)
    if down is None or across is None or across.window.size > _MOST_TAPS_ACROSS:
        return None
    dense = [channel.size * across.window.size, channel.size]
    if (
        [weights.position.step(slide.window) for slide in fold.slides] != dense
        or (weights.position.step(channel), image.position.step(channel)) != (1, 1)
        or down.window.size * across.window.size > Depthwise.most_taps
        or not isinstance(channel.size, int)
        or channel.size < _FEWEST_CHANNELS
        or dim.bounds(across.window.count)[1] < _FEWEST_COLUMNS
    ):
        return None
    place = Affine(tuple((axis, 1) for axis in store.axes))
    sums = like(fold, Tile(fold.dtype, (), place, fold.tensor, ()))
    value = replaced(store.value, lambda node, _: sums if node is fold else None)
    rest = set(store.axes) - {channel, *down.loop.axes, *across.loop.axes}
    batch = tuple(outermost_first([x for x in store.axes if x in rest], image.position))
    chain = ChainStep(product, store, value, image, weights, batch, down, across, Loop((channel,)))
    return chain if is_plain(value) and _is_fed(chain, target) else None


def _is_fed(step: ChainStep, target: Target) -> bool:
    """Whether the product's rows are the image's pixels, in order, and its epilogue the same."""
    product = step.product
    epilogue, store = product.epilogue, product.epilogue.store
    if not fits_registers(product, target) or len(epilogue.rows) != 1:
        return False
    channels, across, down = step.channels.size, step.across, step.down
    batch = merge_axes(step.batch, [step.image.position])
    strides = [(loop.size, loop.step(step.image.position)) for loop in batch]
    stride = channels
    for size, found in [(across.length, across.step), (down.length, down.step), *strides[::-1]]:
        if size != 1 and found != stride:
            return False
        stride *= size
    reads = (x for x in reachable([store.value]) if isinstance(x, Load | Counted))
    run = merge_axes(product.rows, [product.a.position])[-1].size
    origin = step.image.position.offset + sum(x.window.before * x.step for x in (down, across))
    return (
        store.buffer.kind == "workspace"
        and (epilogue.columns.size, epilogue.rows[0].step(store.position)) == (channels, channels)
        and (store.position.offset, store.buffer.size) == (origin, stride)
        and count(store.axes) == stride
        and all(x.axes <= set(epilogue.columns.axes) for x in reads)
        and dim.exact_quotient(run, across.length) is not None
    )


def _reads(step: Step) -> Iterator[Buffer]:
    """The buffer of each load. The operands of a step are among its fields."""
    if isinstance(step, CallStep):
        yield from (place.buffer for place in step.inputs)
        return
    values = [x for x in vars(step).values() if isinstance(x, Scalar)]
    store = step.epilogue.store if isinstance(step, MatMulStep | AttentionStep) else step.store
    yield from (x.buffer for x in reachable([store.value, *values]) if isinstance(x, Load))


def chain_layers(steps: Sequence[Step], target: Target) -> list[Step]:
    products = {x.epilogue.store.buffer: x for x in steps if isinstance(x, MatMulStep)}
    chains = [_chain(x, products, target) if isinstance(x, LoopStep) else None for x in steps]
    if not any(chains):
        return list(steps)
    readers = Counter(buffer for step in steps for buffer in _reads(step))
    chains = [x if x and readers[x.image.buffer] == 1 else None for x in chains]
    moved = {id(chain.product) for chain in chains if chain}
    return [chain or x for chain, x in zip(chains, steps, strict=True) if id(x) not in moved]
