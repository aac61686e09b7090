"""Counts a run's multiply-add work from the shapes in ORT's profile, so symbolic sizes are real."""

import json
import os
import tempfile
from collections.abc import Callable
from math import prod
from pathlib import Path
from typing import Any

from nxrt.tools.bench.engines import Feeds
from nxrt.tools.bench.worker import Model

_Shape = list[int]

# Each takes the shapes of the first two inputs and of the output.
_MULTIPLY_ADDS: dict[str, Callable[[_Shape, _Shape, _Shape], int]] = {
    "MatMul": lambda a, b, output: prod(output) * a[-1],
    "MatMulInteger": lambda a, b, output: prod(output) * a[-1],
    "Gemm": lambda a, b, output: prod(a) * output[1],
    "Conv": lambda x, weights, output: prod(output) * prod(weights[1:]),
    "ConvTranspose": lambda x, weights, output: prod(x) * prod(weights[1:]),
}


def count_flops(model: Model, feeds: Feeds) -> int:
    """The multiplications and additions of matrix products and direct convolutions in one run."""
    total = 0
    for event in _profile(model, feeds):
        details = event.get("args", {})
        rule = _MULTIPLY_ADDS.get(details.get("op_name"))
        if rule and event["name"].endswith("_kernel_time"):
            first, second, *_ = _shapes(details["input_type_shape"])
            total += 2 * rule(first, second, _shapes(details["output_type_shape"])[0])
    return total


def _shapes(tensors: list[dict[str, _Shape]]) -> list[_Shape]:
    return [shape for by_dtype in tensors for shape in by_dtype.values()]


def _profile(model: Model, feeds: Feeds) -> Any:
    import onnxruntime as ort

    options = ort.SessionOptions()
    # Later levels rename the ops, and a prepacked weight drops out of the profile.
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.add_session_config_entry("session.disable_prepacking", "1")
    options.enable_profiling = True
    with tempfile.TemporaryDirectory(prefix="nxrt-bench-") as folder:
        options.profile_file_prefix = os.path.join(folder, "profile")
        session = ort.InferenceSession(model, options, providers=["CPUExecutionProvider"])
        session.run(None, feeds)
        return json.loads(Path(session.end_profiling()).read_text())
