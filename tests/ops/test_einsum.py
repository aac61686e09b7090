import random as choices

import numpy as np
import pytest

from nxrt.errors import ShapeError
from nxrt.ops.einsum import parse_equation
from tests.support import Fixed, check, kernel_names, nxrt_session, one_node, random, recorded_plans


def by_numpy(equation):
    return lambda model, feeds: [np.einsum(equation, *feeds.values(), optimize=True)]


def check_einsum(equation, *inputs, **options):
    check(*one_node("Einsum", *inputs, equation=equation, **options), oracle=by_numpy(equation))


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("ij", [(3, 4)]),
        ("bA", [(3, 4)]),
        ("ii", [(5, 5)]),
        ("...ii -> ...i", [(2, 5, 5)]),
        (",i->i", [(), (7,)]),
        ("i,j", [(3,), (7,)]),
        ("i,i", [(33,), (33,)]),
        ("ij,j", [(5, 9), (9,)]),
        ("j,ij", [(9,), (5, 9)]),
        ("...ij,...jk", [(2, 1, 5, 7), (1, 3, 7, 9)]),
        ("ij,jk->ik", [(5, 1), (7, 9)]),
        ("ij,jk->ik", [(5, 0), (0, 9)]),
        ("abcd,dcef->feab", [(2, 3, 4, 5), (5, 4, 3, 7)]),
        ("ij,jk,kl,l->i", [(5, 6), (6, 7), (7, 8), (8,)]),
    ],
)
def test_equations(equation, shapes):
    check_einsum(equation, *(random(*shape, seed=i) for i, shape in enumerate(shapes)))


@pytest.mark.parametrize("dtype", [np.float64, np.float16, np.int8, np.uint16, np.int64, np.uint64])
def test_types(dtype):
    check_einsum("ij,kj->ik", random(5, 11, dtype=dtype), random(9, 11, dtype=dtype))


def test_integers_stay_exact():
    x = random(2, 3, 4, 5, dtype=np.int64) + 2**55
    check_einsum("nchw,c->nchw", x, np.array([3, -1, 7]))


def test_a_contraction_is_one_product_at_any_size():
    equation = "bsnh,btnh->bnts"
    model, _ = one_node("Einsum", *[random(1, 1, 1, 1)] * 2, equation=equation, symbolic=True)
    sizes = [(2, 9, 21, 3, 8), (1, 1, 1, 1, 1), (2, 0, 3, 2, 4), (2, 3, 4, 2, 0)]
    feeds = [
        {"x0": random(b, s, n, h), "x1": random(b, t, n, h, seed=1)} for b, s, t, n, h in sizes
    ]
    with recorded_plans() as plans:
        session = check(model, *feeds, oracle=by_numpy(equation))
    assert [kernel_names(waves).count("matmul") for waves in plans] == [1]
    stretched = {"x0": random(1, 5, 3, 8), "x1": random(2, 6, 3, 1)}
    np.testing.assert_allclose(
        session.run(None, stretched)[0], np.einsum(equation, *stretched.values()), atol=1e-5
    )
    with pytest.raises(Exception, match=r"Einsum node 'subject'.*axis h has the sizes 8 and 7"):
        session.run(None, {"x0": random(2, 5, 3, 8), "x1": random(2, 6, 3, 7)})


def test_constant_operand():
    x, w = random(2, 5, 8), random(3, 8, 7)
    model, feeds = one_node("Einsum", x, Fixed(w), equation="bsd,hde->bhse")
    expected = np.einsum("bsd,hde->bhse", x, w)
    np.testing.assert_allclose(nxrt_session(model).run(None, feeds)[0], expected, atol=1e-5)


@pytest.mark.parametrize(
    "seed", [*range(8), *(pytest.param(n, marks=pytest.mark.slow) for n in range(8, 24))]
)
def test_random_equations(seed):
    rng = choices.Random(seed)
    sizes = {letter: rng.choice([0, 1, 1, 2, 3, 5, 5, 9, 17][seed % 3 > 0 :]) for letter in "abcDe"}
    terms = ["".join(rng.choices("abcDe", k=rng.randrange(4))) for _ in range(rng.randint(1, 3))]
    used = sorted(set("".join(terms)))
    equation = ",".join(terms) + "->" + "".join(rng.sample(used, rng.randint(0, len(used))))
    inputs = [random(*map(sizes.get, term), dtype=np.int32, seed=i) for i, term in enumerate(terms)]
    check_einsum(equation, *inputs, symbolic=seed % 2)


def test_the_parser_agrees_with_numpy_on_any_text():
    rng, accepted = choices.Random(0), 0
    tokens = [*"aabbcA,, ", "...", "...", "->", "->", ".", "-", ">", "é", "1", "\n"]
    for _ in range(20000):
        equation = "".join(rng.choices(tokens, k=rng.randrange(7)))
        ranks = [rng.randrange(4) for _ in range(equation.partition("->")[0].count(",") + 1)]
        try:
            expected = np.einsum(
                equation.replace(" ", ""), *(np.ones((2,) * n) for n in ranks)
            ).ndim
        except ValueError:
            expected = None
        try:
            terms, output = parse_equation(equation, ranks)
        except ShapeError:
            assert expected is None, (equation, ranks)
            continue
        accepted += 1
        assert [len(term) for term in terms] == ranks
        # NumPy refuses to sum over an ellipsis; PyTorch and ORT do sum.
        sums_ellipsis = {label for term in terms for label in term if isinstance(label, int)} - set(
            output
        )
        assert expected == (None if sums_ellipsis else len(output)), (equation, ranks)
    assert accepted > 1000
