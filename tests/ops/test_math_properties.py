"""Each op in each type, with seeded attributes and shapes, against ONNX's reference evaluator.

One session with symbolic sizes serves odd sizes, sizes of 1 and an empty batch. The reference
works in float64, so it also judges the rounding of the narrower types.
"""

import re
import zlib

import ml_dtypes
import numpy as np
import onnx.defs
import pytest

from nxrt import backend
from tests import support
from tests.support import Fixed
from tests.versions import NEWEST_OPSET, needs_opset


class Draw:
    """Equal seeds give equal attributes for every shape of one rank."""

    def __init__(self, seed, dtype, shape):
        self.dtype, self.shape, self.rank = dtype, shape, len(shape)
        self._choices, self._count = np.random.default_rng(seed), 0

    def one_of(self, *options):
        return options[self._choices.integers(len(options))]

    def flag(self):
        return self.one_of(0, 1)

    def number(self):
        return self.one_of(0.25, 0.7, 1.5)

    def axis(self, first=0):
        return self.one_of(*range(first, self.rank)) - self.rank * self.flag()

    def axes(self):
        return [d - self.rank * self.flag() for d in range(self.rank) if self.flag()] or [-1]

    def x(self, shape=None, dtype=None):
        self._count += 1
        shape = self.shape if shape is None else shape
        return support.random(*shape, dtype=dtype or self.dtype, seed=self._count)

    def partner(self):
        """An operand that broadcasts to the shape."""
        kept = [size if self.flag() else 1 for size in self.shape]
        return self.x(kept[self.one_of(0, 0, 1, self.rank) :])

    def channels(self):
        return self.x(self.shape[1:2])


def _nonzero(x):
    return np.where(x == 0, np.ones_like(x), x)


def _unary(**attributes):
    return lambda d: ([d.x()], {name: choose(d) for name, choose in attributes.items()})


def _binary(d):
    return [d.x(), d.partner()][:: d.one_of(1, -1)], {}


def _variadic(d):
    return [d.x(), *(d.partner() for _ in range(d.one_of(0, 1, 3)))], {}


def _reduction(d):
    return [d.x(), d.one_of(Fixed, np.array)(d.axes())], {"keepdims": d.flag()}


def _loss(d):
    target = abs(d.x((d.shape[0], *d.shape[2:]), d.one_of(np.int32, np.int64))) % d.shape[1]
    attributes = {"reduction": d.one_of("none", "sum", "mean"), "ignore_index": d.one_of(None, 1)}
    return [d.x(), target, *[abs(d.channels())] * d.flag()], attributes


def _trailing_norm(d, parameters):
    axis = d.axis(first=1)
    return [d.x(), *(d.x(d.shape[axis:]) for _ in range(parameters))], {"axis": axis}


def _group_norm(d):
    shape = (d.shape[0], 2 * d.shape[1], *d.shape[2:])
    return [d.x(shape), d.x(shape[1:2]), d.x(shape[1:2])], {"num_groups": 2, "epsilon": 0.01}


_PLAIN = """Abs Acos Acosh Asin Asinh Atan Atanh BitwiseNot Ceil Cos Cosh Erf Exp Floor HardSwish
    IsNaN Log Mish Neg Not Reciprocal Relu Round Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Tan
    Tanh"""
_PAIRED = """Add And BitwiseAnd BitwiseOr BitwiseXor Equal Greater GreaterOrEqual Less LessOrEqual
    Mul Or Sub Xor"""
_SCALED = "Celu Elu HardSigmoid LeakyRelu Selu Swish ThresholdedRelu"
_REDUCED = "L1 L2 LogSum LogSumExp Max Mean Min Prod Sum SumSquare"

GENERATORS = {
    **dict.fromkeys(_PLAIN.split(), _unary()),
    **dict.fromkeys(_PAIRED.split(), _binary),
    **dict.fromkeys(_SCALED.split(), _unary(alpha=Draw.number)),
    **dict.fromkeys(["Sum", "Mean", "Max", "Min"], _variadic),
    **{f"Reduce{name}": _reduction for name in _REDUCED.split()},
    **dict.fromkeys(["Softmax", "LogSoftmax", "Hardmax"], _unary(axis=lambda d: d.axis(1))),
    **dict.fromkeys(
        ["ArgMax", "ArgMin"],
        _unary(axis=lambda d: d.axis(1), keepdims=Draw.flag, select_last_index=Draw.flag),
    ),
    **dict.fromkeys(["NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss"], _loss),
    "Div": lambda d: ([d.x(), _nonzero(d.partner())], {}),
    "Mod": lambda d: ([d.x(), _nonzero(d.partner())], {"fmod": d.flag()}),
    "Pow": lambda d: ([d.x(), abs(d.x(dtype=d.one_of(np.uint8, np.int64, d.dtype)))], {}),
    "BitShift": lambda d: ([d.x(), d.partner()], {"direction": d.one_of("LEFT", "RIGHT")}),
    "Clip": lambda d: ([d.x(), d.one_of(Fixed, np.array)(d.x([])), d.x([])], {}),
    "PRelu": lambda d: ([d.x(), d.partner()], {}),
    "SwiGLU": lambda d: ([d.x(), d.x()], {"alpha": d.number()}),
    "Gelu": _unary(approximate=lambda d: d.one_of("none", "tanh")),
    "Shrink": _unary(bias=Draw.number, lambd=lambda d: d.one_of(1.5, 2.0)),
    "Where": lambda d: ([d.x(dtype=bool), d.partner(), d.partner()], {}),
    "LayerNormalization": lambda d: _trailing_norm(d, d.one_of(1, 2)),
    "RMSNormalization": lambda d: _trailing_norm(d, 1),
    "InstanceNormalization": lambda d: ([d.x(), d.channels(), d.channels()], {"epsilon": 0.01}),
    "GroupNormalization": _group_norm,
    "BatchNormalization": lambda d: ([d.x(), *(abs(d.channels()) for _ in range(4))], {}),
    "MeanVarianceNormalization": _unary(axes=lambda d: list(range(1, d.rank))),
    "LpNormalization": _unary(axis=lambda d: d.axis(1), p=lambda d: d.one_of(1, 2)),
    "LRN": _unary(alpha=Draw.number, beta=lambda d: d.one_of(0.75, 0.4), size=lambda d: 4),
}
_LAST_OPSET = 28
_NUMERIC = r"tensor\((bool|float|double|b?float16|u?int(8|16|32|64))\)"
_REFERENCE_IS_FLOAT32 = re.compile("Erf|Gelu|HardSwish|(Group|Layer|RMS)Normalization")
_REFERENCE_REJECTS_EMPTY = re.compile("(Group|Layer)Normalization|ReduceMean|Softmax|.*Loss")


def _seed(*names):
    return zlib.crc32(" ".join(names).encode())


def _parameters():
    for op_type in GENERATORS:
        opset = NEWEST_OPSET if onnx.defs.has(op_type, NEWEST_OPSET) else _LAST_OPSET
        # The reference refuses the types that the last opset has taken away.
        schemas = (onnx.defs.get_schema(op_type, version) for version in (opset, _LAST_OPSET))
        allowed = set.intersection(*(set(x.inputs[op_type == "Where"].types) for x in schemas))
        names = (name[7:-1] for name in allowed if re.fullmatch(_NUMERIC, name))
        dtypes = sorted({"float": "float32", "double": "float64"}.get(name, name) for name in names)
        fast = dtypes[_seed(op_type) % len(dtypes)]
        for name in dtypes:
            marks = [needs_opset(opset), *[pytest.mark.slow] * (name != fast)]
            yield pytest.param(op_type, name, marks=marks)


def _shapes(seed):
    rng = np.random.default_rng(seed)
    odd = rng.permutation([3, 37, 5, 2][: rng.integers(3, 5)]).tolist()
    return odd, [1 if rng.random() < 0.6 else size for size in odd], [0, *odd[1:]]


def _in_float64(value):
    if isinstance(value, Fixed):
        return Fixed(_in_float64(value.value))
    return value if value.dtype.kind in "iub" else value.astype(np.float64)


@pytest.mark.parametrize(("op_type", "dtype"), list(_parameters()))
def test_against_the_reference(op_type, dtype):
    seed, dtype = _seed(op_type, dtype), np.dtype(getattr(ml_dtypes, dtype, dtype))
    is_loose = _REFERENCE_IS_FLOAT32.fullmatch(op_type) and dtype == np.float64

    def narrowed(results):
        [y] = map(np.asarray, results)
        with np.errstate(over="ignore"):
            return [y.astype(dtype) if y.dtype == np.float64 or op_type == "ReduceSumSquare" else y]

    prepared = None
    for shape in _shapes(seed)[: 2 if _REFERENCE_REJECTS_EMPTY.fullmatch(op_type) else 3]:
        inputs, attributes = GENERATORS[op_type](Draw(seed, dtype, shape))
        attributes["opset"] = NEWEST_OPSET
        model, feeds = support.one_node(op_type, *inputs, symbolic=True, **attributes)
        prepared = prepared or backend.prepare(model, sess_options=support.session_options())
        support.assert_all_on_nxrt(prepared.session)
        wide = support.one_node(op_type, *map(_in_float64, inputs), **attributes)
        expected = support.on_reference(*wide).map(narrowed)
        # The reference's GELU adds 1 to an erf in float32, which cancels where x is far below 0.
        terms = abs(feeds["x0"].astype(float)) / 2 if op_type == "Gelu" else 0
        support.assert_close(prepared.run(feeds), expected, 1e-6 if is_loose else None, terms)
