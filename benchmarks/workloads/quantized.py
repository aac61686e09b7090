"""Models in fewer bits, made from the float32 ones with ORT's own tools."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.sources import cached, exported
from benchmarks.workload import Random, Workload, draw
from benchmarks.workloads.models import image_feeds, minilm, minilm_feeds

_CALIBRATION_IMAGES = 2


def _quantize(name: str, path: Path, form: str = "QDQ", **options: Any) -> None:
    from onnxruntime import quantization

    shape = image_feeds()["pixel_values"].shape
    images = (draw({"pixel_values": Random(shape)}, seed) for seed in range(_CALIBRATION_IMAGES))

    class Images(quantization.CalibrationDataReader):  # type: ignore[misc]
        def get_next(self) -> Any:
            return next(images, None)

    quantization.quantize_static(
        exported(name),
        path,
        Images(),
        quantization.QuantFormat[form],
        per_channel=True,
        activation_type=quantization.QuantType.QUInt8,
        **options,
    )


def _halve(path: Path) -> None:
    import onnx
    from onnxruntime.transformers.float16 import convert_float_to_float16

    onnx.save(convert_float_to_float16(onnx.load(minilm()), keep_io_types=True), path)


def _made(name: str, write: Callable[[Path], None], feeds: Any, **goals: Any) -> Workload:
    return Workload(name, partial(cached, name, write), feeds, **goals)


def _resnet(name: str, **options: Any) -> Workload:
    write = partial(_quantize, "resnet50", **options)
    return _made(
        name, write, image_feeds, target=1.0, tolerance=5e-2, trials=lambda: [image_feeds()]
    )


WORKLOADS = [
    _resnet("resnet50-qdq"),
    _resnet("resnet50-qdq-7bit", reduce_range=True),
    _resnet("resnet50-qoperator-7bit", form="QOperator", reduce_range=True),
    _made("minilm-float16", _halve, partial(minilm_feeds, 1, 128), tolerance=2e-2),
]
