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
    """Resident bytes, mappings, open files and threads."""
    gc.collect()
    with open("/proc/self/statm") as statm, open("/proc/self/maps") as maps:
        memory = int(statm.read().split()[1]) * mmap.PAGESIZE, len(maps.readlines())
    return np.array([*memory, *(len(os.listdir(f"/proc/self/{x}")) for x in ("fd", "task"))])


def assert_flat(step, count):
    for _ in range(count // 5):
        step()
    before = usage()
    for _ in range(count):
        step()
    growth = usage() - before
    print(growth)
    assert (growth <= [1 << 20, 8, 0, 0]).all()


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
        ("sessions", 50),
        ("runs", 50_000),
        ("failed_runs", 4000),
        pytest.param("sessions", 1000, marks=pytest.mark.slow),
        pytest.param("runs", 1_000_000, marks=pytest.mark.slow),
    ],
)
def test_memory_is_flat(work, count):
    print(process.run(f"from {__name__} import {work}; {work}({count})"))
