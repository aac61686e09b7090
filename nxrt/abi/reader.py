"""Copies an `OrtGraph` into an nxrt Graph."""

from __future__ import annotations

import ctypes
import functools
import math
import os
from collections.abc import Callable
from typing import Any, cast

import numpy as np

from nxrt.abi import external
from nxrt.abi.api import OrtError, decode, ort
from nxrt.abi.attributes import has_long_lists, read_attribute
from nxrt.abi.backend import CONTEXT_OP
from nxrt.abi.context import lend_payload, model_path
from nxrt.abi.getters import Getters, result_of
from nxrt.abi.obstacles import mark_obstacles
from nxrt.abi.session_options import SharedInitializers
from nxrt.abi.values import borrow_tensor, has_type, is_on_host, read_type, tensor_layout
from nxrt.dtypes import Array, DType
from nxrt.errors import Decline, NxrtError
from nxrt.graph import Graph, Initializer, Node, ValueType
from nxrt.system.files import map_file

_SHARED_BYTES = 1 << 20
"""A smaller constant is always copied."""
_MAPPED_BYTES = 1 << 16
"""From this size, an external tensor is mapped for each read, and only for as long as that."""


class Offer:
    """What was read in `GetCapability`. `Compile` shows the claimed nodes again, unchanged."""

    def __init__(self, graph: Graph | None = None) -> None:
        self.types = graph.types if graph else {}
        # Bodies and stored code hold handles, which end with their callback.
        self.nodes = {
            node.outputs: node
            for node in (graph.nodes if graph else ())
            if any(node.outputs) and not node.bodies and (node.domain, node.op_type) != CONTEXT_OP
        }
        """By their outputs."""


class GraphReader:
    """Reads graphs during one callback. Their constants can be read until its `with` block ends."""

    def __init__(self, shared: SharedInitializers, may_prepack: bool) -> None:
        self._get, self._shared, self._may_prepack = Getters(), shared, may_prepack
        self._map_once, self._folder = functools.cache(map_file), ""
        self._is_open = True

    def __enter__(self) -> GraphReader:
        return self

    def __exit__(self, *exception: object) -> None:
        self._is_open = False

    def node_handles(self, graph: int) -> list[int]:
        """The graph's `OrtNode`s in topological order, which is that of `Graph.nodes`."""
        return self._get.handles(ort.Graph_GetNumNodes, ort.Graph_GetNodes, graph)

    def assigned_provider(self, node: int) -> str:
        return self._get.text(ort.Node_GetEpName, node)

    def read_offered(self, handle: int) -> Graph:
        """The graph of `GetCapability`. A body's outer-scope values become further inputs."""
        graph = self._read_graph(handle, outer_values_are_inputs=True)
        if parent := self._get.word(ort.Graph_GetParentNode, handle):
            graph.parent_op = self._op_of(parent)
        mark_obstacles(graph)
        return graph

    def read_fused(self, handle: int, fused_node: int, offer: Offer) -> Graph:
        """A graph of `Compile`, with the inputs and outputs of the fused node that replaces it."""
        get, graph = self._get, self._read_graph(handle, offer)
        inputs = get.handles(ort.Node_GetNumInputs, ort.Node_GetInputs, fused_node)
        outputs = get.handles(ort.Node_GetNumOutputs, ort.Node_GetOutputs, fused_node)
        graph.inputs = tuple(get.text(ort.GetValueInfoName, value) for value in inputs)
        graph.outputs = tuple(get.text(ort.GetValueInfoName, value) for value in outputs)
        if any((node.domain, node.op_type) == CONTEXT_OP for node in graph.nodes):
            graph.find_override = self._find_override
        return graph

    def _read_graph(
        self, handle: int, offer: Offer | None = None, *, outer_values_are_inputs: bool = False
    ) -> Graph:
        get, names, offer = self._get, _Names(self._get), offer or Offer()
        self._folder = os.path.dirname(model_path(handle))
        own_inputs = set(names.of(get.handles(ort.Graph_GetNumInputs, ort.Graph_GetInputs, handle)))
        nodes = [self._read_node(node, names, offer) for node in self.node_handles(handle)]
        outputs = names.of(get.handles(ort.Graph_GetNumOutputs, ort.Graph_GetOutputs, handle))
        computed = {name for node in nodes for name in node.outputs}
        types, constants, fed = {}, {}, []
        for value, name in names.items():
            if name is None:
                continue
            if name in computed:
                types[name] = offer.types.get(name) or read_type(get, value)
                continue
            types[name] = read_type(get, value)
            if not get.flag(ort.ValueInfo_IsConstantInitializer, value):
                fed.append(name)
                continue
            try:
                if constant := self._read_constant(name, value, types[name]):
                    constants[name] = constant
                    if not types[name].sub_byte:
                        types[name] = ValueType(constant.dtype, constant.shape)
            except Decline as what:
                types[name] = ValueType(None, None, str(what))
        return Graph(
            nodes=nodes,
            # The graph's own inputs were named first, so they lead `fed` in their order.
            inputs=tuple(name for name in fed if outer_values_are_inputs or name in own_inputs),
            outputs=tuple(filter(None, outputs)),
            types=types,
            constants=constants,
            name=get.text(ort.Graph_GetName, handle),
            is_subgraph=bool(get.word(ort.Graph_GetParentNode, handle)),
        )

    def _op_of(self, node: int) -> tuple[str, str]:
        domain = self._get.text(ort.Node_GetDomain, node)
        return "" if domain == "ai.onnx" else domain, self._get.text(ort.Node_GetOperatorType, node)

    def _read_node(self, node: int, names: _Names, offer: Offer) -> Node:
        get = self._get
        inputs = names.of(get.handles(ort.Node_GetNumInputs, ort.Node_GetInputs, node))
        outputs = names.of(get.handles(ort.Node_GetNumOutputs, ort.Node_GetOutputs, node))
        if (known := offer.nodes.get(outputs)) and known.inputs == inputs:
            return known
        handles = get.handles(ort.Node_GetNumAttributes, ort.Node_GetAttributes, node)
        domain, op_type = self._op_of(node)
        may_be_long = has_long_lists(domain, op_type)
        attributes = dict(self._read_attribute(handle, may_be_long) for handle in handles)
        implicit_inputs: list[int] = []
        if None in attributes.values():
            attributes.update(self._read_subgraphs(node))
            implicit_inputs = get.handles(
                ort.Node_GetNumImplicitInputs, ort.Node_GetImplicitInputs, node
            )
        return Node(
            name=get.text(ort.Node_GetName, node),
            op_type=op_type,
            domain=domain,
            version=get.integer(ort.Node_GetSinceVersion, node),
            inputs=inputs,
            outputs=outputs,
            attributes=attributes,
            implicit_inputs=tuple(filter(None, names.of(implicit_inputs))),
            assigned_to=self.assigned_provider(node),
        )

    def _read_attribute(self, attribute: int, may_be_long: bool) -> tuple[str, Any]:
        name = self._get.text(ort.OpAttr_GetName, attribute)
        if name == "ep_cache_context":
            return name, lend_payload(attribute, lambda: self._is_open)
        return name, read_attribute(self._get, attribute, may_be_long)

    def _read_subgraphs(self, node: int) -> dict[str, Graph]:
        count = self._get.word(ort.Node_GetNumSubgraphs, node)
        if count == 0:
            return {}
        graphs, names = (ctypes.c_size_t * count)(), (ctypes.c_char_p * count)()
        ort.Node_GetSubgraphs(node, graphs, count, names)
        return {decode(names[index]): self._read_graph(graphs[index]) for index in range(count)}

    def _read_constant(self, name: str, value: int, declared: ValueType) -> Initializer | None:
        def tensor() -> int:
            if not self._is_open:
                raise RuntimeError(f"the constant {name!r} was read after ORT took its graph back")
            try:
                # Not through the shared out parameter: the compiler may read on several threads.
                return result_of(ort.ValueInfo_GetInitializerValue, value)
            except OrtError as error:
                raise _unreadable(name, value, error) from None

        # Asking for the tensor maps an external file, so trust a declaration that is complete.
        if not ((declared.dtype or declared.sub_byte) and _is_fixed(declared)):
            declared = declared if declared.sub_byte else ValueType(*tensor_layout(tensor()))
            if declared.dtype is None:
                return None
        is_outer = self._get.flag(ort.ValueInfo_IsFromOuterScope, value)
        constant = self._find_override(name, declared)
        if constant is None:
            constant = _constant(name, tensor, declared)
            is_mapped = is_outer or _is_large(constant, _MAPPED_BYTES)
            if is_mapped and (location := external.location_of(value)):
                path, offset = os.path.join(self._folder, location[0]), location[1]
                where = name, path, offset, constant.dtype, constant.shape
                # ORT's mapping would keep each page that was read until all are packed. For an
                # outer scope's tensor, it looks in the body alone, and fails.
                constant.read = functools.partial(external.view, map_file, *where)
                if _is_large(constant):
                    # Not ORT's own mapping, which ends with the callback.
                    constant.share = functools.partial(external.view, self._map_once, *where)
        constant.is_outer = is_outer
        return constant

    def _find_override(self, name: str, declared: ValueType) -> Initializer | None:
        """The tensor that `add_initializer` puts in a constant's place, if any."""
        if name not in self._shared:
            return None
        if not self._may_prepack:
            raise Decline("a tensor of add_initializer that session.disable_prepacking keeps live")
        if not (tensor := self._shared.tensor(name)):
            raise Decline("a tensor of add_initializer, which this release of ORT does not show")
        if not (is_on_host(tensor) and has_type(tensor, declared)):
            raise Decline("replaced with add_initializer by another type, shape or device")
        constant = _constant(name, lambda: tensor, declared)
        if _is_large(constant):
            # Its owner must keep it for as long as the session, which is how sessions share it.
            constant.share = functools.partial(np.asarray, constant.read())
        return constant


def _constant(name: str, tensor: Callable[[], int], declared: ValueType) -> Initializer:
    dtype, shape = declared.dtype or DType.uint8, cast(tuple[int, ...], declared.shape)
    shape = declared.packed_shape if declared.sub_byte else shape

    def read() -> Array:
        handle = tensor()
        if not has_type(handle, declared):
            raise NxrtError(f"the initializer {name!r} contradicts its declared type or shape")
        return borrow_tensor(handle, dtype, shape)

    return Initializer(dtype, shape, read)


def _is_large(constant: Initializer, least: int = _SHARED_BYTES) -> bool:
    return math.prod(constant.shape) * constant.dtype.itemsize >= least


def _unreadable(name: str, value: int, error: OrtError) -> NxrtError:
    location = external.location_of(value)
    source = f" from {location[0]}" if location else ""
    cause = " ".join(str(error).partition(": ")[2].split())
    return NxrtError(f"cannot read the initializer {name!r}{source}: {cause}")


def _is_fixed(declared: ValueType) -> bool:
    return declared.shape is not None and all(isinstance(size, int) for size in declared.shape)


class _Names(dict[int, str | None]):
    """The names of one graph's values by handle, each fetched once. NULL is an omitted value."""

    def __init__(self, get: Getters) -> None:
        self._get = get

    def __missing__(self, value: int) -> str | None:
        name = self[value] = (
            (self._get.text(ort.GetValueInfoName, value) or None) if value else None
        )
        return name

    def of(self, values: list[int]) -> tuple[str | None, ...]:
        return tuple(map(self.__getitem__, values))
