"""Chooses the tensors to materialize (write to memory). All that lies between them fuses.

    materialize the outputs, and the end of each product's elementwise epilogue
    for each tensor, readers first:
        kernels = the materialized tensors whose expressions contain it
        materialize it if there are several, one is too large, or a kernel takes it by pointer

Views cost nothing, so each reader gets a copy. The scheduler adds what then fails to fuse.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Sequence

from nxrt.compiler.rewrite.windows import PlanarSum, Windowed
from nxrt.primitives import tensor as t
from nxrt.primitives.tensor import Tensor
from nxrt.primitives.views import is_rearrangement

# These bound a kernel's compile time, and the compiler's recursion.
_MAX_DEPTH = 64
_MAX_MEMBERS = 160

_WITH_EPILOGUE = t.MatMul | t.Attention | Windowed | PlanarSum

Consumers = dict[Tensor, list[Tensor]]


def find_consumers(order: list[Tensor]) -> Consumers:
    consumers: Consumers = defaultdict(list)
    for tensor in order:
        for source in dict.fromkeys(tensor.inputs):
            consumers[source].append(tensor)
    return consumers


def _epilogue_ends(
    order: list[Tensor], outputs: Collection[Tensor], consumers: Consumers
) -> set[Tensor]:
    """For each product, the last tensor that is still an elementwise function of it alone."""
    ends: dict[Tensor, Tensor] = {}
    for tensor in reversed(order):
        readers = consumers[tensor]
        continues = (
            tensor not in outputs
            and not isinstance(tensor, t.Buffered)
            and all(isinstance(x, t.Map) or is_rearrangement(x) for x in readers)
            and len({ends[reader] for reader in readers}) == 1
        )
        ends[tensor] = ends[readers[0]] if continues else tensor
    found = {ends[tensor] for tensor in order if isinstance(tensor, _WITH_EPILOGUE)}
    # A piece of a larger tensor is written straight into its place.
    return {x for x in found if [type(reader) for reader in consumers[x]] != [t.Assemble]}


def _reason_to_store(tensor: Tensor, depth: int, reader_sizes: Sequence[int]) -> str | None:
    """`reader_sizes` has the number of operations in each kernel that needs it."""
    if isinstance(tensor, t.Assemble):
        return "its pieces are written into place one by one"
    if isinstance(tensor, t.Buffered | t.Call | t.Result):
        return "a kernel reads it through a pointer"
    if depth > _MAX_DEPTH:
        return f"its reader would be over {_MAX_DEPTH} operations deep"
    if len(reader_sizes) > 1:
        return "several kernels need it"
    if any(size > _MAX_MEMBERS for size in reader_sizes):
        return f"its reader would have over {_MAX_MEMBERS} operations"
    return None


def choose_materialized(
    order: list[Tensor], outputs: Collection[Tensor], constants: Collection[Tensor]
) -> dict[Tensor, str]:
    """Gives the reason for each. The logits of an attention are never among them."""
    ends = _epilogue_ends(order, outputs, find_consumers(order))
    materialized = dict.fromkeys(ends, "it ends the epilogue of a product or of sliding windows")
    materialized |= dict.fromkeys(outputs, "it is an output")
    logits: set[Tensor] = set()
    for tensor in order:
        sources = () if isinstance(tensor, t.Attention) else tensor.inputs
        if isinstance(tensor, t.Scores) or any(source in logits for source in sources):
            logits.add(tensor)
    kernels: dict[Tensor, set[Hashable]] = defaultdict(set)
    depths: Counter[Tensor] = Counter()
    members: Counter[Hashable] = Counter()
    for tensor in reversed(order):
        if tensor in constants:
            continue
        users = kernels.pop(tensor, set())
        is_free = isinstance(tensor, t.View | t.Reshape | t.Fill | t.Iota | t.Input | t.Scores)
        reader_sizes = [] if is_free else [members[x] for x in users]
        reason = _reason_to_store(tensor, depths[tensor], reader_sizes)
        if reason and tensor not in logits:
            materialized.setdefault(tensor, reason)
        if tensor in materialized:
            users, depths[tensor] = {tensor}, 0
        elif not is_free:
            members.update(users)
        for position, source in enumerate(tensor.inputs):
            separate = isinstance(tensor, t.Assemble | t.Call)
            kernels[source] |= {(tensor, position)} if separate else users
            depths[source] = max(depths[source], depths[tensor] + 1)
    return materialized
