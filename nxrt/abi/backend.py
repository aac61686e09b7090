"""The protocols through which this layer calls the code that claims and compiles graphs."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from nxrt.abi.profiler import Trace
from nxrt.graph import Graph, Node
from nxrt.system.files import Draft

CONTEXT_OP = "com.microsoft", "EPContext"
EP_NAME = "NxrtExecutionProvider"
CUDA_EP_NAME = "NxrtCudaExecutionProvider"
METADATA_PREFIX = "ep_compatibility_info."
"""Followed by a provider's name, the metadata key of a model's compatibility string."""

# A provider finds these among its config entries.
NAME_KEY = "nxrt.provider_name"
MODEL_PATH_KEY = "nxrt.model_path"
"""Empty for a model that was loaded from memory."""
MODEL_COMPATIBILITY_KEY = "nxrt.model_compatibility"
"""Empty unless this provider compiled the model."""
THREADS_KEY = "nxrt.intra_op_num_threads"
OWN_THREADS_KEY = "nxrt.use_per_session_threads"
ARENA_KEY = "nxrt.enable_cpu_mem_arena"
SAVED_PATH_LENGTH_KEY = "nxrt.optimized_model_filepath_length"


def is_context(node: Node, provider_name: str) -> bool:
    """Whether the node stands for a compiled partition that the provider can load.

    The CPU's can compile the source graph of a GPU's partition, but not the reverse.
    """
    source = node.attributes.get("source")
    return (node.domain, node.op_type) == CONTEXT_OP and source in (provider_name, CUDA_EP_NAME)


@dataclass(frozen=True)
class ContextNode:
    """An `EPContext` node, which replaces a fused node in a compiled model."""

    inputs: Sequence[str]
    outputs: Sequence[str]
    attributes: Mapping[str, int | str | memoryview]


@dataclass(frozen=True)
class Export:
    """A compiled model that is being written: a provider's attribute `export`, after `compile`."""

    nodes: list[ContextNode]
    compatibility: str
    side_file: Draft | None
    """It is committed just before ORT saves the model. None if the archive is embedded."""


class Compiled(Protocol):
    """One fused node, ready to run. It is kept alive as long as its session.

    If it has a method `attach`, that is given the session's `OrtEp`, to set members of it.
    """

    @property
    def compute(self) -> int:
        """The address of a native `OrtStatus* (this, state, kernel_context)`."""

    @property
    def state(self) -> int:
        """What `compute` gets as its state. Never 0."""


class Provider(Protocol):
    """Claims and compiles the nodes of one session."""

    def claim(self, graph: Graph) -> Sequence[Sequence[int]]:
        """Convex groups of positions in `graph.nodes`, each to become one fused node."""

    def compile(self, graphs: Sequence[Graph]) -> Sequence[Compiled]:
        """Each graph lists its inputs and outputs in the order of the kernel context."""


@dataclass(frozen=True)
class Backend:
    """An execution provider as ORT lists it."""

    name: str
    vendor: str
    version: str
    create_provider: Callable[[Mapping[str, str], Callable[[str], None]], Provider]
    """Takes the session's config entries and a function that logs a line at INFO level."""
    trace_provider: Callable[[Provider, Trace], Provider] = lambda provider, trace: provider
    """Makes a provider report its work, in a session that ORT profiles."""
    judge: Callable[[str], str] = lambda info: "not_applicable"
    """The verdict on a compatibility string, as `nxrt.compatibility` words it."""
