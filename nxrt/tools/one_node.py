"""Builds ONNX models of a single op."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from nxrt import dtypes
from nxrt.dtypes import Array, DType

_IR_VERSION, OPSET = 10, 21


def make_node(
    domain: str,
    op_type: str,
    inputs: Sequence[str],
    outputs: Sequence[str],
    attributes: Mapping[str, Any],
) -> Any:
    from onnx import AttributeProto, helper, numpy_helper

    node = helper.make_node(op_type, inputs, outputs, op_type, domain=domain)
    for name, value in attributes.items():
        if isinstance(value, np.ndarray):
            value = numpy_helper.from_array(value)
        kind = AttributeProto.INTS if isinstance(value, list | tuple) and not value else None
        node.attribute.append(helper.make_attribute(name, value, attr_type=kind))
    return node


def make_model(
    nodes: Sequence[Any],
    feeds: Mapping[str, Array],
    constants: Mapping[str, Array],
    outputs: Sequence[str],
    opset: int = OPSET,
) -> bytes:
    """Its inputs have the types and the shapes of `feeds`."""
    from onnx import helper, numpy_helper

    graph = helper.make_graph(
        nodes,
        nodes[0].op_type,
        [
            helper.make_tensor_value_info(k, dtypes.from_numpy(x.dtype).value, x.shape)
            for k, x in feeds.items()
        ],
        [helper.make_empty_tensor_value_info(name) for name in outputs],
        [numpy_helper.from_array(x, name) for name, x in constants.items()],
    )
    versions = {node.domain: 1 for node in nodes} | {"": opset}
    imports = [helper.make_opsetid(*pair) for pair in versions.items()]
    model = helper.make_model(graph, opset_imports=imports, ir_version=_IR_VERSION)
    return bytes(model.SerializeToString())


def model_of_node(
    domain: str,
    op_type: str,
    operands: Sequence[tuple[DType | None, Array | None]],
    results: Sequence[DType],
    attributes: Mapping[str, Any],
) -> bytes:
    """Inputs `x0`... and outputs `y0`..., with casts so that narrow floats travel as float32."""
    feeds = {f"x{i}": x for i, (_, x) in enumerate(operands) if x is not None}
    inputs = [f"x{i}" if f"x{i}" in feeds else "" for i in range(len(operands))]
    outputs = [f"y{i}" for i in range(len(results))]
    made, casts = list(outputs), []
    for i, (dtype, _) in enumerate(operands):
        if dtype and dtype.is_narrow_float:
            inputs[i] = f"narrow_x{i}"
            casts.append((f"x{i}", inputs[i], dtype))
    for i, dtype in enumerate(results):
        if dtype.is_narrow_float:
            made[i] = f"narrow_y{i}"
            casts.append((made[i], outputs[i], dtype.compute))
    nodes = [make_node(domain, op_type, inputs, made, attributes)]
    for source, result, dtype in casts:
        nodes.append(make_node("", "Cast", [source], [result], {"to": dtype.value}))
        nodes[-1].name = result
    return make_model(nodes, feeds, {}, outputs)
