"""Names a wave of launches, and counts its arithmetic and its memory traffic."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator

from nxrt.compiler.cpu.gemm.winograd import Winograd
from nxrt.compiler.fusion.indexing import Axis
from nxrt.compiler.fusion.scalars import Apply, Fold, Load, Scalar, Tile, reachable
from nxrt.compiler.fusion.steps import (
    AttentionStep,
    ChainStep,
    Epilogue,
    LoopStep,
    MatMulStep,
    Store,
)
from nxrt.compiler.fusion.storage import Buffer
from nxrt.compiler.launch import Launch, Wave
from nxrt.graph import Node
from nxrt.shape import dim
from nxrt.shape.dim import Atom, Dim, Expr
from nxrt.tools.report.wording import tally

Sizes = Callable[[Dim], int]
"""Evaluates a symbolic size."""


class UnknownSize(Exception):
    """A symbolic size has a symbol whose value is not known."""


def sizes_given(symbol: Callable[[Atom], int]) -> Sizes:
    @functools.cache
    def atom_value(atom: Atom) -> int:
        if atom.op not in dim.OPERATIONS:
            return symbol(atom)
        return int(dim.OPERATIONS[atom.op](*map(value, atom.operands)))

    def value(size: Dim) -> int:
        if not isinstance(size, Expr):
            return size
        return sum(factor * math.prod(map(atom_value, atoms)) for atoms, factor in size.terms)

    return value


def describe(wave: Wave, show: Callable[[Dim], object]) -> str:
    """Such as "3 matmul 128×384×384, loop". Only the heaviest launch has its sizes shown."""
    launches = _heaviest_first(wave)
    names = [_describe(launch, show) for launch in launches]
    pairs = zip(names, launches, strict=True)
    return tally((name if name == names[0] else _kind(launch) for name, launch in pairs), limit=3)


def in_use(wave: Wave, sizes: Sizes) -> Wave:
    """A wave may hold alternative launches. This drops those that have no items at these sizes."""
    try:
        return [launch for launch in wave if sizes(launch.items)] or wave
    except (UnknownSize, ZeroDivisionError):
        return wave


def source_nodes(wave: Wave) -> list[Node]:
    """The ONNX nodes that a wave computes, without those whose results it only reads."""
    found: list[Node] = []
    for launch in _heaviest_first(wave):
        computed = (x for x in _scalars(launch.step) if x.operands or isinstance(x, Tile))
        origins = [x.tensor.origin for x in computed if x.tensor.origin is not None]
        found += origins or launch.nodes
    return list(dict.fromkeys(found))


def launches_in(wave: Wave) -> Iterator[Launch]:
    """The launches that run a kernel, including those in the bodies of branches and loops."""
    for launch in wave:
        if launch.nested is None:
            yield launch
        else:
            for inner in itertools.chain.from_iterable(launch.nested.plans):
                yield from launches_in(inner)


def _heaviest_first(wave: Wave) -> list[Launch]:
    return sorted(wave, key=lambda launch: -dim.typical(launch.items) * dim.typical(launch.cycles))


def _describe(launch: Launch, show: Callable[[Dim], object]) -> str:
    step = launch.step
    extents: list[Dim] = []
    if isinstance(step, ChainStep) and step.product is not None:
        step = step.product
    if isinstance(step, MatMulStep):
        batch = [n for n in [_count(step.batch)] if n != 1]
        extents = [*batch, _count(step.rows), _depth(step), step.product.shape[-1]]
    elif isinstance(step, AttentionStep):
        extents = [*_scores(step), step.depth.size]
    elif isinstance(step, LoopStep | ChainStep):
        extents = [_count(step.store.axes)]
    texts = [str(show(n)) for n in extents]
    return f"{_kind(launch)} {'×'.join(f'({n})' if ' ' in n else n for n in texts)}".strip()


def flops(launch: Launch, sizes: Sizes) -> int:
    """A multiply-add counts as two, and any other operation on an element as one, even `exp`."""
    if launch.nested is not None:
        raise UnknownSize
    step, total = launch.step, 0
    if isinstance(main := step.product if isinstance(step, ChainStep) else step, MatMulStep):
        total = 2 * sizes(main.product.size * _depth(main))
    elif isinstance(step, AttentionStep):
        scores = dim.product(_scores(step))
        total = 2 * sizes(scores * (step.depth.size + step.width.size))
    for scalar, count in _visits(_scalars(step)):
        if isinstance(scalar, Apply | Fold) and scalar.dtype.is_float:
            total += sizes(count)
    return total


def traffic(launch: Launch, sizes: Sizes) -> int:
    """A launch's compulsory memory traffic: each byte that it reads or writes, counted once."""
    touched: Counter[Buffer] = Counter()
    for scalar, count in _visits(_scalars(launch.step)):
        if isinstance(scalar, Load):
            touched[scalar.buffer] += sizes(count)
    for store in _parts(launch.step):
        if isinstance(store, Store):
            touched[store.buffer] += sizes(_count(store.axes))
    whole = {address.buffer: sizes(address.buffer.size) for address in launch.addresses}
    return sum(min(n, touched.get(b, n)) * b.dtype.itemsize for b, n in whole.items())


def _scores(step: AttentionStep) -> list[Dim]:
    """The batch, queries and keys. Packed sequences count as if they were equally long."""
    if step.padded is None:
        return [_count(step.batch), step.queries.size, step.keys.size]
    batch = _count(step.padded.batch)
    length = step.queries.size * _count(step.batch) // batch
    return [batch, length, length]


def _depth(step: MatMulStep) -> Dim:
    """Winograd's method is credited with the work of the convolution that it stands for."""
    windows = step.product.windows if isinstance(step.product, Winograd) else ()
    return _count(step.depth) * math.prod(window.size for window in windows)


def _visits(scalars: list[Scalar]) -> Iterator[tuple[Scalar, Dim]]:
    """How often each scalar is computed. A reduction that is split still covers its axes once."""
    portions = [(x.over, x.portion[0].axes) for x in scalars if isinstance(x, Fold) and x.portion]
    for scalar in scalars:
        axes = {*scalar.axes, *(scalar.over if isinstance(scalar, Fold) else ())}
        repeats = (numbering for over, numbering in portions if axes.intersection(over))
        yield scalar, _count(axes.difference(*repeats))


def _count(axes: Iterable[Axis]) -> Dim:
    return dim.product(axis.size for axis in axes)


def _parts(step: object) -> Iterator[object]:
    if isinstance(step, ChainStep):
        yield from (*_parts(step.product), step.store)
    elif dataclasses.is_dataclass(step):
        for field in dataclasses.fields(step):
            part = getattr(step, field.name)
            yield part.store if isinstance(part, Epilogue) else part


def _scalars(step: object) -> list[Scalar]:
    values = (part.value if isinstance(part, Store) else part for part in _parts(step))
    return list(reachable([value for value in values if isinstance(value, Scalar)]))


def _kind(launch: Launch) -> str:
    return launch.closure.kernel.name.replace("loops", "loop")
