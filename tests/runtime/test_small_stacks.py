"""Kernels run on threads with musl's default stack of 128 KiB, and leave nothing when those end."""

import ctypes
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from tests.abi.process import isolated
from tests.support import Fixed, assert_close, nxrt_session, on_ort, one_node, random


def on_new_thread(function, *arguments):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *arguments).result()


@isolated
def test_kernels_with_large_scratch_fit_a_small_stack():
    threading.stack_size(128 << 10)
    q, doubles = random(1, 2, 70, 256), random(90, 90, dtype=np.float64)
    codes, scales = random(64, 2, 16, dtype=np.uint8), random(128)
    bits = {"domain": "com.microsoft", "K": 64, "N": 64, "bits": 4, "block_size": 32}
    gates = [Fixed(random(1, 64, 16) / 4)] * 2
    for model, feeds in (
        one_node("Attention", q, q, q, opset=23, is_causal=1),
        one_node("MatMul", doubles, doubles),
        one_node("MatMulNBits", random(40, 64), Fixed(codes), Fixed(scales), **bits),
        one_node("LSTM", random(5, 3, 16), *gates, hidden_size=16),
    ):
        session = on_new_thread(nxrt_session, model, 1)
        assert_close(on_new_thread(session.run, None, feeds), on_ort(model, feeds))


class Mallinfo(ctypes.Structure):
    _fields_ = [(f"field{i}", ctypes.c_size_t) for i in range(10)]


def allocated_bytes():
    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = Mallinfo
    mapped, in_heaps = (getattr(mallinfo(), f"field{i}") for i in (4, 7))
    return mapped + in_heaps


@isolated
def test_a_thread_frees_its_scratch_when_it_ends():
    doubles = random(90, 90, dtype=np.float64)
    model, feeds = one_node("MatMul", doubles, doubles)
    session, before = nxrt_session(model, 1), allocated_bytes()
    for _ in range(100):
        on_new_thread(session.run, None, feeds)
    assert allocated_bytes() - before < 10 << 20
