"""Kernels run on threads with musl's default stack of 128 KiB, and leave nothing when those end."""

import ctypes
import threading
from concurrent.futures import ThreadPoolExecutor

import llvmlite.binding as llvm
import numpy as np

from nxrt.jit import loader
from nxrt.target import SCRATCH_KEY_SYMBOL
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


@isolated
def test_a_thread_frees_its_scratch_when_it_ends():
    """Later threads then get the same megabytes again."""
    doubles = random(90, 90, dtype=np.float64)
    model, feeds = one_node("MatMul", doubles, doubles)
    session = nxrt_session(model, 1)
    key = ctypes.c_int64.from_address(llvm.address_of_symbol(SCRATCH_KEY_SYMBOL))
    own_block = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 2)(loader.c_function("pthread_getspecific"))

    def run():
        session.run(None, feeds)
        return own_block(key) >> 20

    places = {on_new_thread(run) for _ in range(100)}
    assert all(places) and len(places) < 30
