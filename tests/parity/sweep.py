"""Runs a node on many odd inputs with ORT's CPU provider and with nxrt, and compares the two.

    rng = seeded("Add")
    cases = [(odd_values(rng, a), odd_values(rng, b)) for a, b in broadcast_pairs(rng, 40)]
    compare("Add", cases)

Where ORT returns a result, nxrt must return the same. Where ORT raises, nxrt may do either.
"""

import zlib
from dataclasses import dataclass

import numpy as np
import onnxruntime as ort
import pytest
from onnx import helper, numpy_helper
from onnxruntime.capi import onnxruntime_pybind11_state as state

from tests.support import Fixed, assignment, mixed_session, nxrt_session, one_node, session_options

ORT_ERRORS = (
    state.Fail,
    state.InvalidArgument,
    state.InvalidGraph,
    state.NotImplemented,
    state.RuntimeException,
)
# Relative and absolute, for each element.
_TOLERANCES = {"float64": (1e-11, 1e-13), "float32": (2e-5, 2e-6), "float16": (4e-3, 1e-3)}
EXACT = (0, 0)
ODD_SIZES = (0, 1, 1, 2, 3, 5, 17)
SMALL_SIZES = (0, 1, 1, 2, 3)
ODD_ENDS = (2**31 - 1, -(2**31), 2**63 - 1, -(2**63))
_MOST_SHOWN = 4


def seeded(*words):
    """A generator whose seed is made of `words`, the same in every process."""
    return np.random.default_rng(zlib.crc32(repr(words).encode()))


def pick(rng, choices):
    """One of `choices`, which may be of any type."""
    return choices[rng.integers(len(choices))]


def ints(*values, dtype=np.int64):
    return np.array(values, dtype)


def odd_shape(rng, rank, sizes=ODD_SIZES):
    return tuple(pick(rng, sizes) for _ in range(rank))


def between(rng, low, high, shape):
    """Int64 values from `low` to `high`, both included."""
    return np.asarray(rng.integers(low, high + 1, shape, np.int64))


def typed(op_types, *dtypes):
    """Test parameters for each op in each type. All types but the first are slow."""
    return [
        pytest.param(op_type, dtype, marks=[pytest.mark.slow] * bool(position))
        for op_type in op_types
        for position, dtype in enumerate(dtypes)
    ]


def broadcast_pairs(rng, count, ranks=(2, 2), sizes=ODD_SIZES):
    """Pairs of shapes that broadcast together."""
    for _ in range(count):
        full = odd_shape(rng, max(ranks), sizes)
        yield tuple(
            tuple(1 if rng.random() < 0.3 else size for size in full[len(full) - rank :])
            for rank in ranks
        )


def extremes(dtype):
    """The values of a type at which kernels tend to differ."""
    dtype = np.dtype(dtype)
    if dtype.kind == "b":
        return np.array([False, True])
    if dtype.kind in "iu":
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        return np.array([0, 1, 2, high, high - 1, low + 1, low, max(low, -1)], dtype)
    info = np.finfo(dtype)
    positive = np.array([0, info.tiny, 0.5, 1, 1.5, 2.5, 100, info.max, np.inf], dtype)
    return np.concatenate([positive, -positive, np.array([np.nan], dtype)])


def plain_values(rng, shape, dtype=np.float32):
    """Normal floats, small integers or bools."""
    kind = np.dtype(dtype).kind
    if kind in "iub":
        low, high = {"i": (-9, 10), "u": (0, 10), "b": (0, 2)}[kind]
        return np.asarray(rng.integers(low, high, shape)).astype(dtype)
    return np.asarray(rng.standard_normal(shape)).astype(dtype)


def odd_tensor(rng, rank, dtype=np.float32, sizes=SMALL_SIZES):
    """Plain values in an odd shape."""
    return plain_values(rng, odd_shape(rng, rank, sizes), dtype)


def odd_values(rng, shape, dtype=np.float32, share=0.25, among=None):
    """Plain values, of which about `share` are replaced by `among`, or by the type's extremes."""
    among = extremes(dtype) if among is None else np.asarray(among, dtype)
    odd = rng.choice(among, shape)
    return np.where(rng.random(shape) < share, odd, plain_values(rng, shape, dtype))


def difference(got, wanted, tolerance=None, signed_zeros=False):
    """Says how two tensors differ, or gives None. `tolerance` is (relative, absolute)."""
    if (got.dtype, got.shape) != (wanted.dtype, wanted.shape):
        return f"{got.dtype}{list(got.shape)} for {wanted.dtype}{list(wanted.shape)}"
    relative, absolute = tolerance or _TOLERANCES.get(got.dtype.name, EXACT)
    with np.errstate(all="ignore"):
        same = (got == wanted) | ((got != got) & (wanted != wanted))
        if relative or absolute:
            a, b = got.astype(np.float64), wanted.astype(np.float64)
            same |= np.isfinite(b) & (abs(a - b) <= absolute + relative * abs(b))
        if signed_zeros and got.dtype.kind == "f":
            same &= (got != 0) | (wanted != 0) | (np.signbit(got) == np.signbit(wanted))
    if np.all(same):
        return None
    places = [tuple(at.tolist()) for at in np.argwhere(~same)]
    shown = ", ".join(f"{got[at]} for {wanted[at]} at {list(at)}" for at in places[:_MOST_SHOWN])
    return f"{len(places)} of {got.size} elements: {shown}"


@dataclass
class Tally:
    compared: int = 0
    """Cases for which both providers returned a result."""
    refused: int = 0
    """Cases for which ORT raised."""
    declined: int = 0
    """Cases whose node nxrt left to ORT."""


def ort_session(model, optimize=False):
    options = session_options(optimize=optimize)
    providers = ["CPUExecutionProvider"]
    return ort.InferenceSession(model.SerializeToString(), options, providers=providers)


def _attempt(function, *arguments):
    """The function's result, or the error that ORT raised."""
    try:
        return function(*arguments)
    except ORT_ERRORS as error:
        return error


def _signature(node):
    attributes = (f"{a.name}={helper.get_attribute_value(a)}"[:60] for a in node.attribute)
    return f"{node.op_type}<{', '.join(attributes)}>"


def _describe(model, feeds):
    constants = {x.name: numpy_helper.to_array(x) for x in model.graph.initializer}
    inputs = sorted((constants | feeds).items())
    with np.printoptions(threshold=24, edgeitems=2, linewidth=10_000):
        parts = (f"{name}={x.dtype}{list(x.shape)} {x.ravel()}" for name, x in inputs)
        return "; ".join([*map(_signature, model.graph.node), *parts])


def _is_declined(model):
    return "CPUExecutionProvider" in assignment(mixed_session(model)[0])


def compare_models(
    runs, *, tolerance=None, signed_zeros=False, optimize=False, may_decline=False, least=1
):
    """Compares the providers on pairs of a model and its feeds. Equal models share sessions.

    It fails unless nxrt ran every node, or `may_decline` is set, and unless `least` cases gave a
    result to compare.
    """
    groups, tally, faults = {}, Tally(), []
    for model, feeds in runs:
        groups.setdefault(model.SerializeToString(), (model, []))[1].append(feeds)
    for model, feed_sets in groups.values():
        theirs = _attempt(ort_session, model, optimize)
        if isinstance(theirs, Exception):
            tally.refused += len(feed_sets)
            refusal = theirs
            continue
        expected = [_attempt(theirs.run, None, feeds) for feeds in feed_sets]
        if errors := [wanted for wanted in expected if isinstance(wanted, Exception)]:
            tally.refused += len(errors)
            refusal = errors[0]
        if (may_decline or len(errors) == len(expected)) and _is_declined(model):
            tally.declined += len(expected) - len(errors)
            continue
        ours = nxrt_session(model, optimize=optimize)
        for feeds, wanted in zip(feed_sets, expected, strict=True):
            got = _attempt(ours.run, None, feeds)
            if isinstance(wanted, Exception):
                continue
            tally.compared += 1
            if isinstance(got, Exception):
                found = ["an error: " + str(got).rpartition("Status Message: ")[2]]
            else:
                pairs = zip(got, wanted, strict=True)
                found = [difference(*pair, tolerance, signed_zeros) for pair in pairs]
            faults += [
                f"output {i}: nxrt gives {fault}\n    on {_describe(model, feeds)}"
                for i, fault in enumerate(found)
                if fault
            ]
    assert not faults, f"{len(faults)} differences in {tally}\n" + "\n".join(faults[:_MOST_SHOWN])
    assert tally.compared >= least, f"{tally}: {refusal if tally.refused else 'too few cases'}"
    return tally


def compare(
    op_type,
    cases,
    *,
    symbolic=True,
    tolerance=None,
    signed_zeros=False,
    optimize=False,
    may_decline=False,
    least=1,
    **node,
):
    """Compares the providers on one node. Each case is a tuple of its inputs, as for `one_node`.

    `node` holds the attributes, and `outputs`, `opset` and `domain`. Sizes are symbolic, so cases
    of the same types, ranks and constants share a session and its kernels.
    """
    return compare_models(
        (one_node(op_type, *inputs, symbolic=symbolic, **node) for inputs in cases),
        tolerance=tolerance,
        signed_zeros=signed_zeros,
        optimize=optimize,
        may_decline=may_decline,
        least=least,
    )


def fixed(cases, *positions):
    """The same cases with constants for the inputs at `positions`."""

    def is_fed(x):
        return x is not None and not isinstance(x, Fixed)

    return [
        tuple(Fixed(x) if i in positions and is_fed(x) else x for i, x in enumerate(inputs))
        for inputs in cases
    ]


def pin_difference(op_type, inputs, *, ort_gives, nxrt_gives, output=0, symbolic=True, **node):
    """`pin_model` for one node."""
    model, feeds = one_node(op_type, *inputs, symbolic=symbolic, **node)
    pin_model(model, feeds, ort_gives=ort_gives, nxrt_gives=nxrt_gives, output=output)


def pin_model(model, feeds, *, ort_gives, nxrt_gives, output=0):
    """Holds both providers to a known difference. Each side is an array, or `Exception`."""
    results = []
    for session, wanted in ((ort_session(model), ort_gives), (nxrt_session(model), nxrt_gives)):
        got = _attempt(session.run, None, feeds)
        assert isinstance(got, Exception) == (wanted is Exception), got
        if wanted is not Exception:
            results.append(got[output])
            assert (fault := difference(got[output], np.asarray(wanted))) is None, fault
    assert results, "both providers raise"
    assert len(results) == 1 or difference(*results), "the providers agree"
