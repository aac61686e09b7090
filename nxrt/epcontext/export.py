"""The output of a session that compiles its model: EPContext nodes, and perhaps a side file."""

from __future__ import annotations

import contextlib
import io
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import BinaryIO

from nxrt.abi.backend import MODEL_PATH_KEY, ContextNode
from nxrt.compiler.unit import Part
from nxrt.epcontext.files import files_of, spare
from nxrt.epcontext.writer import ModelWriter
from nxrt.errors import NxrtError
from nxrt.system import Draft
from nxrt.target import Target

MAX_EMBEDDED_BYTES = 2**31 - (1 << 20)
"""An ONNX file must stay under 2 GiB."""


class Export:
    """Writes the archive. A side file is a draft until `commit`, just before ORT saves."""

    def __init__(
        self,
        parts: Sequence[Part],
        target: Target,
        options: Mapping[str, str],
        config: Mapping[str, str],
    ) -> None:
        self._side_file = _side_file_for(config)
        for output in config.get("ep.context_file_path"), self._side_file:
            if output and os.path.exists(output) and config.get(MODEL_PATH_KEY):
                spare(files_of(config[MODEL_PATH_KEY]), output)
        self._draft: Draft | None = None
        prefix = config.get("ep.context_node_name_prefix", "")
        named = {f"{prefix}nxrt_{number}": part for number, part in enumerate(parts)}
        with self._opened() as file:
            writer = ModelWriter(file, target)
            for name, part in named.items():
                writer.add(name, part.unit, part.first.program if part.first else None)
            identity, info = writer.finish(options)
            payload = self._payload(file)
        self.compatibility = str(info)
        self.nodes = []
        for number, (name, part) in enumerate(named.items()):
            is_main = self._side_file is not None or number == 0
            attributes: dict[str, int | str | memoryview] = {
                "main_context": int(is_main),
                "embed_mode": int(self._side_file is None),
                "partition_name": name,
                "notes": identity,
                "ep_sdk_version": info.release,
                "hardware_architecture": info.cpu,
            }
            if is_main:
                attributes["ep_cache_context"] = payload
            self.nodes.append(ContextNode(part.inputs, part.outputs, attributes))

    @contextlib.contextmanager
    def _opened(self) -> Iterator[BinaryIO]:
        if self._side_file is None:
            yield io.BytesIO()
            return
        if self._side_file.is_dir():
            raise NxrtError(f"cannot write {self._side_file}: a folder is in the way")
        self._draft = Draft(self._side_file)
        try:
            with self._draft.open() as file:
                yield file
        except OSError as error:
            raise NxrtError(f"cannot write {self._side_file}: {error.strerror}") from None

    def _payload(self, file: BinaryIO) -> memoryview:
        if self._side_file is not None:
            return memoryview(bytearray(os.fsencode(self._side_file.name)))
        assert isinstance(file, io.BytesIO)
        if len(content := file.getbuffer()) > MAX_EMBEDDED_BYTES:
            raise NxrtError(
                f"{len(content):,} bytes of weights and code are too many to embed in a model. "
                "Compile to a file, without embedding"
            )
        return content

    def commit(self) -> None:
        if self._draft:
            self._draft.commit()

    def discard(self) -> None:
        if self._draft:
            self._draft.discard()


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
    return Path(f"{stem}_nxrt.bin").absolute()
