"""Scalar expressions: one element of a tensor, as a DAG over loop axes.

Fusion is substitution. A view only changes the index, a map becomes `Apply`, a reduction becomes
`Fold`, and a tensor that is in memory becomes `Load`.
"""

from __future__ import annotations

import dataclasses
import functools
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from math import inf
from typing import Any, TypeVar, dataclass_transform

from nxrt.compiler.fusion.indexing import (
    Affine,
    Axis,
    Index,
    combine,
    flatten,
    leaves,
    reshape_groups,
    unflatten,
)
from nxrt.compiler.fusion.literals import as_argument
from nxrt.compiler.fusion.storage import Buffer, Stored
from nxrt.compiler.rewrite.windows import Windowed
from nxrt.dtypes import DType
from nxrt.primitives import tensor as t
from nxrt.primitives.tensor import Tensor
from nxrt.shape.dim import Dim, Expr, Shape, bounds

_MAX_COPIES = 9
"""How many times one kernel may inline the same tensor, at different indices."""


@dataclass_transform(eq_default=False, field_specifiers=(field,))
@dataclass(eq=False)
class Scalar:
    dtype: DType
    operands: tuple[Scalar, ...]
    tensor: Tensor = field(init=False)
    """The tensor that it is an element of: the first, if several share it."""
    axes: frozenset[Axis] = field(init=False)
    """The loop axes that it depends on."""

    def __init_subclass__(cls) -> None:
        dataclass(cls, eq=False)

    def __post_init__(self) -> None:
        own = self.position.axes if isinstance(self, Positioned) else frozenset()
        self.axes = own.union(*(operand.axes for operand in self.operands))
        if isinstance(self, Fold):
            self.axes = self.axes.union(*(x.axes for x in self.bounding)) - set(self.over)


class Literal(Scalar):
    text: str


class Positioned(Scalar):
    position: Affine


class Counted(Positioned):
    """An affine function of the loop counters, as an int64 value."""


class Load(Positioned):
    """The element at `position`, plus each operand times its entry in `strides`."""

    buffer: Buffer
    strides: Shape = ()


class Tile(Positioned):
    """An element of a product's result, which an epilogue reads before it is stored."""

    product: Tensor
    index: Index


class Apply(Scalar):
    op: str
    detail: str = ""


class Spill(Positioned):
    """Gives its operand, and also stores it at `position` in the output: see row_reuse.py."""


class Reload(Positioned):
    """Loads what a `Spill` stored. Its operand, the fold with that spill, only orders them."""


@dataclass(frozen=True)
class Slide:
    """One axis of a sliding window: the fold over `window` reads the input at `position`."""

    window: Axis
    position: Affine
    length: Dim
    margins: tuple[float, float]
    """The largest padding before and after the input. Terms in the padding are skipped."""

    @property
    def is_padded(self) -> bool:
        return self.margins != (0, 0)


class Fold(Scalar):
    """A reduction of its operand with `op`, over the axes in `over`."""

    op: str
    over: tuple[Axis, ...]
    slides: tuple[Slide, ...] = ()
    portion: tuple[Affine, Dim] | None = None
    """For a partial reduction: the start and greatest length of its share of its longest loop."""

    @property
    def bounding(self) -> list[Affine]:
        """The indices that its loop bounds depend on."""
        starts = [self.portion[0]] if self.portion else []
        return [slide.position for slide in self.slides] + starts


class MustStore(Exception):
    """Fusion failed: `tensor` must be materialized first."""

    def __init__(self, tensor: Tensor, reason: str) -> None:
        self.tensor, self.reason = tensor, reason


def reachable(roots: Iterable[Scalar]) -> list[Scalar]:
    """Every node of these expressions, operands first."""
    seen: dict[Scalar, None] = {}
    for root in roots:
        _visit(root, seen)
    return list(seen)


def _visit(node: Scalar, seen: dict[Scalar, None]) -> None:
    """Not a closure: one that calls itself is a cycle, which keeps weights until a collection."""
    if node not in seen:
        for operand in node.operands:
            _visit(operand, seen)
        seen[node] = None


def folds_in(*values: Scalar) -> list[Fold]:
    return [node for node in reachable(values) if isinstance(node, Fold)]


Rebuild = Callable[[Scalar], Scalar]


def like(model: Scalar, node: Scalar) -> Scalar:
    """Gives `node`, marked as an element of the same tensor as `model`."""
    node.tensor = model.tensor
    return node


def with_operands(node: Scalar, operands: Iterable[Scalar]) -> Scalar:
    operands = tuple(operands)
    if operands == node.operands:
        return node
    return like(node, dataclasses.replace(node, operands=operands))


def replaced(value: Scalar, rule: Callable[[Scalar, Rebuild], Scalar | None]) -> Scalar:
    """Rewrites an expression. `rule` gets each old node, and the means to rewrite others."""
    return _rebuilt(rule, {}, value)


def _rebuilt(
    rule: Callable[[Scalar, Rebuild], Scalar | None], done: dict[Scalar, Scalar], node: Scalar
) -> Scalar:
    if node not in done:
        rebuild = functools.partial(_rebuilt, rule, done)
        done[node] = rule(node, rebuild) or with_operands(node, map(rebuild, node.operands))
    return done[node]


Kind = TypeVar("Kind", bound=Scalar)


class ScalarBuilder:
    """Inlines tensors down to those that `find` locates in memory. Equal nodes are shared."""

    def __init__(self, find: Callable[[Tensor], Stored | None]) -> None:
        self._find = find
        self._fold_axes: dict[Tensor, dict[int, Axis]] = {}
        self.restart()

    def restart(self) -> None:
        """Drop every expression, after an axis was split or a tensor materialized."""
        self._values: dict[tuple[Tensor, Index], Scalar] = {}
        self._nodes: dict[tuple[Any, ...], Any] = {}
        self._copies: Counter[Tensor] = Counter()

    def _node(self, tensor: Tensor, kind: type[Kind], *parts: Any) -> Kind:
        if (kind, parts) not in self._nodes:
            node = self._nodes[kind, parts] = kind(*parts)
            node.tensor = tensor
        return self._nodes[kind, parts]  # type: ignore[no-any-return]

    def value(self, tensor: Tensor, index: Index) -> Scalar:
        if (tensor, index) not in self._values:
            self._values[tensor, index] = self._expand(tensor, index)
        return self._values[tensor, index]

    def _expand(self, tensor: Tensor, index: Index) -> Scalar:
        dtype = tensor.dtype
        if (stored := self._find(tensor)) is not None:
            return self._node(tensor, Load, dtype, (), stored.address(index), stored.buffer, ())
        match tensor:
            case t.Fill(value=Expr() as size):
                return self._argument(tensor, size)
            case t.Fill():
                return self._node(tensor, Literal, dtype, (), repr(tensor.value))
            case t.Iota():
                return self._node(tensor, Counted, dtype, (), index[0])
            case t.View():
                return self.value(tensor.source, _before_view(tensor, index))
            case t.Reshape():
                return self.value(tensor.source, _before_reshape(tensor, index))
            case t.Buffered():
                return self.value(tensor.source, index)
            case t.MatMul() | t.Attention() | t.Scores():
                position = flatten(index, tensor.shape)
                return self._node(tensor, Tile, dtype, (), position, tensor, index)
        self._copies[tensor] += 1
        if self._copies[tensor] > _MAX_COPIES:
            raise MustStore(tensor, f"one kernel would spell it out over {_MAX_COPIES} times")
        match tensor:
            case t.Map():
                operands = tuple(self._operand(tensor, i, index) for i in range(len(tensor.inputs)))
                return self._node(tensor, Apply, dtype, operands, tensor.op, tensor.detail)
            case t.Reduce():
                return self._fold(tensor, index)
            case Windowed():
                return self._windowed(tensor, index)
            case t.Take():
                return self._take(tensor, index)
        raise MustStore(tensor, "it is no function of one index")

    def _argument(self, tensor: Tensor, number: Dim) -> Scalar:
        count = self._node(tensor, Counted, DType.int64, (), Affine((), number))
        return self._node(tensor, Apply, tensor.dtype, (count,), "convert", "")

    def _operand(self, tensor: t.Map, position: int, index: Index) -> Scalar:
        source, number = tensor.inputs[position], as_argument(tensor, position)
        return self.value(source, index) if number is None else self._argument(source, number)

    def _inside(
        self, tensor: t.Reduce | Windowed, shape: Shape, index: Index
    ) -> tuple[dict[int, Axis], Index]:
        """The axes that a reduction runs over, and the index of one of its terms."""
        axes = self._fold_axes.setdefault(tensor, {d: Axis(shape[d]) for d in tensor.axes})
        return axes, tuple(axes[d].index() if d in axes else part for d, part in enumerate(index))

    def _fold(self, tensor: t.Reduce, index: Index) -> Scalar:
        axes, inner = self._inside(tensor, tensor.source.shape, index)
        body, over = self.value(tensor.source, inner), tuple(leaves(axes.values()))
        return self._node(tensor, Fold, tensor.dtype, (body,), tensor.op, over)

    def _windowed(self, tensor: Windowed, index: Index) -> Scalar:
        source, dtype = tensor.source, tensor.dtype
        if (stored := self._find(source)) is None:
            raise MustStore(source, "windows slide over it")
        if not tensor.can_skip_padding(stored.strides):
            return self.value(tensor.on_padded_copy, index)
        axes, inner = self._inside(tensor, tensor.patches.shape, index)
        margins = tensor.margins
        padded = zip(_before_view(tensor.patches, inner), margins, strict=True)
        place = tuple(combine([(part, 1)], -before) for part, (before, _) in padded)
        term = self.value(source, place)
        if len(tensor.inputs) > 1:
            factors = term, self.value(tensor.inputs[1], inner)
            products = Tensor(dtype, tensor.patches.shape, tensor.inputs, origin=tensor.origin)
            term = self._node(products, Apply, dtype, factors, "multiply", "")
        # A bound that comes from the limit on sizes would give each layer a kernel of its own.
        highest = [[bounds(margin)[1] for margin in pair] for pair in margins]
        most = [(a if a < 1 << 16 else inf, b if b < 1 << 16 else inf) for a, b in highest]
        slides = tuple(Slide(axes[a], place[d], source.shape[d], most[d]) for d, a in tensor.slid)
        return self._node(tensor, Fold, dtype, (term,), tensor.op, tuple(axes.values()), slides)

    def _take(self, tensor: t.Take, index: Index) -> Scalar:
        stored = self._find(tensor.source)
        if stored is None:
            raise MustStore(tensor.source, "it is read at indices that depend on data")
        affine, operands, strides = [], [], []
        for source, stride in zip(tensor.inputs[1:], stored.strides, strict=True):
            part = self.value(source, index)
            if isinstance(part, Counted):
                affine.append((part.position, stride))
            else:
                operands.append(part)
                strides.append(stride)
        position = combine(affine, stored.offset)
        parts = tuple(operands), position, stored.buffer, tuple(strides)
        return self._node(tensor, Load, tensor.dtype, *parts)


def _before_view(tensor: t.View, index: Index) -> Index:
    return tuple(
        combine(((index[axis], step) for axis, step in terms), offset)
        for offset, terms in zip(tensor.offsets, tensor.steps, strict=True)
    )


def _before_reshape(tensor: t.Reshape, index: Index) -> Index:
    result: list[Affine] = []
    for old, new in reshape_groups(tensor.source.shape, tensor.shape):
        part = unflatten(flatten(index[new], tensor.shape[new]), tensor.source.shape[old])
        if part is None:
            raise MustStore(tensor, "strides cannot express its reshape")
        result += part
    return tuple(result)
