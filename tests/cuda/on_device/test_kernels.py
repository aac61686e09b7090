"""Each kernel, against ORT or ONNX's reference."""

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto, helper
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument

from nxrt.runtime import cuda
from tests.cuda.on_device.support import SLOW, check, cuda_session, sized, thorough
from tests.support import Fixed, assert_close, on_ort, on_reference, one_node, parse, random


def test_a_chain_of_maps_is_one_kernel_for_every_size():
    model = parse("""g (float[n, m] x, float[k] b) => (float[n, m] y) {
        shifted = Add(x, b)  curved = Tanh(shifted)  y = Mul(curved, x) }""")
    sizes = [(sized(7, 301), 5, 5), (3, 6, 1), (1, 1, 1), (0, 5, 5)]
    feeds = [{"x": random(n, m), "b": random(k)} for n, m, k in sizes]
    assert check(model, *feeds) == ["elements"]


@pytest.mark.slow
def test_a_long_chain_is_cut_to_fit_4_kib_of_parameters():
    """Each input has a stride for each of eight axes, since each may be broadcast."""
    names = [f"x{i}" for i in range(63)]
    inputs = ", ".join(f"float[{', '.join(f'{x}_{d}' for d in range(8))}] {x}" for x in names)
    model = parse(
        f"g ({inputs}) => (float[?, ?, ?, ?, ?, ?, ?, ?] y) {{ y = Sum({', '.join(names)}) }}"
    )
    shapes = np.random.default_rng(0).integers(1, 3, (63, 8)) ** np.array([1, 1, *[0] * 5, 1])
    feeds = {x: abs(random(*shape)) for x, shape in zip(names, shapes.tolist(), strict=True)}
    assert len(check(model, feeds)) > 1


def test_a_fractional_range_and_a_sum_that_saturates():
    check(*one_node("Range", *map(Fixed, np.float32([0.5, 3, 0.3]))))
    model, feeds = one_node("ReduceSum", np.int32([2**31 - 1, 5]))
    check(model, feeds, oracle=lambda *_: [np.int32([2**31 - 1])])


@thorough
def test_views_and_pieces():
    model = parse(
        """g (float[n, 3, m] x) => (float[?, ?, ?] y) {
        turned = Transpose<perm = [2, 0, 1]>(x)
        back = Slice(turned, last, before, first, last)
        y = Concat<axis = 2>(turned, back) }""",
        last=[-1], before=[-1000], first=[0],
    )  # fmt: skip
    check(model, {"x": random(2, 3, sized(5, 211))}, {"x": random(1, 3, 1)})


@pytest.mark.parametrize(
    "length",
    [pytest.param(sized(4, 70), marks=SLOW), sized(11, 1300)],
    ids=["warp", "block"],
)
def test_softmax_and_normalization_take_one_kernel_each(length):
    model = parse(
        f"""g (float[n, {length}] x, float[n, {length}] z) => (float[n, ?] y, float[n, ?] p) {{
        y = LayerNormalization(x, scale, bias)  p = Softmax(z) }}""",
        scale=random(length), bias=random(length, seed=1),
    )  # fmt: skip
    z = random(sized(3, 9), length, seed=2)
    z[0, 1:] = -np.inf
    assert check(model, {"x": random(*z.shape), "z": z}) == ["rows", "rows"]


@thorough
@pytest.mark.parametrize(
    ("op", "dtype", "axes"),
    [
        ("ReduceSum", np.float64, [0, 2]),
        ("ReduceMax", np.int8, [2]),
        ("ReduceMin", np.bool_, [1, 2]),
        ("ReduceSum", np.int64, [0]),
        ("ReduceLogSumExp", np.float16, [0, 1, 2]),
    ],
)
def test_reductions(op, dtype, axes):
    x = random(3, 2, sized(5, 70), dtype=dtype)
    check(*one_node(op, x, Fixed(axes), symbolic=True), oracle=on_reference)


@thorough
@pytest.mark.parametrize(
    ("op", "dtype", "shape", "axes"),
    [
        ("ReduceSum", np.float32, ("n", "m"), [0, 1]),
        ("ReduceSum", np.int64, ("n", 3), [0]),
        ("ReduceMax", np.float16, (2, "n"), [1]),
        ("ReduceLogSumExp", np.float32, ("n", 2, "m"), [0, 2]),
    ],
)
def test_a_long_reduction_to_a_few_values_runs_in_parts(op, dtype, shape, axes):
    kind = TensorProto.DataType.Name(helper.np_dtype_to_tensor_dtype(np.dtype(dtype))).lower()
    sides, results = ", ".join(map(str, shape)), ", ".join("?" * len(shape))
    model = parse(f"g ({kind}[{sides}] x) => ({kind}[{results}] y) {{ y = {op}(x, a) }}", a=axes)
    lengths = [{"n": n, "m": 3} for n in (1, 5, sized(43, 40_003))]
    feeds = [{"x": random(*(named.get(s, s) for s in shape), dtype=dtype)} for named in lengths]
    assert len(check(model, *feeds, oracle=on_reference)) >= 3


@thorough
def test_what_reads_a_long_reduction_is_spread_over_the_gpu():
    model = parse("g (float[1, n] x) => (float[1, n] y) { y = Softmax(x) }")
    assert check(model, {"x": random(1, sized(43, 40_003))})[-1] == "elements"


@thorough
def test_a_short_reduction_within_a_long_one():
    model = parse("""g (float[n] x, float[3] few) => (float[1] y) {
        peak = ReduceMax(few)  scaled = Mul(x, peak)  y = ReduceL1(scaled) }""")
    check(model, {"x": random(sized(43, 40_003)), "few": random(3)})


@thorough
@pytest.mark.parametrize(("shape", "axis"), [((1, 32 * 2**15), 1), ((2**15, 1), 0)])
def test_a_long_float_sum_keeps_its_digits(shape, axis):
    """Added one by one, a thread's 2^15 equal terms would be off by 3e-4."""
    x = np.full(np.minimum(shape, sized(4000, 2**20)), 0.1, np.float32)
    expected = x.sum(axis, float, keepdims=True).astype(np.float32)
    model, feeds = one_node("ReduceSum", x, Fixed([axis]), symbolic=True)
    check(model, feeds, oracle=lambda *_: [expected], tolerance=5e-6)


@thorough
@pytest.mark.parametrize("rows", [1, 9])
def test_a_deep_product_keeps_its_digits(rows, monkeypatch):
    """Added one by one, each thread's terms would be off by over 2e-4."""
    monkeypatch.setattr("nxrt.compiler.cuda.launches._STRETCH", sized(8, 8192))
    depth = sized(30, 2**20)
    a, b = np.full((rows, depth), 0.1, np.float32), np.ones((depth, 9), np.float32)
    expected = np.full((rows, 9), depth * float(a[0, 0]), np.float32)
    check(*one_node("MatMul", a, b, symbolic=True), oracle=lambda *_: [expected], tolerance=2e-5)


def test_bools_and_bits_pass_through_memory():
    model = parse("""g (bool[n] c, float16[n] x, int64[m] i) => (bool[m] y, float16[m] z) {
        flipped = Not(c)  y = Gather(flipped, i)  z = Gather(x, i) }""")
    x = np.array([0x7E01, 0x8000, 1], np.uint16)  # a NaN with a payload, -0 and a subnormal
    feeds = {"c": np.array([True, False, True]), "x": x.view(np.float16), "i": np.array([1, 0, 2])}
    y, z = cuda_session(model).run(None, feeds)
    assert (y.tolist(), z.view(np.uint16).tolist()) == ([True, False, False], [0x8000, 0x7E01, 1])


def test_a_sum_of_nothing_is_zero():
    model, feeds = one_node("ReduceSum", random(3, 0), Fixed([1]), symbolic=True)
    check(model, feeds, {"x0": random(0, 3)})


def test_a_product_takes_its_epilogue_and_picks_a_kernel_by_its_rows():
    depth, columns = sized((5, 9), (37, 70))
    model = parse(
        f"""g (float[n, {depth}] x, float[n, {columns}] r) => (float[n, ?] y) {{
        product = MatMul(x, w)  biased = Add(product, b)
        bent = Relu(biased)  y = Add(bent, r) }}""",
        w=random(depth, columns), b=random(columns),
    )  # fmt: skip
    feeds = [{"x": random(n, depth), "r": random(n, columns)} for n in (0, 1, 6, sized(11, 67))]
    assert set(check(model, *feeds)) == {"few_rows", "tiled"}


@thorough
@pytest.mark.parametrize(
    ("dtype", "left", "right"),
    [
        (np.float64, (2, 1, 9, 3), (2, 3, 10)),
        (np.float16, (9, 5), (5, 9)),
        (np.int32, (2, 5), (5, 9)),
        (np.float32, (9, 5), (5,)),
        (np.float32, (9, 0), (0, 9)),
    ],
)
def test_products_of_two_inputs(dtype, left, right):
    a, b = random(*left, dtype=dtype), random(*right, dtype=dtype)
    check(*one_node("MatMul", a, b), oracle=on_reference)


@thorough
@pytest.mark.parametrize("tiling", cuda.devices()[0].geometry.tilings, ids=str)
@pytest.mark.parametrize(
    "body",
    ["y = MatMul(a, b)", "p = Gemm<transA = 1, transB = 1>(b, a)  y = Transpose(p)"],
    ids=["plain", "turned"],
)
def test_every_tiling_at_the_edges_of_its_tiles_and_slabs(tiling, body, monkeypatch):
    device = cuda.devices()[0]
    monkeypatch.setattr(device, "geometry", device.geometry._replace(tilings=(tiling,)))
    model = parse(f"g (float[m, k] a, float[k, n] b) => (float[m, n] y) {{ {body} }}")
    long, deep = max(4 * tiling.side, 9), tiling.slab_depth
    sizes = (long, deep, long + 1), (long + 1, 2 * deep + 1, 9), (9, 1, 10)
    check(model, *({"a": random(m, k), "b": random(k, n, seed=1)} for m, k, n in sizes))


@thorough
def test_transposed_operands_and_infinities_beside_the_edge_of_a_tile():
    a, b = random(3, 9), np.abs(random(10, 3))
    a[2, 8] = np.inf
    check(*one_node("Gemm", a, b, Fixed(random(10)), transA=1, transB=1, alpha=0.5))


@thorough
def test_bfloat16_products_sum_in_float32():
    model = parse(
        f"""g (float[9, 7] x, float[7, 9] w) => (float[9, 9] y) {{
        a = Cast<to = {TensorProto.BFLOAT16}>(x)  b = Cast<to = {TensorProto.BFLOAT16}>(w)
        product = MatMul(a, b)  y = Cast<to = 1>(product) }}"""
    )
    x, w = (random(*s).astype(ml_dtypes.bfloat16).astype(np.float32) for s in ((9, 7), (7, 9)))
    check(model, {"x": x, "w": w}, oracle=lambda *_: [x @ w], tolerance=2**-8)


@thorough
@pytest.mark.parametrize(
    ("image", "weights", "attributes"),
    [
        ((2, 4, 5, 4), (6, 2, 2, 3), {"group": 2, "strides": [2, 1], "pads": [1, 0, 0, 2]}),
        ((1, 3, 4, 4), (6, 1, 3, 3), {"group": 3, "auto_pad": "SAME_UPPER"}),
        ((1, 2, 14), (9, 2, 3), {"dilations": [2]}),
    ],
)
def test_convolutions(image, weights, attributes):
    inputs = random(*image), Fixed(random(*weights)), Fixed(random(weights[0]))
    check(*one_node("Conv", *inputs, **attributes))


@thorough
def test_a_small_cnn():
    wide, side = sized((3, 4), (20, 13))
    model = parse(
        """g (float[n, 2, h, w] x) => (float[n, 3] y) {
        a = Conv<pads = [1, 1, 1, 1]>(x, w1, b1)  b = Relu(a)
        c = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(b)
        d = Conv(c, w2)  e = Add(c, d)  f = GlobalAveragePool(e)  g = Flatten(f)
        y = Gemm<transB = 1>(g, w3) }""",
        w1=random(wide, 2, 3, 3), b1=random(wide), w2=random(wide, wide, 1, 1), w3=random(3, wide),
    )  # fmt: skip
    check(model, {"x": random(1, 2, side, side + 1)})


def test_a_small_transformer_block():
    head, length = sized((3, 3), (40, 35))
    width = 2 * head
    model = parse(
        f"""g (int64[b, n] ids, float[b, 1, 1, n] mask) => (float[b, n, {width}] y) {{
        x = Gather(table, ids)
        q0 = MatMul(x, wq)  q1 = Reshape(q0, split)  q = Transpose<perm = [0, 2, 1, 3]>(q1)
        k0 = MatMul(x, wk)  k1 = Reshape(k0, split)  k = Transpose<perm = [0, 2, 3, 1]>(k1)
        v0 = MatMul(x, wv)  v1 = Reshape(v0, split)  v = Transpose<perm = [0, 2, 1, 3]>(v1)
        scores = MatMul(q, k)  scaled = Mul(scores, scale)  masked = Add(scaled, mask)
        p = Softmax(masked)  heads = MatMul(p, v)
        turned = Transpose<perm = [0, 2, 1, 3]>(heads)  joined = Reshape(turned, join)
        bent = Gelu(joined)  sum = Add(x, bent)  y = LayerNormalization(sum, gain) }}""",
        table=random(11, width), split=[0, 0, 2, head], join=[0, 0, width], gain=random(width),
        scale=np.float32(0.1),
        **{name: random(width, width, seed=i) / 3 for i, name in enumerate(("wq", "wk", "wv"))},
    )  # fmt: skip
    mask = np.zeros((2, 1, 1, length), np.float32)
    mask[1, ..., :-1] = -np.inf  # so that a whole first tile of keys is masked
    assert "attention" in check(model, {"ids": random(2, length, dtype=np.int64), "mask": mask})


@thorough
@pytest.mark.parametrize(
    "guard", ["p = Identity(raw)", "bad = IsNaN(raw) p = Where(bad, zero, raw)"]
)
def test_attention_on_a_fully_masked_row_and_on_no_keys(guard):
    model = parse(
        f"""g (double[n, d] q, double[d, m] k, double[m, e] v, double[n, m] mask)
        => (double[n, e] y) {{
        scores = MatMul(q, k)  masked = Add(scores, mask)  raw = Softmax(masked)
        {guard}  y = MatMul(p, v) }}""",
        zero=0.0,
    )
    counts = 3, 0, sized(17, 260)  # The last is cut into parts.
    feeds = [
        {name: random(*shape, dtype=np.float64) for name, shape in shapes.items()}
        for shapes in ({"q": (3, 2), "k": (2, m), "v": (m, 3), "mask": (3, m)} for m in counts)
    ]
    feeds[0]["mask"][1] = feeds[2]["mask"][1] = feeds[2]["mask"][2, :-1] = -np.inf
    assert "attention" in check(model, *feeds, oracle=on_reference)


@thorough
@pytest.mark.parametrize("processors", [0, 10**6], ids=["several queries a warp", "one"])
def test_attention_at_the_edges_of_its_tiles(processors, monkeypatch):
    device = cuda.devices()[0]
    monkeypatch.setattr(device, "geometry", device.geometry._replace(processors=processors))
    queries, keys, depth, width = sized((9, 3, 3, 3), (35, 67, 40, 33))
    model = parse(f"""g (float[2, n, {depth}] q, float[2, {depth}, m] k, float[2, m, {width}] v)
        => (float[2, n, {width}] y) {{ s = MatMul(q, k)  p = Softmax(s)  y = MatMul(p, v) }}""")
    shapes = {"q": (queries, depth), "k": (depth, keys), "v": (keys, width)}
    feeds = {name: random(2, *shape, seed=ord(name)) / 2 for name, shape in shapes.items()}
    feeds["v"][1, -1, 0] = np.inf  # Threads beyond the last key read this one.
    assert set(check(model, feeds)) - {"merge_parts"} == {"attention"}


@pytest.mark.parametrize("bad", [5, -6, 2**62])
def test_a_bad_index_is_an_error_and_the_session_lives(bad):
    model = parse("""g (float[5, 3] x, int64[n] i) => (float[n, 3] y, float[3] total) {
        y = Gather(x, i)  total = ReduceMax<keepdims = 0>(y, zero) }""", zero=[0])  # fmt: skip
    session, x = cuda_session(model), random(5, 3)
    with pytest.raises(InvalidArgument, match=r"gather0.*an index is out of range"):
        session.run(None, {"x": x, "i": np.array([0, bad, 1])})
    feeds = {"x": x, "i": np.array([4, -5])}
    assert_close(session.run(None, feeds), on_ort(model, feeds))


@thorough
def test_an_integer_division_by_zero_is_an_error():
    model, feeds = one_node("Div", np.array([7, -7], np.int32), np.array([2, 2], np.int32))
    session = cuda_session(model)
    assert session.run(None, feeds)[0].tolist() == [3, -3]
    with pytest.raises(Fail, match="integer division by zero"):
        session.run(None, feeds | {"x1": np.array([2, 0], np.int32)})


@thorough
def test_a_float_that_sets_a_size_reaches_the_kernel():
    model = parse("g (float[2, 3] x, float[2] s) => (float[?, ?] y) { y = Resize(x, , s) }")
    check(model, *({"x": random(2, 3), "s": np.float32([1, s])} for s in (0.7, 2)))


def test_control_inputs_are_read_back_at_every_run():
    model = parse("g (float[1, 3] x, int64[2] shape) => (float[?, ?] y) { y = Expand(x, shape) }")
    feeds = [{"x": random(1, 3), "shape": np.array([rows, 1])} for rows in (2, 4, 2)]
    check(model, *feeds)
    with pytest.raises(InvalidArgument, match=r"expand0.*broadcast"):
        cuda_session(model).run(None, {"x": random(1, 3), "shape": np.array([2, 2])})
