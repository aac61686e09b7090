"""Pattern-matches attention, and replaces it with a primitive that never stores the scores.

    scores = query @ key
    logits = f(scores, masks...)               any short chain of elementwise operations
    powers = exp(logits - max(logits))
    output = (powers / sum(powers)) @ value    the quotient may have its NaNs replaced by 0

Matching goes backwards from `output`, and looks through reshapes of the batch axes.
"""

from __future__ import annotations

from collections.abc import Sequence

from nxrt import primitives as p
from nxrt.compiler.rewrite.rules import rewrite, with_inputs
from nxrt.primitives import tensor as t
from nxrt.primitives.tensor import Tensor
from nxrt.primitives.views import buffered, is_rearrangement, unrepeated
from nxrt.shape import dim
from nxrt.shape.guards import assume
from nxrt.target import MAX_HEAD_SIZE

_MAX_LOGIT_STEPS = 12


def _operands(x: Tensor, *ops: str) -> tuple[Tensor, ...]:
    return x.inputs if isinstance(x, t.Map) and x.op in ops else ()


def _unbroadcast(x: Tensor) -> Tensor:
    """The source of `x` if `x` is a plain broadcast, and otherwise `x`."""
    if not isinstance(x, t.View) or x.rank < x.source.rank:
        return x
    rows = enumerate(zip(x.source.shape, x.offsets, x.steps, strict=True), x.rank - x.source.rank)
    for axis, (size, offset, terms) in rows:
        step = 1 if size == x.shape[axis] else 1 - dim.equal(size, 1)
        is_whole = size == x.shape[axis] or step != 1
        if offset != 0 or not is_whole or terms != (() if size == 1 else ((axis, step),)):
            return x
    return x.source


def _is_row_fold(x: Tensor, of: Tensor, *ops: str) -> bool:
    x = _unbroadcast(x)
    return isinstance(x, t.Reduce) and x.op in ops and x.axes == (of.rank - 1,) and x.source is of


def _is_row_peak(x: Tensor, of: Tensor) -> bool:
    match _operands(_unbroadcast(x), "maximum"):
        # ReduceMax takes in the row's first element again, to keep a NaN there.
        case first, peak if first.shape == peak.shape and _is_first_column(first, of):
            x = peak
    return _is_row_fold(x, of, "maximum", "larger")


def _is_first_column(x: Tensor, of: Tensor) -> bool:
    column = p.narrow(of, -1, 0, 1)
    if not (isinstance(x, t.View) and isinstance(column, t.View)):
        return False
    return (x.source, x.offsets, x.steps) == (column.source, column.offsets, column.steps)


def _softmax_input(x: Tensor) -> Tensor | None:
    match _operands(x, "divide"), _operands(x, "multiply"):
        case (powers, total), ():
            pass
        case (), (powers, scale) if len(inverse := _operands(_unbroadcast(scale), "divide")) == 2:
            if p.known_scalar(inverse[0]) != 1:
                return None
            total = inverse[1]
        case _:
            return None
    exponent = _operands(powers, "exp", "exp_nonpositive")
    if not exponent or not _is_row_fold(total, powers, "add"):
        return None
    match _operands(exponent[0], "subtract"):
        case logits, peak if _is_row_peak(peak, logits):
            return logits
    return None


def _without_nan_guard(x: Tensor) -> Tensor:
    match _operands(x, "where"):
        case is_nan, zero, kept if p.known_scalar(zero) == 0:
            if [source is kept for source in _operands(is_nan, "not_equal")] == [True, True]:
                return kept
    return x


def _regroups_batch(x: Tensor) -> bool:
    """Whether `x` only reshapes the batch axes of its source."""
    if isinstance(x, t.View):
        return is_rearrangement(x) and _unbroadcast(x) is x.source
    return isinstance(x, t.Reshape) and x.shape[-2:] == x.source.shape[-2:]


def _through_regrouping(x: Tensor) -> Tensor:
    while _regroups_batch(x):
        x = x.source
    return x


def _trace_scores(x: Tensor, budget: int, found: dict[Tensor, bool]) -> bool:
    """Whether `x` is an elementwise function of the scores. The first MatMul found is those."""
    if x not in found:
        if isinstance(x, t.MatMul):
            found[x] = x.depth_rank == 1 and not any(
                isinstance(other, t.MatMul) and hit for other, hit in found.items()
            )
        elif budget and (
            (isinstance(x, t.Map) and x.op != "check") or _regroups_batch(x) or _may_be_identity(x)
        ):
            found[x] = any([_trace_scores(source, budget - 1, found) for source in x.inputs])  # noqa: C419
        else:
            found[x] = False
    return found[x]


def _may_be_identity(x: Tensor) -> bool:
    """Whether `x` is a broadcast between symbolic sizes, which a guard can assume equal."""
    source = _unbroadcast(x)
    sizes = zip(x.shape, source.shape, strict=False)
    return (
        source is not x
        and source.rank == x.rank
        and all(a == b or not isinstance(b, int) for a, b in sizes)
    )


def _without_scale(x: Tensor) -> tuple[Tensor, list[Tensor]]:
    """Splits off a constant factor. It is cheaper to apply to the scores, which are in cache."""
    factors = _operands(x, "multiply")
    for value, scale in zip(factors, reversed(factors), strict=True):
        number = p.known_scalar(scale)
        if number is not None and 1e-4 < abs(number) < 1e4:
            return value, [p.view(scale, (), [{}] * scale.rank)]
    return x, []


def _by_batch(x: Tensor, product: t.MatMul) -> Tensor:
    """Broadcasts an operand of `product` to all of the product's batch axes."""
    x = p.reshape(x, (*x.shape[:-2], *(1,) * (product.rank - x.rank), *x.shape[-2:]))
    return p.broadcast_to(x, (*product.shape[:-2], *x.shape[-2:]))


class _Recogniser:
    def __init__(self) -> None:
        self._masks: dict[Tensor, Tensor] = {}

    def _mask(self, x: Tensor) -> Tensor:
        """Materializes a mask or bias, transposed: the kernel has one query in each lane."""
        base = _unbroadcast(x)
        if base is x:
            # A broadcast of an unsqueezed or sliced mask is one view: leave out its repeats.
            base = unrepeated(x)
        if base.size == 1 or isinstance(base, t.Fill):
            return x
        if base not in self._masks:
            if base.rank >= 2 and 1 not in base.shape[-2:]:
                stored = p.move_axis(buffered(p.move_axis(base, -1, -2), dense_axes=1), -1, -2)
            else:
                stored = buffered(base, whole_axes=base.rank)
            self._masks[base] = stored
        return p.broadcast_to(self._masks[base], x.shape)

    def __call__(self, output: Tensor) -> Tensor | None:
        if not isinstance(output, t.MatMul) or not output.dtype.is_float:
            return None
        weights = _through_regrouping(output.source)
        unguarded = _without_nan_guard(weights)
        probabilities = _through_regrouping(unguarded)
        if output.dtype.is_narrow_float and _operands(probabilities, "convert"):
            probabilities = probabilities.source
        logits = _softmax_input(probabilities)
        found: dict[Tensor, bool] = {}
        if logits is None or not _trace_scores(logits, _MAX_LOGIT_STEPS, found):
            return None
        scores = next(x for x, hit in found.items() if hit and isinstance(x, t.MatMul))
        if scores.dtype is not output.dtype or logits.dtype is not output.dtype.compute:
            return None
        sizes = scores.source.shape[-1], output.shape[-1]
        if not assume(dim.both(*(dim.at_most(size, MAX_HEAD_SIZE) for size in sizes))):
            return None
        stretched = [x for x, hit in found.items() if hit and _may_be_identity(x)]
        pairs = (pair for x in stretched for pair in zip(x.shape, x.source.shape, strict=True))
        if not assume(dim.both(*(dim.equal(a, b) for a, b in pairs))):
            return None
        return self._build(output, scores, logits, found, unguarded is not weights)

    def _build(
        self,
        output: t.MatMul,
        scores: t.MatMul,
        logits: Tensor,
        found: dict[Tensor, bool],
        zero_nan: bool,
    ) -> Tensor:
        batch, dtype = output.shape[:-2], output.dtype.compute
        (query, query_scale), (key, key_scale) = map(_without_scale, scores.inputs)
        raw: Tensor = t.Scores(dtype, scores.shape, ())
        for scale in (*query_scale, *key_scale):
            raw *= p.cast(scale, dtype)
        rebuilt: dict[Tensor, Tensor] = {scores: p.cast(raw, scores.dtype)}
        for x, hit in found.items():
            if hit and x is not scores:
                inputs = [rebuilt[s] if found.get(s) else self._mask(s) for s in x.inputs]
                rebuilt[x] = (
                    p.with_shape(inputs[0], x.shape)
                    if _may_be_identity(x)
                    else with_inputs(x, inputs)
                )
        queries, keys = output.source.shape[-2:]
        query, key = (_by_batch(p.cast(x, dtype), scores) for x in (query, key))
        operands = (
            buffered(_fit(query, batch, (queries, query.shape[-1])), 2, dense_axes=1),
            buffered(_fit(key, batch, (query.shape[-1], keys)), 2),
            buffered(_by_batch(p.cast(output.inputs[1], dtype), output), 2),
            p.reshape(rebuilt[logits], output.source.shape),
        )
        return p.cast(t.Attention(dtype, output.shape, operands, zero_nan), output.dtype)


def _fit(x: Tensor, batch: Sequence[dim.Dim], matrix: Sequence[dim.Dim]) -> Tensor:
    return p.reshape(p.with_shape(x, (*x.shape[:-2], *matrix)), (*batch, *matrix))


def recognise_attention(outputs: Sequence[Tensor]) -> list[Tensor]:
    """If something else reads the scores or probabilities, they are computed again for it."""
    return rewrite(outputs, _Recogniser())
