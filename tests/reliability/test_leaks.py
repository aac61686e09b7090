"""Memory stays flat over many sessions and many runs."""

import gc
import mmap
import os

import numpy as np
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import Fail

from tests.abi import process
from tests.support import nxrt_session, parse, random

MODEL = parse(
    """g (float[N, 64] x, int64[1] row) => (float[1, 64] y) {
        p = MatMul(x, w) s = Softmax(p) y = Gather(s, row) }""",
    w=random(64, 64),
)
FEEDS = {"x": random(2, 64), "row": np.array([1])}


def usage():
    gc.collect()
    with open("/proc/self/statm") as statm, open("/proc/self/maps") as maps:
        return {
            "resident bytes": int(statm.read().split()[1]) * mmap.PAGESIZE,
            "mappings": len(maps.readlines()),
            "open files": len(os.listdir("/proc/self/fd")),
            "objects": len(gc.get_objects()),
        }


def assert_flat(step, count):
    """The allowances do not grow with the count. They cover the allocators' own slack."""
    allowed = {"resident bytes": 4 << 20, "mappings": 8, "open files": 0, "objects": 20}
    for _ in range(count // 10):
        step()
    before = usage()
    for _ in range(count):
        step()
    growth = {name: value - before[name] for name, value in usage().items()}
    print(growth)
    assert all(growth[name] <= allowed[name] for name in allowed)


def sessions(count):
    assert_flat(lambda: nxrt_session(MODEL).run(None, FEEDS), count)


def runs(count):
    session = nxrt_session(MODEL)
    assert_flat(lambda: session.run(None, FEEDS), count)


def failed_runs(count):
    session = nxrt_session(MODEL)

    def fail():
        with pytest.raises(Fail, match="out of range"):
            session.run(None, FEEDS | {"row": np.array([2])})

    assert_flat(fail, count)


@pytest.mark.parametrize(
    ("work", "count"),
    [
        ("sessions", 30),
        ("runs", 20_000),
        ("failed_runs", 2000),
        pytest.param("sessions", 1000, marks=pytest.mark.slow),
        pytest.param("runs", 1_000_000, marks=pytest.mark.slow),
    ],
)
def test_memory_is_flat(work, count):
    print(process.run(f"from {__name__} import {work}; {work}({count})"))
