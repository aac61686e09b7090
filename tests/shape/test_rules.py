"""The shared shape rules, with symbols for sizes, against NumPy."""

import itertools

import numpy as np
import pytest

from nxrt.errors import ShapeError
from nxrt.shape import dim
from nxrt.shape.guards import Symbols
from nxrt.shape.rules import broadcast_shapes, resolve_reshape, resolve_slice

INT64 = np.iinfo(np.int64)


def symbolic(symbols, values, signed=False):
    if signed:
        return tuple(symbols.input_element(0, 0, 8, "e", value) for value in values)
    return tuple(symbols.input_size(0, 0, "n", value) for value in values)


def outcome(rule, *arguments):
    try:
        return tuple(dim.actual(size) for size in rule(*arguments))
    except (ShapeError, ValueError):
        return "illegal"


def test_broadcasting_follows_numpy():
    shapes = [(), *itertools.product((0, 1, 3), repeat=1), *itertools.product((0, 1, 2), repeat=2)]
    for case in itertools.product(shapes, repeat=3):
        symbols, wanted = Symbols(), outcome(np.broadcast_shapes, *case)
        first, _, last = (symbolic(symbols, shape) for shape in case)
        assert outcome(broadcast_shapes, *case) == wanted
        assert outcome(broadcast_shapes, first, case[1], last) == wanted


@pytest.mark.parametrize("step", [1, 2, -1, -3, INT64.max, INT64.min])
def test_slicing_follows_the_specification(step):
    ends = (INT64.min, -7, -2, -1, 0, 1, 4, 9, INT64.max)
    for size, start, stop in itertools.product((0, 1, 5), ends, ends):
        # ONNX clamps a start before the first element to that element, where Python finds none.
        # ORT takes the largest end as no end at all.
        end = None if stop == INT64.max else stop
        wanted = range(size)[max(start, -size) if size else start : end : step]
        symbols = Symbols()
        bounds = symbolic(symbols, (start, stop, step), signed=True)
        for arguments in ((size, start, stop, step), (*symbolic(symbols, [size]), *bounds)):
            first, length = outcome(resolve_slice, *arguments)
            assert length == len(wanted), (size, start, stop)
            assert not wanted or first == wanted[0]


def test_reshaping_follows_numpy():
    sizes = (-2, -1, 0, 1, 2, 3, 6)
    for source, wanted in itertools.product(
        ((6,), (2, 3), (1, 2)), itertools.product(sizes, sizes)
    ):
        copied = [source[d] if n == 0 and d < len(source) else n for d, n in enumerate(wanted)]
        expected = outcome(lambda a, b: np.empty(a).reshape(b).shape, source, copied)
        symbols = Symbols()
        for given in (
            (source, wanted),
            (symbolic(symbols, source), symbolic(symbols, wanted, True)),
        ):
            assert outcome(resolve_reshape, *given, False) == (
                "illegal" if -2 in wanted else expected
            )
