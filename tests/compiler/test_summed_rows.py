"""Products of a small depth or of few rows run as generated loops."""

import pytest

from tests.support import check, kernel_names, on_reference, parse, random, recorded_plans


def is_tiled(model, *feed_sets):
    with recorded_plans() as plans:
        check(model, *feed_sets, oracle=on_reference)
    return "matmul" in kernel_names(plans[0])


@pytest.mark.parametrize(
    ("rows", "depth", "columns", "tiled"),
    [
        ("n", 24, 47, False),
        ("n", 25, 47, True),
        (256, 2, 17, False),
        (255, 2, 17, True),
        ("n", 2, 16, True),
        ("n", 8, 1024, False),
        ("n", 8, 1025, True),
    ],
)
def test_a_small_depth_with_many_rows(rows, depth, columns, tiled):
    text = f"g (float[{rows}, {depth}] x) => (y) {{ m = Gemm<transB = 1>(x, w, b)  y = Relu(m) }}"
    model = parse(text, w=random(columns, depth), b=random(columns))
    counts = (0, 1, 3, 301) if rows == "n" else [rows]
    assert is_tiled(model, *({"x": random(count, depth)} for count in counts)) == tiled


@pytest.mark.parametrize(("rows", "tiled"), [(1, False), (4, False), (5, True)])
@pytest.mark.parametrize("right", ["kj", "jk"])
def test_few_rows_by_a_run_time_operand(rows, right, tiled):
    inputs = f"float[n, {rows}, k] a, float[n, {right[0]}, {right[1]}] b"
    model = parse(f'g ({inputs}) => (y) {{ y = Einsum<equation = "nik,n{right}->nij">(a, b) }}')
    sizes = [{"k": 0, "j": 3}, {"k": 1, "j": 1}, {"k": 700, "j": 77}]
    feeds = ({"a": random(2, rows, n["k"]), "b": random(2, *map(n.get, right))} for n in sizes)
    assert is_tiled(model, *feeds) == tiled
