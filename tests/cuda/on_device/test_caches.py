"""Caches of keys and values, with the past and the present in one buffer or in two."""

import numpy as np
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument

from tests.cuda.on_device.support import cuda_session, on_gpu, on_the_mock, sized
from tests.ops.test_group_query import KEY_HEADS, step
from tests.ops.test_windowed_cache import OPTIONS, WINDOW, resident
from tests.support import assert_close, on_ort, one_node, random
from tests.versions import recent_schema

pytestmark = pytest.mark.slow
CACHES = {"y1": "x3", "y2": "x4"}


def bound(session, feeds, shared):
    """A binding with everything on the GPU. `shared` has the input that an output overwrites."""
    binding, values = session.io_binding(), {name: on_gpu(x) for name, x in feeds.items()}
    for name, value in values.items():
        binding.bind_ortvalue_input(name, value)
    for name in (output.name for output in session.get_outputs()):
        if name in shared:
            binding.bind_ortvalue_output(name, values[shared[name]])
        else:
            binding.bind_output(name)
    return binding


def run(session, feeds, shared):
    session.run_with_iobinding(binding := bound(session, feeds, shared))
    return binding.copy_outputs_to_cpu()


def bytes_moved(driver, session, feeds, shared):
    """What a run's kernels load, and what they and its copies on the device store."""
    binding = bound(session, feeds, shared)
    driver.work.clear(), driver.copies.clear()
    session.run_with_iobinding(binding)
    binding.synchronize_outputs()
    copied = sum(size for kind, size, _ in driver.copies if kind == "within")
    return sum(x.loaded for x in driver.work), sum(x.stored for x in driver.work) + copied


@on_the_mock
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_a_step_in_place_moves_only_the_rows_that_count(dtype, driver):
    model, feeds = step(1, [96], 100, dtype=dtype)
    session, roomy = cuda_session(model), step(1, [96], 1000, dtype=dtype)[1]
    loaded, stored = bytes_moved(driver, session, feeds, CACHES)
    assert bytes_moved(driver, session, roomy, CACHES) == (loaded, stored)
    # The mask has a byte for each key.
    assert (
        bytes_moved(driver, session, step(1, [32], 100, dtype=dtype)[1], CACHES)[1] == stored - 64
    )
    cache = 2 * feeds["x3"].nbytes
    assert stored < cache // 4
    # With two buffers there is one copy, and zeros in the 4 spare rows.
    assert bytes_moved(driver, session, feeds, {})[1] == stored + cache * 104 // 100


@pytest.mark.parametrize("shared", [CACHES, {}], ids=["one buffer", "two"])
@pytest.mark.parametrize(("tokens", "ends"), [(1, [5, 2]), (3, [3, 1]), (2, [6]), (1, [7])])
def test_every_row_of_the_present(tokens, ends, shared):
    model, feeds = step(tokens, ends, 7)
    y, *expected = on_ort(model, feeds)
    results = run(cuda_session(model), feeds, shared)
    for entry, end in enumerate(ends):
        assert_close([results[0][entry, :end]], [y[entry, :end]], terms=1)
        for got, present, name in zip(results[1:], expected, CACHES.values(), strict=True):
            written = max(end, tokens)
            np.testing.assert_array_equal(got[entry, :, :written], present[entry, :, :written])
            assert not got[entry, :, written : max(ends)].any()
            rest = feeds[name][entry, :, max(ends) :] * bool(shared)
            np.testing.assert_array_equal(got[entry, :, max(ends) :], rest)


def test_padding_that_is_not_finite_is_stored_as_zero():
    model, feeds = step(3, [3, 1], 4, dtype=np.float16)
    feeds["x2"][1, 1:, :2] = np.nan, np.inf
    y, _, values = run(cuda_session(model), feeds, CACHES)
    assert np.isfinite(y).all() and not values[1, 0, 1:3, :2].any() and values[1, 0, 1:3, 2].all()


@pytest.mark.parametrize("last", [-(2**31), -5, 2**31 - 1])
def test_a_bad_length_is_an_error_and_writes_nothing_outside_the_cache(last):
    model, feeds = step(1, [5, 2], 7)
    with pytest.raises(InvalidArgument, match="seqlens_k must be"):
        cuda_session(model).run(None, feeds | {"x5": np.int32([4, last])})


@recent_schema
@pytest.mark.parametrize(("capacity", "shared"), [(WINDOW, CACHES), (WINDOW + 3, {})])
def test_a_windowed_cache_evicts_in_place(capacity, shared):
    session = cuda_session(step(1, [1], capacity, **OPTIONS)[0])
    for ends in ([capacity, capacity + 1], [30, capacity + 5]):
        model, feeds = step(1, ends, capacity, **OPTIONS)
        results, wanted = run(session, feeds, shared), on_ort(model, feeds)
        for entry, end in enumerate(ends):
            rows = resident(end, capacity)

            def specified(ys, entry=entry, rows=rows):
                return [y[entry][..., :rows, :] for y in ys]

            assert_close(specified(results), wanted.map(specified))


@pytest.mark.parametrize(("mode", "starts"), [("linear", [0, 57]), ("circular", [59, 125])])
def test_tensor_scatter_writes_only_its_update(mode, starts, driver):
    cache, update = (random(2, 2, n, 5, dtype=np.float16) for n in (60, 3))
    inputs = cache, update, np.array(starts)
    model, feeds = one_node("TensorScatter", *inputs, opset=24, symbolic=True, mode=mode)
    session, expected = cuda_session(model), on_ort(model, feeds)
    assert_close(run(session, feeds, {"y0": "x0"}), expected)
    if driver:
        assert_close(run(session, feeds, {}), expected)
        assert bytes_moved(driver, session, feeds, {"y0": "x0"})[1] < cache.nbytes // 4
    with pytest.raises(Fail, match="write index is out of range"):
        session.run(None, feeds | {"x2": np.array([-(2**40), 0])})


def test_a_step_shares_a_long_cache_among_blocks_and_its_keys_among_heads(driver):
    least = 2 * sized(8, 128)
    model, _ = step(1, [1], 1)
    session = cuda_session(model)
    for total in (least - 1, least, *sized([], [2049])):
        _, feeds = step(1, [total], total)
        if driver:
            driver.work.clear()
        assert_close(run(session, feeds, CACHES), on_ort(model, feeds))
    if driver:
        attending = max(driver.work, key=lambda x: x.loaded)
        assert attending.blocks == KEY_HEADS * 16
