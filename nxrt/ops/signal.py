"""Fourier transforms, windows and mel filters. A last axis of 2 holds complex numbers."""

from __future__ import annotations

import math

import numpy as np

from nxrt import primitives as p
from nxrt.dtypes import DType
from nxrt.errors import ShapeError
from nxrt.ops.arguments import scalar, size_of
from nxrt.ops.casts import named_type
from nxrt.ops.registry import op
from nxrt.primitives import Tensor, calls
from nxrt.primitives.views import buffered
from nxrt.shape import dim
from nxrt.shape.dim import Dim
from nxrt.shape.guards import assume, require
from nxrt.shape.rules import normalize_axis

_SMOOTH = 2**20 * 3**8 * 5**6 * 7**3
"""`calls.Fourier` takes any length that divides this."""
_MAX_LENGTH_BITS = 31
_SHORT_FRAME = 32


def _real(x: Tensor | Dim) -> Tensor:
    return p.cast(x if isinstance(x, Tensor) else p.full((), x, DType.int64), DType.float64)


def _complex(real: Tensor, imaginary: Tensor) -> Tensor:
    return p.concatenate([real, imaginary], -1)


def _parts(x: Tensor) -> tuple[Tensor, Tensor]:
    return p.narrow(x, -1, 0, 1), p.narrow(x, -1, 1, 1)


def _times(x: Tensor, y: Tensor) -> Tensor:
    if x.shape[-1] == 1:
        return x * y
    (a, b), (c, d) = _parts(x), _parts(y)
    return _complex(a * c - b * d, a * d + b * c)


def _conjugate(x: Tensor) -> Tensor:
    return x * p.constant([1, -1], x.dtype)


def _roots_of_unity(powers: Tensor, order: Dim, dtype: DType) -> Tensor:
    """`exp(-2 pi i powers / order)` for `0 <= powers < order`, exact at every quarter turn."""

    def sine(quarters: Tensor) -> Tensor:
        """Of `quarters / order` right angles, from -1 to 3 of them."""
        folded = p.where(quarters > order, 2 * order - quarters, quarters)
        return p.apply("sin", _real(folded) / _real(order) * (math.pi / 2))

    quarters = p.unsqueeze(powers, [-1]) * 4
    quarters = p.where(quarters > 2 * order, quarters - 4 * order, quarters)
    cosine = sine(order - abs(quarters))
    negated_sine = p.where(quarters < 0, sine(-quarters), -sine(quarters))
    return p.cast(_complex(cosine, negated_sine), dtype)


def _smooth_fft(x: Tensor, bins: Dim, inverse: bool = False) -> Tensor:
    *outer, length, _ = x.shape
    roots = _roots_of_unity(p.iota(length), length, x.dtype)
    return p.call(calls.Fourier(inverse), [x, roots], [(x.dtype, (*outer, bins, 2))])[0]


def _resized(x: Tensor, length: Dim) -> Tensor:
    """The signal cut, or extended with zeros."""
    kept = dim.minimum(x.shape[-2], length)
    widths: list[tuple[Dim, Dim]] = [(0, 0)] * x.rank
    widths[-2] = 0, length - kept
    return p.pad(p.narrow(x, -2, 0, kept), widths)


def _chirp_fft(x: Tensor, bins: Dim, inverse: bool) -> Tensor:
    """Bluestein's method: a transform of any length as a convolution of a power of two."""
    length = x.shape[-2]
    require(dim.less(length, 1 << _MAX_LENGTH_BITS), "a signal of {} samples is too long", length)
    doublings = (dim.less(1 << i, 2 * length - 1) * (1 << i) for i in range(_MAX_LENGTH_BITS + 1))
    padded = 1 + sum(doublings)

    def chirp(i: Tensor) -> Tensor:
        roots = _roots_of_unity(p.apply("fmod", i * i, 2 * length), 2 * length, x.dtype)
        return _conjugate(roots) if inverse else roots

    distance = p.minimum(p.iota(padded), padded - p.iota(padded))
    response = p.where(p.unsqueeze(distance < length, [-1]), _conjugate(chirp(distance)), 0)
    spectrum = _smooth_fft(response, padded) / p.cast(_real(padded), x.dtype)
    signal = _smooth_fft(_resized(_times(x, chirp(p.iota(length))), padded), padded)
    y = _times(_smooth_fft(_times(signal, spectrum), bins, inverse=True), chirp(p.iota(bins)))
    if x.shape[-1] != 1:
        return y
    # A real signal's first and middle bins are real: no rounding error may suggest a phase.
    is_real = p.equal(p.apply("fmod", p.iota(bins, 0, 2) * 2, length), 0)
    return p.where(is_real & (p.iota(2) > 0), 0, y)


def _fft(x: Tensor, onesided: bool = False, inverse: bool = False) -> Tensor:
    """Along axis -2, unscaled."""
    length = x.shape[-2]
    require(dim.less(0, length), "cannot transform a signal of no samples")
    bins = length // 2 + 1 if onesided else length
    is_smooth = dim.either(*(dim.equal(n % length, 0) for n in (_SMOOTH, 1 << 60)))
    return (_smooth_fft if assume(is_smooth) else _chirp_fft)(x, bins, inverse)


def _signal(x: Tensor) -> Tensor:
    """In its computing type, with a last axis that is known to be 1 or 2."""
    if x.rank < 2:
        raise ShapeError(f"a signal needs a rank of at least 2, not {x.rank}")
    parts = 1 if assume(dim.equal(x.shape[-1], 1)) else 2
    return p.cast(p.with_shape(x, (*x.shape[:-1], parts), "the signal"), x.dtype.compute)


def _two_sided(half: Tensor, length: Dim) -> Tensor:
    """The spectrum of a real signal, from its first half."""
    half, i = _resized(half, length // 2 + 1), p.iota(length, -2, half.rank)
    mirrored = p.take_along(half, {half.rank - 2: p.minimum(i, length - i)})
    if half.shape[-1] == 1:
        return mirrored
    return p.where(i * 2 > length, _conjugate(mirrored), mirrored)


@op(since=17)
def DFT(
    x: Tensor,
    dft_length: Tensor | None = None,
    *,
    axis: int = 1,
    inverse: int = 0,
    onesided: int = 0,
) -> Tensor:
    signal, axis = _signal(x), normalize_axis(axis, x.rank)
    if axis == x.rank - 1:
        raise ShapeError("the last axis holds complex parts and cannot be transformed")
    signal = p.move_axis(signal, axis, -2)
    length = signal.shape[-2]
    if dft_length is not None:
        length = size_of(dft_length, "dft_length", 1)
    elif inverse and onesided:
        require(dim.less(0, length), "a one-sided spectrum needs a bin, or a dft_length")
        length = 2 * dim.maximum(length - 1, 0)
    has_samples = dim.less(0, length)
    if not dim.varies(has_samples) and not assume(has_samples):
        tail = (0, 2) if not onesided else (0, 1) if inverse else (1, 2)
        y = p.full((*signal.shape[:-2], *tail), 0, signal.dtype)
    elif inverse and onesided:
        y = _parts(_fft(_two_sided(signal, length), inverse=True))[0]
    else:
        y = _fft(_resized(signal, length), bool(onesided), bool(inverse))
    if inverse:
        y /= p.cast(_real(length), y.dtype)
    return p.cast(p.move_axis(y, -2, axis), x.dtype)


@op("DFT", since=20)
def dft_by_input(
    x: Tensor,
    dft_length: Tensor | None = None,
    axis: Tensor | None = None,
    *,
    inverse: int = 0,
    onesided: int = 0,
) -> Tensor:
    [chosen] = [-2] if axis is None else p.ints_of(scalar(axis, "axis"))
    return DFT(x, dft_length, axis=chosen, inverse=inverse, onesided=onesided)


def _direct_transform(frames: Tensor, window: Tensor | None, length: int, bins: int) -> Tensor:
    """Short real frames, as one product in float64.

    Vocoders take a phase as `atan(imaginary / real)`, also in silence. There an FFT in float32
    cancels to exactly 0 / 0, where this keeps the tiny true value.
    """
    angles = np.outer(np.arange(length), np.arange(bins)) * (-math.tau / length)
    basis = p.constant(np.stack([np.cos(angles), np.sin(angles)], -1).reshape(length, 2 * bins))
    if window is not None:
        basis *= _real(p.reshape(window, (length, 1)))
    return p.reshape(p.matmul(_real(p.squeeze(frames, [3])), basis), (*frames.shape[:2], bins, 2))


@op(since=17)
def STFT(
    x: Tensor,
    frame_step: Tensor,
    window: Tensor | None = None,
    frame_length: Tensor | None = None,
    *,
    onesided: int = 1,
) -> Tensor:
    if x.rank not in (2, 3):
        raise ShapeError(f"the signal must have rank 3, not {x.rank}")
    # PyTorch exports a real signal without its last axis, and ORT takes that.
    signal = _signal(p.unsqueeze(x, [-1]) if x.rank == 2 else x)
    batch, samples, parts = signal.shape
    step, length = size_of(frame_step, "frame_step", 1), samples if window is None else window.size
    if frame_length is not None:
        length = size_of(frame_length, "frame_length", 1)
    require(dim.less(0, length), "a frame needs at least one sample")
    require(dim.at_most(length, samples), "a frame of {} exceeds the {} samples", length, samples)
    count = dim.maximum(samples - length, 0) // step + 1
    frames = p.view(signal, (batch, count, length, parts), [{0: 1}, {1: step, 2: 1}, {3: 1}])
    if window is not None:
        window = p.along(p.with_shape(window, (length,), "window"), 2, 4)
    if parts == 1 and isinstance(length, int) and length <= _SHORT_FRAME:
        bins = length // 2 + 1 if onesided else length
        return p.cast(_direct_transform(frames, window, length, bins), x.dtype)
    if window is not None:
        frames *= p.cast(window, frames.dtype)
    return p.cast(_fft(frames, bool(onesided)), x.dtype)


def _register_window(name: str, *coefficients: float) -> None:
    @op(name, since=17)
    def lower(size: Tensor, *, output_datatype: int = 1, periodic: int = 1) -> Tensor:
        length = size_of(size, "size", 0)
        angle = _real(p.iota(length)) * math.tau / _real(length if periodic else length - 1)
        waves = (p.apply("cos", angle * k) * c for k, c in enumerate(coefficients[1:], 1))
        return p.cast(
            coefficients[0] + sum(waves, _real(0)), named_type(output_datatype, "output_datatype")
        )


_register_window("HannWindow", 0.5, -0.5)
_register_window("HammingWindow", 25 / 46, -21 / 46)
_register_window("BlackmanWindow", 0.42, -0.5, 0.08)


@op(since=17)
def MelWeightMatrix(
    num_mel_bins: Tensor,
    dft_length: Tensor,
    sample_rate: Tensor,
    lower_edge_hertz: Tensor,
    upper_edge_hertz: Tensor,
    *,
    output_datatype: int = 1,
) -> Tensor:
    filters, length = size_of(num_mel_bins, "num_mel_bins", 0), size_of(dft_length, "dft_length", 0)
    rate, bins = _real(size_of(sample_rate, "sample_rate", 1)), length // 2 + 1

    def bin_of(hertz: Tensor) -> Tensor:
        return p.apply("floor", _real(length + 1) * hertz / rate)

    def mel(edge: Tensor) -> Tensor:
        """Up to a factor, which cancels."""
        hertz = _real(scalar(edge, "an edge"))
        inside = (hertz >= 0) & (bin_of(hertz) < _real(bins))
        return p.apply("log1p", p.check(hertz, inside, "an edge lies outside the spectrum") / 700)

    low, high = mel(lower_edge_hertz), mel(upper_edge_hertz)
    mels = _real(p.iota(filters + 2)) * ((high - low) / _real(filters + 2)) + low
    dtype = named_type(output_datatype, "output_datatype")
    wide = DType.float64 if dtype is DType.float64 else DType.float32
    corners = buffered(p.cast(bin_of(700 * p.apply("expm1", mels)), wide), dense_axes=1)
    left, centre, right = (p.narrow(corners, 0, i, filters) for i in range(3))
    row = p.cast(p.iota(bins, 0, 2), wide)
    rise, fall = p.maximum(centre - left, 1), p.maximum(right - centre, 1)
    # If the edges are the wrong way round, ORT leaves out the peak of a filter that has a width.
    area = p.where(left <= centre, rise * fall, math.inf)
    start, end, rise, fall, divisor = map(
        buffered, (centre - rise, centre + fall, rise, fall, -area)
    )
    # The lower of the two slopes, over their common denominator.
    weights = p.apply("larger", (start - row) * fall, (row - end) * rise) / divisor
    return p.cast(p.apply("larger", 0, weights), dtype)
