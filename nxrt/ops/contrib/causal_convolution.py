"""The `com.microsoft` causal convolutions: in any layout, and over ragged batches."""

from __future__ import annotations

from nxrt import primitives as p
from nxrt.errors import ShapeError
from nxrt.ops.arguments import (
    decline_given,
    expect_rank,
    require_both,
    require_rank,
    required,
)
from nxrt.ops.casts import widen, with_precision
from nxrt.ops.causal_convolution import (
    CausalConvWithState,
    bias_and_activate,
    past_or_zeros,
    state_size,
)
from nxrt.ops.contrib.ragged import capture_counts, check_capacity, ragged
from nxrt.ops.registry import op
from nxrt.primitives import Tensor
from nxrt.primitives.views import buffered
from nxrt.shape import dim
from nxrt.shape.dim import Dim
from nxrt.shape.guards import require


def _last_states(past: Tensor, x: Tensor, count: int) -> Tensor:
    """`[count, *past.shape]`: the state after each of the last positions, or zeros before them."""
    held, length = past.shape[2], x.shape[2]
    joined = p.concatenate([p.full((*x.shape[:2], count - 1), 0, x.dtype), past, x], 2)
    steps: list[dict[int, Dim]] = [{1: 1}, {2: 1}, {0: 1, 3: 1}]
    states = p.view(joined, (count, *x.shape[:2], held), steps, (0, 0, length))
    return p.where(p.iota(count, 0, 4) >= dim.minimum(count - length, count - 1), states, 0)


@op("CausalConvWithState", domain="com.microsoft")
def convolve_in_any_layout(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    past_state: Tensor | None = None,
    *,
    activation: str = "none",
    dilation: int = 1,
    ndim: int = 1,
    channels_last: int = 0,
    state_channels_last: int = -1,
    state_length: int = 0,
    state_window: int = 0,
    state_update_capacity: int = 0,
    input_channels: int = 0,
    input_channel_offset: int = 0,
) -> tuple[Tensor, Tensor, Tensor]:
    decline_given(ndim=ndim != 1)
    check_capacity(state_window, "state_window")
    check_capacity(state_update_capacity)
    require_rank(x, 3)
    if input_channels or input_channel_offset or state_update_capacity:
        if not channels_last or x.rank != 3:
            raise ShapeError("a slice of channels or a state_update needs channels_last and rank 3")
        first, width = input_channel_offset, input_channels or x.shape[2]
        fits = dim.at_most(first + width, x.shape[2]) * (min(first, input_channels) >= 0)
        require(fits, "cannot take {} channels from {} on, of {}", width, first, x.shape[2])
        x = p.narrow(x, 2, first, width)
    shape, batch = x.shape, x.shape[0]
    if channels_last:
        x = p.move_axis(p.reshape(x, (*shape[:2], dim.product(shape[2:]))), 1, 2)
    expect_rank(x, "input", 3)

    reach, channels = state_size(weight, dilation), x.shape[1]
    held = state_length or reach
    require(dim.at_most(reach, held), "state_length must be at least {}", reach)
    is_turned = channels_last if state_channels_last == -1 else state_channels_last
    slots, channel_axes = (state_window,) * bool(state_window), shape[2:] if channels_last else ()
    layout = (held, *(channel_axes or (channels,))) if is_turned else (channels, held)
    stored = (*slots, batch, *layout)
    past = past_or_zeros(past_state, stored, x)
    past = p.narrow(past, 0, state_window - 1, 1) if state_window else past
    past = p.reshape(past, (batch, held, channels) if is_turned else (batch, channels, held))
    past = p.move_axis(past, 1, 2) if is_turned else past

    y, present = CausalConvWithState(
        x, weight, bias, p.narrow(past, 2, held - reach, reach),
        activation=activation, dilation=dilation,
    )  # fmt: skip
    if state_window or state_length:
        present = _last_states(past, x, state_window or 1)
    present = p.reshape(p.move_axis(present, -1, -2) if is_turned else present, stored)
    spare = [(0, 0), (0, state_update_capacity - x.shape[2]), (0, 0)]
    update = p.pad_or_crop(p.move_axis(x, 1, 2), spare)
    return p.reshape(p.move_axis(y, 1, 2), shape) if channels_last else y, present, update


def _two_dynamic_taps(
    windows: Tensor, weight: Tensor, deltas: Tensor, mask: Tensor, offset: int, group_size: int
) -> Tensor:
    """A convolution whose two weights each token adjusts by `deltas`.

    The schema demands that every step round to the type of the input.
    """
    tokens, taps, channels = windows.shape
    require(dim.equal(taps, 2), "with kernel_delta, the kernel must have 2 taps")
    groups = channels // max(group_size, 1)
    require(dim.equal(groups * group_size, channels), "group_size must divide the channels")
    expect_rank(deltas, "kernel_delta", 3)
    deltas = p.with_shape(deltas, (tokens, deltas.shape[1], groups), "kernel_delta")
    fits = dim.at_most(offset + 2, deltas.shape[1]) * (offset >= 0)
    require(fits, "kernel_delta has no taps {} and {}", offset, offset + 1)

    def rounded(x: Tensor) -> Tensor:
        return with_precision(x, windows.dtype)

    def term(tap: int) -> Tensor:
        x, base = (
            p.reshape(widen(p.narrow(part, 1, tap, 1)), (part.shape[0], groups, group_size))
            for part in (windows, weight)
        )
        delta = p.move_axis(widen(p.narrow(deltas, 1, offset + 1 - tap, 1)), 1, 2)
        return rounded(rounded(base + delta) * x)

    mask = p.along(widen(p.with_shape(mask, (tokens, 1), "previous_mask")), 0, 3)
    return p.reshape(term(1) + rounded(term(0) * mask), (tokens, channels))


@op(domain="com.microsoft")
def VarlenCausalConvWithState(
    x: Tensor,
    weight: Tensor,
    cumulative_sequence_length: Tensor,
    bias: Tensor | None = None,
    initial_state: Tensor | None = None,
    capture_count: Tensor | None = None,
    kernel_delta: Tensor | None = None,
    previous_mask: Tensor | None = None,
    *,
    activation: str = "none",
    dilation: int = 1,
    state_update_capacity: int = 0,
    delta_offset: int = 0,
    group_size: int = 1,
) -> tuple[Tensor, Tensor, Tensor]:
    require_both(kernel_delta, previous_mask, "kernel_delta and previous_mask")
    expect_rank(x, "input", 2)
    (tokens, channels), held = x.shape, state_size(weight, dilation)
    sequences = ragged(cumulative_sequence_length, tokens, "cumulative_sequence_length")
    batch, taps = sequences.batch, weight.shape[2]
    weight = p.transpose(p.with_shape(weight, (channels, 1, taps), "weight"), (1, 2, 0))
    past = required(initial_state, "initial_state")
    past = p.move_axis(p.with_shape(past, (batch, channels, held), "initial_state"), 1, 2)
    parts = p.reshape(past, (batch * held, channels)), x
    joined = p.join_blocks([(batch * held, tokens), (channels,)], lambda at: parts[at[0]], True)

    def samples(owners: Tensor, places: Tensor) -> Tensor:
        """The inputs at these places of these sequences. A negative place lies in the state."""
        starts = p.take(sequences.offsets, [owners]) + batch * held
        rows = buffered(p.where(places < 0, (owners + 1) * held, starts) + places, 2)
        return p.take(joined, [p.unsqueeze(rows, [2]), p.iota(channels)])

    places = p.along(sequences.places, 0, 2) + (p.iota(taps) * dilation - held)
    windows = samples(p.along(sequences.owners, 0, 2), places)
    if kernel_delta is not None and previous_mask is not None:
        if bias is not None or dilation != 1 or activation != "none":
            raise ShapeError("kernel_delta goes with no bias, dilation or activation")
        y = _two_dynamic_taps(
            windows, weight, kernel_delta, previous_mask, delta_offset, group_size
        )
    else:
        y = p.reduce("add", widen(windows) * buffered(widen(weight), 3, 3), [1], keep=False)
    y = bias_and_activate(y, bias, activation)

    last = samples(p.iota(batch, 0, 2), p.along(sequences.lengths, 0, 2) + (p.iota(held) - held))
    counts = capture_counts(sequences, capture_count, state_update_capacity)
    update = p.full((batch, 0, channels), 0, x.dtype)
    if counts is not None:
        update = sequences.prefixes(x, counts, state_update_capacity)
    return p.cast(y, x.dtype), p.move_axis(last, 1, 2), update
