"""Attention, MultiHeadAttention and RotaryEmbedding against ORT's kernels."""

import numpy as np
import pytest

from tests.parity.sweep import (
    compare,
    difference,
    fixed,
    ort_session,
    pick,
    pin_difference,
    plain_values,
    seeded,
)
from tests.support import nxrt_session, one_node
from tests.versions import since_1_32

MICROSOFT = "com.microsoft"
LOWEST = float(np.finfo(np.float32).min)
TOLERANCES = {np.float16: (1e-2, 4e-3), np.float32: (1e-4, 1e-5), np.float64: (1e-6, 1e-7)}
slow = pytest.mark.slow
recent_masks = since_1_32("zeros for a masked row, and divides by an empty size")


def additive_mask(rng, shape, dtype=np.float32):
    """Hides some keys and some whole rows, in each of the ways that exporters do."""
    mask = plain_values(rng, shape, dtype)
    for level in (-np.inf, np.finfo(dtype).min):
        mask[rng.random(shape[:-1]) < 0.15] = level
        mask[rng.random(shape) < 0.15] = level
    return mask


def standard_case(rng, dtype, mask_type, mask_rank, cache, flat):
    batch, key_heads, groups = pick(rng, (1, 2)), 2, 2
    queries, keys, past = (pick(rng, sizes) for sizes in ((1, 1, 2, 19), (1, 3, 19), (0, 1, 6)))
    depth, width = pick(rng, (1, 8, 19)), pick(rng, (1, 5, 16))

    def tensor(heads, tokens, size):
        shape = (batch, tokens, heads * size) if flat else (batch, heads, tokens, size)
        return plain_values(rng, shape, dtype)

    total = keys + past * (cache == "past")
    shape = (pick(rng, (1, batch)), pick(rng, (1, key_heads * groups)), queries, total)[-mask_rank:]
    mask = None
    if mask_type is bool:
        mask = rng.random(shape) < pick(rng, (0.2, 0.8))
    elif mask_type:
        mask = additive_mask(rng, shape, mask_type)
    case = [tensor(key_heads * groups, queries, depth), tensor(key_heads, keys, depth)]
    case += [tensor(key_heads, keys, width), mask]
    if cache == "past":
        case += [plain_values(rng, (batch, key_heads, past, n), dtype) for n in (depth, width)]
    elif cache == "external":
        case += [None, None, rng.integers(0, keys + 1, batch)]
    return case


@recent_masks
@pytest.mark.parametrize(
    ("form", "attributes"),
    [
        ((np.float32, np.float32, 4, "past", False), {"is_causal": 1, "opset": 23}),
        *(
            pytest.param(*row, marks=slow)
            for row in [
                ((np.float32, bool, 3, "external", True), {"is_causal": 1, "softcap": 2.0}),
                ((np.float32, np.float32, 2, None, True), {"is_causal": 2, "scale": np.nan}),
                ((np.float32, None, 2, "past", True), {"is_causal": 1, "outputs": 4}),
                ((np.float32, np.float32, 3, None, False), {"outputs": 4, "mode": 3}),
                ((np.float32, bool, 2, None, False), {"outputs": 4, "mode": 1, "softcap": -2.0}),
                ((np.float16, np.float16, 4, "external", False), {"is_causal": 1}),
                ((np.float64, bool, 4, "past", False), {"is_causal": 1, "opset": 23}),
                ((np.float32, np.float32, 4, "past", True), {"opset": 25, "left_window_size": 2}),
            ]
        ),
    ],
)
def test_standard_attention(form, attributes):
    rng, attributes = seeded("Attention", attributes), {"opset": 24, "outputs": 3} | attributes
    attributes["qk_matmul_output_mode"] = attributes.pop("mode", 0)
    if form[-1]:
        attributes |= {"q_num_heads": 4, "kv_num_heads": 2}
    if form[-2] == "external":
        attributes["outputs"] = 1
    cases = [standard_case(rng, *form) for _ in range(40)]
    compare("Attention", cases, tolerance=TOLERANCES[form[0]], least=40, **attributes)


@pytest.mark.parametrize("opset", [23, pytest.param(24, marks=slow)])
def test_a_mask_of_one_column(opset):
    """Version 23 repeats it, and later ones pad it. ORT's kernel for float32 refuses it."""
    rng = seeded("one column")
    shapes = [(1, 2, 3, 8), (1, 2, 5, 8), (1, 2, 5, 8), (3, 1)]
    case = [plain_values(rng, shape, np.float64) for shape in shapes]
    compare("Attention", [case], opset=opset, tolerance=TOLERANCES[np.float64])


@slow
@recent_masks
def test_what_only_the_function_of_the_specification_takes():
    """Broadcast batches, heads and lengths, a mask that is too long, and a negative cap."""
    rng, cases = seeded("function"), []
    for _ in range(30):
        q, k, v, masks, heads, lengths = rng.integers(1, 3, 6)
        shapes = (q, 2, 3, 4), (k, 2, 5, 4), (v, heads, 5, 4), (masks, 1, 3, pick(rng, (1, 5, 7)))
        tensors = (plain_values(rng, shape) for shape in shapes)
        cases.append([*tensors, None, None, rng.integers(-1, 8, min(lengths, q))])
    compare("Attention", cases, opset=25, softcap=-2.0, is_causal=2, least=15)


@slow
def test_masked_scores_are_minus_infinity():
    """ONNX's own tests demand it."""
    case = [np.zeros((1, 1, 2, 1), np.float32)] * 3
    pin_difference(
        "Attention", case, opset=23, outputs=4, output=3, is_causal=1, qk_matmul_output_mode=2,
        ort_gives=np.float32([[[[0, LOWEST], [0, 0]]]]),
        nxrt_gives=np.float32([[[[0, -np.inf], [0, 0]]]]),
    )  # fmt: skip


@slow
def test_scores_may_pass_the_range_of_float16():
    x = np.full((1, 1, 2, 1), 300, np.float16)
    pin_difference("Attention", [x, x, x], opset=23, ort_gives=x * np.nan, nxrt_gives=x)


@slow
def test_a_nan_in_a_hidden_key_is_not_seen():
    q, k, v = (np.float32(x).reshape(1, 1, -1, 1) for x in ([1], [1, np.nan], [3, 4]))
    pin_difference(
        "Attention", [q, k, v, np.array([[True, False]])], opset=23,
        ort_gives=np.float32([[[[np.nan]]]]), nxrt_gives=np.float32([[[[3]]]]),
    )  # fmt: skip


def padding_mask(rng, form, batch, queries, keys):
    if form == "lengths":
        count = pick(rng, (batch, 2 * batch, 3 * batch + 2))
        return rng.integers(-1, keys + 3, count).astype(np.int32)
    shapes = {
        "keys": [(batch, keys), (batch, keys), (batch, 1), (1, 1)],
        "pairs": [(batch, queries, keys)],
    }
    return form and rng.integers(-1, 3, pick(rng, shapes[form])).astype(np.int32)


def multi_head_case(rng, mask, layout, biased):
    batch, queries, keys = (pick(rng, n) for n in ((0, 1, 2, 3), (0, 1, 2, 5, 19), (0, 1, 3, 19)))
    depth, past = pick(rng, (1, 8)), pick(rng, (0, 1, 6)) if "past" in layout else 0
    width = depth if "past" in layout else pick(rng, (depth, 5))
    shapes = [
        (batch, 2, keys, n) if "by head" in layout else (batch, keys, 2 * n) for n in (depth, width)
    ]
    shapes = [(batch, queries, 2 * depth), *shapes, (4 * depth + 2 * width,)]
    scores = pick(rng, (1, batch)), pick(rng, (1, 2)), queries, past + keys
    return [
        *(plain_values(rng, shape) for shape in shapes),
        padding_mask(rng, mask, batch, queries, past + keys),
        additive_mask(rng, scores) if biased else None,
        *plain_values(rng, (2 * ("past" in layout), batch, 2, past, depth)),
    ]


@recent_masks
@pytest.mark.parametrize(
    ("form", "attributes"),
    [
        (("lengths", "past", True), {"unidirectional": 1, "mask_filter_value": -3.0}),
        *(
            pytest.param(*row, marks=slow)
            for row in [
                ((None, "flat", False), {"unidirectional": 1}),
                (("keys", "flat", False), {"unidirectional": 1, "mask_filter_value": LOWEST}),
                (("pairs", "past", False), {"unidirectional": 1, "mask_filter_value": -np.inf}),
                (("keys", "by head", True), {"unidirectional": 2, "mask_filter_value": -3.0}),
                ((None, "by head, past", True), {"unidirectional": 1, "scale": -0.4}),
            ]
        ),
    ],
)
def test_multi_head_attention(form, attributes):
    rng = seeded("MultiHeadAttention", form)
    cases = [multi_head_case(rng, *form) for _ in range(80)]
    node = {"domain": MICROSOFT, "outputs": 3, "num_heads": 2, **attributes}
    compare("MultiHeadAttention", cases, tolerance=TOLERANCES[np.float32], least=20, **node)


@slow
@recent_masks
@pytest.mark.parametrize(
    ("mask", "extra", "attributes"),
    [
        ("lengths", "past", {"unidirectional": 1, "mask_filter_value": LOWEST}),
        ("keys", "bias", {"mask_filter_value": -np.inf, "qkv_hidden_sizes": [8, 8, 2]}),
        ("pairs", "bias", {"unidirectional": 1, "mask_filter_value": -3.0}),
    ],
)
def test_attention_with_weights(mask, extra, attributes):
    rng, cases = seeded("com.microsoft.Attention", mask), []
    columns = sum(attributes.get("qkv_hidden_sizes", [24]))
    for _ in range(60):
        batch, tokens, features = (pick(rng, n) for n in ((0, 1, 2, 3), (0, 1, 2, 19), (1, 7)))
        past = pick(rng, (0, 1, 6)) * (extra == "past")
        scores = pick(rng, (1, batch)), pick(rng, (1, 2)), tokens, tokens
        shapes = (batch, tokens, features), (features, columns), (columns,)
        cases.append([
            *(plain_values(rng, shape) / 2 for shape in shapes),
            padding_mask(rng, mask, batch, tokens, past + tokens),
            plain_values(rng, (2, batch, 2, past, 4)) if extra == "past" else None,
            additive_mask(rng, scores) if extra == "bias" else None,
        ])  # fmt: skip
    node = {"domain": MICROSOFT, "outputs": 1 + (extra == "past"), "num_heads": 2, **attributes}
    compare("Attention", cases, tolerance=TOLERANCES[np.float32], least=20, **node)


def test_attention_with_weights_over_a_fixed_length_of_zero():
    rng = seeded("no tokens")
    case = [plain_values(rng, shape) for shape in ((2, 0, 7), (7, 24), (24,))]
    compare("Attention", [case], symbolic=False, domain=MICROSOFT, num_heads=2)


def rotary_case(rng, rank, rotated, positions, dtype=np.float32):
    """The input, the positions and both tables. Only some of the widths of the tables fit."""
    batch, tokens, width = pick(rng, (0, 1, 2)), pick(rng, (0, 1, 5)), pick(rng, (4, 8, 9, 34))
    width -= 0 if rotated else width % 2
    columns = pick(rng, (width // 2, (rotated or width) // 2, 1))
    table = (batch, tokens) if positions is None else (12,)
    shape = (batch, tokens, 2 * width) if rank == 3 else (batch, 2, tokens, width)
    ids = None if positions is None else rng.integers(0, 8, [(), (1,), (batch, tokens)][positions])
    return plain_values(rng, shape, dtype), ids, *plain_values(rng, (2, *table, columns), dtype)


@since_1_32("RotaryEmbedding that takes the heads of a 4-D input from its shape")
@pytest.mark.parametrize(
    ("domain", "rank", "rotated", "positions", "attributes"),
    [
        (MICROSOFT, 4, 4, 2, {"num_heads": 2}),
        *(
            pytest.param(*row, marks=slow)
            for row in [
                (MICROSOFT, 3, 0, 0, {"interleaved": 1}),
                (MICROSOFT, 3, 4, 1, {"num_heads": 2, "interleaved": 2}),
                (MICROSOFT, 4, 0, 2, {"num_heads": 5}),
                ("", 3, 4, 2, {"num_heads": 2, "interleaved": 2}),
                ("", 4, 0, None, {"interleaved": 1}),
            ]
        ),
    ],
)
def test_rotary_embedding(domain, rank, rotated, positions, attributes):
    rng = seeded("RotaryEmbedding", domain, rank, rotated)
    cases = [rotary_case(rng, rank, rotated, positions) for _ in range(50)]
    cases = cases if domain else [(x, cos, sin, ids) for x, ids, cos, sin in cases]
    node = {"domain": domain, "opset": 23, "rotary_embedding_dim": rotated, **attributes}
    compare("RotaryEmbedding", cases, least=15, **node)


@slow
def test_constant_tables_as_wide_as_the_head():
    rng = seeded("wide tables")
    case = plain_values(rng, (1, 2, 3, 16)), np.int64([[0, 5, 2]]), *plain_values(rng, (2, 6, 8))
    node = {"domain": MICROSOFT, "num_heads": 2, "rotary_embedding_dim": 8}
    compare("RotaryEmbedding", fixed([case], 2, 3), symbolic=False, **node)


@slow
@since_1_32("contrib RotaryEmbedding for an odd number of channels")
@pytest.mark.parametrize("domain", ["", MICROSOFT])
def test_a_channel_without_a_partner_is_not_rotated(domain):
    """ORT leaves it unwritten."""
    rng = seeded("odd head")
    x, ids, tables = (
        plain_values(rng, (1, 2, 3, 5)),
        np.int64([[0, 5, 2]]),
        plain_values(rng, (2, 6, 2)),
    )
    case = (x, ids, *tables) if domain else (x, *tables, ids)
    model, feeds = one_node("RotaryEmbedding", *case, domain=domain, opset=23, symbolic=True)
    [got], [wanted] = (session(model).run(None, feeds) for session in (nxrt_session, ort_session))
    wanted[..., -1] = x[..., -1]
    assert difference(got, wanted) is None
