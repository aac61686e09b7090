"""Shipped models that stand outside the geometric mean: a voice, and a reranker."""

from functools import partial

import numpy as np

from benchmarks.sources import exported, from_hub
from benchmarks.workload import Array, Random, Workload, draw
from benchmarks.workloads.mixed import NEVER_SLOWER
from benchmarks.workloads.models import padded_feeds

VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"


def piper_feeds() -> dict[str, Array]:
    """The first and last scales weigh the model's own noise: at 0, every run is the same."""
    return draw(
        {
            "input": Random((1, 40), np.int64, 100),
            "input_lengths": np.array([40]),
            "scales": np.array([0, 1, 0], np.float32),
        }
    )


WORKLOADS = [
    Workload(
        "piper",
        partial(from_hub, "rhasspy/piper-voices", VOICE),
        piper_feeds,
        partial_target=NEVER_SLOWER,
    ),
    Workload(
        "reranker-padded",
        partial(exported, "reranker"),
        padded_feeds,
        target=2.6,
    ),
]
