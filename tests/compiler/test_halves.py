"""float16 values between nodes keep float32's range and precision, stored or not."""

import numpy as np
import pytest
from onnx import TensorProto, numpy_helper

import nxrt
from tests.support import (
    assert_close,
    assignment,
    check,
    kernel_names,
    mixed_session,
    on_ort,
    parse,
    random,
    recorded_plans,
)

HALF = np.float16
CONSTANTS = {
    "big": HALF(1024),
    "small": HALF(1 / 1024),
    "two": HALF(2),
    "last": np.array([-1]),
    "axis": np.array(-1),
    "rows": np.array([3, 0, 1, 1]),
    "pads": np.array([0, 1, 0, 2]),
    "k": np.array([5]),
    "image": np.array([1, 4, 8, 8]),
    "w": random(64, 64, dtype=HALF) / 64,
    "filters": random(4, 4, 3, 3, dtype=HALF) / 36,
    "depthwise": random(4, 1, 3, 3, dtype=HALF) / 9,
    "ones": np.ones(64, HALF),
}
# Each takes `a`, which is past float16's range, and gives `b`, which is too.
BODIES = {
    "two readers": "m = MatMul(a, w)  b = Add(a, m)",
    "two products": "m = MatMul(a, w)  b = MatMul(m, w)",
    "run-time operands": "t = Transpose(x)  s = Mul(t, small)  m = MatMul(a, s)  b = Mul(m, small)",
    "concat": "b = Concat<axis = 1>(a, x)",
    "pad": "b = Pad(a, pads)",
    "gather": "b = Gather(a, rows)",
    "top-k": "b, i = TopK(a, k)",
    "cumsum": "c = CumSum(a, axis)  b = Mul(c, small)",
    "convolutions": """i = Reshape(a, image)  c = Conv<pads = [1, 1, 1, 1]>(i, filters)
        d = Conv<group = 4>(c, depthwise)  b = MaxPool<kernel_shape = [2, 2]>(d)""",
    "rms norm": "s = Pow(a, two)  m = ReduceMean(s, last)  r = Sqrt(m)  b = Div(a, r)",
    "layer norm": "n = LayerNormalization(a, ones)  b = Mul(n, a)",
    "length": "b = ReduceL2(a, last)",
    "where": "c = Greater(a, x)  m = MatMul(a, w)  b = Where(c, a, m)",
    "underflow": "r = Reciprocal(a)  s = Mul(r, r)  m = ReduceSum(s, last)  b = Div(r, m)",
    "attention": """t = Transpose(x)  s = MatMul(x, t)  l = Mul(s, small)  p = Softmax(l)
        b = MatMul(p, a)""",
}


def in_float32(model, feeds):
    """The result of the same graph with float32 throughout, rounded at the end."""
    wide = type(model).FromString(model.SerializeToString())
    for value in wide.graph.input:
        value.type.tensor_type.elem_type = TensorProto.FLOAT
    for tensor in wide.graph.initializer:
        if tensor.data_type == TensorProto.FLOAT16:
            values = numpy_helper.to_array(tensor).astype(np.float32)
            tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))
    results = on_ort(wide, {name: x.astype(np.float32) for name, x in feeds.items()})
    results = [y.astype(HALF) for y in results]
    assert all(np.isfinite(y).all() and y.any() for y in results)
    return results


@pytest.mark.parametrize("body", BODIES)
def test_values_past_the_range_come_back(body):
    text = f"g (float16[4, 64] x) => (y) {{ a = Mul(x, big)  {BODIES[body]}  y = Mul(b, small) }}"
    feeds = {"x": random(4, 64, dtype=HALF) * 300}
    check(parse(text, **CONSTANTS), feeds, oracle=in_float32, tolerance=1e-3)


def test_an_output_is_rounded_but_its_other_readers_see_the_whole_value():
    model = parse("g (float16[n] x) => (a, y) { a = Mul(x, big)  y = Mul(a, small) }", **CONSTANTS)
    x = HALF([1, 300, -70])
    check(model, {"x": x}, oracle=lambda *_: [HALF([1024, np.inf, -np.inf]), x], tolerance=0)


@pytest.mark.parametrize("cast", ["Cast<to = 10>(x)", "CastLike(x, big)"])
def test_an_explicit_cast_still_rounds(cast):
    text = f"g (float[n] x) => (y) {{ h = {cast}  d = Sub(h, big)  y = Mul(d, small) }}"
    feeds, wanted = {"x": np.float32([1024.25, 70000, 1025])}, HALF([0, np.inf, 1 / 1024])
    check(parse(text, **CONSTANTS), feeds, oracle=lambda *_: [wanted], tolerance=0)


def test_weights_stay_half_sized():
    text = "g (float16[n, 64] x) => (y) { m = MatMul(x, w)  y = MatMul(m, w) }"
    with recorded_plans() as plans:
        check(parse(text, **CONSTANTS), {"x": random(5, 64, dtype=HALF)})
    assert kernel_names(plans[0]) == ["loops", "matmul", "matmul"]
    products = [dict(x.closure.kernel.options) for wave in plans[0][1:] for x in wave]
    assert {(str(x["left"]), str(x["right"])) for x in products} == {("float32", "float16")}


PICK = "z = NonZero({})  c = Cast<to = 10>(z)  s = ReduceMax<keepdims = 0>(c)  t = Tanh(s)"


@pytest.mark.parametrize(
    ("middle", "options", "left_to_ort"),
    [
        (PICK.format("x") + "  b = Mul(a, t)", {}, ["NonZero"]),
        (PICK.format("a") + "  b = Mul(a, t)", {}, ["Mul", "Mul", "Mul", "NonZero"]),
        ("b = Neg(a)", {"exclude_ops": "Neg"}, ["Mul", "Mul", "Neg"]),
    ],
    ids=["waits for a later partition", "would be split in two", "goes through ORT"],
)
def test_no_border_rounds_what_ort_keeps_in_float32(middle, options, left_to_ort):
    text = f"""g (float16[64, 64] x) => (y, other) {{
        a = Mul(x, big)  {middle}  y = Mul(b, small)
        m = MatMul(x, w)  other = Tanh(m)
    }}"""
    model, feeds = parse(text, **CONSTANTS), {"x": random(64, 64, dtype=HALF) * 300}
    session, provider = mixed_session(model, **options)
    wanted = on_ort(model, feeds)
    assert np.isfinite(wanted[0]).all()
    assert_close(session.run(None, feeds), wanted)
    assert sorted(each.node.op_type for each in provider.declined) == left_to_ort
    assert all("float16" in x.reason for x in provider.declined if x.node.op_type == "Mul")
    assert any("MatMul" in ops for ops in assignment(session)[nxrt.get_ep_name()])
