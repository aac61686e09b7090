"""A seal is a checksum of `NAME_ort.bin`, the weights of the nodes that ORT runs.

It is an extra initializer that spans the whole file, is named after its hash, and is the last input
of an EPContext node. So nxrt checks the very bytes that ORT found, however the model was loaded.
"""

from __future__ import annotations

from pathlib import Path

import blake3

from nxrt.abi.api import OrtError
from nxrt.abi.backend import CONTEXT_OP
from nxrt.epcontext.archive import bytes_of, damaged
from nxrt.graph import Graph, Node

_PREFIX = "nxrt.blake3:"


def add_seal(model_path: Path, weights: Path, provider_name: str) -> None:
    import onnx

    model = onnx.ModelProto.FromString(model_path.read_bytes())
    name = f"{_PREFIX}{blake3.blake3().update_mmap(weights).hexdigest()}:{weights.name}"
    size = weights.stat().st_size
    seal = model.graph.initializer.add(name=name, data_type=onnx.TensorProto.UINT8, dims=[size])
    seal.data_location = onnx.TensorProto.EXTERNAL
    for key, value in ("location", weights.name), ("offset", "0"), ("length", str(size)):
        seal.external_data.add(key=key, value=value)
    source = onnx.helper.make_attribute("source", provider_name)
    contexts = (node for node in model.graph.node if (node.domain, node.op_type) == CONTEXT_OP)
    next(node for node in contexts if source in node.attribute).input.append(name)
    model_path.write_bytes(model.SerializeToString())


def inputs_of(node: Node) -> tuple[str | None, ...]:
    """The node's inputs, without the seal."""
    is_sealed = node.inputs and (node.inputs[-1] or "").startswith(_PREFIX)
    return node.inputs[:-1] if is_sealed else node.inputs


def check_seal(fused: Graph) -> None:
    [node] = fused.nodes
    for name in filter(None, node.inputs[len(inputs_of(node)) :]):
        digest, _, file = name.removeprefix(_PREFIX).partition(":")
        try:
            content = fused.constants[name].read()
        except (KeyError, OrtError):
            raise damaged(f"its side file {file} is missing or truncated") from None
        if blake3.blake3(bytes_of(content)).hexdigest() != digest:
            raise damaged(f"its side file {file} has changed, or comes from another compile")
