"""Ten models as people ship them: out of wheels, or traced by TorchScript with free sizes."""

from collections.abc import Callable
from functools import partial

import numpy as np

from benchmarks.picture import picture_of_text
from benchmarks.sources import exported, from_wheel
from benchmarks.workload import Array, Random, Workload, draw
from benchmarks.workloads.models import minilm, padded_feeds

GEOMETRIC_MEAN_TARGET = 1.65
RAPIDOCR = "rapidocr-onnxruntime==1.4.4"


def silero_feeds() -> dict[str, Array]:
    state = np.zeros((2, 1, 128), np.float32)
    return draw({"input": Random((1, 576), scale=0.1), "state": state, "sr": np.array(16000)})


def detector_feeds() -> dict[str, Array]:
    """On noise the detector's output is near zero, and so ill-conditioned."""
    return {"x": np.tile(picture_of_text(736, 736), (1, 3, 1, 1))}


def noise(*shape: int) -> Callable[[], dict[str, Array]]:
    return partial(draw, {"x": Random(shape)})


WORKLOADS = [
    Workload(
        "silero-vad",
        partial(from_wheel, "silero-vad==6.2.3", "silero_vad/data/silero_vad.onnx"),
        silero_feeds,
        partial_target=2.6,
    ),
    Workload(
        "ocr-detection",
        partial(from_wheel, RAPIDOCR, "rapidocr_onnxruntime/models/ch_PP-OCRv4_det_infer.onnx"),
        detector_feeds,
        partial_target=2.4,
    ),
    Workload(
        "ocr-recognition",
        partial(from_wheel, RAPIDOCR, "rapidocr_onnxruntime/models/ch_PP-OCRv4_rec_infer.onnx"),
        noise(6, 3, 48, 320),
        partial_target=1.75,
    ),
    Workload(
        "magika",
        partial(from_wheel, "magika==1.0.3", "magika/models/standard_v3_3/model.onnx"),
        partial(draw, {"bytes": Random((1, 2048), np.int32, 256)}),
        partial_target=1.6,
    ),
    Workload("unet", partial(exported, "unet"), noise(1, 3, 256, 256), partial_target=1.9),
    Workload("wav2vec2", partial(exported, "wav2vec2"), noise(1, 48000), partial_target=1.25),
    Workload("swin", partial(exported, "swin"), noise(1, 3, 224, 224), partial_target=1.5),
    Workload(
        "resnet50-free",
        partial(exported, "resnet50-free"),
        noise(1, 3, 224, 224),
        partial_target=1.42,
    ),
    Workload(
        "lstm-tagger",
        partial(exported, "lstm-tagger"),
        partial(draw, {"x": Random((4, 60), np.int64, 10000)}),
        partial_target=1.5,
    ),
    Workload("minilm-padded", minilm, padded_feeds, partial_target=1.2),
]
