"""Random expressions, as `Dim`s and as bytecode, against plain integers."""

import operator
import random
from unittest import mock

import numpy as np
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import Fail

from nxrt import primitives as p
from nxrt.errors import Decline, ShapeError
from nxrt.ops import registry
from nxrt.shape import dim
from nxrt.shape.guards import NeedsValue, Symbols, assume, pin, require
from tests.support import nxrt_session, parse

SIZES, ELEMENTS = 2, 2
"""How many of the symbols are sizes, and how many are elements, which may be negative."""


def _divisor(module, b):
    return module.maximum(b, 1) * 2 - 3  # Of either sign, and never 0.


class Plain:
    """What each function of `dim` means."""

    minimum, maximum = min, max
    less = staticmethod(lambda a, b: int(a < b))
    at_most = staticmethod(lambda a, b: int(a <= b))
    equal = staticmethod(lambda a, b: int(a == b))
    both, either = min, max
    select = staticmethod(lambda condition, a, b: a if condition else b)
    ceil_divide = staticmethod(lambda a, b: -(-a // b))


FORMS = [
    lambda m, a, b, c: a + b,
    lambda m, a, b, c: a - b,
    lambda m, a, b, c: a * b,
    lambda m, a, b, c: 2 * a + 4 * b - c,
    lambda m, a, b, c: a // _divisor(m, b),
    lambda m, a, b, c: a % _divisor(m, b),
    lambda m, a, b, c: (a * 6 + b) // 3,
    lambda m, a, b, c: a // -2 + b % 4,
    lambda m, a, b, c: (a * _divisor(m, b) + c) // _divisor(m, b),
    lambda m, a, b, c: m.ceil_divide(a, m.maximum(b, 1)),
    lambda m, a, b, c: m.minimum(a, b),
    lambda m, a, b, c: m.maximum(a, m.minimum(a + 1, b)),
    lambda m, a, b, c: m.less(m.minimum(a, b), a),
    lambda m, a, b, c: m.either(m.equal(a, b), m.at_most(b, c)),
    lambda m, a, b, c: m.both(m.less(a, b), m.less(b, c)),
    lambda m, a, b, c: (1 - m.equal(a, b)) * c + (1 - (1 - m.equal(b, 0))),
    lambda m, a, b, c: m.select(m.less(a, 2), b, c),
]


def expression(seed, module, symbols, depth=3):
    """Equal seeds give the same expression, whichever module spells it."""
    rng = random.Random(seed)

    def build(depth):
        if depth == 0 or rng.random() < 0.15:
            return rng.choice([*symbols, *symbols, 0, 1, 2, -1, 5])
        return rng.choice(FORMS)(module, *(build(depth - 1) for _ in range(3)))

    return build(depth)


def points(count):
    rng = random.Random(1)
    for _ in range(count):
        yield [rng.randint(0, 6) for _ in range(SIZES)] + [
            rng.randint(-7, 7) for _ in range(ELEMENTS)
        ]


def symbols_at(values):
    symbols = Symbols()
    sizes = [symbols.input_size(0, i, f"n{i}", values[i]) for i in range(SIZES)]
    return sizes + [
        symbols.input_element(1, i, 1, f"e{i}", x) for i, x in enumerate(values[SIZES:])
    ]


def test_simplifying_keeps_the_value_and_bounds_hold_it():
    for number, point in enumerate(points(40)):
        symbols = symbols_at(point)
        for seed in range(40 * number, 40 * number + 40):
            value, wanted = expression(seed, dim, symbols), expression(seed, Plain, point)
            low, high = dim.bounds(value)
            assert low <= dim.actual(value) == wanted <= high, (seed, value)


def test_a_counter_is_replaced_by_its_first_value():
    for number, point in enumerate(points(20)):
        symbols = Symbols()
        sizes = [symbols.input_size(0, i, f"n{i}", point[i]) for i in range(SIZES)]
        counter = symbols.counter(9)
        for seed in range(20 * number, 20 * number + 20):
            first = dim.at_start(expression(seed, dim, [*sizes, counter]), counter)
            assert dim.actual(first) == expression(seed, Plain, [*point[:SIZES], 0])


def test_equal_polynomials_have_one_form():
    a, b, *_ = symbols_at([None] * 4)
    assert (a + b) * (a - b) == a * a - b * b
    assert (6 * a * b + 3 * a) // (2 * b + 1) == 3 * a
    assert dim.exact_quotient(a * b + 1, b) is None
    assert dim.first_not_one(dim.first_not_one(b, a), b) == dim.first_not_one(a, b)
    assert (dim.maximum(a, 0), dim.less(a, 0), a - a) == (a, 0, 0)
    with pytest.raises(TypeError, match="known only at run time"):
        bool(a)


def test_long_chains_of_sizes_stay_small():
    a, b, *_ = symbols_at([None] * 4)
    assert 1 - (1 - dim.equal(a, b)) == dim.equal(a, b)
    assert len(dim.product(1 - dim.equal(a, size) for size in range(12)).terms) == 1
    for _ in range(12):
        a = dim.select(dim.less(a, b), a // 2, a + 1)
    assert len(repr(a)) < 1000


def test_guards_record_what_a_variant_relies_on():
    unknown, *_ = symbols_at([None] * 4)
    assert assume(dim.less(unknown, 3))
    assert unknown.guards == [dim.less(unknown, 3)]
    with pytest.raises(NeedsValue):
        pin(unknown)
    five, *_ = symbols_at([5, 0, 0, 0])
    assert not assume(dim.less(five, 3))
    assert pin(five) == 5
    assert five.guards == [1 - dim.less(five, 3), dim.equal(five, 5)]
    with pytest.raises(ShapeError, match=r"\[5, 2\] is too wide"):
        require(dim.less(five, 3), "{} is too wide", (five, 2))


def test_a_counter_cannot_choose_a_variant():
    symbols = Symbols()
    early = dim.less(symbols.counter(9), 3)
    assert not assume(early)
    symbols.guards.label = "a node"
    for choose in (assume, pin):
        with pytest.raises(Decline, match="iteration"):
            choose(early)
    require(early, "too late")
    assert (symbols.guards, symbols.guards.checks) == ([], [(early, "a node: too late")])


def native(formulas):
    """A function from the symbols' values to what the bytecode makes of `formulas(symbols)`."""
    model = parse(f"""g (int64[{ELEMENTS}] elements, int64[A, B] x) => (int64[?] y) {{
        y = Gather(elements, x) }}""")

    def lower(elements, x, *, axis=0):
        return p.sizes(formulas([*x.shape, *p.dims_of(elements)]))

    model.graph.output[0].type.tensor_type.ClearField("shape")
    with mock.patch.dict(registry.OPS, {("", "Gather"): []}):
        registry.op("Gather")(lower)
        session = nxrt_session(model)

    def run(point):
        feeds = {"x": np.zeros(point[:SIZES], np.int64), "elements": np.array(point[SIZES:])}
        return session.run(None, feeds)[0].tolist()

    return run


def test_the_bytecode_computes_what_python_does():
    def formulas(symbols, module=dim):
        # Adding a symbol keeps a constant from needing a kernel of its own.
        return [expression(seed, module, symbols) + 99 * symbols[2] for seed in range(150)]

    run = native(formulas)
    for point in points(25):
        assert run(point) == formulas(point, Plain)


@pytest.mark.parametrize(
    ("operation", "fits", "overflows"),
    [
        (operator.add, (2**62, 2**62 - 1), (2**62, 2**62)),
        (operator.mul, (-(2**32), 2**31), (2**32, 2**31)),
        (operator.floordiv, (-(2**63), 2), (-(2**63), -1)),
    ],
)
def test_arithmetic_on_sizes_is_checked(operation, fits, overflows):
    run = native(lambda symbols: [operation(*symbols[SIZES:])])
    with pytest.raises(Fail, match="overflows 64 bits"):
        run([1, 1, *overflows])
    assert run([1, 1, *fits]) == [operation(*fits)]


def test_a_native_division_by_zero_is_harmless():
    assert native(lambda symbols: [symbols[2] // symbols[3]])([1, 1, 5, 0]) == [0]
