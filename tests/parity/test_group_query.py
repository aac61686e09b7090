"""GroupQueryAttention against ORT's kernel: prompts, padding, chunks and caches of every size."""

import numpy as np
import onnxruntime as ort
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

HEADS, KEY_HEADS, WIDTH, POSITIONS = 4, 2, 16, 400
NODE = {"domain": "com.microsoft", "outputs": 3, "num_heads": HEADS, "kv_num_heads": KEY_HEADS}
SEQLENS, TOTAL = 5, 6
slow = pytest.mark.slow
pytestmark = since_1_32("tiled kernel, and treats padding otherwise")


def inputs(rng, tokens, held, ends, total, extras=(), dtype=np.float32):
    def floats(*shape):
        return plain_values(rng, shape, dtype)

    batch, new = len(ends), 0 if "no keys" in extras else tokens
    qkv = [floats(batch, tokens, HEADS * WIDTH), *floats(2, batch, new, KEY_HEADS * WIDTH)]
    if "packed" in extras:
        qkv = [np.concatenate(qkv, -1), None, None]
    angles = floats(POSITIONS, WIDTH // 2)
    bias = floats(pick(rng, (1, batch)), pick(rng, (1, HEADS)), tokens, total)
    for level in (-np.inf, np.finfo(dtype).min):
        bias[rng.random(bias.shape[:3]) < 0.15] = level
        bias[rng.random(bias.shape) < 0.1] = level
    optional = {
        "cos": np.cos(angles),
        "sin": np.sin(angles),
        "positions": rng.integers(0, POSITIONS - tokens, (batch, tokens + rng.integers(3))),
        "bias": bias,
        "sink": floats(HEADS),
        **dict.fromkeys(("k_scale", "v_scale", "q_norm", "k_norm")),
        "counts": np.int32([rng.integers(min(tokens, end) + 1) for end in ends]),
    }
    wanted = {*extras, *(("cos", "sin") if "rotary" in extras else ())}
    rest = [x if name in wanted else None for name, x in optional.items()]
    while rest and rest[-1] is None:
        rest.pop()
    lengths = np.int32(ends) - 1, np.array(total, np.int32)
    return (*qkv, *floats(2, batch, KEY_HEADS, held, WIDTH), *lengths, *rest)


def random_step(rng):
    """Tokens, rows of the past, where each sequence ends, and the total."""
    kind, batch = pick(rng, ("prompt", "chunk", "token")), pick(rng, (1, 2, 3))
    tokens = 1 if kind == "token" else pick(rng, (2, 3, 9))
    total = tokens + (0 if kind == "prompt" else pick(rng, (0, 1, 2, 11)))
    held = pick(rng, (total - tokens, total, total + 5))
    if kind == "chunk":
        return tokens, held, [rng.integers(tokens, total + 1)], total
    return tokens, held, [pick(rng, (total, rng.integers(total) + 1)) for _ in range(batch)], total


@pytest.mark.parametrize(
    ("extras", "attributes"),
    [
        (["rotary", "positions", "bias"], {"do_rotary": 1, "local_window_size": 2}),
        pytest.param([], {}, marks=slow),
        pytest.param(["packed", "rotary"], {"do_rotary": 1, "rotary_interleaved": 1}, marks=slow),
        pytest.param(["bias"], {"softcap": 2.0, "local_window_size": 3}, marks=slow),
        pytest.param(["sink"], {"local_window_size": 2, "scale": -0.3}, marks=slow),
        pytest.param(["rotary"], {"causal": 0, "do_rotary": 2}, marks=slow),
        pytest.param(["no keys", "rotary"], {"do_rotary": 1}, marks=slow),
    ],
)
def test_random_steps(extras, attributes):
    rng = seeded("GroupQueryAttention", extras)
    cases = [inputs(rng, *random_step(rng), extras) for _ in range(60)]
    compare("GroupQueryAttention", cases, least=25, **NODE, **attributes)


@slow
def test_sequences_of_several_blocks():
    rng, extras = seeded("long"), ["bias"]
    steps = [(300, 0, [300, 40], 300), (270, 600, [3, 270], 270), (90, 700, [600], 610)]
    cases = [inputs(rng, *step, extras) for step in [*steps, (1, 599, [600, 257], 600)]]
    compare("GroupQueryAttention", cases, least=4, local_window_size=100, **NODE)


@slow
def test_random_chunks_with_padding():
    """ORT leaves the output of a padding query unwritten."""
    rng, extras = seeded("query_seqlens"), ["counts", "rotary", "positions"]
    steps = [random_step(rng) for _ in range(40)]
    cases = [inputs(rng, n, total + n, ends, total, extras) for n, _, ends, total in steps]
    model, _ = one_node("GroupQueryAttention", *cases[0], symbolic=True, do_rotary=1, **NODE)
    ours, theirs = nxrt_session(model), ort_session(model)
    for case in cases:
        feeds = one_node("GroupQueryAttention", *case)[1]
        got, wanted = ours.run(None, feeds), theirs.run(None, feeds)
        wanted[0][np.arange(case[0].shape[1]) >= case[-1][:, None]] = 0
        assert [difference(*pair) for pair in zip(got, wanted, strict=True)] == [None] * 3


@slow
def test_random_steps_in_float16():
    rng, extras = seeded("GroupQueryAttention", "float16"), ["rotary"]
    cases = [inputs(rng, *random_step(rng), extras, np.float16) for _ in range(30)]
    attributes = {"do_rotary": 1, "local_window_size": 2}
    compare("GroupQueryAttention", cases, tolerance=(1e-2, 4e-3), least=30, **NODE, **attributes)


def test_seqlens_k_may_pass_the_total_in_a_roomy_cache():
    rng, extras = seeded("roomy"), ["rotary", "positions"]
    steps = [(3, 8, [4], 3), (3, 8, [8, 2], 3), (1, 8, [5], 4), (1, 8, [8], 2), (2, 8, [7], 3)]
    cases = [inputs(rng, *step, extras) for step in [*steps, (1, 8, [5], 1)]]
    compare("GroupQueryAttention", cases, least=len(cases), do_rotary=1, **NODE)


@slow
def test_seqlens_k_of_a_fixed_batch_may_pass_the_total():
    rng = seeded("roomy batch")
    cases = [inputs(rng, 1, 8, ends, 4) for ends in ([3, 7], [8, 1], [4, 4])]
    compare("GroupQueryAttention", cases, symbolic=False, least=3, **NODE)
    compare("GroupQueryAttention", fixed(cases[:1], SEQLENS, TOTAL), **NODE)
    compare("GroupQueryAttention", [inputs(rng, 3, 8, [6], 3)], causal=0, **NODE)


def test_seqlens_k_of_a_free_batch_may_not_pass_the_total():
    case = inputs(seeded("free batch"), 1, 8, [3, 7], 4)
    model, feeds = one_node("GroupQueryAttention", *case, symbolic=True, **NODE)
    [wanted, *_] = ort_session(model).run(None, feeds | {"x6": np.array(7, np.int32)})
    pin_difference("GroupQueryAttention", case, ort_gives=wanted, nxrt_gives=Exception, **NODE)


@slow
@pytest.mark.parametrize("outputs", [1, 3])
def test_a_prompt_without_a_past(outputs):
    rng = seeded("no past")
    cases = [inputs(rng, n, 0, [n, 1], n, ["bias"]) for n in (1, 1, 1, 1, 2, 9)]
    cases = [(*case[:3], None, None, *case[5:]) for case in cases]
    compare("GroupQueryAttention", cases, least=6, **NODE | {"outputs": outputs})


@slow
def test_a_nan_in_a_query_gives_nan():
    """ORT's tiled kernel gives NaN or zeros, depending on where the NaN falls in a vector."""
    x = np.ones((1, 2, 8), np.float32)
    q = x * np.float32([[np.nan], [1]])
    case = q, x, x, None, None, np.int32([1]), np.int32([2])
    node = NODE | {"num_heads": 1, "kv_num_heads": 1}
    model, feeds = one_node("GroupQueryAttention", *case, **node)
    assert difference(nxrt_session(model).run(None, feeds)[0], q) is None


def test_a_nan_in_the_padding_of_a_prompt_reaches_no_token():
    case = inputs(seeded("padding"), 9, 0, [9, 4], 9)
    case[1][1, 4:] = case[2][1, 4:] = np.nan
    model, feeds = one_node("GroupQueryAttention", *case, symbolic=True, **NODE)
    [got, *_], [wanted, *_] = (s(model).run(None, feeds) for s in (nxrt_session, ort_session))
    assert np.isfinite(wanted).all()
    assert difference(got, wanted) is None


@pytest.mark.parametrize("dtype", [np.float32, pytest.param(np.float16, marks=slow)])
def test_a_shared_cache_keeps_its_rows_beyond_the_total(dtype):
    rng = seeded("shared")
    first = inputs(rng, 1, 1, [1], 1, dtype=dtype)
    model, _ = one_node("GroupQueryAttention", *first, symbolic=True, **NODE)
    sessions = nxrt_session(model), ort_session(model)
    for step in [(3, 300, [3, 1], 3), (1, 300, [4], 4), (1, 300, [9], 4), (2, 300, [260], 260)]:
        feeds, results = one_node("GroupQueryAttention", *inputs(rng, *step, dtype=dtype))[1], []
        for session in sessions:
            binding = session.io_binding()
            values = {name: ort.OrtValue.ortvalue_from_numpy(x.copy()) for name, x in feeds.items()}
            for name, value in values.items():
                binding.bind_ortvalue_input(name, value)
            binding.bind_output("y0")
            binding.bind_ortvalue_output("y1", values["x3"])
            binding.bind_ortvalue_output("y2", values["x4"])
            session.run_with_iobinding(binding)
            results.append(binding.copy_outputs_to_cpu())
        assert [difference(*pair) for pair in zip(*results, strict=True)] == [None] * 3
