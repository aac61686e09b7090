"""Moves a Slice or a Gather up through row-wise work, so that rows that nobody reads are skipped.

    for each tensor, readers first:
        if all its readers want the same rows, and it is row-wise: want those rows of its inputs
    for each tensor, inputs first:
        rebuild it with only those rows; where that ends, pick them from the whole tensor

A classifier's last layer then computes one token, and a decoder the logits that are asked for.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from nxrt import primitives as p
from nxrt.compiler.rewrite.rules import with_inputs
from nxrt.compiler.rewrite.unread.picks import Rows, picks_of, select, unsliced
from nxrt.compiler.rewrite.unread.rowwise import Needs, narrowed, needs_of
from nxrt.primitives import tensor as t
from nxrt.primitives.tensor import Tensor, walk
from nxrt.primitives.views import buffered
from nxrt.shape import dim
from nxrt.shape.guards import assume

_VOCABULARY = 4096
"""Of rows this wide, a model picks few, however many its free sizes would allow."""
_PRODUCTS = t.MatMul | t.Attention


@dataclass
class _Demand:
    wanted: dict[Tensor, set[Rows | None]] = field(default_factory=lambda: defaultdict(set))
    """What the readers of each tensor want. None stands for all of it."""
    narrow: dict[Tensor, tuple[Rows, Needs]] = field(default_factory=dict)
    """The tensors to rebuild with fewer rows."""
    readers: dict[Tensor, Rows] = field(default_factory=dict)
    """The slices and gathers that move."""


def _is_few(rows: Rows) -> bool:
    return 2 * dim.typical(rows.pick.count) <= dim.typical(rows.pick.total)


def _may_pay(x: Tensor, rows: Rows) -> bool:
    width = x.source.shape[-1]
    is_wide = isinstance(width, int) and width >= _VOCABULARY and rows.axes.stop < x.source.rank
    return _is_few(rows) or (is_wide and not isinstance(rows.pick.count, int))


def _demand(order: list[Tensor], outputs: Sequence[Tensor], readers: dict[Tensor, Rows]) -> _Demand:
    demand = _Demand()
    vectors = [rows.pick.indices for rows in readers.values() if rows.pick.indices is not None]
    new = walk(vectors, stop=set(order).__contains__) if vectors else []
    for x in (*outputs, *vectors, *(source for y in new for source in y.inputs)):
        demand.wanted[x].add(None)
    for x in reversed(order):
        [rows, *others], needs = demand.wanted[x], None
        if rows is not None and not others and (needs := needs_of(x, rows)) is not None:
            demand.narrow[x] = rows, needs
        if needs is None:
            needs = [readers.get(x), *[None] * len(x.inputs)]
            if x in readers:
                demand.readers[x] = readers[x]
        for source, need in zip(x.inputs, needs, strict=False):
            demand.wanted[source].add(need)
    return demand


def _reach_products(order: list[Tensor], demand: _Demand) -> dict[Tensor, Rows]:
    """The readers that shrink a product. Other work is skipped anyway, by fusion."""
    pays: set[Tensor] = set()
    for x in order:
        if x in demand.narrow and (isinstance(x, _PRODUCTS) or not pays.isdisjoint(x.inputs)):
            pays.add(x)
    return {x: rows for x, rows in demand.readers.items() if x.source in pays}


def _rebuild(outputs: Sequence[Tensor], demand: _Demand) -> list[Tensor]:
    done: dict[Tensor, Tensor] = {}
    picked: dict[tuple[Tensor, Rows], Tensor] = {}
    checked: set[Tensor] = set()

    def rows_of(x: Tensor, rows: Rows | None) -> Tensor:
        if rows is None or x in demand.narrow:
            return done[x]
        if (x, rows) not in picked:
            # Stored whole, it still reports a bad index in a row that is not picked.
            whole = buffered(done[x]) if x in checked and None not in demand.wanted[x] else done[x]
            indices = rows.pick.indices
            picked[x, rows] = select(whole, rows, None if indices is None else done[indices])
        return picked[x, rows]

    vectors = (rows.pick.indices for rows in reversed(demand.readers.values()))
    for x in walk([*(vector for vector in vectors if vector is not None), *outputs]):
        if not checked.isdisjoint(x.inputs) or (isinstance(x, t.Map) and x.op == "check"):
            checked.add(x)
        if x in demand.narrow:
            rows, needs = demand.narrow[x]
            done[x] = narrowed(x, rows, needs, list(map(rows_of, x.inputs, needs)))
        elif x not in demand.readers:
            done[x] = with_inputs(x, [done[source] for source in x.inputs])
        elif isinstance(x, t.View):
            done[x] = unsliced(x, demand.readers[x], rows_of(x.source, demand.readers[x]))
        else:
            # The gather stored its source only in order to index it.
            source = rows_of(x.source, demand.readers[x])
            done[x] = p.reshape(
                source.source if isinstance(source, t.Buffered) else source, x.shape
            )
        for fresh in walk([done[x]], stop=lambda y: y.origin is not None):
            fresh.origin = x.origin
    return [done[x] for x in outputs]


def _candidates(order: list[Tensor]) -> dict[Tensor, list[Rows]]:
    """The slices and gathers that come after a product, and outside an attention's logits."""
    after_product: set[Tensor] = set()
    logits: set[Tensor] = set()
    found = {}
    for x in order:
        if isinstance(x, _PRODUCTS):
            after_product.add(x)
        elif isinstance(x, t.Scores) or not logits.isdisjoint(x.inputs):
            logits.add(x)
        elif not after_product.isdisjoint(x.inputs):
            after_product.add(x)
            if picks := [rows for rows in picks_of(x) if _may_pay(x, rows)]:
                found[x] = picks
    return found


def _is_no_larger(rows: Rows) -> bool:
    """A gather may repeat rows, and so have more of them than its source."""
    pick = rows.pick
    return pick.indices is None or _is_few(rows) or assume(dim.at_most(pick.count, pick.total))


def _move(
    outputs: Sequence[Tensor], order: list[Tensor], picks: dict[Tensor, Rows]
) -> list[Tensor]:
    paying = _reach_products(order, _demand(order, outputs, picks)) if picks else {}
    readers = {x: rows for x, rows in paying.items() if _is_no_larger(rows)}
    return _rebuild(outputs, _demand(order, outputs, readers)) if readers else list(outputs)


def skip_unread_rows(outputs: Sequence[Tensor]) -> list[Tensor]:
    """A second round is for the last axis, as in `logits[:, -1, [yes, no]]`."""
    for which in (0, -1):
        candidates = _candidates(order := walk(outputs))
        moved = _move(outputs, order, {x: picks[which] for x, picks in candidates.items()})
        if moved == list(outputs) and all(len(picks) == 1 for picks in candidates.values()):
            break
        outputs = moved
    return list(outputs)
