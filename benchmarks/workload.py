"""What a workload is, and the means to write a small one in ONNX's text syntax."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

Array = NDArray[Any]
Shape = tuple[int, ...]


@dataclass(frozen=True)
class Workload:
    """A model and its seeded inputs, both made on demand.

    `target` is the speed-up over ORT to reach with every node claimed; `partial_target` holds
    for a model that may be shared with ORT. `tolerance` bounds the relative L2 error.
    """

    name: str
    model: Callable[[], Path | bytes]
    feeds: Callable[[], dict[str, Array]]
    target: float | None = None
    partial_target: float | None = None
    tolerance: float = 2e-4
    trials: Callable[[], list[dict[str, Array]]] | None = None
    """For a quantized model, inputs on which to see how far ORT differs from itself. Its fused
    kernels may saturate, and one value that rounds the other way changes many in later layers."""


@dataclass(frozen=True)
class Random:
    """A tensor yet to be drawn: normal with deviation `scale`, or integers below `scale`."""

    shape: Shape
    dtype: DTypeLike = np.float32
    scale: float = 1.0

    def draw(self, generator: np.random.Generator) -> Array:
        if np.issubdtype(self.dtype, np.integer):
            return generator.integers(0, int(self.scale), self.shape).astype(self.dtype)
        normal = generator.standard_normal(self.shape, np.float32)
        return (normal * np.float32(self.scale)).astype(self.dtype, copy=False)


def draw(tensors: Mapping[str, Random | Array], seed: int = 0) -> dict[str, Array]:
    generator = np.random.default_rng(seed)
    return {
        name: tensor.draw(generator) if isinstance(tensor, Random) else np.asarray(tensor)
        for name, tensor in tensors.items()
    }


def graph(
    name: str,
    text: str,
    inputs: Mapping[str, Random | Array],
    constants: Mapping[str, Random | Array] | None = None,
    *,
    opset: int = 20,
    **goals: Any,
) -> Workload:
    """A workload from `(inputs) => (outputs) { nodes }`. `goals` are fields of `Workload`."""

    def model() -> bytes:
        import onnx.parser

        parsed = onnx.parser.parse_model(
            f'<ir_version: 10, opset_import: ["": {opset}, "com.microsoft": 1]> g {text}'
        )
        for constant, value in draw(constants or {}, seed=1).items():
            parsed.graph.initializer.append(onnx.numpy_helper.from_array(value, constant))
        return parsed.SerializeToString()

    return Workload(name, model, lambda: draw(inputs), **goals)


def text_type(dtype: DTypeLike) -> str:
    """The name of `dtype` in ONNX's text syntax."""
    name = np.dtype(dtype).name
    return {"float32": "float", "float64": "double"}.get(name, name)
