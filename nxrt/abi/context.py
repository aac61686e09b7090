"""ORT's side of compiled models: EPContext nodes, and compatibility strings."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import itertools
import operator
import os
from collections.abc import Callable

import numpy as np

from nxrt.abi import guard
from nxrt.abi.api import OrtError, decode, encode, ort
from nxrt.abi.backend import CONTEXT_OP, METADATA_PREFIX, Backend, ContextNode
from nxrt.abi.generated import OrtCompiledModelCompatibility, OrtOpAttrType
from nxrt.abi.getters import Getters, c_strings, released, result_of
from nxrt.abi.interrupts import lazy_calls
from nxrt.dtypes import Array, DType
from nxrt.graph import Initializer
from nxrt.system.files import PATH_TYPE

_ALIGNMENT = 64
_MAX_INFO_BYTES = 1 << 16
_VERDICTS = {
    name.rpartition("_EP_")[2].removeprefix("SUPPORTED_").lower(): member.value
    for name, member in OrtCompiledModelCompatibility.__members__.items()
}


def lend_payload(attribute: int, is_open: Callable[[], bool]) -> Initializer:
    """Wraps an `EPContext`'s payload, which may be a gigabyte, so that it is copied on demand."""
    kind, size = OrtOpAttrType.ORT_OP_ATTR_STRING, ctypes.c_size_t()
    # A buffer that is too small fails, and `size` says what is needed.
    with contextlib.suppress(OrtError):
        ort.ReadOpAttr(attribute, kind, None, 0, ctypes.byref(size))

    def read() -> Array:
        if not is_open():
            raise RuntimeError("an attribute was read after ORT took its graph back")
        room = np.empty(size.value + _ALIGNMENT, np.uint8)
        content = room[-room.ctypes.data % _ALIGNMENT :][: size.value]
        if content.size:
            ort.ReadOpAttr(attribute, kind, content.ctypes.data, content.size, ctypes.byref(size))
        content.flags.writeable = False
        return content

    return Initializer(DType.uint8, (size.value,), read)


def model_path(graph: int) -> str:
    """The path of the graph's model. Empty if it was loaded from memory."""
    path = PATH_TYPE()
    ort.Graph_GetModelPath(graph, ctypes.byref(path))
    return os.fsdecode(path.value or b"")


def model_compatibility(graph: int, provider: str) -> str:
    """The string that `provider` left in the model's metadata, if it compiled the model."""
    allocator, key = result_of(ort.GetAllocatorWithDefaultOptions), METADATA_PREFIX + provider
    with released("ModelMetadata", result_of(ort.Graph_GetModelMetadata, graph)) as metadata:
        text = result_of(ort.ModelMetadataLookupCustomMetadataMap, metadata, allocator, encode(key))
    try:
        return decode(ctypes.c_char_p(text).value)
    finally:
        ort.AllocatorFree(allocator, text)


def create_node(node: ContextNode, fused_node: int, source: str) -> int:
    """An `OrtNode` with the name of the fused node it replaces. ORT owns it after `Compile`."""
    name = encode(Getters().text(ort.Node_GetName, fused_node))
    inputs, outputs = c_strings(map(encode, node.inputs)), c_strings(map(encode, node.outputs))
    given = {**node.attributes, "source": source}
    attributes = (ctypes.c_size_t * len(given))()
    try:
        for position, (key, value) in enumerate(given.items()):
            attributes[position] = _create_attribute(key, value)
        domain, op_type = map(encode, CONTEXT_OP)
        arrays = inputs, len(inputs), outputs, len(outputs), attributes, len(attributes)
        return result_of(ort.CreateNode, op_type, domain, name, *arrays)
    finally:
        # CreateNode nulls the ones that it has taken over.
        for attribute in filter(None, attributes):
            ort.ReleaseOpAttr(attribute)


def _create_attribute(name: str, value: int | str | memoryview) -> int:
    if isinstance(value, int):
        kind, content = OrtOpAttrType.ORT_OP_ATTR_INT, np.array([value], np.int64)
    else:
        data = encode(value) if isinstance(value, str) else value
        kind, content = OrtOpAttrType.ORT_OP_ATTR_STRING, np.frombuffer(data, np.uint8)
    return result_of(ort.CreateOpAttr, name.encode(), content.ctypes.data, content.size, kind)


class InfoGetter:
    """`GetCompiledModelCompatibilityInfo`, which ORT calls just before it saves a model.

    It returns a string and cannot report a failure. So it is made of C iterators, which cannot
    raise: they call `before_saving` through a guarded callback, and then return `text`.
    """

    def __init__(self, before_saving: Callable[[], None]) -> None:
        self.text = ctypes.create_string_buffer(_MAX_INFO_BYTES)
        self._notice = guard.guarded("void()", before_saving, must_finish=True)
        notices = lazy_calls(ctypes.PYFUNCTYPE(None)(self._notice.address))
        steps = zip(notices, itertools.repeat(ctypes.addressof(self.text)))
        # `next` takes at most one more argument. C lets a function ignore its last ones.
        answer = functools.partial(next, map(operator.itemgetter(1), steps))
        self._callback = guard.Callback("str(ptr)", answer)
        self.address = self._callback.address


def validate(
    backend: Backend, this: int, devices: int, device_count: int, info: int, result: int
) -> None:
    """`ValidateCompiledModelCompatibilityInfo`."""
    verdict = backend.judge(decode(ctypes.string_at(info)) if info else "")
    ctypes.c_int.from_address(result).value = _VERDICTS[verdict]
