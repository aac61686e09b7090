"""The stateful ops that ORT's CPU provider can run, at the sizes of a Qwen3.5 layer."""

from dataclasses import replace
from typing import Any

import numpy as np

from benchmarks.workload import Array, Random, Workload
from benchmarks.workloads.sequences import Input, node

_KEY_HEADS, _HEADS, _HEAD_SIZE, _CHANNELS, _TAPS = 16, 32, 128, 8192, 4
_BATCHES = {"decode": [1], "decode-8": [1] * 8, "prefill": [256], "ragged": [200, 1, 1, 37, 1]}
_FILTERS = Random((_CHANNELS, 1, _TAPS)), Random((_CHANNELS,))


def _contrib(name: str, op_type: str, inputs: list[Input], **options: Any) -> Workload:
    options |= {"outputs": 2, "domain": "com.microsoft"}
    return replace(node(name, op_type, inputs, **options), target=1.0)


def _offsets(lengths: list[int]) -> Array:
    return np.cumsum([0, *lengths]).astype(np.int32)


def delta_net(name: str, lengths: list[int]) -> Workload:
    tokens = sum(lengths)
    keys, gates = Random((tokens, _KEY_HEADS, _HEAD_SIZE)), Random((tokens, _HEADS))
    values, rates = Random((tokens, _HEADS, _HEAD_SIZE)), Random((_HEADS,))
    state = Random((len(lengths), _HEADS, _HEAD_SIZE, _HEAD_SIZE))
    return _contrib(
        f"delta-net-{name}",
        "GatedDeltaNet",
        [keys, keys, values, _offsets(lengths), gates, gates, state, rates, rates],
        fixed=(7, 8),
        gate_activation="softplus",
        beta_activation="sigmoid",
        qk_l2_norm=1,
    )


def varlen_convolution(name: str, lengths: list[int]) -> Workload:
    x, state = Random((sum(lengths), _CHANNELS)), Random((len(lengths), _CHANNELS, _TAPS - 1))
    inputs: list[Input] = [x, _FILTERS[0], _offsets(lengths), _FILTERS[1], state]
    return _contrib(
        f"varlen-conv-{name}", "VarlenCausalConvWithState", inputs, fixed=(1, 3), activation="silu"
    )


def convolution(length: int, channels_last: int) -> Workload:
    x, state = (
        Random((1, n, _CHANNELS) if channels_last else (1, _CHANNELS, n))
        for n in (length, _TAPS - 1)
    )
    return _contrib(
        f"state-conv-{'last-' * channels_last}{length}",
        "CausalConvWithState",
        [x, *_FILTERS, state],
        fixed=(1, 2),
        activation="silu",
        channels_last=channels_last,
    )


WORKLOADS = [
    *(delta_net(*batch) for batch in _BATCHES.items()),
    *(varlen_convolution(*batch) for batch in _BATCHES.items()),
    *(convolution(length, last) for last in (0, 1) for length in (1, 256)),
]
