"""Validates an untrusted stored graph against ORT's schemas, as ORT would an ONNX model.

The compiler relies on those rules: an attribute has its schema's kind, an input has a type that
its op takes, and every value has one source. A stored graph reaches it without passing ORT.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from nxrt.custom_ops import ORT_DOMAINS
from nxrt.dtypes import DType
from nxrt.graph import Graph, Initializer, LongList, Node, ValueType

_KINDS = {"INT": int, "FLOAT": float, "STRING": str, "TENSOR": Initializer, "GRAPH": Graph}
_ORT_NAMES = {DType.float32: "float", DType.float64: "double"}


def validate(graph: Graph) -> None:
    """Raises `ValueError` for the first rule that the graph breaks."""
    if not all(graph.types[name].dtype for name in (*graph.inputs, *graph.outputs)):
        # ORT could then pass strings or a sequence where a kernel writes numbers.
        raise ValueError("one of its inputs or outputs is no tensor of numbers")
    _check_graph(graph, {})


def _check_graph(graph: Graph, outer: Mapping[str, ValueType]) -> None:
    """`outer` has the types of the values that a body captures."""
    known = {name: graph.types[name] for name in (*graph.inputs, *graph.constants)}
    visible = {**outer, **known}
    for node in graph.nodes:
        if missing := set(node.reads) - visible.keys():
            raise ValueError(f"{node.label} reads {min(missing)!r}, which nothing gives")
        given = [None if name is None else visible[name] for name in node.inputs]
        _check_node(node, given)
        for body in node.bodies.values():
            _check_body_inputs(node, given, body)
            _check_graph(body, {name: visible[name] for name in node.implicit_inputs})
        for name in (name for name in node.outputs if name is not None):
            if name in known:
                raise ValueError(f"{node.label} gives {name!r} a second time")
            known[name] = visible[name] = graph.types[name]
    if missing := set(graph.outputs) - visible.keys():
        raise ValueError(f"nothing gives the output {min(missing)!r}")


@functools.cache
def _schemas() -> dict[tuple[str, str], list[Any]]:
    from onnxruntime.capi import _pybind_state

    found = defaultdict(list)
    for schema in sorted(_pybind_state.get_all_operator_schema(), key=lambda x: -x.since_version):
        found[schema.domain, schema.name].append(schema)
    return dict(found)


def _check_node(node: Node, given: list[ValueType | None]) -> None:
    if node.domain not in ORT_DOMAINS:
        return  # ORT lets a user's op have any attributes and types.
    versions = _schemas().get((node.domain, node.op_type), [])
    schema = next((x for x in versions if x.since_version <= node.version), None)
    if schema is None:
        raise ValueError(f"this ORT has no version {node.version} of the op of {node.label}")
    if len(given) > schema.max_input or len(node.outputs) > schema.max_output:
        raise ValueError(f"{node.label} has too many inputs or outputs")
    if len(given) < schema.min_input or len(node.outputs) < schema.min_output:
        raise ValueError(f"{node.label} has too few inputs or outputs")
    attributes = schema.attributes
    for name, value in node.attributes.items():
        if not (
            _has_kind(value, attributes[name].type.name)
            if name in attributes
            else _is_like_default(node, name)
        ):
            raise ValueError(f"{node.label} cannot have the attribute {name!r} = {value!r:.40}")
    _check_types(node, given, schema.inputs)


def _kind_of_list(value: LongList) -> str | None:
    dtype = value.values.dtype
    if len(value.values.shape) != 1 or not (dtype is DType.float32 or dtype.kind == "int"):
        return None
    if value.words is None:
        return "FLOATS" if dtype.is_float else "INTS"
    positions = value.values.read()
    are_valid = not dtype.is_float and ((positions >= 0) & (positions < len(value.words))).all()
    return "STRINGS" if are_valid else None


def _has_kind(value: object, kind: str) -> bool:
    if isinstance(value, LongList):
        return _kind_of_list(value) == kind
    if isinstance(value, tuple):
        return kind.endswith("S") and all(_has_kind(item, kind[:-1]) for item in value)
    if type(value) is int and not -(2**63) <= value < 2**63:
        return False
    return type(value) is _KINDS.get(kind)


def _is_like_default(node: Node, name: str) -> bool:
    """A newer ORT may have filled in an attribute that this one does not know."""
    from nxrt.ops import registry

    versions = registry.OPS.get((node.domain, node.op_type), [])
    found = (op.signature.parameters.get(name) for op in versions if op.since <= node.version)
    parameter, kind = next(found, None), type(node.attributes[name])
    return parameter is not None and kind in (int, float, str) and kind is type(parameter.default)


def _check_types(node: Node, given: list[ValueType | None], formals: list[Any]) -> None:
    bound: dict[str, ValueType] = {}
    # The last parameter may be variadic.
    for kind, formal in zip(given, [*formals, *formals[-1:] * len(given)], strict=False):
        if kind is None:
            continue
        first = bound.setdefault(formal.typeStr, kind) if formal.isHomogeneous else kind
        if _spelled(kind) not in formal.types or _spelled(first) != _spelled(kind):
            raise ValueError(f"the input {formal.name} of {node.label} cannot be {_spelled(kind)}")


def _spelled(kind: ValueType) -> str:
    """The type as ORT's schemas spell it, such as `tensor(float)`."""
    if kind.dtype is not None:
        return f"tensor({_ORT_NAMES.get(kind.dtype, kind.dtype)})"
    return f"tensor({kind.sub_byte.name})" if kind.sub_byte else "untyped"


def _check_body_inputs(node: Node, given: list[ValueType | None], body: Graph) -> None:
    """The inputs of a Loop's or a Scan's body must have the types of the node's inputs."""
    if node.op_type == "Loop":
        given = [ValueType(DType.int64, ()), ValueType(DType.bool_, ()), *given[2:]]
    elif node.op_type == "Scan" and node.version < 9:
        given = given[1:]  # The lengths of the sequences.
    declared = [_spelled(body.types[name]) for name in body.inputs]
    if declared and declared != [kind and _spelled(kind) for kind in given]:
        raise ValueError(f"the body of {node.label} takes other inputs than it is given")
