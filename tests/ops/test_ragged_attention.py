"""Packed and paged attention, against a plain reading of the schemas: ORT has no CPU kernel."""

import copy
import itertools

import ml_dtypes
import numpy as np
import pytest

from nxrt.compiler.launch import closures_in
from nxrt.jit import cache
from nxrt.target import LEVELS
from tests.comparison import a_reference
from tests.ops.stateful_support import build, offsets_of, prepare, run, run_in_place
from tests.ops.test_stateful import NET, net
from tests.support import (
    ORT_RELEASE,
    assert_close,
    nxrt_session,
    on_ort,
    one_node,
    random,
    recorded_plans,
)

slow = pytest.mark.slow
recent = pytest.mark.skipif(ORT_RELEASE < 32, reason="this schema is that of ORT 1.32")
PACKED, PAGED = "PackedMultiHeadAttention", "PagedAttention"


def attention(q, k, v, bias=0.0, scale=None, softcap=0.0, sinks=None):
    """One sequence, as `[tokens, heads, width]`, in float64."""
    k, v = (x.astype(float).repeat(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = np.einsum("qhd,khd->hqk", q.astype(float), k) * (scale or q.shape[2] ** -0.5)
    weights = np.exp((np.tanh(scores / softcap) * softcap if softcap else scores) + bias)
    totals = weights.sum(2, keepdims=True)
    totals += 1e-300 if sinks is None else np.exp(sinks.astype(float))[:, None, None]
    return np.einsum("hqk,khd->qhd", weights / totals, v).reshape(len(q), v.shape[1] * v.shape[2])


def padding_of(lengths):
    is_padding = np.arange(max(lengths)) >= np.array(lengths)[:, None]
    order = np.argsort(is_padding.ravel(), kind="stable").astype(np.int32)
    return {"token_offset": order.reshape(is_padding.shape), "offsets": offsets_of(lengths)}


def packed(lengths=(70, 1, 0, 19), dtype=np.float32, depth=20, width=11, **changes):
    sizes = {"query": depth, "key": depth, "value": width}
    parts = {
        n: random(sum(lengths), 3 * sizes[n], dtype=dtype, seed=len(n) + i)
        for i, n in enumerate(sizes)
    }
    return parts | padding_of(lengths) | {"num_heads": 3} | changes


@a_reference
def packed_reference(given):
    query, offsets = given["query"], given["offsets"]
    parts = [given[name].astype(float) for name in ("query", "key", "value")]
    if "bias" in given:
        biases = np.split(given["bias"], [query.shape[1], 2 * query.shape[1]])
        parts = [x + bias for x, bias in zip(parts, biases, strict=True)]
    parts = [x.reshape(len(x), 3, -1) for x in parts]
    batch, longest = given["token_offset"].shape
    biases = np.broadcast_to(given.get("attention_bias", 0), (batch, 3, longest, longest))
    rows = [
        attention(*(x[a:b] for x in parts), bias[:, : b - a, : b - a], given.get("scale"))
        for (a, b), bias in zip(itertools.pairwise(offsets), biases, strict=True)
    ]
    return [np.concatenate(rows).astype(query.dtype)]


@pytest.mark.parametrize(
    "given",
    [
        packed(bias=random(153), scale=0.1),
        packed(attention_bias=random(4, 1, 70, 70)),
        pytest.param(packed(attention_bias=random(1, 3, 70, 70)), marks=slow),
        pytest.param(packed(dtype=np.float16), marks=slow),
        pytest.param(packed((40, 3), depth=512, width=512), marks=slow),
    ],
)
def test_packed_heads(given):
    assert_close(run(PACKED, given), packed_reference(given))


def test_packed_qkv_of_any_lengths_in_one_session():
    session, rng = None, np.random.default_rng(0)
    for lengths in [(1,), (64, 64), (128, 0, 129), *(rng.integers(1, 99, n) for n in range(1, 9))]:
        given = packed(lengths, depth=16, width=16)
        qkv = np.stack([given[n].reshape(-1, 3, 16) for n in ("query", "key", "value")], 2)
        model, feeds = build(
            PACKED, given | {"query": qkv, "key": None, "value": None}, symbolic=True
        )
        session = session or nxrt_session(model)
        assert_close(session.run(None, feeds), packed_reference(given))


def test_packed_attention_equals_orts_attention_on_the_padded_batch():
    lengths, x = (9, 2, 21), random(3, 21, 14)
    weights, bias, logits = random(14, 44) / 4, random(44), random(3, 2, 21, 21)
    options = {"num_heads": 2, "qkv_hidden_sizes": [16, 16, 12]}
    inputs = x, weights, bias, np.int32(lengths), None, logits
    padded = on_ort(*one_node("Attention", *inputs, domain="com.microsoft", **options))
    real = np.arange(21) < np.array(lengths)[:, None]
    given = {"x": x[real], "weights": weights, "bias": bias, "attention_bias": logits}
    results = run("PackedAttention", given | padding_of(lengths) | options)
    assert_close(results, padded.map(lambda ys: [ys[0][real]]))


def test_bad_packing_names_the_node():
    given = packed((3, 2))
    session = nxrt_session(build(PACKED, given)[0])
    for change, message in [
        ({"offsets": np.int32([0, 9, 5])}, "must start at 0"),
        ({"offsets": np.int32([0, 5, 5])}, "token_offset must describe"),
        ({"token_offset": np.int32([[0, 1, 2], [4, 5, 3]])}, "token_offset must describe"),
    ]:
        with pytest.raises(Exception, match=f"{PACKED} node 'subject'.*{message}"):
            session.run(None, build(PACKED, given | change)[1])


def paged(lengths=(1, 37, 0, 2), pasts=(70, 21, 5, 0), dtype=np.float16, page=8, **changes):
    """Slots that hold no token hold NaN, and so spoil any result that they reach."""
    tokens, batch = sum(lengths), len(lengths)
    most = (max(np.add(lengths, pasts)) + page - 1) // page + 1
    table = np.random.default_rng(0).permutation(batch * most).reshape(batch, most)
    caches = [random(batch * most, page, 2, 20, dtype=dtype, seed=seed) for seed in (0, 1)]
    for blocks, past in zip(table, pasts, strict=True):
        unused = np.arange(past, most * page)
        for held in caches:
            held[blocks[unused // page], unused % page] = np.nan
    table[:, -1] = 10**6
    return {
        "query": random(tokens, 120, dtype=dtype),
        "key": random(tokens, 40, dtype=dtype),
        "value": random(tokens, 40, dtype=dtype, seed=1),
        "key_cache": caches[0],
        "value_cache": caches[1],
        "offsets": offsets_of(lengths),
        "pasts": np.int32(pasts),
        "table": table.astype(np.int32),
        "num_heads": 6,
        "kv_num_heads": 2,
    } | changes


def prepared_heads(x, gain, positions, given):
    dtype, x = x.dtype, x.astype(float).reshape(len(x), -1, 20)
    if gain is not None:
        x = x / np.sqrt((x * x).mean(2, keepdims=True) + 1e-6) * gain
    if given.get("do_rotary"):
        cos, sin = (given[name][positions, None].astype(float) for name in ("cos", "sin"))
        half = np.arange(cos.shape[2])
        pairs = (
            (2 * half, 2 * half + 1)
            if given.get("rotary_interleaved")
            else (half, half + len(half))
        )
        i, j = np.add(pairs, given.get("rotary_offset", 0))
        x[..., i], x[..., j] = x[..., i] * cos - x[..., j] * sin, x[..., i] * sin + x[..., j] * cos
    return x.astype(dtype)


@a_reference
def paged_reference(given):
    offsets, pasts, table = given["offsets"], given["pasts"], given["table"]
    keys, values = given["key_cache"].copy(), given["value_cache"].copy()
    owners, page = np.repeat(np.arange(len(pasts)), np.diff(offsets)), keys.shape[1]
    positions = np.arange(len(owners)) - offsets[owners] + pasts[owners]
    q = prepared_heads(given["query"], given.get("q_norm"), positions, given)
    k = prepared_heads(given["key"], given.get("k_norm"), positions, given)
    slots = given.get("slots", table[owners, positions // page] * page + positions % page)
    for slot, key, value in zip(slots, k, given["value"].reshape(k.shape), strict=True):
        if slot >= 0:
            keys[divmod(slot, page)], values[divmod(slot, page)] = key, value
    rows, window = [], given.get("local_window_size", np.inf)
    for (a, b), past, blocks in zip(itertools.pairwise(offsets), pasts, table, strict=True):
        seen = np.array([n for n in range(past + b - a) if blocks[n // page] >= 0], int)
        ahead, where = positions[a:b, None] - seen, (blocks[seen // page], seen % page)
        visible = (ahead < window) & ((ahead >= 0) | (not given.get("is_causal", 1)))
        options = {name: given[name] for name in ("scale", "softcap", "sinks") if name in given}
        mask = np.where(visible, 0, -np.inf)
        rows.append(attention(q[a:b], keys[where], values[where], mask, **options))
    return [np.concatenate(rows).astype(q.dtype), keys, values]


def halves(**shapes):
    return {
        name: random(*shape, dtype=np.float16, seed=i)
        for i, (name, shape) in enumerate(shapes.items())
    }


ROTARY = {"do_rotary": 1, **halves(cos=(80, 4), sin=(80, 4))}


@recent
@pytest.mark.parametrize(
    "given",
    [
        paged(),
        paged(is_causal=0),
        paged(local_window_size=5, scale=0.4),
        paged(is_causal=0, local_window_size=4, metadata=np.int32([0, 0])),
        paged(**ROTARY, **halves(sinks=(6,), q_norm=(20,), k_norm=(20,))),
        pytest.param(paged(**ROTARY, rotary_interleaved=1, rotary_offset=8), marks=slow),
        pytest.param(paged(softcap=1.5), marks=slow),
        pytest.param(paged(dtype=ml_dtypes.bfloat16), marks=slow),
    ],
)
def test_paged(given):
    tolerance = 2e-3 if given["query"].dtype == np.float16 else 1e-2
    assert_close(run(PAGED, given), paged_reference(given), tolerance)


@recent
def test_packed_qkv_with_a_slot_mapping():
    given = paged((1, 2), (9, 3))
    given["key_cache"], given["value_cache"] = halves(k=(6, 8, 2, 20), v=(6, 8, 2, 20)).values()
    given["slots"] = np.int32([given["table"][0, 1] * 8 + 1, -1, 47])
    qkv = np.concatenate([given[name] for name in ("query", "key", "value")], 1)
    model, feeds = build(PAGED, given | {"query": qkv, "key": None, "value": None})
    session = nxrt_session(model)
    assert_close(session.run(None, feeds), paged_reference(given))
    for slot in (-2, 48):
        with pytest.raises(Exception, match=r"node 'subject'.*slot_mapping names a slot"):
            session.run(None, feeds | {"x10": np.int32([0, 1, slot])})


@recent
def test_any_batch_and_unmapped_pages_in_one_session():
    session, rng = None, np.random.default_rng(0)
    for batch, page in itertools.product((1, 2, 7), (1, 5, 16, 256)):
        lengths = rng.choice([1, 1, 2, 3, 22, 50], batch)
        given = paged(lengths, rng.integers(0, 150, batch), page=page, local_window_size=60)
        given["table"][rng.random(given["table"].shape) < 0.3] = -1
        model, feeds = build(PAGED, given, symbolic=True)
        session = session or nxrt_session(model)
        assert_close(session.run(None, feeds), paged_reference(given))


@recent
def test_bound_caches_are_updated_in_place():
    given = paged((5, 3), (0, 9))
    session = nxrt_session(build(PAGED, given, symbolic=True)[0])
    for _ in range(2):
        wanted = paged_reference(copy.deepcopy(given))
        y = run_in_place(session, build(PAGED, given)[1], {"y1": "x3", "y2": "x4"})
        assert_close([y, given["key_cache"], given["value_cache"]], wanted)
        given["pasts"] += np.int32([5, 3])


@recent
def test_a_step_without_tokens_keeps_the_caches():
    given = paged((0, 0), (9, 3))
    y, *caches = run(PAGED, given, symbolic=True)
    assert y.shape == (0, 120)
    assert_close(caches, [given["key_cache"], given["value_cache"]], tolerance=0)


@recent
def test_bad_pages_name_the_node():
    given = paged((1, 2), (9, 3))
    session = nxrt_session(build(PAGED, given, symbolic=True)[0])
    for change, message in [
        ({"offsets": np.int32([0, 4, 3])}, "must start at 0"),
        ({"pasts": np.int32([-1, 3])}, "past_seqlens is negative"),
        ({"pasts": np.int32([9, 2**31 - 1]), "table": np.zeros((2, 3), np.int32)}, "outgrows"),
        ({"table": np.int32([[0, 6], [1, 2]])}, "block_table names a block"),
        ({"table": np.int32([[0, 1], [-2, 2]])}, "block_table names a block"),
    ]:
        with pytest.raises(Exception, match=f"{PAGED} node 'subject'.*{message}"):
            session.run(None, build(PAGED, given | change)[1])
    assert_close(session.run(None, build(PAGED, given)[1]), paged_reference(given))


@recent
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"k_quant_type": "PER_TENSOR"}, "attribute 'k_quant_type'"),
        ({"kv_cache_layout": "LATENT", "outputs": 2}, "attribute 'kv_cache_layout'"),
        ({"v_scale": np.float32([1])}, "input 'v_scale'"),
        ({"v_cache_dtype": "int4"}, "attribute 'v_cache_dtype'"),
        ({"outputs": 1}, "add key_cache_out and value_cache_out"),
    ],
)
def test_what_cannot_run_is_declined_by_name(change, message):
    with pytest.raises(Exception, match=message):
        prepare(build(PAGED, paged(**change))[0])


@slow
@recent
@pytest.mark.parametrize("level", ["x86-64-v2", "x86-64-v4", "armv8-a"])
def test_the_kernels_build_for_other_cpus(level):
    with recorded_plans() as plans:
        nxrt_session(build(PAGED, paged())[0])
        nxrt_session(build(NET, net())[0])
    launches = (launch for waves in plans for wave in waves for launch in wave)
    kernels = {c.kernel for launch in launches for c in closures_in(launch.closure)}
    own = [kernel for kernel in kernels if not kernel.source]
    assert len(own) == 4
    for kernel in own:
        assert cache.object_code(kernel, LEVELS[level])
