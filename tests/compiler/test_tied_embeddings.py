"""A table of embeddings that a product also multiplies by is held once."""

import numpy as np
import onnx
import pytest

import nxrt
from nxrt.compiler.cpu.tied_embeddings import FEWEST_ELEMENTS
from nxrt.epcontext import fingerprints
from tests.support import check, mixed_session, parse, random

WIDTH = 256
WORDS = FEWEST_ELEMENTS // WIDTH + 3
FEEDS = {"i": np.array([0, 17, WORDS - 1, -2])}
TABLE = random(WORDS, WIDTH)
EXACT = (TABLE.view(np.uint32) & 0xFFFF0000).view(np.float32)


def decoder(table, weights=None):
    product = "Gemm<transB = 1>(e, table)" if weights is None else "MatMul(e, w)"
    text = f"g (int64[n] i) => (e, y) {{ e = Gather(table, i)  y = {product} }}"
    return parse(text, table=table, **({} if weights is None else {"w": weights}))


def held_bytes(model):
    _, provider = mixed_session(model)
    [partition] = provider.partitions
    weights = partition._unit.weights
    arrays = [x.array for x in (*weights.entries.values(), *weights.holders.values())]
    return sum({x.ctypes.data: x.nbytes for x in arrays}.values())


@pytest.mark.parametrize(
    ("table", "is_folded", "share"),
    [(EXACT, True, 0.5), pytest.param(TABLE, False, 1, marks=pytest.mark.slow)],
)
def test_it_is_held_once_also_after_a_warm_start(monkeypatch, table, is_folded, share):
    monkeypatch.setattr(fingerprints, "FEWEST_NODES", 1)
    model = decoder(table, table.T if is_folded else None)
    for _ in ("cold", "warm"):
        assert held_bytes(model) < 1.05 * share * table.nbytes
    session = check(model, FEEDS, terms=WIDTH)
    assert session.run(None, FEEDS)[0].tobytes() == table[FEEDS["i"]].tobytes()
    with pytest.raises(Exception, match=r"Gather node.*out of range"):
        session.run(None, {"i": np.array([WORDS])})


def test_tables_that_are_small_or_differ_in_one_element_stay_apart():
    other, small = EXACT.T.copy(), EXACT[:-4]
    other[-1, -1] *= 2
    for table, weights in ((EXACT, other), (small, small.T)):
        assert held_bytes(decoder(table, weights)) >= 1.5 * table.nbytes


@pytest.mark.slow
def test_int4_codes_are_held_once():
    codes = np.random.default_rng(0).integers(0, 256, (WORDS, WIDTH // 16, 16), np.uint8)
    model = parse(
        f"""g (int64[n] i) => (e, y) {{
            e = com.microsoft.GatherBlockQuantized<block_size = 32>(table, i, scales)
            y = com.microsoft.MatMulNBits<K = {2 * WIDTH}, N = {WORDS}, block_size = 32>(
                e, w, scales) }}""",
        table=codes.reshape(WORDS, WIDTH), w=codes, scales=random(WORDS, WIDTH // 16),
    )  # fmt: skip
    assert held_bytes(model) < 1.6 * codes.nbytes
    check(model, FEEDS, terms=2 * WIDTH)


@pytest.mark.slow
@pytest.mark.parametrize("table", [TABLE, EXACT])
def test_a_compiled_model_keeps_both(tmp_path, table):
    source, compiled = tmp_path / "source.onnx", tmp_path / "compiled.onnx"
    onnx.save(decoder(table, table.T), source)
    nxrt.compile(source, compiled)
    expected = check(decoder(table, table.T), FEEDS, terms=WIDTH).run(None, FEEDS)
    for options in ({}, {"stored_code": "ignore"}):
        results = nxrt.session(compiled, **options).run(None, FEEDS)
        assert [x.tobytes() for x in results] == [x.tobytes() for x in expected]
