"""Where a caller's buffers may lie, and the debug mode that watches ours."""

import os
import signal
import subprocess
import sys

import numpy as np
import pytest

from nxrt import primitives as p
from nxrt.ops import registry
from nxrt.options import GUARD_PAGES
from nxrt.primitives.views import buffered
from nxrt.system import IS_WINDOWS
from tests.runtime.test_inputs import block, block_by_numpy, block_feeds
from tests.support import assert_close, check, nxrt_session, on_ort, one_node, parse, random


def run_bound(session, inputs, outputs):
    """Runs on exactly the memory of these arrays."""
    binding = session.io_binding()
    for bind, arrays in ((binding.bind_input, inputs), (binding.bind_output, outputs)):
        for name, array in arrays.items():
            bind(name, "cpu", 0, array.dtype.type, array.shape, array.ctypes.data)
    session.run_with_iobinding(binding)


def unaligned(array, offset):
    room = np.zeros(array.nbytes + 8, np.uint8)[offset : offset + array.nbytes]
    room[:] = array.reshape(-1).view(np.uint8)
    return room.view(array.dtype).reshape(array.shape)


@pytest.mark.parametrize("offset", [1, 4])
def test_buffers_need_no_alignment(offset):
    feeds = block_feeds(3, 37)
    wanted = block_by_numpy(None, feeds)
    outputs = [unaligned(np.zeros_like(each), offset) for each in wanted]
    inputs = {name: unaligned(array, offset) for name, array in feeds.items()}
    run_bound(nxrt_session(block()), inputs, dict(zip(("y", "weights"), outputs, strict=True)))
    assert_close(outputs, wanted)


@pytest.mark.parametrize("shift", [0, 5, -5])
@pytest.mark.parametrize(
    "nodes", ["y = Transpose(x)", "y = MatMul(x, x)", "y = Identity(x)", "y = Softmax(x)"]
)
def test_an_output_may_overlap_an_input(nodes, shift):
    model, x = parse(f"g (float[N, N] x) => (float[N, N] y) {{ {nodes} }}"), random(70, 70)
    memory = np.zeros(x.size + 10, np.float32)
    source, target = (memory[start : start + x.size].reshape(x.shape) for start in (5, 5 + shift))
    source[...] = x
    run_bound(nxrt_session(model), {"x": source}, {"y": target})
    assert_close([target], on_ort(model, {"x": x}))


THREE_OUTPUTS = parse("""g (float[N] x, float[M] w) => (float[N] a, float[M] b, float[N] c) {
    a = Neg(x) b = Neg(w) c = Add(x, x) }""")


def run_with_outputs_at(session, **spans):
    """Each output is a slice of one array."""
    memory = np.zeros(40, np.float32)
    outputs = {name: memory[start:][: stop - start] for name, (start, stop) in spans.items()}
    x, w = random(outputs["a"].size), random(outputs["b"].size, seed=1)
    try:
        run_bound(session, {"x": x, "w": w}, outputs)
    except RuntimeError:
        assert not memory.any()
        raise
    assert_close([outputs[name] for name in "abc"], [-x, -w, x + x])


@pytest.mark.parametrize(
    ("spans", "names"),
    [
        ({"a": (0, 8), "b": (8, 11), "c": (0, 8)}, "ac"),
        ({"a": (0, 8), "b": (7, 10), "c": (20, 28)}, "ab"),
        ({"a": (20, 28), "b": (0, 3), "c": (2, 10)}, "bc"),
        ({"a": (0, 8), "b": (12, 15), "c": (10, 18)}, "bc"),
    ],
)
def test_outputs_that_overlap_are_refused_before_any_is_written(spans, names):
    session = nxrt_session(THREE_OUTPUTS)
    with pytest.raises(RuntimeError, match=f"'[{names}]' and '[{names}]' are bound to overlapping"):
        run_with_outputs_at(session, **spans)
    run_with_outputs_at(session, a=(0, 8), b=(8, 11), c=(11, 19))


def test_an_empty_output_may_lie_inside_another():
    session = nxrt_session(THREE_OUTPUTS)
    run_with_outputs_at(session, a=(0, 8), b=(3, 3), c=(8, 16))
    run_with_outputs_at(session, a=(2, 2), b=(0, 8), c=(5, 5))


def test_an_output_may_overlap_a_control_tensor():
    model = parse("""g (int64[1] start, int64[1] stop, int64[8] x) => (int64[1] y, int64[1] z) {
        y = Neg(start) squares = Mul(x, x) shifted = Add(x, y) picked = Slice(shifted, start, stop)
        z = Add(picked, y) }""")
    start, z = np.array([2]), np.array([0])
    inputs = {"start": start, "stop": np.array([3]), "x": np.arange(8) * 10}
    run_bound(nxrt_session(model), inputs, {"y": start, "z": z})
    assert (start[0], z[0]) == (-2, 16)


def test_an_update_in_place_touches_only_what_it_changes():
    model = parse("""g (float[N, 1024] x, int64[1, 1] row, float[1, 1024] new) => (float[N, 1024] y)
        { y = ScatterND(x, row, new) }""")
    script = f"""
        import ctypes, mmap
        from nxrt.jit.loader import c_function
        from tests.runtime.test_memory import *
        x = np.frombuffer(mmap.mmap(-1, 1 << 20), np.float32).reshape(-1, 1024)
        session = nxrt_session({model.SerializeToString()!r})
        protect = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_size_t] * 3)(c_function("mprotect"))
        assert protect(x.ctypes.data, 1 << 19, 0) == 0
        run_bound(session, dict(x=x, row=np.array([[200]]), new=random(1, 1024)), dict(y=x))
        assert_close([x[200:201]], [random(1, 1024)])
    """
    assert exit_status(script, "") == 0


STRAY_READ = {"win32": {0xC0000005, 0xC0000409}, "darwin": {-10}}.get(
    sys.platform, {-signal.SIGSEGV}
)
"""The exit status after an access violation (or failing to unwind one), a SIGBUS or a SIGSEGV."""


def exit_status(script, side):
    lines = "\n".join(line.strip() for line in script.splitlines())
    return subprocess.run(
        [sys.executable, "-c", lines], env=os.environ | {GUARD_PAGES: side}
    ).returncode


@pytest.mark.parametrize("side", ["after", "before"])
def test_guard_pages_change_no_result(side, monkeypatch):
    monkeypatch.setenv(GUARD_PAGES, side)
    feeds = (block_feeds(*sizes) for sizes in ((2, 5), (3, 70), (0, 2), (1, 1)))
    check(block(), *feeds, oracle=block_by_numpy)


def run_shifted(shift, source):
    """Runs a faulty Neg that reads `shift` elements beside an input, a weight or the workspace."""

    def lower(x):
        held = {"input": x, "weight": p.constant(random(5)), "workspace": buffered(x + x, 1, 1)}
        return p.narrow(held[source], 0, shift + x.size - 5, 5) + x

    registry.OPS["", "Neg"] = []
    registry.op("Neg")(lower)
    model, feeds = one_node("Neg", random(5), symbolic=True)
    nxrt_session(model).run(None, feeds)


@pytest.mark.parametrize(
    ("side", "shift", "source", "status"),
    [
        ("after", 0, "workspace", {0}),
        ("after", 1, "workspace", STRAY_READ),
        ("after", 1, "weight", STRAY_READ),
        ("before", -1, "input", STRAY_READ),
    ],
)
def test_guard_pages_stop_a_stray_read(side, shift, source, status):
    script = f"""
        import tests.runtime.test_memory as this
        if {not IS_WINDOWS}: from resource import *; setrlimit(RLIMIT_CORE, (0, 0))
        this.run_shifted({shift}, {source!r})
    """
    assert exit_status(script, side) in status


def test_guard_pages_poison_what_is_not_written(monkeypatch):
    def lower(x):
        return p.tensor.Assemble(x.dtype, x.shape, (p.narrow(x, 0, 0, 2),), ((0,),))

    monkeypatch.setenv(GUARD_PAGES, "after")
    monkeypatch.setitem(registry.OPS, ("", "Neg"), [])
    registry.op("Neg")(lower)
    model, feeds = one_node("Neg", random(5))
    assert np.isnan(nxrt_session(model).run(None, feeds)[0]).tolist() == [False] * 2 + [True] * 3


def test_an_unknown_guard_side_is_an_error(monkeypatch):
    monkeypatch.setenv(GUARD_PAGES, "1")
    with pytest.raises(Exception, match="valid values: after, before"):
        nxrt_session(one_node("Neg", random(5))[0])


@pytest.mark.slow
def test_a_tensor_of_over_two_to_the_31_elements():
    model = parse("""g (uint8[N, M] x, int64[2] rows)
        => (uint8[N, M] y, uint8[2, M] picked, uint8 top)
        { y = Add(x, x) picked = Gather(y, rows) top = ReduceMax<keepdims = 0>(x) }""")
    x = np.zeros((2**15 + 1, 2**16 + 3), np.uint8)  # Untouched pages take no memory.
    x[0, 1], x[2**15, 7], x[-1, -1] = 1, 2, 3
    y, picked, top = nxrt_session(model).run(None, {"x": x, "rows": np.array([0, -1])})
    assert (np.count_nonzero(y), y[-1, -1], top) == (3, 6, 3)
    assert_close([picked], [2 * x[[0, -1]]])
