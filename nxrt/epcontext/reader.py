"""Reads the partitions of an archive. Stored code is parsed only on demand."""

from __future__ import annotations

import functools
from collections.abc import Collection

from nxrt.compiler.unit import Unit
from nxrt.dtypes import Array
from nxrt.epcontext.archive import Archive, parsing
from nxrt.epcontext.compatibility import Compatibility, Info, judge
from nxrt.epcontext.constants import read_constant
from nxrt.epcontext.graphs import read_graph
from nxrt.epcontext.programs import read_programs
from nxrt.epcontext.validation import validate
from nxrt.errors import NxrtError
from nxrt.graph import Graph
from nxrt.jit import cache, loader
from nxrt.jit.cuda import cache as cuda_cache
from nxrt.program import Program


class StoredModel:
    def __init__(self, content: Array, stored_code: str = "trusted") -> None:
        self._archive = archive = Archive(content)
        self.identity = archive.identity
        with parsing("its index"):
            self.info = str(archive.index["info"])
            self._distrust = self._verify() if stored_code == "trusted" else None
            if stored_code != "trusted" or self._distrust:
                archive.check_body()
            self.is_trusted = stored_code != "ignore" and not self._distrust
            """Whether its code may run. If not, its graphs are validated as untrusted input."""
            self.options = {name: str(value) for name, value in archive.index["options"].items()}
            self._constants = [read_constant(archive, each) for each in archive.index["constants"]]
            self._partitions = dict(archive.index["partitions"])

    def _verify(self) -> str | None:
        """Checks the signature and the hash. Gives the reason for distrust, or None."""
        try:
            info = Info.parse(self.info)
        except NxrtError as error:
            return str(error)
        if cause := info.distrust():
            return cause
        is_intact = info.digest == self._archive.digest()
        return None if is_intact else "it has changed since it was signed"

    def compatibility(self, gpus: Collection[str] | None = None) -> Compatibility:
        return judge(self.info, lambda _: self._distrust, gpus)

    def graph(self, name: str) -> Graph:
        with parsing(f"the graph of partition {name!r}"):
            graph = read_graph(self._partitions[name]["graph"], self._constants)
            if not self.is_trusted:
                validate(graph)
            return graph

    @functools.cached_property
    def executor(self) -> tuple[str, ...]:
        """Loads all the object code, and gives the executor's symbols."""
        with parsing("its list of kernels"):
            code = self._archive.json(self._archive.index["code"])
            for kind, load_all in ("kernels", loader.load_all), ("cubins", cuda_cache.load_all):
                load_all({x: self._archive.blob(span).tobytes() for x, span in code[kind].items()})
            for symbol, span in code["users"].items():
                cache.offered[symbol] = self._archive.blob(span).tobytes()
            return tuple(code["executor"])

    def restore(self, name: str, unit: Unit) -> list[Program]:
        with parsing(f"the code of partition {name!r}"):
            span = self._partitions[name]["code"]
            return read_programs(self._archive, span, self._constants, unit)
