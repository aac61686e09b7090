"""Finds the archive behind each of a model's EPContext nodes."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path, PurePath

import numpy as np

from nxrt.dtypes import Array
from nxrt.epcontext.archive import damaged
from nxrt.epcontext.reader import StoredModel
from nxrt.errors import NxrtError
from nxrt.graph import Initializer, Node
from nxrt.system import map_file


class MissingSideFile(NxrtError):
    """The side file does not exist. A caller may be able to download it, and try again."""


class Archives:
    """The archives of one model, each opened once. `model_path` is empty for one in memory."""

    def __init__(self, nodes: Iterable[Node], model_path: str, stored_code: str) -> None:
        self._models: dict[object, StoredModel] = {}
        for node in nodes:
            identity = node.attributes.get("notes")
            if identity in self._models or not node.attributes.get("main_context", 1):
                continue
            if not isinstance(payload := node.attributes.get("ep_cache_context"), Initializer):
                raise damaged(f"{node.label} has no ep_cache_context")
            content = archive_in(payload.read(), node.attributes.get("embed_mode", 1), model_path)
            model = self._models[identity] = StoredModel(content, stored_code)
            if model.identity != identity:
                raise damaged(f"{node.label} and its data come from different compiles")

    @property
    def models(self) -> list[StoredModel]:
        return list(self._models.values())

    def behind(self, node: Node) -> StoredModel:
        if (identity := node.attributes.get("notes")) not in self._models:
            raise damaged(f"the node that holds the data of {node.label} is missing")
        return self._models[identity]


def archive_in(payload: Array, embed_mode: int, model_path: str) -> Array:
    """The archive's bytes: `payload` itself if embedded, or else the side file that it names."""
    return payload if embed_mode else _map(_side_file(os.fsdecode(payload.tobytes()), model_path))


def _side_file(name: str, model_path: str) -> Path:
    if not model_path:
        raise NxrtError(
            f"the compiled model keeps its data in {name!r:.200}, and was loaded from memory. "
            "Load it by path, or give its path as the session config entry ep.context_file_path"
        )
    model, relative = Path(model_path), PurePath(name)
    if "\0" not in name and not relative.is_absolute() and ".." not in relative.parts:
        path = Path(os.path.realpath(model.parent / relative))
        # A download cache may link the model and its side file into one other folder.
        folders = os.path.realpath(model.parent), os.path.dirname(os.path.realpath(model))
        if any(map(path.is_relative_to, folders)):
            return path
    raise NxrtError(
        f"the compiled model's side file {name!r:.200} lies outside the model's folder. "
        "Keep the two files together, under the names that they were compiled with"
    )


def _map(path: Path) -> Array:
    """Maps the file read-only and shared, so that worker processes share its pages."""
    try:
        if path.exists() and not path.is_file():
            raise NxrtError(f"the compiled model's side file {path} is not a regular file")
        return np.frombuffer(map_file(path), np.uint8)
    except OSError as error:
        raise (MissingSideFile if isinstance(error, FileNotFoundError) else NxrtError)(
            f"cannot read the compiled model's side file {path} ({error.strerror}). "
            "Copy it along with the model"
        ) from None
