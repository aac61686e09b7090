"""Int4 weights and a cache of keys and values."""

from unittest import mock

import numpy as np
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument

from nxrt.abi.gpu.pool import Pool
from tests.cuda.on_device.support import check, kernel_names, on_gpu, planned, sized, thorough
from tests.support import Fixed, assert_close, on_ort, one_node, parse, random

BLOCK = 16


def int4(columns, depth, seed=0):
    blocks = -(-depth // BLOCK)
    codes = np.random.default_rng(seed).integers(0, 256, (columns, blocks, BLOCK // 2), np.uint8)
    return codes, random(columns, blocks, seed=seed) / 16


def n_bits(depth, columns, *zeros):
    constants = map(Fixed, (*int4(columns, depth), *zeros))
    attributes = {"K": depth, "N": columns, "bits": 4, "block_size": BLOCK}
    return one_node(
        "MatMulNBits",
        random(1, depth),
        *constants,
        domain="com.microsoft",
        symbolic=True,
        **attributes,
    )[0]


def test_int4_weights_stay_packed():
    depth, columns = sized((32, 9), (96, 70))
    model = n_bits(depth, columns, np.full((columns, depth // BLOCK // 2), 0x97, np.uint8))
    with mock.patch.object(Pool, "reserve", autospec=True, side_effect=Pool.reserve) as reserve:
        session, [partition] = planned(model)
    for rows in (1, 9):
        feeds = {"x0": random(rows, depth)}
        assert_close(session.run(None, feeds), on_ort(model, feeds))
    assert set(kernel_names([partition])) == {"few_rows", "tiled"}
    assert 0 < sum(call.args[1] for call in reserve.call_args_list) < depth * columns


@thorough
def test_int4_weights_with_a_partial_block():
    check(n_bits(37, 3, np.full((3, 2), 0x97, np.uint8)), {"x0": random(2, 37)})


def decoder():
    def product(name, x, columns):
        attributes = f"K = 32, N = {columns}, bits = 4, block_size = {BLOCK}"
        return f"{name} = com.microsoft.MatMulNBits<{attributes}>({x}, {name}_codes, {name}_scales)"

    weights = {}
    for seed, (name, columns) in enumerate({"qkv": 64, "out": 32}.items()):
        weights[f"{name}_codes"], weights[f"{name}_scales"] = int4(columns, 32, seed)
    angles = np.outer(np.arange(8), 0.5 ** np.arange(8)).astype(np.float32)
    return parse(
        f"""g (int64[1, n] ids, float[1, 1, p, 16] pk, float[1, 1, p, 16] pv, int32[1] last,
               int32 total) => (float[1, n, 32] y, float[1, 1, t, 16] k, float[1, 1, t, 16] v) {{
        x = Gather(table, ids)
        normed = SimplifiedLayerNormalization(x, gain)
        {product("qkv", "normed", 64)}
        heads, k, v = com.microsoft.GroupQueryAttention<num_heads = 2, kv_num_heads = 1,
            do_rotary = 1>(qkv, , , pk, pv, last, total, cos, sin)
        {product("out", "heads", 32)}
        y = Add(x, out) }}""",
        table=random(10, 32), gain=random(32), cos=np.cos(angles), sin=np.sin(angles), **weights,
    )  # fmt: skip


def step_feeds(ids, total, keys, values):
    lengths = {"last": np.array([total - 1], np.int32), "total": np.array(total, np.int32)}
    return {"ids": np.array([ids]), "pk": keys, "pv": values, **lengths}


@thorough
def test_a_decoder_with_int4_weights_is_claimed_whole():
    model = decoder()
    session, [partition] = planned(model)
    assert "attention" in kernel_names([partition])
    cache = [random(1, 1, 0, 16)] * 2
    for ids, total in (([3, 1], 2), ([4], 3)):
        feeds = step_feeds(ids, total, *cache)
        results = session.run(None, feeds)
        assert_close(results, on_ort(model, feeds))
        cache = results[1:]
    with pytest.raises(InvalidArgument, match="seqlens_k must be"):
        session.run(None, feeds | {"last": np.array([1000], np.int32)})

    # One buffer on the GPU as both the past and the present.
    roomy = [np.pad(x, [(0, 0), (0, 0), (0, 2), (0, 0)], constant_values=7) for x in cache]
    feeds, binding = step_feeds([5], 4, *roomy), session.io_binding()
    values = {name: on_gpu(array) for name, array in feeds.items()}
    for name, value in values.items():
        binding.bind_ortvalue_input(name, value)
    binding.bind_output("y")
    binding.bind_ortvalue_output("k", values["pk"])
    binding.bind_ortvalue_output("v", values["pv"])
    session.run_with_iobinding(binding)
    y, *present = binding.copy_outputs_to_cpu()
    assert_close([y, *(x[:, :, :4] for x in present)], on_ort(model, step_feeds([5], 4, *cache)))
    assert [x[0, 0, 4].tolist() for x in present] == [[7] * 16] * 2
