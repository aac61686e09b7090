"""The files that a model consists of, so that nothing is written over one of them."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nxrt.abi.backend import CONTEXT_OP
from nxrt.errors import NxrtError
from nxrt.system.paths import decode_name, long_path

if TYPE_CHECKING:
    import onnx

_HOLD_NO_TENSOR = "input", "output", "value_info"


class OutputError(NxrtError, ValueError):
    """A path that must not be written to."""


def parse(content: bytes) -> onnx.ModelProto | None:
    """Parses an ONNX model without loading its external data. None if it is not one."""
    import onnx
    from google.protobuf.message import DecodeError

    with contextlib.suppress(DecodeError):
        model: onnx.ModelProto = onnx.ModelProto.FromString(content)
        return model
    return None


def _messages_in(message: Any) -> Iterator[Any]:
    """Walks a protobuf message recursively, into bodies, attributes and functions."""
    yield message
    for field in message.DESCRIPTOR.fields:
        if field.message_type is not None and field.name not in _HOLD_NO_TENSOR:
            value = getattr(message, field.name)
            if not hasattr(value, "DESCRIPTOR"):
                yield from (inner for item in value for inner in _messages_in(item))
            elif message.HasField(field.name):
                yield from _messages_in(value)


def external_data(model: onnx.ModelProto) -> Iterator[dict[str, str]]:
    """The `location`, `offset` and `length` of each tensor that lies in another file."""
    for tensor in _messages_in(model):
        if tensor.DESCRIPTOR.name == "TensorProto" and tensor.data_location == tensor.EXTERNAL:
            yield {entry.key: decode_name(entry.value) for entry in tensor.external_data}


def context_attributes(model: onnx.ModelProto) -> Iterator[dict[str, Any]]:
    """The attributes of each EPContext node, with strings as bytes."""
    for node in _messages_in(model):
        if node.DESCRIPTOR.name == "NodeProto" and (node.domain, node.op_type) == CONTEXT_OP:
            yield {x.name: x.s if x.type == x.STRING else x.i for x in node.attribute}


def files_of(source: str | bytes) -> list[str]:
    """The absolute paths of a model, its external data and its side files. Some may not exist."""
    path = long_path(Path(source).absolute()) if isinstance(source, str) else ""
    names: set[str | bytes] = set()
    content = b"" if isinstance(source, str) else source
    if os.path.isfile(path):
        content = Path(path).read_bytes()
    # Most models name no file, and need not be parsed.
    if (b"location" in content or b"EPContext" in content) and (model := parse(content)):
        names = {place["location"] for place in external_data(model) if "location" in place}
        beside = (x for x in context_attributes(model) if x.get("embed_mode") == 0)
        names.update(name for x in beside if isinstance(name := x.get("ep_cache_context"), bytes))
    folder = os.path.dirname(path) or os.getcwd()
    # Nothing loads a file that a model names on another drive or machine, so none is looked at.
    local = (name for name in map(decode_name, names) if not os.path.splitdrive(name)[0])
    return [path] * bool(path) + sorted(long_path(os.path.join(folder, x)) for x in local)


def spare(inputs: Iterable[str], output: str | os.PathLike[str]) -> None:
    """Raises if `output` is one of the `inputs`, by any name or link."""
    for path in inputs:
        try:
            is_same = os.path.samefile(path, long_path(output))
        except (OSError, ValueError):
            continue
        if is_same:
            raise OutputError(
                f"writing {os.fspath(output)} would destroy the input {path}: choose another name"
            )
