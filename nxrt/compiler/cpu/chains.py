"""The `chain_layers` pass: joins each depthwise convolution with the product that feeds it.

The tensor between them, the widest in a MobileNet's block, then never goes to memory.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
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
_LARGE_WINDOW = 25
_ALIASING = 256
"""Pixels this many floats apart share a few sets of the cache."""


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


def _depthwise(step: LoopStep) -> ChainStep | None:
    """Recognises a depthwise convolution along two axes of an image with its channels last."""
    store, folds = step.store, folds_in(step.store.value)
    if len(folds) != 1 or len(folds[0].slides) != 2 or not (operands := _operands(folds[0])):
        return None
    [fold], (image, weights) = folds, operands
    own = weights.axes - set(fold.over)
    if len(own) != 1 or fold.axes != set(store.axes):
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
    chain = ChainStep(None, store, value, image, weights, batch, down, across, Loop((channel,)))
    return chain if is_plain(value) else None


def _feeds(product: MatMulStep, step: ChainStep, target: Target) -> bool:
    """Whether the product's rows are the image's pixels, in order, and its epilogue the same."""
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
    return (
        store.buffer.kind == "workspace"
        and (epilogue.columns.size, epilogue.rows[0].step(store.position)) == (channels, channels)
        and (store.position.offset, store.buffer.size) == (step.origin, stride)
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


def _gains_by_a_copy(step: ChainStep) -> bool:
    """Whether a plain loop nest would lose the rows of its windows from the L1 cache."""
    is_large = step.down.window.size * step.across.window.size >= _LARGE_WINDOW
    return is_large or (isinstance(step.across.step, int) and step.across.step % _ALIASING == 0)


def chain_layers(steps: Sequence[Step], target: Target) -> list[Step]:
    found = {i: y for i, x in enumerate(steps) if isinstance(x, LoopStep) and (y := _depthwise(x))}
    if not found:
        return list(steps)
    readers = Counter(buffer for step in steps for buffer in _reads(step))
    products = {
        step.epilogue.store.buffer: (position, step)
        for position, step in enumerate(steps)
        if isinstance(step, MatMulStep) and readers[step.epilogue.store.buffer] == 1
    }
    result = dict(enumerate(steps))
    for position, step in found.items():
        earlier, product = products.get(step.image.buffer, (0, None))
        if product is not None and _feeds(product, step, target):
            del result[earlier]
            result[position] = replace(step, product=product)
        elif _gains_by_a_copy(step):
            result[position] = step
    return list(result.values())
