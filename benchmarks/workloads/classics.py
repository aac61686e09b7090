"""The classic CNNs that ship with onnx, with random weights in place of their constant ones."""

from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.workload import Array, Random, Workload, draw

NAMES = (
    "bvlc_alexnet",
    "densenet121",
    "inception_v1",
    "inception_v2",
    "shufflenet",
    "squeezenet",
    "vgg19",
)


def _load(name: str):
    import onnx

    return onnx.load(Path(onnx.__file__).parent / "backend/test/data/light" / f"light_{name}.onnx")


def _model(name: str) -> bytes:
    from onnx import numpy_helper

    model, generator = _load(name), np.random.default_rng(0)
    graph = model.graph
    shapes = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    for node in [node for node in graph.node if node.op_type == "ConstantOfShape"]:
        shape = tuple(shapes[node.input[0]])
        if len(shape) > 1 and np.prod(shape[1:]) > 1:
            values = Random(shape, scale=np.prod(shape[1:]) ** -0.5).draw(generator)
        else:  # A bias or a statistic; a variance must be positive.
            values = generator.uniform(0.5, 1, shape).astype(np.float32)
        graph.initializer.append(numpy_helper.from_array(values, node.output[0]))
        graph.node.remove(node)
    # From IR version 4 on, an initializer that is no input is a constant.
    model.ir_version, constants = 4, {tensor.name for tensor in graph.initializer}
    for value in [value for value in graph.input if value.name in constants]:
        graph.input.remove(value)
    return model.SerializeToString()


def _feeds(name: str) -> dict[str, Array]:
    graph = _load(name).graph
    constants = {tensor.name for tensor in graph.initializer}
    [image] = (value for value in graph.input if value.name not in constants)
    return draw({image.name: Random(tuple(x.dim_value for x in image.type.tensor_type.shape.dim))})


WORKLOADS = [Workload(name, partial(_model, name), partial(_feeds, name)) for name in NAMES]
