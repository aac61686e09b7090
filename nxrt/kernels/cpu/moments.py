"""The statistics of a norm over images. A channel's *pivot* is its first pixel, if that is finite.

    sums[part, :, channel] = sum(x - pivot), sum((x - pivot) ** 2)    # `channel_sums`
    mean, variance = those of each channel, pooled over its group     # `group_moments`

The pivot keeps a large mean from cancelling the variance's digits. A pivot that is an outlier
costs at most as many digits as the number of pixels has, which float64 can spare.
"""

from __future__ import annotations

import math

from nxrt.dtypes import DType
from nxrt.kernels.dsl.arithmetic import maximum, multiply_add, quotient_and_remainder
from nxrt.kernels.dsl.lanewise import lanewise
from nxrt.kernels.dsl.memory import load, store
from nxrt.kernels.dsl.values import Pointer, Span, Value, Variable, loop, where
from nxrt.kernels.specs.moments import ChannelSums, GroupMoments

_LINE = 16
"""The channels in a cache line."""


def _pivot(pixel: Pointer, span: Span | None = None) -> Value:
    first = load(pixel, span).to(DType.float64)
    return where(abs(first) < math.inf, first, 0)


@lanewise
def _sum_part(item: Value, args: ChannelSums) -> None:
    image, part = quotient_and_remainder(item, args.parts)
    x, channels = args.x + image * args.pixels * args.channels, args.channels
    first, last = ((part + end) * args.pixels // args.parts for end in (0, 1))
    with loop(0, channels, _LINE) as channel:
        span = Span(_LINE, channels - channel)
        pivot = _pivot(x + channel, span)
        total, squares = Variable(pivot.constant(0)), Variable(pivot.constant(0))
        with loop(first, last) as pixel:
            distance = load(x + channel + pixel * channels, span).to(DType.float64) - pivot
            total.value += distance
            squares.value = multiply_add(distance, distance, squares.value)
        store(args.sums + (2 * item * channels + channel), total.value, span)
        store(args.sums + ((2 * item + 1) * channels + channel), squares.value, span)


@lanewise
def _pool_group(item: Value, args: GroupMoments) -> None:
    image, group = quotient_and_remainder(item, args.groups)
    channels, members = args.channels, args.channels // args.groups
    x = args.x + (image * args.pixels * channels + group * members)
    sums = args.sums + (image * args.parts * 2 * channels + group * members)
    zero, pixels = item.constant(0, DType.float64), args.pixels.to(DType.float64)
    # From here on, distances count from the pivot of the group's first channel.
    origin, total, squares = _pivot(x), Variable(zero), Variable(zero)
    with loop(0, members) as member:
        own, own_squares = Variable(zero), Variable(zero)
        with loop(0, args.parts) as part:
            own.value += load(sums + (2 * part * channels + member))
            own_squares.value += load(sums + ((2 * part + 1) * channels + member))
        shift = _pivot(x + member) - origin
        total.value += own.value + pixels * shift
        squares.value += own_squares.value + shift * (2 * own.value + pixels * shift)
    count = pixels * members.to(DType.float64)
    distance = total.value / count
    variance = squares.value / count - distance * distance
    mean, variance = (y.to(DType.float32) for y in (origin + distance, maximum(variance, zero)))
    store(args.mean + item, mean)
    store(args.variance + item, variance)
    with loop(item * members, (item + 1) * members) as channel:
        store(args.means + channel, mean)
        store(args.variances + channel, variance)


def channel_sums(start: int, stop: int, args: ChannelSums) -> int:
    for item in range(start, stop):
        _sum_part(item, args)
    return 0


def group_moments(start: int, stop: int, args: GroupMoments) -> int:
    for item in range(start, stop):
        _pool_group(item, args)
    return 0
