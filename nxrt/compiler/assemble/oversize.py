"""Finds the node to name in the error when a size overflows or an allocation fails.

Bytecode does not know its nodes, so the graph is lowered again with the sizes of the failed run.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from nxrt.compiler.fusion.storage import Buffer
from nxrt.compiler.launch import Wave
from nxrt.graph import Node
from nxrt.primitives.control import Control
from nxrt.primitives.tensor import Fill, Tensor, walk
from nxrt.shape.dim import Expr, actual

_LIMIT = 1 << 63
_HUGE = 1 << 56


def _with_bodies(outputs: Sequence[Tensor]) -> Iterator[Tensor]:
    for tensor in walk(outputs):
        if isinstance(tensor, Control):
            for body in tensor.bodies:
                yield from _with_bodies(body.outputs)
        yield tensor


def _overflows(tensor: Tensor) -> bool:
    numbers = [*tensor.shape, tensor.size * tensor.dtype.itemsize]
    if isinstance(tensor, Fill) and isinstance(tensor.value, Expr):
        numbers.append(tensor.value)
    return not all(-_LIMIT <= (actual(number) or 0) < _LIMIT for number in numbers)


def _bytes(x: Tensor | Buffer) -> int:
    """Its size in bytes, or 0 if that depends on a loop's counter."""
    return (actual(x.size) or 0) * x.dtype.itemsize


def first_to_overflow(outputs: Sequence[Tensor]) -> Node | None:
    """The first node with a size past int64, or else one so near it that a sum may overflow."""
    tensors = [tensor for tensor in _with_bodies(outputs) if tensor.origin]
    suspects = [*filter(_overflows, tensors), *(x for x in tensors if _bytes(x) >= _HUGE)]
    return suspects[0].origin if suspects else None


def _owners(waves: Sequence[Wave], depth: int) -> dict[Buffer, Node]:
    """The workspace buffers at a depth of nesting, each with the node that first uses it."""
    owners: dict[Buffer, Node] = {}
    for launch in (launch for wave in waves for launch in wave):
        if depth and launch.nested:
            for plan in launch.nested.plans:
                owners |= _owners(plan, depth - 1)
        elif not depth and launch.nodes:
            for address in launch.addresses:
                if address.buffer.kind == "workspace":
                    owners.setdefault(address.buffer, launch.nodes[-1])
    return owners


def largest_user(waves: Sequence[Wave], depth: int, total: int) -> Node | None:
    """The node with the largest buffer in a workspace of `total` bytes."""
    owners = _owners(waves, depth)
    # A larger one is in a branch that was not taken.
    fitting = [buffer for buffer in owners if _bytes(buffer) <= total]
    # The sizes that are known here explain too little of the total to blame any node.
    if 2 * sum(map(_bytes, fitting)) < total:
        return None
    return owners[max(fitting, key=_bytes)]
