"""GroupQueryAttention with `sliding_window_cache`, whose cache holds only the latest tokens."""

import numpy as np
import onnxruntime as ort
import pytest

from tests.ops.test_group_query import step
from tests.support import assert_close, nxrt_session, on_ort, random
from tests.versions import recent_schema

pytestmark = recent_schema
WINDOW = 5
OPTIONS = {"sliding_window_cache": 1, "local_window_size": WINDOW, "do_rotary": 1}


def resident(count, capacity):
    """How many rows the schema specifies, after `count` tokens."""
    slack = capacity - WINDOW + 1
    return count - slack * -(-np.maximum(count - capacity, 0) // slack)


def run_in_place(session, feeds, caches):
    binding = session.io_binding()
    for name in ("x0", "x1", "x2", "x5", "x6"):
        binding.bind_ortvalue_input(name, ort.OrtValue.ortvalue_from_numpy(feeds[name]))
    binding.bind_output("y0")
    for i, cache in enumerate(caches):
        shared = ort.OrtValue.ortvalue_from_numpy(cache)
        binding.bind_ortvalue_input(f"x{3 + i}", shared)
        binding.bind_ortvalue_output(f"y{1 + i}", shared)
    session.run_with_iobinding(binding)
    return [binding.get_outputs()[0].numpy(), *caches]


@pytest.mark.slow
@pytest.mark.parametrize("capacity", [WINDOW, WINDOW + 3])
@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize(
    ("first", "counts"),
    [([0], [3, *[1] * 12, 2, 11, 1]), ([0, 0], [21, 1, 1]), ([4, 1], [1] * 9), ([12, 7], [1] * 5)],
)
def test_any_steps_give_orts_results_and_cache(capacity, in_place, first, counts):
    model, feeds = step(1, [1], capacity, **OPTIONS)
    session, ends = nxrt_session(model), np.array(first)
    theirs = [random(len(ends), *feeds["x3"].shape[1:], seed=seed) for seed in (0, 1)]
    is_held = np.arange(capacity)[:, None] < resident(ends, capacity)[:, None, None, None]
    ours = [np.where(is_held, cache, np.float32("nan")) for cache in theirs]
    for tokens in counts:
        ends = ends + tokens
        _, feeds = step(tokens, ends.tolist(), capacity, **OPTIONS)
        _, *theirs = wanted = on_ort(model, feeds | {"x3": theirs[0], "x4": theirs[1]})
        if in_place:
            _, *ours = got = run_in_place(session, feeds, ours)
        else:
            _, *ours = got = session.run(None, feeds | {"x3": ours[0], "x4": ours[1]})
        for entry, end in enumerate(ends):
            rows = [min(tokens, end), *[resident(end, capacity)] * 2]

            def specified(results, entry=entry, rows=rows):
                return [y[entry][..., :n, :] for y, n in zip(results, rows, strict=True)]

            assert_close(specified(got), wanted.map(specified))


def test_a_cache_smaller_than_the_window_names_the_node():
    model, feeds = step(1, [3], WINDOW - 1, **OPTIONS)
    with pytest.raises(Exception, match=r"node 'subject'.*room for a window of 5"):
        nxrt_session(model).run(None, feeds)
