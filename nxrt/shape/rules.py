"""Shape rules that many ops share: axes, broadcasting, reshaping and slicing."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import zip_longest

from nxrt.errors import ShapeError
from nxrt.shape import dim
from nxrt.shape.dim import Dim, Shape, at_most, either, equal, product
from nxrt.shape.guards import MAX_SIZE, assume, require


def normalize_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise ShapeError(f"axis {axis} is out of range for rank {rank}")
    return axis % rank


def normalize_axes(axes: Iterable[int], rank: int) -> tuple[int, ...]:
    result = tuple(normalize_axis(axis, rank) for axis in axes)
    if len(set(result)) < len(result):
        raise ShapeError(f"axes {list(result)} name an axis twice")
    return result


def with_size(shape: Sequence[Dim], axis: int, size: Dim) -> Shape:
    """`shape` with another size on one axis, which counts from the front."""
    return *shape[:axis], size, *shape[axis + 1 :]


def dense_strides(shape: Sequence[Dim]) -> Shape:
    """The row-major strides, in elements."""
    return tuple(product(shape[axis + 1 :]) for axis in range(len(shape)))


def same_size(a: Dim, b: Dim, message: str, *details: object) -> Dim:
    """Requires two sizes to be equal, and returns one of them: an `int`, if either is."""
    require(equal(a, b), message, *details)
    return b if isinstance(b, int) else a


def broadcast_shapes(*shapes: Shape) -> Shape:
    result: list[Dim] = []
    for sizes in zip_longest(*map(reversed, shapes), fillvalue=1):
        size: Dim = 1
        for other in sizes:
            if size == 1:
                size = other
            elif other not in (1, *dim.broadcast_parts(size), size):
                legal = either(equal(size, other), equal(size, 1), equal(other, 1))
                require(legal, "shapes {} do not broadcast", shapes)
                fixed = [known for known in (size, other) if isinstance(known, int)]
                size = fixed[0] if fixed else dim.first_not_one(size, other)
        result.append(size)
    return tuple(reversed(result))


def resolve_reshape(source: Shape, wanted: Sequence[Dim], allow_zero: bool) -> Shape:
    """Replace the 0 and -1 entries of an ONNX Reshape by sizes."""
    problem, details = "cannot reshape {} to {}", (source, tuple(wanted))
    shape: list[Dim] = []
    inferred = None
    for axis, size in enumerate(wanted):
        if not assume(1 - equal(size, -1)):
            require(int(inferred is None), problem + ": only one size may be -1", *details)
            inferred, size = axis, 1
        require(at_most(0, size), problem, *details)
        if not allow_zero:
            if axis >= len(source):
                require(1 - equal(size, 0), problem, *details)
            elif size == 0 or (
                size != source[axis]
                and not assume(either(dim.less(0, size), equal(source[axis], 0)))
            ):
                size = source[axis]
        shape.append(dim.maximum(size, 0))
    total = product(source)
    if inferred is not None:
        known = product(shape)
        if assume(dim.less(0, known)):
            shape[inferred] = dim.floor_divide(total, known)
        else:
            # An empty tensor leaves -1 open. Like ORT, match up the sizes that are not zero.
            before, after = (product(dim.maximum(n, 1) for n in s) for s in (source, shape))
            shape[inferred] = dim.floor_divide(before, after)
    require(equal(product(shape), total), problem, *details)
    return tuple(shape)


def resolve_slice(size: Dim, start: Dim, stop: Dim, step: Dim) -> tuple[Dim, Dim]:
    """The first index and the length of an ONNX slice along one axis."""

    def position(index: Dim, low: Dim, high: Dim) -> Dim:
        from_end = dim.maximum(index, -MAX_SIZE - 1)
        from_end = dim.minimum(from_end, -1) + size
        return dim.clamp(dim.select(dim.less(index, 0), from_end, index), low, high)

    require(1 - equal(step, 0), "a slice step cannot be 0")
    if assume(dim.less(0, step)):
        first = position(start, 0, size)
        distance, stride = position(stop, 0, size) - first, dim.clamp(step, 1, MAX_SIZE)
    else:
        first = position(start, 0, size - 1)
        # ORT reads the largest int32 or int64 as "to the end" in either direction.
        is_open = either(equal(stop, 2**31 - 1), equal(stop, 2**63 - 1))
        distance = first - dim.select(is_open, -1, position(stop, -1, size - 1))
        stride = -dim.clamp(step, -MAX_SIZE, -1)
    return first, dim.maximum(dim.floor_divide(distance - 1, stride) + 1, 0)
