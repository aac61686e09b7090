"""SmolLM2-135M with a KV cache: reading 128 tokens, and one more token after 128."""

from functools import partial

import numpy as np

from benchmarks.sources import exported_decoder
from benchmarks.workload import Array, Random, Workload, draw

_LAYERS, _KEY_HEADS, _HEAD_SIZE, _VOCABULARY = 30, 3, 64, 49152


def feeds(new: int, past: int) -> dict[str, Array]:
    cache = Random((1, _KEY_HEADS, past, _HEAD_SIZE), scale=0.5)
    names = (f"past.{layer}.{part}" for layer in range(_LAYERS) for part in ("key", "value"))
    return draw(
        {"input_ids": Random((1, new), np.int64, _VOCABULARY), **dict.fromkeys(names, cache)}
    )


WORKLOADS = [
    Workload(
        f"smollm2-{weights}-{phase}",
        partial(exported_decoder, weights),
        partial(feeds, *sizes),
        target=1.1,
        tolerance=tolerance,
    )
    # The int4 model rounds its activations to int8, where the least difference flips some.
    for weights, tolerance in (("float32", 2e-4), ("int4", 5e-2))
    for phase, sizes in (("prefill", (128, 0)), ("decode", (1, 128)))
]
