"""One session's `OrtEp`, and the `OrtNodeComputeInfo` of each of its fused nodes."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Mapping, Sequence

from nxrt.abi import context, guard
from nxrt.abi.api import encode_message, ort, read_words, write_word
from nxrt.abi.backend import (
    MODEL_COMPATIBILITY_KEY,
    MODEL_PATH_KEY,
    NAME_KEY,
    Backend,
    Compiled,
    Export,
    Provider,
    is_context,
)
from nxrt.abi.generated import OrtLoggingLevel
from nxrt.abi.profiler import Trace
from nxrt.abi.reader import GraphReader, Offer
from nxrt.abi.session_options import SharedInitializers
from nxrt.abi.structs import Struct, callback_for
from nxrt.errors import NxrtError
from nxrt.system.files import PATH_ENCODING
from nxrt.system.memory import trim_heap
from nxrt.system.threads import undisturbed

_FILE = "nxrt\0".encode(PATH_ENCODING)
"""Where ORT's log says that a message comes from."""


class Ep:
    """Forwards the callbacks of an `OrtEp` to the session's provider.

    Only a failure of `Compile` stops session creation: after one of `CreateEp` or `GetCapability`,
    the model runs on the CPU provider. So an earlier failure is kept, one node is claimed, and
    `Compile` reports it. Where even that fails, a warning gives the cause.
    """

    def __init__(
        self,
        backend: Backend,
        config: Mapping[str, str],
        shared: SharedInitializers,
        logger: int,
        no_op: int,
    ) -> None:
        self._backend, self._config, self._logger, self._no_op = backend, config, logger, no_op
        self._shared = shared
        self._provider: Provider | None = None
        self._failure: str | None = None
        self._fused: dict[int, tuple[Struct, Compiled]] = {}
        self._offer, self._heap_is_trimmed = Offer(), False
        self._state_callback = callback_for("OrtNodeComputeInfo", "CreateState", self._create_state)
        # The fused nodes go with everything else, in `close`.
        self.vtable = Struct("OrtEp", ReleaseNodeComputeInfos=no_op)
        self.vtable.answer("GetName", backend.name)
        self.vtable.implement("GetCapability", self._get_capability, may_be_ignored=True)
        self.vtable.implement("Compile", self._compile)
        self._info = context.InfoGetter(self._commit)
        self.vtable.set("GetCompiledModelCompatibilityInfo", self._info.address)
        self._trace = Trace(self.vtable, no_op)

    def close(self) -> None:
        """Drops the weights now: the callbacks tie this object into a cycle."""
        self._logger = 0
        self._fused.clear()
        if self._export and self._export.side_file:
            self._export.side_file.discard()
        self._provider, self._offer = None, Offer()
        self._shared.close()

    @property
    def _export(self) -> Export | None:
        return getattr(self._provider, "export", None)

    def _log(
        self, message: str, level: OrtLoggingLevel = OrtLoggingLevel.ORT_LOGGING_LEVEL_INFO
    ) -> None:
        if self._logger:
            ort.Logger_LogMessage(self._logger, level, encode_message(message), _FILE, 0, b"")

    def _get_provider(self, graph: int) -> Provider:
        """Creates the provider on first use: that imports the compiler, and `CreateEp` is short."""
        if self._provider is None:
            about_model = {
                NAME_KEY: self._backend.name,
                MODEL_PATH_KEY: context.model_path(graph),
                MODEL_COMPATIBILITY_KEY: context.model_compatibility(graph, self._backend.name),
            }
            self._provider = self._backend.create_provider(
                {**self._config, **about_model}, self._log
            )
            if self._trace.is_on:
                self._provider = self._backend.trace_provider(self._provider, self._trace)
        return self._provider

    def _reader(self) -> GraphReader:
        return GraphReader(self._shared, self._config.get("session.disable_prepacking") != "1")

    @undisturbed()
    def _get_capability(self, this: int, graph: int, support_info: int) -> None:
        with self._reader() as reader:
            nodes = reader.node_handles(graph)
            groups: list[list[int]] = []
            contexts: set[int] = set()
            if self._failure is None:
                try:
                    groups, contexts = self._claim(reader, graph, nodes)
                except Exception as error:
                    self._failure = guard.describe(error)
            if self._failure is not None:
                groups = [[node] for node in nodes if not reader.assigned_provider(node)][:1]
                if not groups:
                    raise NxrtError(self._failure)
        for group in groups:
            # Stored code takes all its inputs at run time, even one that ORT has since folded.
            drops = group[0] not in contexts
            options = Struct("OrtNodeFusionOptions", drop_constant_initializers=drops)
            members = (ctypes.c_size_t * len(group))(*group)
            ort.EpGraphSupportInfo_AddNodesToFuse(
                support_info, members, len(group), options.address
            )

    def _claim(
        self, reader: GraphReader, handle: int, nodes: Sequence[int]
    ) -> tuple[list[list[int]], set[int]]:
        """The handles of each group of nodes to fuse, and those of our own EPContext nodes."""
        provider = self._get_provider(handle)
        graph = reader.read_offered(handle)
        groups = provider.claim(graph)
        self._offer = Offer(graph if groups else None)
        # ORT answers each of these mistakes by dropping claims, with at most a line in its log.
        free = {position for position, node in enumerate(graph.nodes) if not node.assigned_to}
        for group in groups:
            if not group or not free.issuperset(group):
                raise ValueError(f"the claim {list(group)} is empty or holds a node that is taken")
            free.difference_update(group)
        pairs = zip(nodes, graph.nodes, strict=True)
        contexts = {each for each, node in pairs if is_context(node, self._backend.name)}
        return [[nodes[position] for position in group] for group in groups], contexts

    @undisturbed()
    def _compile(
        self, this: int, graphs: int, fused_nodes: int, count: int, infos: int, context_nodes: int
    ) -> None:
        if self._failure is not None:
            raise NxrtError(self._failure)
        with self._reader() as reader:
            handles = read_words(graphs, count), read_words(fused_nodes, count)
            provider = self._get_provider(handles[0][0])
            read, self._offer = functools.partial(reader.read_fused, offer=self._offer), Offer()
            results = provider.compile(list(map(read, *handles)))
        if len(results) != count or not all(each.compute for each in results):
            raise ValueError(f"expected a function for each of {count} fused nodes")
        for index, compiled in enumerate(results):
            info = Struct(
                "OrtNodeComputeInfo",
                CreateState=self._state_callback.address,
                Compute=compiled.compute,
                ReleaseState=self._no_op,
            )
            self._fused[info.address] = info, compiled
            write_word(infos, info.address, index)
        if self._config.get("ep.context_enable") == "1":
            self._write_context_nodes(handles[1], context_nodes)

    def _write_context_nodes(self, fused: Sequence[int], result: int) -> None:
        if (export := self._export) is None:
            raise NxrtError(f"{self._backend.name} cannot write a compiled model")
        self._info.text.value = export.compatibility.encode()
        for index, (node, fused_node) in enumerate(zip(export.nodes, fused, strict=True)):
            write_word(result, context.create_node(node, fused_node, self._backend.name), index)
        export.nodes.clear()  # ORT has its own copy of an embedded archive.

    def _commit(self) -> None:
        if self._export and self._export.side_file:
            self._export.side_file.commit()

    @undisturbed()
    def _create_state(self, info: int, context: int, result: int) -> None:
        compiled = self._fused[info][1]
        try:
            write_word(result, compiled.state)
        except Exception as error:
            # A body's partition is built here, and ORT's error for this callback gives no cause.
            self._log(guard.describe(error), OrtLoggingLevel.ORT_LOGGING_LEVEL_ERROR)
            raise
        if attach := getattr(compiled, "attach", None):
            attach(self.vtable)
        if not self._heap_is_trimmed:
            # By now ORT has freed the weights that we took over.
            self._heap_is_trimmed = True
            trim_heap()
