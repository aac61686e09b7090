"""A partition's source graph as JSON. Every later release must be able to read this."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from nxrt.dtypes import SUB_BYTE_CODES, DType
from nxrt.graph import Graph, Initializer, LongList, Node, ValueType

Value = TypeVar("Value")


def write_graph(graph: Graph, number_of: Callable[[Initializer], int]) -> dict[str, Any]:
    return {
        "name": graph.name,
        "inputs": graph.inputs,
        "outputs": graph.outputs,
        "final_outputs": graph.final_outputs,
        "types": {name: write_type(kind) for name, kind in graph.types.items()},
        "constants": {name: number_of(constant) for name, constant in graph.constants.items()},
        "nodes": [
            {
                "name": node.name,
                "op": [node.domain, node.op_type, node.version],
                "inputs": node.inputs,
                "outputs": node.outputs,
                "captures": node.implicit_inputs,
                "attributes": {
                    name: _write_attribute(value, number_of)
                    for name, value in node.attributes.items()
                },
            }
            for node in graph.nodes
        ],
    }


def write_type(kind: ValueType) -> list[Any]:
    sub_byte = [kind.sub_byte.value] if kind.sub_byte else []
    return [kind.dtype and kind.dtype.value, kind.shape, kind.description, *sub_byte]


def _write_attribute(value: object, number_of: Callable[[Initializer], int]) -> Any:
    if isinstance(value, float):
        return {"float": value.hex()}
    if isinstance(value, tuple):
        return [_write_attribute(item, number_of) for item in value]
    if isinstance(value, Initializer):
        return {"constant": number_of(value)}
    if isinstance(value, LongList):
        return {"list": number_of(value.values), "words": value.words}
    if isinstance(value, Graph):
        return {"graph": write_graph(value, number_of)}
    return value


def read_graph(
    stored: dict[str, Any], constants: Sequence[Initializer], is_subgraph: bool = False
) -> Graph:
    graph = Graph(
        nodes=[_read_node(node, constants) for node in stored["nodes"]],
        inputs=_tuple_of(stored["inputs"], str),
        outputs=_tuple_of(stored["outputs"], str),
        types={name: read_type(*kind) for name, kind in stored["types"].items()},
        constants={name: constants[number] for name, number in stored["constants"].items()},
        name=_checked(stored["name"], str),
        is_subgraph=is_subgraph,
        final_outputs=_tuple_of(stored.get("final_outputs", []), str),
    )
    _check_names(graph)
    return graph


def _read_node(stored: dict[str, Any], constants: Sequence[Initializer]) -> Node:
    domain, op_type, version = stored["op"]
    return Node(
        name=_checked(stored["name"], str),
        op_type=_checked(op_type, str),
        domain=_checked(domain, str),
        version=_checked(version, int),
        inputs=_tuple_of(stored["inputs"], str | None),
        outputs=_tuple_of(stored["outputs"], str | None),
        attributes={
            name: _read_attribute(value, constants) for name, value in stored["attributes"].items()
        },
        implicit_inputs=_tuple_of(stored["captures"], str),
    )


def _read_attribute(value: Any, constants: Sequence[Initializer]) -> Any:
    match value:
        case {"float": text}:
            return float.fromhex(text)
        case {"constant": number}:
            return constants[number]
        case {"list": number, "words": words}:
            return LongList(constants[number], None if words is None else _tuple_of(words, str))
        case {"graph": body}:
            return read_graph(body, constants, is_subgraph=True)
        case list():
            return tuple(_read_attribute(item, constants) for item in value)
    return _checked(value, int | str | None)


def read_type(
    code: int | None, shape: Any, description: str, sub_byte: int | None = None
) -> ValueType:
    if any(isinstance(size, int) and not 0 <= size < 2**63 for size in shape or ()):
        raise ValueError(f"a value has the shape {shape!r:.40}")
    if code is not None and sub_byte is not None:
        raise ValueError("a value has two types")
    return ValueType(
        None if code is None else DType(code),
        None if shape is None else _tuple_of(shape, int | str | None),
        _checked(description, str),
        None if sub_byte is None else SUB_BYTE_CODES[sub_byte],
    )


def _checked(value: Value, kind: Any) -> Value:
    if not isinstance(value, kind):
        raise TypeError(f"{value!r:.40} is no {kind}")
    return value


def _tuple_of(values: Any, kind: Any) -> tuple[Any, ...]:
    return tuple([_checked(value, kind) for value in _checked(values, list)])


def _check_names(graph: Graph) -> None:
    """Each value needs a type and, outside bodies, a source that comes before its use."""
    known = {*graph.inputs, *graph.constants}
    used = set(graph.outputs)
    for node in graph.nodes:
        if not (graph.is_subgraph or known.issuperset(node.reads)):
            raise ValueError(f"{node.label} reads a value that nothing gives")
        known.update(filter(None, node.outputs))
    if not (graph.is_subgraph or (graph.nodes and used <= known)):
        raise ValueError("nothing gives one of the outputs")
    if untyped := (known | used) - graph.types.keys():
        raise ValueError(f"{min(untyped)!r} has no type")
    for name, constant in graph.constants.items():
        kind = graph.types[name]
        if (
            (constant.dtype, constant.shape) != (DType.uint8, kind.packed_shape)
            if kind.sub_byte
            else kind.dtype is not constant.dtype
        ):
            raise ValueError(f"the constant {name!r} contradicts its type")
