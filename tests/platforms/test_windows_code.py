"""Code for Windows' calling convention, which any x86-64 system can build and call."""

import ctypes
import dataclasses

import lief
import llvmlite.binding as llvm
import numpy as np
import pytest

from nxrt import target
from nxrt.dtypes import DType
from nxrt.jit import build, loader
from nxrt.kernels.dsl.lanewise import lanewise
from nxrt.kernels.dsl.memory import load, on_stack, store
from nxrt.kernels.dsl.scratch import scratch
from nxrt.kernels.dsl.values import loop
from nxrt.kernels.math import exp
from nxrt.system.native import ABIS
from tests.kernels.math_harness import module_for

pytestmark = pytest.mark.skipif(
    not target.host().triple.startswith("x86"), reason="Windows' code is for x86-64"
)
[TRIPLE] = (triple for triple, abi in ABIS.items() if abi.system == "windows")
SAVED = range(6, 16)


def on_windows():
    return dataclasses.replace(target.host(), triple=TRIPLE)


def caller(name):
    """Holds `vectors` in the registers that a callee must save, and stores them after the call."""
    lines = [f"define i64 @{name}(ptr %f, ptr %vectors, i64 %a, i64 %b, i64 %c) {{"]
    for i in SAVED:
        lines += [
            f"%at{i} = getelementptr <2 x i64>, ptr %vectors, i64 {i - SAVED[0]}",
            f"%old{i} = load <2 x i64>, ptr %at{i}, align 8",
            f'%in{i} = call <2 x i64> asm sideeffect "", "={{xmm{i}}},0"(<2 x i64> %old{i})',
        ]
    lines.append("%result = call win64cc i64 %f(i64 %a, i64 %b, i64 %c, i64 0)")
    for i in SAVED:
        lines += [
            f'%out{i} = call <2 x i64> asm sideeffect "", "={{xmm{i}}},0"(<2 x i64> %in{i})',
            f"store <2 x i64> %out{i}, ptr %at{i}, align 8",
        ]
    module = llvm.parse_assembly("\n".join([*lines, "ret i64 %result }"]))
    code = build.object_code(module, target.host())
    return ctypes.CFUNCTYPE(*[ctypes.c_int64] * 6)(loader.load(name, code))


def test_a_kernel_takes_windows_arguments_and_saves_its_vector_registers():
    x, level = np.linspace(-3, 3, 256, dtype=np.float32), on_windows()
    symbol, module = module_for(exp, [x.dtype], x.dtype, level, 8 * level.lanes(DType.float32))
    listing = build.assembly(module.clone(), level)
    assert all(f"mm{i}" in listing for i in SAVED)
    kernel, y = loader.load(symbol, build.object_code(module, level)), np.zeros_like(x)
    call, vectors = caller("calls_as_windows"), np.arange(2 * len(SAVED))
    assert call(kernel, vectors.ctypes.data, len(x), y.ctypes.data, x.ctypes.data) == 0
    np.testing.assert_allclose(y, np.exp(x), rtol=1e-6)
    np.testing.assert_array_equal(vectors, np.arange(2 * len(SAVED)))

    careless = """define i64 @careless() {
        call void asm sideeffect "", "{xmm9}"(<2 x i64> zeroinitializer)  ret i64 0 }"""
    linux = dataclasses.replace(level, triple=next(iter(ABIS)))
    code = build.object_code(llvm.parse_assembly(careless), linux)
    call(loader.load("careless", code), vectors.ctypes.data, 0, 0, 0)
    assert not vectors[6:8].any()


def relocations_of_imports(room, count):
    @lanewise
    def shuffle(places):
        table = room(places, count)
        with loop(0, load(places)) as i:
            store(table + load(places + i), i)
        store(places, load(table + load(places)))

    def kernel(places):
        shuffle(places)
        return 0

    module = build.optimized_module(kernel, [DType.int64], 1, "f", on_windows(), framed=False)
    found = lief.ELF.parse(list(build.object_code(module, on_windows())))
    imports = (x for x in found.relocations if x.symbol.name and not x.symbol.shndx)
    return {x.symbol.name: x.type.name.removeprefix("X86_64_") for x in imports}


def test_a_frame_of_over_a_page_is_probed():
    assert relocations_of_imports(on_stack, 64) == {}
    assert relocations_of_imports(on_stack, 2048) == {"__chkstk": "PLT32"}


def test_a_kernel_reaches_its_imports_at_any_distance():
    """The linker bridges a call, but not an offset of 32 bits to a variable."""
    found = relocations_of_imports(scratch, 2048)
    assert found.pop(target.SCRATCH_KEY_SYMBOL) == "64"
    assert set(found.values()) == {"PLT32"}
