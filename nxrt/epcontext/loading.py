"""Turns EPContext nodes back into partitions, with their stored code if it may be used."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Mapping, Sequence

from nxrt.abi.backend import MODEL_PATH_KEY, NAME_KEY
from nxrt.compiler.unit import Planned, Unit
from nxrt.epcontext.archive import damaged
from nxrt.epcontext.compatibility import Compatibility, Info
from nxrt.epcontext.nodes import Archives
from nxrt.epcontext.reader import StoredModel
from nxrt.epcontext.seals import check_seal, inputs_of
from nxrt.errors import NxrtError
from nxrt.graph import Graph
from nxrt.options import OptionError, Options

FAIL_ON_SUBOPTIMAL_KEY = "session.fail_on_suboptimal_compiled_model"


class Loader:
    """Opens a model's archives and checks their compatibility. `fused` has one-node graphs."""

    def __init__(self, fused: Sequence[Graph], config: Mapping[str, str]) -> None:
        path = config.get(MODEL_PATH_KEY) or config.get("ep.context_file_path", "")
        stored_code = Options.from_session_config(config, config[NAME_KEY]).stored_code
        self._archives = Archives((graph.nodes[0] for graph in fused), path, stored_code)
        for graph in fused:
            check_seal(graph)
        self.options: dict[str, str] = {}
        """The options that shaped the stored code, as far as this release knows them."""
        for model in self._archives.models:
            _enforce(model.compatibility, config.get(FAIL_ON_SUBOPTIMAL_KEY) == "1")
            self.options |= _known_options(model)

    def stored_level(self, fused: Graph, shaping: Mapping[str, str]) -> str | None:
        """The CPU level of the node's code, if it is trusted, and valid here with these options."""
        model = self._archives.behind(fused.nodes[0])
        usable = Info.parse(model.info).usable_target
        is_same = Options.parse(_known_options(model)) == Options.parse(shaping)
        return usable.name if model.is_trusted and usable and is_same else None

    def source(self, fused: Graph) -> Graph:
        """The graph that the node stands for, less any outputs that ORT has optimised away."""
        [node] = fused.nodes
        graph = self._archives.behind(node).graph(_name_of(fused))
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

    def restore(self, fused: Graph, unit: Unit) -> tuple[Planned | None, Sequence[str]]:
        """Loads the stored code, for a unit whose target is the `stored_level`.

        Gives the program if there is one, and the executor's symbols.
        """
        model = self._archives.behind(fused.nodes[0])
        executor, program = model.executor, model.restore(_name_of(fused), unit)
        return Planned(program) if program else None, executor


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
