"""Other models of the same kinds, which show whether the gains carry over."""

from functools import partial

import numpy as np

from benchmarks.sources import exported
from benchmarks.workload import Array, Random, Workload, draw
from benchmarks.workloads.models import image_feeds, token_feeds


def whisper_feeds() -> dict[str, Array]:
    ids = Random((1, 16), np.int64, 50257)
    return draw({"input_features": Random((1, 80, 3000)), "decoder_input_ids": ids})


WORKLOADS = [
    Workload("whisper", partial(exported, "whisper"), whisper_feeds),
    Workload("convnext", partial(exported, "convnext"), image_feeds),
    Workload("llama", partial(exported, "llama"), partial(token_feeds, 1, 128, 8192)),
]
