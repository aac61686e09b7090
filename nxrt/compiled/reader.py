"""Gives back the partitions of an archive. It parses stored code only where that is asked for."""

from __future__ import annotations

import functools

from nxrt.compiled.archive import Archive, parsing
from nxrt.compiled.constants import read_constant
from nxrt.compiled.graphs import read_graph
from nxrt.compiled.programs import read_code
from nxrt.dtypes import Array
from nxrt.graph import Graph
from nxrt.runtime import loader
from nxrt.runtime.executable import Program
from nxrt.runtime.planner import Planner


class StoredModel:
    def __init__(self, content: Array) -> None:
        self._archive = archive = Archive(content)
        self.identity = archive.identity
        with parsing("its index"):
            self.info = str(archive.index["info"])
            self.options = {name: str(value) for name, value in archive.index["options"].items()}
            self._constants = [read_constant(archive, each) for each in archive.index["constants"]]
            self._partitions = dict(archive.index["partitions"])

    def graph(self, name: str) -> Graph:
        with parsing(f"the graph of partition {name!r}"):
            return read_graph(self._partitions[name]["graph"], self._constants)

    @functools.cached_property
    def executor(self) -> tuple[str, ...]:
        """Loads all the object code, and gives the executor's symbols."""
        with parsing("its list of kernels"):
            code = self._archive.json(self._archive.index["code"])
            blobs = {name: self._archive.blob(span) for name, span in code["kernels"].items()}
            loader.load_all({symbol: blob.tobytes() for symbol, blob in blobs.items()})
            return tuple(code["executor"])

    def restore(self, name: str, planner: Planner) -> Program | None:
        """Hands `planner` the packed weights, and gives the stored program if there is one."""
        with parsing(f"the code of partition {name!r}"):
            span = self._partitions[name]["code"]
            return read_code(self._archive, span, self._constants, planner)
