import numpy as np
import onnxruntime as ort
import pytest

from nxrt.options import guarded_side
from tests.support import (
    Fixed,
    assert_close,
    check,
    kernel_names,
    nxrt_session,
    on_ort,
    one_node,
    random,
    recorded_plans,
)
from tests.versions import recent_schema

HEADS, KEY_HEADS, WIDTH = 6, 2, 16
slow = pytest.mark.slow


def step(tokens, ends, held, *, packed=False, dtype=np.float32, extras=(), new=None, **options):
    """A model, and feeds that bring each batch entry to `ends` tokens, from a cache of `held`."""
    batch, total = len(ends), max(ends)
    counts = (HEADS, tokens), *[(KEY_HEADS, tokens if new is None else new)] * 2
    qkv = [
        random(batch, n, h * WIDTH, dtype=dtype, seed=i + total) for i, (h, n) in enumerate(counts)
    ]
    past = [random(batch, KEY_HEADS, held, WIDTH, dtype=dtype, seed=i) for i in (4, 5)]
    angles = random(400, WIDTH // 2)
    optional = {
        "cos": Fixed(np.cos(angles).astype(dtype)) if options.get("do_rotary") else None,
        "sin": Fixed(np.sin(angles).astype(dtype)) if options.get("do_rotary") else None,
        "positions": abs(random(batch, tokens, dtype=np.int64)) if "positions" in extras else None,
        "bias": random(batch, 1, tokens, total, dtype=dtype) if "bias" in extras else None,
        "sink": Fixed(random(HEADS, dtype=dtype)) if "sink" in extras else None,
    }
    inputs = [np.concatenate(qkv, -1), None, None] if packed else qkv
    inputs += [*past, np.int32(ends) - 1, np.array(total, np.int32), *optional.values()]
    return one_node(
        "GroupQueryAttention", *inputs, outputs=3, domain="com.microsoft", symbolic=True,
        num_heads=HEADS, kv_num_heads=KEY_HEADS, **options,
    )  # fmt: skip


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"packed": True, "do_rotary": 1, "local_window_size": 5},
        {"do_rotary": 1, "rotary_interleaved": 1, "extras": ["positions", "bias"], "softcap": 2.0},
        {"extras": ["sink"], "scale": 0.4},
        pytest.param({"smooth_softmax": 1, "local_window_size": 1}, marks=slow),
        pytest.param({"dtype": np.float16, "do_rotary": 1}, marks=slow),
        pytest.param({"causal": 0}, marks=[slow, recent_schema]),
    ],
)
def test_prompts_and_steps_share_one_variant(options):
    sizes = [(19, [19, 19], 0), (1, [301, 301], 300), (1, [4, 10], 9), (5, [12], 7), (1, [1], 0)]
    cases = [step(*size, **options) for size in sizes]
    with recorded_plans() as plans:
        check(cases[0][0], *(feeds for _, feeds in cases))
    [waves] = plans
    has_sink = "sink" in options.get("extras", ()) or "smooth_softmax" in options
    assert ("attention" in kernel_names(waves)) != has_sink


def test_a_window_hides_whole_blocks_of_keys():
    sizes = [(330, [330], 0), (1, [390, 258], 389), (40, [399], 359)]
    cases = [step(*size, packed=True, do_rotary=1, local_window_size=5) for size in sizes]
    check(cases[0][0], *(feeds for _, feeds in cases))


def assert_rows_close(got, wanted, entry, counts):
    """Compares the leading rows of one batch entry. The rest are padding."""

    def valid(results):
        return [y[entry][..., :n, :] for y, n in zip(results, counts, strict=True)]

    assert_close(valid(got), wanted.map(valid))


def test_a_right_padded_prompt():
    model, feeds = step(9, [9, 4], 0, do_rotary=1, local_window_size=3)
    got, wanted = nxrt_session(model).run(None, feeds), on_ort(model, feeds)
    assert np.isfinite(got[0]).all()
    assert_rows_close(got, wanted, 0, [9] * 3)
    assert_rows_close(got, wanted, 1, [4] * 3)


@recent_schema
def test_padded_chunks_say_how_many_queries_they_hold():
    model, feeds = step(4, [9, 6], 12, do_rotary=1)
    model.graph.node[0].input.extend(["", "", "", "", "counts"])
    model.graph.input.append(model.graph.input[5])
    model.graph.input[-1].name, feeds["counts"] = "counts", np.int32([4, 2])
    got, wanted = nxrt_session(model).run(None, feeds), on_ort(model, feeds)
    assert_rows_close(got, wanted, 0, [4, 9, 9])
    assert_rows_close(got, wanted, 1, [2, 6, 6])


@slow
@recent_schema
def test_a_layer_without_keys_of_its_own():
    check(*step(1, [7], 7, new=0))


def test_a_bound_cache_is_updated_in_place():
    capacity, options = 300, {"do_rotary": 1, "local_window_size": 6}
    model, _ = step(1, [1], 0, **options)
    session = nxrt_session(model)
    caches = [np.full((2, KEY_HEADS, capacity, WIDTH), np.nan, np.float32) for _ in "kv"]
    past = [cache[:, :, :0] for cache in caches]
    for tokens, ends in [(7, [7, 7]), (1, [8, 8]), (1, [9, 5]), (1, [10, 6])]:
        _, feeds = step(tokens, ends, 0, **options)
        _, *past = wanted = on_ort(model, feeds | {"x3": past[0], "x4": past[1]})
        binding = session.io_binding()
        for name in ("x0", "x1", "x2", "x5", "x6"):
            binding.bind_ortvalue_input(name, ort.OrtValue.ortvalue_from_numpy(feeds[name]))
        binding.bind_output("y0")
        for i, cache in enumerate(caches):
            shared = ort.OrtValue.ortvalue_from_numpy(cache)
            binding.bind_ortvalue_input(f"x{3 + i}", shared)
            binding.bind_ortvalue_output(f"y{1 + i}", shared)
        session.run_with_iobinding(binding)
        held = (cache[:, :, : max(ends)] for cache in caches)
        assert_close([binding.get_outputs()[0].numpy(), *held], wanted)
        # Guard pages give each output a buffer of its own, whose unused rows are zeroed.
        for cache in caches:
            np.testing.assert_array_equal(cache[:, :, max(ends) :], 0 if guarded_side() else np.nan)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x5": np.int32([9])}, "seqlens_k must be"),
        ({"x5": np.int32([-5])}, "seqlens_k must be"),
        ({"x5": np.int32([8]), "x6": np.array(9, np.int32)}, "past_key holds fewer"),
        ({"x6": np.array(0, np.int32)}, "total_sequence_length is 0"),
    ],
)
def test_bad_lengths_name_the_node(change, message):
    model, feeds = step(1, [5], 4)
    with pytest.raises(Exception, match=f"GroupQueryAttention node 'subject'.*{message}"):
        nxrt_session(model).run(None, feeds | change)
