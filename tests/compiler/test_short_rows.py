"""The second kernel of softmax and the norms, and the tails of short rows."""

import numpy as np
import pytest

from nxrt.shape import dim
from tests.support import check, kernel_names, parse, random, recorded_plans


@pytest.mark.parametrize("op", ["Softmax", "LogSoftmax", "Hardmax", "LpNormalization"])
def test_a_free_length_may_be_short_or_long_without_a_new_variant(op):
    model = parse(f"g (float[n, m] x) => (y) {{ y = {op}<axis = 1>(x) }}")
    shapes = [(0, 3), (1, 1), (3, 2), (1003, 5), (17, 15), (17, 16), (2, 100)]
    with recorded_plans() as plans:
        check(model, *({"x": random(*shape)} for shape in shapes))
    [[wave]] = plans
    assert kernel_names([wave]) == ["loops", "loops"]


@pytest.mark.parametrize(
    ("shape", "op"), [("n, 5", "Softmax"), ("n, m", "ArgMax<axis = 1>"), ("n, m, k", "Neg")]
)
def test_other_nests_have_one_kernel(shape, op):
    with recorded_plans() as plans:
        x = random(*(20, 5, 2)[: shape.count(",") + 1])
        check(parse(f"g (float[{shape}] x) => (y) {{ y = {op}(x) }}"), {"x": x})
    assert kernel_names(*plans) == ["loops"]


@pytest.mark.parametrize(("name", "dtype"), [("uint8", np.uint8), ("int16", np.int16)])
def test_narrow_elements_load_in_runs_of_every_length(name, dtype):
    model = parse(f"g ({name}[a, b, c] x) => (y) {{ y = Transpose<perm = [1, 0, 2]>(x) }}")
    runs = (np.arange(6 * n).reshape(2, 3, n).astype(dtype) for n in range(1, 66))
    check(model, *({"x": x} for x in runs))


@pytest.mark.parametrize(("op", "kernels"), [("Transpose(x)", 2), ("Concat<axis = 1>(x, x)", 4)])
def test_a_copy_of_free_sizes_has_a_kernel_for_short_rows(op, kernels):
    shapes = [(0, 3), (1, 77), (77, 1), (5, 6), (6, 5), (1003, 2), (2, 1003)]
    with recorded_plans() as plans:
        check(
            parse(f"g (float[n, m] x) => (y) {{ y = {op} }}"), *({"x": random(*s)} for s in shapes)
        )
    assert kernel_names(*plans) == ["loops"] * kernels


@pytest.mark.parametrize(("length", "shared"), [(4, True), (32, True), (33, False)])
def test_rows_of_a_small_fixed_length_share_an_item(length, shared):
    model = parse(f"g (float[n, {length}] x) => (y) {{ y = Add(x, b) }}", b=random(length))
    with recorded_plans() as plans:
        check(model, *({"x": random(rows, length)} for rows in (0, 1, 64, 30001)))
    [[[launch]]] = plans
    assert (dim.typical(launch.items) < 64) == shared
