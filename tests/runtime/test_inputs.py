"""Sizes, scalars, initializers and optional values, which the core handles for every op."""

import itertools
from unittest import mock

import numpy as np
import onnx
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import Fail

import nxrt
from nxrt.ep import variants
from nxrt.jit import cache
from tests.comparison import an_oracle, product_terms
from tests.epcontext.models import load
from tests.support import (
    Fixed,
    assert_close,
    check,
    mixed_session,
    nxrt_session,
    on_ort,
    on_reference,
    one_node,
    parse,
    random,
    recorded_plans,
)
from tests.versions import reads_outer_values

BLOCK = """g (float[B, S, 8] x, float[B, S] mask) => (float[B, ?] y, float[B, S, S] weights) {
    q = MatMul(x, w)
    k = Transpose<perm = [0, 2, 1]>(x)
    scores = MatMul(q, k)
    column = Unsqueeze(mask, one)
    masked = Add(scores, column)
    weights = Softmax(masked)
    mixed = MatMul(weights, x)
    batch = Shape<end = 1>(x)
    length = Shape<start = 1, end = 2>(x)
    width = Mul(length, eight)
    flat = Concat<axis = 0>(batch, width)
    y = Reshape<allowzero = 1>(mixed, flat)
}"""


def block():
    return parse(BLOCK, w=random(8, 8), one=np.array([1]), eight=np.array([8]))


def block_feeds(batch, length):
    return {"x": random(batch, length, 8), "mask": random(batch, length)}


@an_oracle
def block_by_numpy(_, feeds):
    x = feeds["x"]
    powers = np.exp((x @ random(8, 8) @ x.swapaxes(1, 2) + feeds["mask"][:, None]).astype("d"))
    weights = (powers / powers.sum(-1, keepdims=True)).astype("f")
    return [(weights @ x).reshape(len(x), 8 * x.shape[1]), weights]


def test_a_new_size_compiles_and_plans_nothing():
    session = nxrt_session(block())
    with recorded_plans() as plans, mock.patch.object(cache, "addresses") as link:
        for sizes in ((2, 5), (1, 1), (0, 3), (3, 0), (0, 0), (1, 70), (9, 1)):
            feeds = block_feeds(*sizes)
            assert_close(session.run(None, feeds), block_by_numpy(None, feeds))
    assert not plans
    assert not link.called


@pytest.mark.parametrize("queries", [1, 20])
def test_any_size_of_attention_may_be_zero(queries):
    model = parse("""g (float[B, S, D] q, float[B, T, D] k, float[B, T, W] v)
        => (float[B, S, W] y) {
        turned = Transpose<perm = [0, 2, 1]>(k)
        s = MatMul(q, turned) p = Softmax(s) y = MatMul(p, v)
    }""")
    session = nxrt_session(model)
    for b, s, t, d, w in itertools.product(*((0, size) for size in (2, queries, 5, 4, 3))):
        q, k, v = random(b, s, d), random(b, t, d), random(b, t, w)
        powers = np.exp(q @ k.swapaxes(1, 2))
        weights = powers / powers.sum(-1, keepdims=True)
        results = session.run(None, {"q": q, "k": k, "v": v})
        assert_close(results, [weights @ v], terms=product_terms(weights, v))


def test_scalars_pass_in_and_out():
    model = parse(
        """g (float a, float[N] x) => (float total, float[N] y, float same, float folded) {
            y = Mul(x, a) total = ReduceSum<keepdims = 0>(y) same = Identity(a) folded = Neg(k)
        }""",
        k=np.float32(3),
    )
    check(model, *({"a": random(), "x": random(n)} for n in (5, 1, 0)))


def test_a_size_that_is_always_zero():
    model = parse("""g (float[0, 3] x, float[N, 3] z) => (float[?, 3] y, float[3, 3] p) {
        t = Tanh(x) y = Concat<axis = 0>(t, z) u = Transpose(t) p = MatMul(u, x)
    }""")
    results = nxrt_session(model).run(None, {"x": random(0, 3), "z": random(2, 3)})
    assert_close(results, [random(2, 3), np.zeros((3, 3), np.float32)])


def test_omitted_optional_inputs_and_outputs_keep_their_positions():
    check(*one_node("Clip", random(9), None, np.array(0.25, np.float32)))
    text = """g (float[N, 6] x) => (float[N, 6] y, float[N, 1] inverse) {
        y, "", inverse = LayerNormalization(x, scale) }"""
    check(parse(text, scale=random(6)), {"x": random(4, 6)})


def test_an_initializer_that_is_an_input_can_be_overridden():
    text = "g (float[N, 4] x, float[4, 6] w, int64[1] shape) => (float[?] y) {"
    model = parse(text + "p = MatMul(x, w) y = Reshape(p, shape) }", w=random(4, 6), shape=[-1])
    usual = {"x": random(2, 4)}
    check(model, usual, usual | {"w": random(4, 6, seed=1), "shape": np.array([12])}, usual)


def test_weights_in_an_external_file_outlive_it(tmp_path):
    model = parse(
        "g (float[N, M] x) => (float[N, 64] y) { p = MatMul(x, w) y = Add(p, b) }",
        w=random(64, 64),
        b=random(64),
    )
    feeds, path = {"x": random(3, 64)}, tmp_path / "model.onnx"
    wanted = on_ort(model, feeds)
    onnx.save(model, path, save_as_external_data=True, location="weights", size_threshold=0)
    session = nxrt_session(path)
    (tmp_path / "weights").write_bytes(b"")
    assert_close(session.run(None, feeds), wanted)


@pytest.mark.parametrize(
    ("opset", "op_type", "inputs", "attributes"),
    [
        (11, "Softmax", [], {"axis": 1}),
        (13, "Softmax", [], {"axis": 1}),
        (11, "ReduceSum", [], {"axes": [1]}),
        (13, "ReduceSum", [Fixed([1])], {}),
        (9, "Slice", [], {"starts": [1], "ends": [3], "axes": [2]}),
        (13, "Slice", [Fixed([1]), Fixed([3]), Fixed([2])], {}),
    ],
)
def test_an_op_means_what_its_opset_says(opset, op_type, inputs, attributes):
    check(*one_node(op_type, random(2, 3, 4), *inputs, opset=opset, **attributes))


def test_a_broadcast_may_appear_on_a_later_run():
    model = parse("g (float[A, B] a, float[C, D] b) => (float[?, ?] y) { y = Sub(a, b) }")
    session = nxrt_session(model)
    with recorded_plans() as plans:
        for a, b in (((3, 20), (3, 20)), ((1, 20), (3, 1)), ((3, 1), (1, 1)), ((0, 5), (1, 5))):
            feeds = {"a": random(*a), "b": random(*b, seed=1)}
            assert_close(session.run(None, feeds), [feeds["a"] - feeds["b"]])
    assert not plans


def test_a_long_chain_of_possible_broadcasts():
    inputs = ", ".join(f"float[?] x{i}" for i in range(40))
    nodes = " ".join(f"v{i + 1} = Add(v{i}, x{i})" for i in range(40))
    model = parse(f"g (float[?] v0, {inputs}) => (float[?] v40) {{ {nodes} }}")
    feeds = {f"x{i}": random(1 if i % 3 or i < 5 else 21, seed=i) for i in range(40)}
    check(model, feeds | {"v0": random(1)}, feeds | {"v0": random(21)})


def test_inputs_may_contradict_a_name_that_they_share():
    model = parse(
        "g (float[N] a, float[N] b) => (float[N] y, float[N] z) { y = Sub(a, b) z = Neg(b) }"
    )
    session = check(
        model, *({"a": random(a), "b": random(b, seed=1)} for a, b in ((4, 4), (4, 1), (1, 9)))
    )
    with pytest.raises(Fail, match=r"Sub node 'sub0': shapes \[\[4\], \[3\]\] do not broadcast"):
        session.run(None, {"a": random(4), "b": random(3)})


def test_a_value_may_contradict_its_declared_shape():
    model = parse("""g (float[N] x) => (float[?, ?] y) <int64[1, 2] places> {
        places = NonZero(x) real = Cast<to = 1>(places) y = Neg(real) }""")
    session, provider = mixed_session(model, claim="all")
    assert len(provider.partitions) == 1
    for count in (2, 50, 0, 1):
        wanted = -np.arange(count, dtype=np.float32)[None]
        assert_close(session.run(None, {"x": np.ones(count, np.float32)}), [wanted])


def test_a_shape_error_names_the_node_and_the_session_keeps_working():
    session, provider = mixed_session(block(), strict=True)
    for _ in range(2):
        with pytest.raises(Fail, match=r"Add node 'add4': shapes .*\[2, 5, 5\], \[2, 1, 4\]"):
            session.run(None, block_feeds(2, 5) | {"mask": random(2, 4)})
        feeds = block_feeds(2, 5)
        assert_close(session.run(None, feeds), on_reference(block(), feeds))
    assert "Nxrt" in session.get_providers()[0]
    assert len(provider.partitions[0].variants) == 1


@pytest.mark.parametrize(
    ("op_type", "shape", "message"),
    [
        ("Expand", [-4, 3], r"Expand node 'subject': .*\[-4, 3\]"),
        ("Reshape", [-3, -1], r"Reshape node 'subject': cannot reshape \[1, 3\] to \[-3, -1\]"),
        ("Reshape", [2**32 + 3, 2**32], r"'subject': cannot reshape .* \[4294967299, 42"),
        ("Expand", [2**62, 3], "'subject': .*overflows 64 bits"),
        ("Expand", [2**56, 3], "(?i)Expand node 'subject': its output 'y0': .*failed to allocate"),
    ],
)
def test_negative_and_huge_sizes_are_refused(op_type, shape, message):
    model, feeds = one_node(op_type, random(1, 3), np.array([1, 3]))
    session = nxrt_session(model)
    # After a huge request, an empty arena of ORT's grows by all that it can get.
    session.run(None, feeds)
    with pytest.raises(Exception, match=message):
        session.run(None, feeds | {"x1": np.array(shape)})
    assert_close(session.run(None, feeds), [feeds["x0"]])


# Only `tall` and `sums` grow with the shape, and neither is the last node or an output.
GROWING = "tall = Expand(x, shape) sums = CumSum(tall, axis) top = ReduceMax(sums)"
TOO_LARGE = [
    (2**62, "Expand node .*: a tensor's size overflows 64 bits"),
    (2**57, "Expand node .*: a tensor's size overflows 64 bits"),  # Only the sum does.
    (2**50, r"(Expand|CumSum) node .*: cannot allocate [\d,]+ bytes of workspace"),
]


def growing(in_body=False, **constants):
    nodes = f"""peak = If(c) <
        then_branch = yes () => (float[1, 1] top) {{ {GROWING} }},
        else_branch = no () => (float[1, 1] low) {{ low = ReduceMin(x) }}>"""
    signature = "float[1, 8] x, bool c" + ", int64[2] shape" * (not constants)
    text = f"""g ({signature}) => (float[1, 8] y) {{
        square = MatMul(x, w) {nodes if in_body else f"{GROWING} peak = Neg(top)"}
        shifted = Add(square, peak) y = MatMul(shifted, w) }}"""
    return parse(text, w=random(8, 8), axis=np.array(0), **constants)


def check_too_large(session, model):
    feeds = {"x": random(1, 8), "c": np.array(True), "shape": np.array([3, 8])}
    for rows, message in TOO_LARGE:
        with pytest.raises(Fail, match=message):
            session.run(None, feeds | {"shape": np.array([rows, 8])})
        assert_close(session.run(None, feeds), on_ort(model, feeds))


@pytest.mark.parametrize("in_body", [False, pytest.param(True, marks=reads_outer_values)])
def test_a_tensor_that_is_too_large_names_its_node(in_body):
    check_too_large(nxrt_session(growing(in_body)), growing(in_body))


def test_a_compiled_model_names_it_too(tmp_path):
    [path] = nxrt.compile(growing(), tmp_path / "compiled.onnx", embed=True, strict=True)
    check_too_large(load(path), growing())


def test_a_fixed_size_that_overflows_fails_the_session_and_names_its_node():
    with pytest.raises(Fail, match="Expand node 'expand1': a tensor's size overflows 64 bits"):
        nxrt_session(growing(shape=np.array([2**62, 8])))


def test_the_largest_buffer_decides_which_node_is_named():
    model = parse(
        """g (float[1] x, int64[1] m, int64[1] n) => (y) {
        a = Expand(x, m) b = CumSum(a, axis) c = ReduceMax(b)
        d = Tile(c, n) e = CumSum(d, axis) y = ReduceMin(e) }""",
        axis=np.array(0),
    )
    session = nxrt_session(model)
    for m, n, nodes in (2**50, 2**40, "expand0|cumsum1"), (2**40, 2**50, "tile3|cumsum4"):
        with pytest.raises(Fail, match=f"'({nodes})': cannot allocate"):
            session.run(None, {"x": random(1), "m": np.array([m]), "n": np.array([n])})


def test_only_so_many_variants_are_kept(monkeypatch):
    monkeypatch.setattr(variants, "MAX_VARIANTS", 3)
    model = parse("g (float[2] x, int64[1] axes) => (y) { y = Unsqueeze(x, axes) }")
    model.graph.output[0].type.tensor_type.elem_type = 1
    session, provider = mixed_session(model, strict=True)
    for axis in (0, 1, -1, -2, 1, 0, -1):
        results = session.run(None, {"x": random(2), "axes": np.array([axis])})
        assert_close(results, [np.expand_dims(random(2), axis)])
    assert len(provider.partitions[0].variants) == 3
