"""Kernels reach their constants with offsets of 32 bits, wherever the system has room for them."""

import ctypes
import mmap

import llvmlite.binding as llvm
import numpy as np

from nxrt import target
from nxrt.jit import build, loader
from nxrt.kernels.math import exp
from tests.abi.process import isolated
from tests.kernels.math_harness import module_for
from tests.platforms.marks import only_on_linux


def reserve(size):
    libc = ctypes.CDLL(None)
    libc.mmap.restype = ctypes.c_size_t
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
    return libc.mmap(None, ctypes.c_size_t(size), 0, flags, -1, ctypes.c_size_t(0))


def leave_one_page_far_from_any_other():
    """As the weights of a large model might. New mappings take the highest gap that fits."""
    page, wall = reserve(mmap.PAGESIZE), reserve(8 << 30)
    for size in (1 << 20, mmap.PAGESIZE):
        while reserve(size) > wall:
            pass
    ctypes.CDLL(None).munmap(ctypes.c_size_t(page), ctypes.c_size_t(mmap.PAGESIZE))


@only_on_linux("the test shapes the address space by the order in which Linux fills it")
@isolated
def test_code_and_constants_stay_together_around_a_large_mapping():
    level, x = target.host(), np.linspace(-3, 3, 64, dtype=np.float32)
    modules = [module_for(exp, [x.dtype], x.dtype, level, 4) for _ in range(2)]
    first, second = [(symbol, build.object_code(module, level)) for symbol, module in modules]
    loader.load(*first)
    leave_one_page_far_from_any_other()
    kernel, y = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 5)(loader.load(*second)), np.zeros_like(x)
    assert kernel(len(x), y.ctypes.data, x.ctypes.data, 0) == 0
    np.testing.assert_allclose(y, np.exp(x), rtol=1e-6)


SMALL = """
@wide = internal constant [8 x i64] zeroinitializer, align 64
@odd = internal constant [{size} x i8] c"{text}", align 1
declare i64 @strnlen(ptr, i64)
define i64 @{name}(i1 %which) {{
    %text = select i1 %which, ptr @wide, ptr @odd
    %length = call i64 @strnlen(ptr %text, i64 {size})
    ret i64 %length
}}"""


@isolated
def test_many_small_objects_load_at_once():
    sizes, codes = np.random.default_rng(0).integers(1, 400, 300).tolist(), {}
    for number, size in enumerate(sizes):
        text = SMALL.format(name=f"small{number}", size=size, text="x" * size)
        codes[f"small{number}"] = build.object_code(llvm.parse_assembly(text), target.host())
    loader.load_all(codes)
    signature = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_bool)
    assert [signature(loader.address(name))(False) for name in codes] == sizes
