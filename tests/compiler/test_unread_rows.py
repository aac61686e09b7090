"""A Slice or a Gather moves up through row-wise work."""

import numpy as np
import pytest

from nxrt import primitives as p
from nxrt.compiler.passes import watched_by
from nxrt.compiler.rewrite.unread import skip_unread_rows
from nxrt.dtypes import DType
from nxrt.ops.gather import Gather, GatherND
from nxrt.primitives import tensor as t
from nxrt.primitives.evaluate import compute
from nxrt.primitives.tensor import walk
from nxrt.shape import dim
from nxrt.shape.guards import Symbols
from tests.compiler.verifier import check_primitives
from tests.support import check, parse, random, variant_counts, without_plan_cache

WIDTH = 16
CONSTANTS = {
    **{f"w{name}": random(WIDTH, WIDTH, seed=i) / 4 for i, name in enumerate("qkvof")},
    "table": random(50, WIDTH),
    "gain": random(WIDTH),
    "heads": np.array([0, 0, 2, 8]),
    "joined": np.array([0, 0, WIDTH]),
    "flat": np.array([-1, WIDTH]),
    "zero": np.array(0),
    "one": np.array([1]),
    "minus": np.array([-1]),
    "end": np.array([2**62]),
    "hidden": np.float32(-np.inf),
    "words": np.array([9, 3]),
}
LAYER = """
    q0 = MatMul(x, wq) q1 = Reshape(q0, heads) q = Transpose<perm=[0, 2, 1, 3]>(q1)
    k0 = MatMul(x, wk) k1 = Reshape(k0, heads) k = Transpose<perm=[0, 2, 3, 1]>(k1)
    v0 = MatMul(x, wv) v1 = Reshape(v0, heads) v = Transpose<perm=[0, 2, 1, 3]>(v1)
    s = MatMul(q, k) l = Where(mask, s, hidden) p = Softmax(l) a0 = MatMul(p, v)
    a1 = Transpose<perm=[0, 2, 1, 3]>(a0) a = Reshape(a1, joined)
    o = MatMul(a, wo) r = Add(o, x) u = LayerNormalization(r, gain)
    size = Shape(u) f0 = Reshape(u, flat) f1 = Gemm(f0, wf, gain) f = Reshape(f1, size)
    g = Relu(f) h = Add(g, u)
"""


def layer(ending, inputs="", outputs=""):
    signature = f"float[b, n, {WIDTH}] x, bool[n, n] mask{inputs}"
    return parse(f"g ({signature}) => (float[] y{outputs}) {{ {LAYER} {ending} }}", **CONSTANTS)


def feeds(batch, length, **others):
    return {"x": random(batch, length, WIDTH), "mask": np.tri(length, dtype=bool), **others}


def products(model, *feed_sets):
    """Checks the results. Gives the sizes of the products, where each free size is 64."""
    outcomes = []
    with watched_by(outcomes.append), without_plan_cache():
        check(model, *feed_sets, tolerance=1e-4)
    [after] = [x.after for x in outcomes if x.name == "skip_unread_rows"][:1]
    return sorted(dim.typical(x.size) for x in walk(after) if isinstance(x, t.MatMul | t.Attention))


ONE, ALL = 64 * WIDTH, 64 * 64 * WIDTH
"""The sizes of one token of each text, and of all."""


@pytest.mark.parametrize(
    "ending",
    [
        "y = Gather<axis=1>(h, zero)",
        pytest.param("y = Slice(h, minus, end, one)", marks=pytest.mark.slow),
    ],
)
def test_only_keys_and_values_are_computed_for_every_token(ending):
    sizes = products(layer(ending), feeds(2, 19), feeds(1, 1), feeds(3, 40))
    assert sizes == [ONE] * 4 + [ALL] * 2


@pytest.mark.slow
def test_a_fed_number_of_last_tokens():
    model = layer("start = Neg(keep) y = Slice(h, start, end, one)", ", int64[1] keep")
    runs = [feeds(2, 19, keep=np.array([keep])) for keep in (1, 3, 11, 0, 99, -19)]
    assert products(model, *runs) == [8 * ONE] * 4 + [ALL] * 2
    assert variant_counts(model, runs) == [1]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ending", "declared", "indices"),
    [
        ("y = Gather<axis=1>(h, i)", "[1]", [-2]),
        ("rows = Reshape(h, flat) y = Gather(rows, i)", "[b]", [37, 4]),
        ("y = GatherND<batch_dims=1>(h, i)", "[b, 1]", [[18], [0]]),
    ],
)
def test_a_fed_index_moves_up_to_the_attention(ending, declared, indices):
    model, good = layer(ending, f", int64{declared} i"), feeds(2, 19, i=np.array(indices))
    assert products(model, good) == [ONE] * 2 + [ALL] * 4
    with pytest.raises(Exception, match=r"Gather(ND)? node .* an index is out of range"):
        check(model, good).run(None, good | {"i": good["i"] + 40})


@pytest.mark.slow
def test_rows_that_another_reader_needs_are_all_computed():
    model = layer("y = Gather<axis=1>(h, zero) z = Neg(u)", outputs=", float[] z")
    assert products(model, feeds(2, 19)) == [ONE] + [ALL] * 5


@pytest.mark.slow
def test_nothing_moves_through_a_reduction_over_the_rows():
    nodes = "a = MatMul(x, wq) s = Softmax<axis=0>(a) h = MatMul(s, wk) y = Gather(h, zero)"
    model = parse(f"g (float[n, 16] x) => (float[] y) {{ {nodes} }}", **CONSTANTS)
    assert products(model, {"x": random(9, WIDTH)}) == [WIDTH, 64 * WIDTH]


def test_a_bad_index_in_a_row_that_is_not_read_is_still_an_error():
    nodes = "e = Gather(table, ids) h = MatMul(e, wq) y = Gather(h, zero)"
    model = parse(f"g (int64[n] ids) => (float[] y) {{ {nodes} }}", **CONSTANTS)
    good = {"ids": np.array([3, 49, 7])}
    assert products(model, good) == [WIDTH]
    with pytest.raises(Exception, match=r"gather0.* an index is out of range"):
        check(model, good).run(None, {"ids": np.array([3, 50, 7])})


@pytest.mark.slow
def test_two_logits_of_the_last_token():
    nodes = "h = MatMul(x, w) l = Slice(h, minus, end, one) y = Gather<axis=2>(l, words)"
    text = f"g (float[1, n, 16] x) => (float[] y) {{ {nodes} }}"
    model = parse(text, w=random(WIDTH, 99), **CONSTANTS)
    assert products(model, {"x": random(1, 9, WIDTH)}) == [2]


@pytest.mark.slow
@pytest.mark.parametrize(("words", "variants"), [(4095, 1), (4096, 2)])
def test_a_free_number_of_positions_moves_only_through_a_vocabulary(words, variants):
    """More positions than tokens then take a variant, in which nothing moves."""
    nodes = "h = MatMul(x, w) y = Gather<axis=1>(h, i)"
    text = f"g (float[1, n, 16] x, int64[k] i) => (float[] y) {{ {nodes} }}"
    model = parse(text, w=random(WIDTH, words))
    runs = [{"x": random(1, 5, WIDTH), "i": np.arange(count) % 5} for count in (2, 0, 5, 8)]
    check(model, *runs, tolerance=1e-4)
    assert variant_counts(model, runs[:3]) == [1]
    assert variant_counts(model, runs) == [variants]


def interpreted(root):
    """The value of primitives, by NumPy. An input holds random numbers."""
    values = {}
    for x in walk([root]):
        arrays, shape = [values[y] for y in x.inputs], [dim.actual(n) for n in x.shape]
        if isinstance(x, t.Input):
            values[x] = random(*shape, dtype=np.float64)
        elif isinstance(x, t.MatMul):
            values[x] = arrays[0] @ arrays[1]
        elif isinstance(x, t.Fill):
            values[x] = np.full(
                shape,
                x.value if isinstance(x.value, float) else dim.actual(x.value),
                x.dtype.storage,
            )
        else:
            values[x] = compute(x, arrays)
        assert list(values[x].shape) == shape
    return values[root]


def random_work(rng, x):
    axis = int(rng.integers(x.rank))
    match rng.integers(8):
        case 0 if isinstance(depth := x.shape[-1], int) and x.rank > 1:
            return p.matmul(x, p.constant(rng.standard_normal((depth, 8))))
        case 1:
            return p.transpose(x, rng.permutation(x.rank).tolist())
        case 2 if axis:
            merged = dim.product(x.shape[axis - 1 : axis + 1])
            return p.reshape(x, (*x.shape[: axis - 1], merged, *x.shape[axis + 1 :]))
        case 3 if (half := dim.exact_quotient(x.shape[axis], 2)) is not None:
            return p.reshape(
                x, (*x.shape[:axis], *[2, half][:: rng.choice([1, -1])], *x.shape[axis + 1 :])
            )
        case 4:
            return x - p.reduce("add", x, [axis])
        case 5:
            return p.concatenate([x, -x], axis)
        case 6:
            return p.unsqueeze(x, [axis])
    return x * p.cast(p.iota(x.shape[axis], axis, x.rank) + 1, x.dtype)


def random_pick(rng, x):
    axis = int(rng.integers(x.rank))
    length = dim.actual(x.shape[axis])
    match rng.integers(3):
        case 0:
            return p.narrow(x, axis, x.shape[axis] - 1, min(length, 2), -1)
        case 1 if x.rank > 1:
            places = rng.integers([dim.actual(n) for n in x.shape[:2]], size=(3, 2))
            return GatherND(x, p.constant(places))
    places = rng.integers(-length, length, [(), (2,), (1, 2)][rng.integers(3)])
    return Gather(x, p.constant(places), axis=axis)


@pytest.mark.slow
def test_random_work_keeps_its_values():
    moved = 0
    for seed in range(300):
        rng, symbols = np.random.default_rng(seed), Symbols()
        sizes = [
            symbols.input_size(0, d, f"n{d}", n) if seed % 2 else n for d, n in enumerate((4, 6))
        ]
        x = p.matmul(
            t.Input(DType.float64, (*sizes, 4), (), 0), p.constant(random(4, 16, dtype=float))
        )
        for step in (random_work, random_work, random_work, random_pick, random_work, random_pick):
            x = step(rng, x) if x.rank else x
        [y] = skip_unread_rows([x])
        check_primitives([y])
        assert y.shape == x.shape
        np.testing.assert_allclose(interpreted(y), interpreted(x), 1e-9, 1e-9, err_msg=f"{seed=}")
        moved += y is not x
    assert moved > 100
