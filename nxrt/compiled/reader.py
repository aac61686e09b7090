"""Gives back the partitions of an archive. It parses stored code only where that is asked for."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

import numpy as np

from nxrt.compiled import objects
from nxrt.compiled.archive import Archive, Span, parsing
from nxrt.compiled.constants import read_constant
from nxrt.compiled.graphs import read_graph
from nxrt.dtypes import Array
from nxrt.graph import Graph
from nxrt.runtime import loader
from nxrt.runtime.executable import Program
from nxrt.runtime.planner import Planner

if TYPE_CHECKING:
    from nxrt.compiler.weights import Weights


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
            code = self._archive.json(self._partitions[name]["code"])
            stored = [(x["key"], self._array(x["array"])) for x in code["weights"] if "array" in x]
            planner.restore = functools.partial(_enter, stored)
            if code["program"] is None:
                return None
            weights = [self._weight(entry, planner) for entry in code["weights"]]

            def view(described: list[Any]) -> Array:
                number, offset, dtype, shape, strides = described
                return np.ndarray(shape, dtype, weights[number], offset, strides)

            special = {"kernel": str, "weight": view, "array": self._array}
            program: Program = objects.decode(code["program"], special)  # type: ignore[arg-type]
            return program

    def _array(self, described: tuple[Span, str, list[int]]) -> Array:
        span, dtype, shape = described
        return self._archive.blob(span).view(dtype).reshape(shape)

    def _weight(self, entry: dict[str, Any], planner: Planner) -> Array:
        if "array" in entry:
            return self._array(entry["array"])
        tensors: list[Any] = []
        special = {"tensor": tensors.__getitem__, "constant": self._constants.__getitem__}
        for tensor in entry["recipe"]:
            tensors.append(objects.decode(tensor, special))
        return planner.weights.packed(tensors[-1], *objects.decode(entry["key"], {}))


def _enter(stored: list[tuple[Any, Array]], weights: Weights) -> None:
    from nxrt.compiler.weights import Packed

    weights.entries.update({objects.decode(key, {}): Packed(array) for key, array in stored})
