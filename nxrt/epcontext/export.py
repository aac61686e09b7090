"""The output of a session that compiles its model: EPContext nodes, and perhaps a side file."""

from __future__ import annotations

import io
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import BinaryIO

from nxrt.abi.backend import MODEL_PATH_KEY, ContextNode, Export
from nxrt.bytecode import Op
from nxrt.compiler.unit import Part
from nxrt.epcontext.compatibility import VARIANTS, Info
from nxrt.epcontext.files import files_of, spare
from nxrt.epcontext.writer import ModelWriter
from nxrt.errors import NxrtError
from nxrt.geometry import AnyTarget
from nxrt.system.files import Draft, require_unlocked
from nxrt.system.paths import long_path

MAX_EMBEDDED_BYTES = 2**31 - (1 << 20)
"""An ONNX file must stay under 2 GiB."""


def export(
    parts: Sequence[Part], target: AnyTarget, options: Mapping[str, str], config: Mapping[str, str]
) -> Export:
    """Writes the archive, and describes the nodes that stand for its partitions."""
    side_file = _side_file_for(config)
    for output in config.get("ep.context_file_path"), side_file:
        if output and os.path.exists(output) and config.get(MODEL_PATH_KEY):
            spare(files_of(config[MODEL_PATH_KEY]), output)
        try:  # A later failure of one file would leave the other without its partner.
            require_unlocked(output or "", in_place=output is not side_file)
        except OSError as error:
            raise NxrtError(f"cannot write {output}: {error.strerror}") from None
    prefix = config.get("ep.context_node_name_prefix", "")
    named = {f"{prefix}nxrt_{number}": part for number, part in enumerate(parts)}

    def write(file: BinaryIO) -> tuple[str, Info]:
        writer = ModelWriter(file, target)
        for name, part in named.items():
            writer.add(name, part.unit, [each.program for each in part.variants])
        return writer.finish(options, min(map(_coverage, parts), key=[*VARIANTS].index))

    if side_file is None:
        identity, info = write(memory := io.BytesIO())
        draft, payload = None, memory.getbuffer()
        if len(payload) > MAX_EMBEDDED_BYTES:
            raise NxrtError(
                f"{len(payload):,} bytes of weights and code are too many to embed in a model. "
                "Compile to a file, without embedding"
            )
    elif side_file.is_dir():
        raise NxrtError(f"cannot write {side_file}: a folder is in the way")
    else:
        draft, payload = Draft(side_file), memoryview(bytearray(os.fsencode(side_file.name)))
        try:
            with draft.open() as file:
                identity, info = write(file)
        except OSError as error:
            raise NxrtError(f"cannot write {side_file}: {error.strerror}") from None

    nodes = []
    for number, (name, part) in enumerate(named.items()):
        is_main = side_file is not None or number == 0
        attributes: dict[str, int | str | memoryview] = {
            "main_context": int(is_main),
            "embed_mode": int(side_file is None),
            "partition_name": name,
            "notes": identity,
            "ep_sdk_version": info.release,
            "hardware_architecture": info.gpu or info.cpu,
        }
        if is_main:
            attributes["ep_cache_context"] = payload
        nodes.append(ContextNode(part.inputs, part.outputs, attributes))
    return Export(nodes, str(info), draft)


def _coverage(part: Part) -> str:
    """The key in `VARIANTS` that says which runs of the partition may still compile."""
    if part.sampled:
        return "sampled"
    if part.first is None:
        return "missing"
    graph = part.unit.graph
    sizes = [size for name in graph.inputs for size in _or_unknown(graph.types[name].shape)]
    if (
        all(isinstance(size, int) for size in sizes)
        and Op.ELEMENT not in part.first.program.code[:, 0]
    ):
        return ""
    return "untried" if part.sampled is None else "tried"


def _or_unknown(shape: Sequence[object] | None) -> Sequence[object]:
    return [None] if shape is None else shape


def _side_file_for(config: Mapping[str, str]) -> Path | None:
    """The side file's path, or None to embed the archive, as for a model compiled to memory."""
    if config.get("ep.context_embed_mode") == "1":
        return None
    if output := config.get("ep.context_file_path"):
        stem = os.path.splitext(output)[0]
    elif config.get(MODEL_PATH_KEY) and "session.disable_model_compile" not in config:
        # ModelCompiler always sets that entry. A session without it writes beside its source.
        stem = f"{os.path.splitext(config[MODEL_PATH_KEY])[0]}_ctx"
    else:
        return None
    return Path(long_path(Path(f"{stem}_nxrt.bin").absolute()))
