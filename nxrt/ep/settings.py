"""What ORT's own session options ask of a provider, read from the session's config entries."""

from __future__ import annotations

from collections.abc import Mapping

from nxrt.abi import backend
from nxrt.errors import Decline, NxrtError
from nxrt.graph import Graph
from nxrt.options import guarded_side

Config = Mapping[str, str]

MAX_SHAPES_KEY = "session.max_shape_override"
_WEIGHTLESS_KEYS = "ep.enable_weightless", "ep.enable_weightless_ep_context_nodes"


def exports(config: Config) -> bool:
    """Whether the session writes a compiled model."""
    if config.get("ep.context_enable") != "1":
        return False
    for key in _WEIGHTLESS_KEYS:
        if config.get(key) == "1":
            raise NxrtError(f"a model that nxrt compiles holds its own weights: unset {key}")
    return True


def pool_size(config: Config) -> int:
    """The session's number of intra-op threads. 0 if unset, or if it compiles for others."""
    if exports(config) or config.get(backend.OWN_THREADS_KEY) == "0":
        return 0
    return max(int(config.get(backend.THREADS_KEY, 0)), 0)


def borrows_memory(config: Config) -> bool:
    """Whether the workspace comes from ORT's allocator, because the session configures that."""
    if config.get(backend.ARENA_KEY) != "0" and config.get("session.use_env_allocators") != "1":
        return False
    # Guard pages are protected inside the workspace, so it must not come from ORT's heap.
    return not guarded_side()


def reason_to_claim_nothing(config: Config) -> str | None:
    """With these options, ORT fails a session in which any provider has fused nodes."""
    if exports(config):
        return None
    if config.get(backend.SAVED_PATH_LENGTH_KEY, "0") != "0":
        option = "optimized_model_filepath"
    elif config.get(MAX_SHAPES_KEY):
        option = MAX_SHAPES_KEY
    else:
        return None
    return f"ORT allows no fused node together with {option}: unset it, or use nxrt.session"


def force_float32(graph: Graph, config: Config) -> bool:
    """Obeys `mlas.qnbit.force_fp32`, in place. Tells whether that changed a node."""
    if config.get("mlas.qnbit.force_fp32") != "1":
        return False
    products = (node for node in graph.all_nodes() if node.op_type == "MatMulNBits")
    rounding = [node for node in products if node.attributes.get("accuracy_level")]
    for node in rounding:
        node.attributes = node.attributes | {"accuracy_level": 0}
    return bool(rounding)


def apply_overrides(source: Graph, fused: Graph) -> bool:
    """Puts the tensors of `add_initializer` into a stored graph. Tells if there were any."""
    is_changed = False
    for graph in source.all_graphs():
        for name in graph.constants:
            try:
                override = fused.find_override and fused.find_override(name, graph.types[name])
            except Decline as what:
                raise NxrtError(f"{name!r} is {what}, but the compiled model holds it") from None
            if override:
                graph.constants[name], is_changed = override, True
    return is_changed
