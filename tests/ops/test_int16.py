"""`precision=i16`: which products round their operands, and how far their results may move."""

import dataclasses

import numpy as np
import pytest

import nxrt
from nxrt import target
from nxrt.compiler.cpu.gemm.int16 import int16_speedup, round_columns
from nxrt.dtypes import DType
from nxrt.jit import build, cache
from nxrt.kernels.specs.gemm import MatmulI16
from tests.epcontext.models import load
from tests.support import (
    Fixed,
    assert_close,
    check,
    kernel_names,
    nxrt_session,
    on_ort,
    one_node,
    parse,
    random,
    recorded_plans,
)

forced = pytest.mark.usefixtures("int16_on_any_cpu")
COLUMNS = 144


def dense(weights):
    return parse(f"g (float[m, {len(weights)}] x) => (y) {{ y = MatMul(x, w) }}", w=weights)


def products_in(plans):
    names = (name for waves in plans for name in kernel_names(waves))
    return [name for name in names if name.startswith(("matmul", "winograd"))]


def multiply(a, weights, kernel="matmul_i16", **options):
    with recorded_plans() as plans:
        [y] = nxrt_session(dense(weights), precision="i16", **options).run(None, {"x": a})
    assert products_in(plans) == [kernel]
    return y


def assert_within_bound(y, a, weights, share=6e-5):
    """Errors follow the norms of the row and the column. Those that are not finite match."""
    a, weights = a.astype(np.float64), weights.astype(np.float64)
    with np.errstate(all="ignore"):
        norms = np.linalg.norm(a, axis=1)[:, None] * np.linalg.norm(weights, axis=0)
        # Not BLAS, which may skip zeros.
        wanted = np.einsum("mk,kn->mn", a, weights).astype(np.float32)
    assert_close([y], [wanted], share, terms=np.where(np.isfinite(norms), norms, 0))


@forced
@pytest.mark.parametrize("depth", [384, 385, 1001])
def test_sums_cannot_overflow_when_rows_and_columns_are_parallel(depth):
    """Cauchy-Schwarz is tight there. Each vector has its own number of equal large elements."""
    counts = np.linspace(1, depth, COLUMNS).astype(int)
    vectors = (np.arange(depth) < counts[:, None]) + np.float32(1e-9)
    vectors = (vectors * np.sign(random(depth))).astype(np.float32)
    a = np.vstack([vectors, -vectors])
    # Equal elements all round the same way, so this is the worst case of the error too.
    assert_within_bound(multiply(a, vectors.T), a, vectors.T, share=6e-4)


def test_the_codes_of_weights_keep_their_signs_and_their_bound():
    block = random(384, 64) * np.float32(10) ** np.linspace(-44, 29, 64, dtype=np.float32)
    block[:, 1], block[1:, 2], block[5:, 40], block[::3, 41] = 0, 0, 1e-30, 0
    codes, scales = round_columns(block)
    np.testing.assert_array_equal(np.sign(codes), np.sign(block))
    assert (abs(codes * scales.astype(float) - block) <= scales).all()
    longest_row = MatmulI16.left_norm + 1 + MatmulI16.most_depth**0.5 / 2
    assert longest_row < 2**15
    assert np.linalg.norm(codes.astype(float), axis=0).max() * longest_row < 2**31


@forced
@pytest.mark.parametrize("gain", [1e-42, 1e-20, 1, 1e28])
def test_rows_of_any_size_keep_their_digits(gain):
    """From zeros and subnormal numbers to the largest floats, and so for the weights."""
    sizes = np.array([0, *np.logspace(-44, 37.5, 60)])
    sizes = sizes[sizes * gain < 1e36]
    a = (random(len(sizes), 500) * sizes[:, None]).astype(np.float32)
    weights = (random(500, COLUMNS).astype(float) * gain).astype(np.float32)
    weights[:, 7] = 0
    y = multiply(a, weights)
    assert_within_bound(y, a, weights)
    assert not y[0].any()
    assert not y[:, 7].any()


@forced
def test_a_huge_block_does_not_coarsen_the_others():
    a, weights = random(5, 768), random(768, COLUMNS)
    a[:, :384] *= 1e30
    weights[:384] = 0
    assert_within_bound(multiply(a, weights), a[:, 384:], weights[384:])


@forced
def test_nan_and_infinities_give_what_float32_does():
    a, weights = random(9, 501), random(501, COLUMNS + 3)
    weights[3, :3], weights[500, -3:] = (0, 1e-30, -1e-30), (0, 1e-30, -1e-30)
    a[0, 3], a[1, 500], a[2, 499], a[3, [3, 4]], a[4, [0, 400]] = (
        np.inf,
        -np.inf,
        np.nan,
        *[np.inf] * 2,
    )
    a[5, [8, 9]], a[6] = (np.nan, np.inf), np.inf
    y = multiply(a, weights)
    assert_within_bound(y, a, weights)
    np.testing.assert_array_equal(y[0, :3], [np.nan, np.inf, -np.inf])
    np.testing.assert_array_equal(y[7:], multiply(a[7:], weights))


@forced
@pytest.mark.parametrize("odd", [np.nan, np.inf, -np.inf, 2e30])
def test_weights_that_no_scale_fits_stay_in_float32(odd):
    a, weights = random(4, 200), random(200, COLUMNS)
    weights[17, 5] = odd
    assert_within_bound(multiply(a, weights, kernel="matmul"), a, weights)


@forced
@pytest.mark.parametrize(("depth", "columns"), [(8, 2048), (512, 16)])
def test_products_that_would_not_gain_keep_their_bits(depth, columns):
    a, weights = random(7, depth), random(depth, columns)
    [wanted] = nxrt_session(dense(weights)).run(None, {"x": a})
    np.testing.assert_array_equal(multiply(a, weights, kernel="matmul"), wanted)


def test_only_cpus_that_gain_round_and_only_when_asked():
    def gaining(precision):
        cpus = (dataclasses.replace(cpu, precision=precision) for cpu in target.LEVELS.values())
        return {cpu.name for cpu in cpus if int16_speedup(cpu, 768, 1, 768) > 1}

    assert set(target.LEVELS) - gaining("i16") == {"x86-64-v4", "armv8-a", "armv8-a-dotprod"}
    assert not gaining("f32") | gaining("bf16")


@forced
def test_results_depend_neither_on_the_cores_nor_on_the_other_rows():
    a, weights = random(200, 400), random(400, 800)
    whole = multiply(a, weights, cores=1)
    assert_within_bound(whole, a, weights)
    for cores, rows in (3, 200), (24, 200), (2, 1), (2, 0):
        np.testing.assert_array_equal(multiply(a[:rows], weights, cores=cores), whole[:rows])


CONVOLUTIONS = {
    "pointwise": ((2, 96, 5, 7), (COLUMNS, 96, 1, 1), {}),
    "odd runs": ((1, 41, 9, 8), (COLUMNS, 41, 3, 3), {"strides": [2, 2], "pads": [1, 0, 1, 2]}),
    "long runs": ((2, 200, 20), (COLUMNS, 200, 3), {"strides": [2]}),
    "groups": ((1, 128, 30), (2 * COLUMNS, 64, 7), {"group": 2, "dilations": [2], "pads": [3, 3]}),
}


@forced
@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_convolutions(name):
    image, filters, attributes = CONVOLUTIONS[name]
    x, weights = random(*image), random(*filters)
    x.reshape(-1)[[70, -300]] = np.inf, np.nan
    model, feeds = one_node("Conv", x, Fixed(weights), **attributes)
    with recorded_plans() as plans:
        check(model, feeds, tolerance=6e-5, terms=weights[0].size, precision="i16")
    assert products_in(plans) == ["matmul_i16"]


@forced
@pytest.mark.slow
def test_winograd_stays_where_it_is_faster():
    model, feeds = one_node("Conv", random(1, 64, 26, 26), Fixed(random(64, 64, 3, 3)))
    with recorded_plans() as plans:
        check(model, feeds, precision="i16")
    assert products_in(plans) == ["winograd"]


@forced
@pytest.mark.slow
@pytest.mark.parametrize(
    ("left", "right", "dtype"),
    [((3, 5, 200), (3, 200, COLUMNS), np.float32), ((5, 200), (200, COLUMNS), np.float16)],
)
def test_batches_of_weights_and_halves(left, right, dtype):
    model, feeds = one_node(
        "MatMul", random(*left, dtype=dtype), Fixed(random(*right, dtype=dtype))
    )
    with recorded_plans() as plans:
        check(model, feeds, tolerance=2e-3, terms=10, precision="i16")
    assert products_in(plans) == ["matmul_i16"]


@forced
def test_explain_names_the_layers_that_round():
    text = "g (float[5, 200] x) => (y) { [wide] h = MatMul(x, w)  [thin] y = MatMul(h, v) }"
    model = parse(text, w=random(200, COLUMNS), v=random(COLUMNS, 8))
    [partition] = nxrt.explain(model, precision="i16", claim="all").partitions
    steps = {step.nodes: step.name.split()[0] for step in partition.steps}
    assert steps == {("wide",): "matmul_i16", ("thin",): "matmul"}


@forced
def test_a_compiled_model_records_the_option(tmp_path):
    a, weights = random(5, 401), random(401, COLUMNS)
    model, rounded = dense(weights), multiply(a, weights)
    [path] = nxrt.compile(model, tmp_path / "out.onnx", embed=True, precision="i16")
    for use, replanned in ("use", []), ("ignore", ["matmul_i16"]):
        with recorded_plans() as plans:
            [y] = load(path, stored_code=use).run(None, {"x": a})
        assert products_in(plans) == replanned
        np.testing.assert_array_equal(y, rounded)
    assert_close(load(path, precision="f32").run(None, {"x": a}), on_ort(model, {"x": a}))


@forced
@pytest.mark.slow
@pytest.mark.parametrize("shapes_of", ["x86-64-v4-vnni", "x86-64-v2"])
def test_the_tiles_of_other_cpus(shapes_of, monkeypatch):
    """In plain integer operations, which LLVM spells for this CPU."""
    other, cpu = target.LEVELS[shapes_of], target.host()
    shapes = {x: getattr(other, x) for x in ("vector_bytes", "tile_vectors", "tile_heights")}
    features = tuple(x for x in cpu.features if x != "sse3" and "vnni" not in x)
    changed = dataclasses.replace(cpu, features=features, **shapes)
    monkeypatch.setattr(target, "host", lambda: changed)
    a, weights = random(13, 767), random(767, 250)
    a[3, 700], a[4] = np.inf, 0
    assert_within_bound(multiply(a, weights), a, weights)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("level", "instruction"),
    [
        ("x86-64-v4-vnni", "vpdpwssd"),
        ("x86-64-v3-vnni", "vpdpwssd"),
        ("x86-64-v3", "vpmaddwd"),
        ("x86-64-v2", "pmaddwd"),
    ],
)
def test_each_level_compiles_to_its_dot_product(level, instruction):
    cpu, floats = target.LEVELS[level], DType.float32
    spec = MatmulI16.unbound(
        left=floats, right=DType.int16, dtype=floats, packed=True, vectors=cpu.tile_vectors
    )
    assert instruction in build.assembly(cache.optimized_module(spec.kernel(), cpu), cpu)
