"""Einsum, as diagonals, sums and a chain of matrix products."""

from __future__ import annotations

import itertools
import math
import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from nxrt import primitives as p
from nxrt.dtypes import DType
from nxrt.errors import ShapeError
from nxrt.ops.registry import op
from nxrt.primitives import Tensor
from nxrt.shape import dim
from nxrt.shape.dim import Dim
from nxrt.shape.guards import assume, require
from nxrt.shape.rules import same_size

Label = str | int
"""A letter, or an axis under the ellipsis, counted back from its end: -1, -2 and so on."""
Term = tuple[Label, ...]

_TERM = re.compile(r"([A-Za-z]*)(?:(\.\.\.)([A-Za-z]*))?")


def _split_term(text: str) -> tuple[str, bool, str]:
    match = _TERM.fullmatch(text)
    if match is None:
        raise ShapeError(f"the equation's term {text!r} is not letters with at most one '...'")
    return match[1], bool(match[2]), match[3] or ""


def _input_term(text: str, rank: int) -> Term:
    before, has_ellipsis, after = _split_term(text)
    hidden = rank - len(before) - len(after)
    if hidden < 0 or (hidden and not has_ellipsis):
        raise ShapeError(f"the equation's term {text!r} does not suit an input of rank {rank}")
    return (*before, *range(-hidden, 0), *after)


def parse_equation(equation: str, ranks: Sequence[int]) -> tuple[list[Term], Term]:
    """The label of each axis of each input, and of the output. Raises only `ShapeError`."""
    left, arrow, right = equation.replace(" ", "").partition("->")
    texts = left.split(",")
    if len(texts) != len(ranks):
        raise ShapeError(f"the equation has {len(texts)} terms for {len(ranks)} inputs")
    terms = [_input_term(text, rank) for text, rank in zip(texts, ranks, strict=True)]
    counts = Counter(itertools.chain(*terms))
    hidden = sorted(label for label in counts if isinstance(label, int))
    if not arrow:
        once = (label for label, count in counts.items() if isinstance(label, str) and count == 1)
        return terms, (*hidden, *sorted(once))
    before, has_ellipsis, after = _split_term(right)
    output = (*before, *(hidden if has_ellipsis else ()), *after)
    for label, count in Counter(output).items():
        if count > 1 or label not in counts:
            fault = "twice" if count > 1 else "but no input does"
            raise ShapeError(f"the equation's output names {label!r} {fault}")
    return terms, output


@dataclass(frozen=True, eq=False)
class _Operand:
    tensor: Tensor
    labels: Term

    @property
    def sizes(self) -> dict[Label, Dim]:
        return dict(zip(self.labels, self.tensor.shape, strict=True))

    def arranged(self, labels: Sequence[Label]) -> Tensor:
        """With its axes in this order, and a size of 1 for each label that it lacks."""
        shape = [self.sizes.get(label, 1) for label in labels]
        return p.view(self.tensor, shape, [{labels.index(label): 1} for label in self.labels])

    def summed_to(self, wanted: Collection[Label]) -> _Operand:
        axes = [axis for axis, label in enumerate(self.labels) if label not in wanted]
        kept = tuple(label for label in self.labels if label in wanted)
        return _Operand(p.reduce("add", self.tensor, axes, keep=False), kept)


def _common_sizes(inputs: Sequence[Tensor], terms: Sequence[Term]) -> dict[Label, Dim]:
    sizes: dict[Label, Dim] = {}
    for x, term in zip(inputs, terms, strict=True):
        own: dict[Label, Dim] = {}
        for label, size in zip(term, x.shape, strict=True):
            problem = "the diagonal {} of shape {} is not square"
            own[label] = same_size(own.get(label, size), size, problem, label, x.shape)
        for label, size in own.items():
            known = sizes.get(label, 1)
            if known != 1 and size != 1 and assume(dim.equal(known, size)):
                sizes[label] = size if isinstance(size, int) else known
            elif known == 1 or (size != 1 and assume(dim.equal(known, 1))):
                sizes[label] = size
            else:
                problem = "the axis {} has the sizes {} and {}, which do not broadcast"
                require(dim.equal(size, 1), problem, label, known, size)
    return sizes


def _operand(x: Tensor, term: Term, sizes: dict[Label, Dim]) -> _Operand:
    """Takes diagonals, and drops the axes along which `x` is only broadcast."""
    whole = [
        size != 1 and assume(dim.equal(size, sizes[label]))
        for label, size in zip(term, x.shape, strict=True)
    ]
    labels = tuple(dict.fromkeys(itertools.compress(term, whole)))
    steps = [{labels.index(label): 1} if label in labels else {} for label in term]
    return _Operand(p.view(x, [sizes[label] for label in labels], steps), labels)


def _contract(a: _Operand, b: _Operand, wanted: Collection[Label], output: Term) -> _Operand:
    """Multiplies two operands and sums away the labels not `wanted`, as a batched MatMul."""
    a, b = a.summed_to({*wanted, *b.labels}), b.summed_to({*wanted, *a.labels})
    rows = [label for label in a.labels if label not in b.labels]
    columns = [label for label in b.labels if label not in a.labels]
    shared = [label for label in a.labels if label in b.labels]
    batch = [label for label in shared if label in wanted]
    depth = [label for label in shared if label not in wanted]
    if not depth or not (rows or columns):
        labels = (*a.labels, *columns)
        return _Operand(a.arranged(labels) * b.arranged(labels), labels).summed_to(wanted)
    # Columns are stored side by side, so they should end up last.
    if not rows or (columns and output and output[-1] in rows):
        a, b, rows, columns = b, a, columns, rows
    sizes = a.sizes | b.sizes
    outer, height, width = ([sizes[label] for label in part] for part in (batch, rows, columns))
    length = dim.product(sizes[label] for label in depth)
    left = p.reshape(a.arranged(batch + rows + depth), (*outer, *height, length))
    right_shape = (*outer, *(1,) * (len(rows) - 1), length, dim.product(width))
    product = p.matmul(left, p.reshape(b.arranged(batch + depth + columns), right_shape))
    return _Operand(p.reshape(product, (*outer, *height, *width)), (*batch, *rows, *columns))


def _work(pair: tuple[_Operand, _Operand]) -> int:
    return math.prod(map(dim.typical, (pair[0].sizes | pair[1].sizes).values()))


@op(since=12)
def Einsum(*inputs: Tensor, equation: str) -> Tensor:
    terms, output = parse_equation(equation, [x.rank for x in inputs])
    dtype, sizes = inputs[0].dtype, _common_sizes(inputs, terms)
    wide = DType.int32 if dtype.is_integer and dtype.itemsize < 4 else dtype.compute
    operands = [
        _operand(p.cast(x, wide), term, sizes) for x, term in zip(inputs, terms, strict=True)
    ]
    while len(operands) > 1:
        # The cheapest pair first. A bounded look-ahead keeps a long equation quick to lower.
        pair = min(itertools.combinations(operands[:8], 2), key=_work)
        operands = [operand for operand in operands if operand not in pair]
        wanted = {*output, *(label for operand in operands for label in operand.labels)}
        operands.insert(0, _contract(*pair, wanted, output))
    result = operands[0].summed_to(output).arranged(output)
    return p.cast(p.broadcast_to(result, [sizes[label] for label in output]), dtype)
