"""The seven model rows, whose geometric mean is the headline figure."""

from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.sources import exported, from_hub
from benchmarks.workload import Array, Random, Workload, draw

GEOMETRIC_MEAN_TARGET = 1.33


def minilm(filename: str = "model.onnx") -> Path:
    return from_hub("Xenova/all-MiniLM-L6-v2", f"onnx/{filename}")


def token_feeds(batch: int, length: int, vocabulary: int) -> dict[str, Array]:
    shape = (batch, length)
    ids = Random(shape, np.int64, vocabulary)
    return draw({"input_ids": ids, "attention_mask": np.ones(shape, np.int64)})


def minilm_feeds(batch: int, length: int) -> dict[str, Array]:
    segments = np.zeros((batch, length), np.int64)
    return {**token_feeds(batch, length, 30522), "token_type_ids": segments}


def padded_feeds() -> dict[str, Array]:
    """16 texts padded to 96 tokens: one of 96, and 15 of 8 to 64. So 41% of the tokens are real."""
    lengths = np.array([96, *range(8, 65, 4)])
    mask = (np.arange(96) < lengths[:, None]).astype(np.int64)
    feeds = minilm_feeds(*mask.shape)
    return feeds | {"input_ids": feeds["input_ids"] * mask, "attention_mask": mask}


def image_feeds() -> dict[str, Array]:
    return draw({"pixel_values": Random((1, 3, 224, 224))})


WORKLOADS = [
    Workload("minilm-1x16", minilm, partial(minilm_feeds, 1, 16), target=1.75),
    Workload("minilm-1x128", minilm, partial(minilm_feeds, 1, 128), target=1.28),
    Workload("minilm-8x128", minilm, partial(minilm_feeds, 8, 128), target=1.2),
    Workload("resnet50", partial(exported, "resnet50"), image_feeds, target=1.38),
    Workload("mobilenetv2", partial(exported, "mobilenetv2"), image_feeds, target=1.35),
    Workload("vit", partial(exported, "vit"), image_feeds, target=1.27),
    Workload(
        "distilgpt2",
        partial(exported, "distilgpt2"),
        partial(token_feeds, 1, 64, 50257),
        target=1.18,
    ),
]
