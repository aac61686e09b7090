"""Models that nxrt may share with ORT. Claiming a part must not slow them down."""

from functools import partial

import numpy as np

from benchmarks.sources import from_hub
from benchmarks.workload import Array, Random, Workload, draw, graph
from benchmarks.workloads.models import minilm, minilm_feeds

NEVER_SLOWER = 0.97


def kokoro_feeds() -> dict[str, Array]:
    return draw(
        {
            "input_ids": Random((1, 16), np.int64, 170),
            "style": Random((1, 256), scale=0.01),
            "speed": np.ones(1, np.float32),
        }
    )


def minilm_trials() -> list[dict[str, Array]]:
    """On most of these, ORT differs from itself by about 0.1 once its optimisations are off."""
    ids = {"input_ids": Random((1, 128), np.int64, 30522)}
    return [minilm_feeds(1, 128) | draw(ids, seed) for seed in range(32)]


def nonzero() -> Workload:
    # The selection reads an input: no rounding can change which rows it picks.
    text = """(float[N, 256] x, float[N] score) => (float[K, 256] y) {
        projected = MatMul(x, first)
        hidden = Tanh(projected)
        keep = Greater(score, zero)
        positions = NonZero(keep)
        rows = Squeeze(positions, axes)
        kept = Gather(hidden, rows)
        logits = MatMul(kept, second)
        y = Softmax(logits)
    }"""
    weights = Random((256, 256), scale=1 / 16)
    constants = {
        "first": weights,
        "second": weights,
        "zero": np.array(0, np.float32),
        "axes": np.array([0]),
    }
    inputs = {"x": Random((2048, 256)), "score": Random((2048,))}
    return graph("nonzero", text, inputs, constants, partial_target=NEVER_SLOWER)


WORKLOADS = [
    Workload(
        "minilm-int8",
        partial(minilm, "model_quantized.onnx"),
        partial(minilm_feeds, 1, 128),
        target=1.15,
        partial_target=NEVER_SLOWER,
        tolerance=5e-2,
        trials=minilm_trials,
    ),
    Workload(
        "kokoro",
        partial(from_hub, "onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx"),
        kokoro_feeds,
        partial_target=NEVER_SLOWER,
        # ORT's own waveform moves by 0.4 to 1.1 when its optimisations are off. So this catches
        # only a wrong length, a NaN or a blow-up; tests/test_kokoro.py checks the values.
        tolerance=2.0,
    ),
    nonzero(),
]
