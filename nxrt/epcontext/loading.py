"""Turns EPContext nodes back into partitions, with their stored code if it may be used."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from nxrt.abi.backend import MODEL_PATH_KEY, NAME_KEY
from nxrt.compiler.unit import Planned, Unit
from nxrt.dtypes import Array
from nxrt.epcontext.archive import damaged
from nxrt.epcontext.compatibility import Compatibility, Info
from nxrt.epcontext.reader import StoredModel
from nxrt.epcontext.seals import check_seal, inputs_of
from nxrt.errors import NxrtError
from nxrt.graph import Graph, Initializer, Node
from nxrt.options import OptionError, Options, given_options
from nxrt.system.files import map_file
from nxrt.system.paths import decode_name, full_path, real_path, stays_inside

FAIL_ON_SUBOPTIMAL_KEY = "session.fail_on_suboptimal_compiled_model"


class MissingSideFile(NxrtError):
    """The side file does not exist. A caller may be able to download it, and try again."""


class Loader:
    """Opens a model's archives and checks their compatibility. `fused` has one-node graphs."""

    def __init__(self, fused: Sequence[Graph], config: Mapping[str, str], gpu: str = "") -> None:
        """`gpu` names the architecture of the session's GPU, if it runs on one."""
        self._gpu = gpu
        path = config.get(MODEL_PATH_KEY) or config.get("ep.context_file_path", "")
        stored_code = given_options(config, config[NAME_KEY]).get("stored_code", "trusted")
        self._models: dict[object, StoredModel] = {}
        """By their identity, which each node has as its attribute `notes`."""
        for graph in fused:
            self._open(graph.nodes[0], path, stored_code)
        for graph in fused:
            check_seal(graph)
        self.options: dict[str, str] = {}
        """The options that shaped the stored code, as far as this release knows them."""
        for model in self._models.values():
            _enforce(model.compatibility([gpu]), config.get(FAIL_ON_SUBOPTIMAL_KEY) == "1")
            self.options |= _known_options(model)

    def _open(self, node: Node, model_path: str, stored_code: str) -> None:
        identity = node.attributes.get("notes")
        if identity in self._models or not node.attributes.get("main_context", 1):
            return
        if not isinstance(payload := node.attributes.get("ep_cache_context"), Initializer):
            raise damaged(f"{node.label} has no ep_cache_context")
        content = archive_in(payload.read(), node.attributes.get("embed_mode", 1), model_path)
        model = self._models[identity] = StoredModel(content, stored_code)
        if model.identity != identity:
            raise damaged(f"{node.label} and its data come from different compiles")

    def _behind(self, node: Node) -> StoredModel:
        if (identity := node.attributes.get("notes")) not in self._models:
            raise damaged(f"the node that holds the data of {node.label} is missing")
        return self._models[identity]

    def stored_level(self, fused: Graph, shaping: Mapping[str, str]) -> str | None:
        """The CPU level of the node's code, if it is trusted, and valid here with these options.

        For a GPU, that is the level of the executor.
        """
        model = self._behind(fused.nodes[0])
        info = Info.parse(model.info)
        usable = info.usable_target if info.gpu == self._gpu else None
        is_same = Options.parse(_known_options(model)) == Options.parse(shaping)
        return usable.name if model.is_trusted and usable and is_same else None

    def source(self, fused: Graph) -> Graph:
        """The graph that the node stands for, less any outputs that ORT has optimised away."""
        [node] = fused.nodes
        graph = self._behind(node).graph(_name_of(fused))
        for ours, theirs in (graph.inputs, inputs_of(node)), (graph.outputs, node.outputs):
            dtypes = [fused.types[name].dtype if name else None for name in theirs]
            if dtypes != [graph.types[name].dtype for name in ours]:
                raise damaged(f"the inputs or outputs of {node.label} have been changed")
        pairs = zip(graph.outputs, node.outputs, strict=True)
        return dataclasses.replace(
            graph, outputs=tuple(ours for ours, theirs in pairs if theirs in fused.outputs)
        )

    def names(self, fused: Graph) -> tuple[list[str], list[str]]:
        """What ORT calls the inputs and the outputs of `source(fused)`."""
        [node] = fused.nodes
        outputs = [name for name in node.outputs if name and name in fused.outputs]
        return list(filter(None, inputs_of(node))), outputs

    def restore(self, fused: Graph, unit: Unit) -> tuple[list[Planned], Sequence[str]]:
        """Loads the stored code, for a unit whose target is the `stored_level`.

        Gives the stored variants, and the executor's symbols.
        """
        model = self._behind(fused.nodes[0])
        executor, programs = model.executor, model.restore(_name_of(fused), unit)
        return list(map(Planned, programs)), executor


def _known_options(model: StoredModel) -> dict[str, str]:
    known = {}
    for name, value in model.options.items():
        with contextlib.suppress(OptionError):
            Options.parse({name: value})
            known[name] = value
    return known


def _name_of(fused: Graph) -> str:
    return str(fused.nodes[0].attributes.get("partition_name"))


def _enforce(found: Compatibility, must_be_optimal: bool) -> None:
    """Raises if the model is incompatible. ORT's Python API does not check that itself."""
    if found.verdict == "not_applicable":
        raise damaged("its compatibility string is not nxrt's")
    if found.verdict == "unsupported":
        raise NxrtError(f"the compiled model is unsupported: {found.reason}")
    if found.verdict != "optimal" and must_be_optimal:
        raise NxrtError(
            f"the compiled model is not optimal: {found.reason}. "
            f"Compile it again on this machine with nxrt.compile, or unset {FAIL_ON_SUBOPTIMAL_KEY}"
        )


def archive_in(payload: Array, embed_mode: int, model_path: str) -> Array:
    """The archive's bytes: `payload` itself if embedded, or else the side file that it names."""
    return payload if embed_mode else _map(_side_file(decode_name(payload.tobytes()), model_path))


def _side_file(name: str, model_path: str) -> Path:
    if not model_path:
        raise NxrtError(
            f"the compiled model keeps its data in {name!r:.200}, and was loaded from memory. "
            "Load it by path, or give its path as the session config entry ep.context_file_path"
        )
    if stays_inside(name):
        model = Path(model_path)
        path, folder, linked = map(real_path, (model.parent / name, model.parent, model))
        # A download cache may link the model and its side file into one other folder.
        folders = map(full_path, (folder, os.path.dirname(linked)))
        if any(map(Path(full_path(path)).is_relative_to, folders)):
            return Path(path)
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
