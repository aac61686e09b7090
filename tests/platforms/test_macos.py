"""What can be checked of macOS without it: the code, and Apple's headers as Zig ships them."""

import ctypes
import re
import runpy
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import lief
import llvmlite.binding as llvm
import numpy as np
import pytest

import nxrt
from nxrt import custom_ops, target
from nxrt.abi import fields
from nxrt.bytecode import State
from nxrt.dtypes import DType
from nxrt.epcontext import writer
from nxrt.extend import jit, trampoline
from nxrt.extend.calls import Layout, Operand
from nxrt.jit import build, cache, loader
from nxrt.kernels.specs.arrays import Count, TopIndices
from nxrt.kernels.specs.limits import MultiplyAdds, Reads
from nxrt.runtime import hooks
from nxrt.system import machine, native
from tests.abi.process import ROOT
from tests.extend import models
from tests.kernels.cases import CASES
from tests.kernels.test_properties import Traced
from tests.platforms import as_macos, guests
from tests.platforms.marks import only_on_linux
from tests.support import one_node, random

LEVEL = "armv8-a-dotprod"
RELOCATIONS = {
    *("ABS64", "PREL32", "PREL64", "CALL26", "JUMP26", "ADR_GOT_PAGE", "LD64_GOT_LO12_NC"),
    *("ADR_PREL_PG_HI21", "ADD_ABS_LO12_NC"),
    *(f"LDST{bits}_ABS_LO12_NC" for bits in (8, 16, 32, 64, 128)),
}
"""Those that LLVM's `RuntimeDyldELF` resolves, and that position-independent code may have."""
with_linux_tools = only_on_linux("it uses GNU's compiler and objdump")


@pytest.fixture
def level(monkeypatch):
    as_macos.retarget(monkeypatch)
    return target.LEVELS[LEVEL]


def assembly(source, level):
    return build.assembly(llvm.parse_assembly(source), level)


# The calling convention


def test_arguments_lie_where_apple_puts_them(level):
    words = ", ".join(["i64 0"] * 8)
    packed = f"define void @f(ptr %g) {{ call void %g({words}, i8 1, i32 2) ret void }}"
    variadic = "define void @f(ptr %g) { call void (i64, ...) %g(i64 0, i64 7) ret void }"
    linux = replace(level, triple="aarch64-unknown-linux-gnu")
    assert "[sp, #4]" in assembly(packed, level) and "[sp, #4]" not in assembly(packed, linux)
    assert "w1, #7" not in assembly(variadic, level) and "w1, #7" in assembly(variadic, linux)


def test_an_import_keeps_its_underscore(monkeypatch):
    """On macOS, LLVM's own search would miss it. Here it does, since the name is made up."""
    monkeypatch.setattr(native, "LINKER_DROPS_UNDERSCORE", True)
    monkeypatch.setattr(llvm, "address_of_symbol", {"_made_up": 0x1234}.get)
    for symbol in "nxrt_first_user", "nxrt_second_user":
        code = loader.assemble(f"declare void @_made_up()\n@{symbol} = constant ptr @_made_up")
        assert ctypes.c_size_t.from_address(loader.load(symbol, code)).value == 0x1234


# The machine


@pytest.fixture
def on_macos(monkeypatch):
    monkeypatch.setattr(machine, "IS_MACOS", True)
    monkeypatch.setattr(machine, "host", lambda: ("darwin", "arm64"))


@pytest.mark.usefixtures("on_macos")
@pytest.mark.parametrize(("cpus", "cores"), [(1, 1), (3, 1), (10, 5)])
def test_cores_are_counted_as_ort_counts_them(monkeypatch, cpus, cores):
    monkeypatch.setattr("os.cpu_count", lambda: cpus)
    monkeypatch.setattr("psutil.Process", object)  # It has no `cpu_affinity` there.
    monkeypatch.setattr(machine, "_cgroup_numbers", lambda *_: ())
    assert (machine.physical_cores.__wrapped__(), machine.usable_cpus()) == (cores, cpus)


@pytest.mark.usefixtures("on_macos")
@pytest.mark.parametrize("known", [{}, {b"hw.optional.arm.FEAT_DotProd": 1}])
def test_features_come_from_sysctl(monkeypatch, known):
    def sysctlbyname(name, value, size, *_):
        if name in known and size._obj.value == 4:
            value._obj.value = known[name]

    monkeypatch.setattr(machine, "libc", SimpleNamespace(sysctlbyname=sysctlbyname))
    assert machine.arm_features() == ({"neon", "dotprod"} if known else {"neon"})


@pytest.mark.usefixtures("on_macos")
@pytest.mark.skipif(sys.platform == "darwin", reason="the workflow opens the gate once it passes")
def test_macos_is_supported_behind_the_gate():
    machine.require_supported()
    assert machine.is_untried()


def test_a_wave_within_one_tick_of_the_clock_is_traced(monkeypatch):
    """Apple's ticks every 42 ns, and Windows' every 100."""
    stopped = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 3)(lambda _, time: ctypes.memset(time, 0, 16))
    address, find = ctypes.cast(stopped, ctypes.c_void_p).value, loader.c_function
    monkeypatch.setattr(loader, "c_function", lambda x: address if "clock" in x else find(x))
    model, feeds = one_node("Neg", random(5), symbolic=True)
    traced = Traced(model)
    assert traced.run(feeds)[1] == {"loops"}
    assert traced.recorder.visits[-1].waves == [1]


# Apple's headers


@pytest.fixture(scope="module")
def zig(tmp_path_factory):
    folder = tmp_path_factory.mktemp("zig")
    install = [sys.executable, "-m", "uv", "pip", "install", "--quiet", "--target", folder]
    subprocess.run([*install, "ziglang==0.17.*"], check=True)
    return folder / "ziglang"


@pytest.fixture(scope="module")
def system_symbols(zig):
    """The C names that libSystem exports."""
    return set(re.findall(r"\b_(\w+)", (zig / "lib/libc/darwin/libSystem.tbd").read_text()))


def compile_cpp(zig, folder, source, *options):
    (folder / "probe.cpp").write_text(source)
    command = [zig / "zig", "c++", "-w", "-g0", *options, "-c", "probe.cpp", "-o", "probe.o"]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


@pytest.mark.slow
@with_linux_tools
@pytest.mark.parametrize("triple", [as_macos.TRIPLE, "aarch64-unknown-linux-gnu"])
def test_the_constants_are_apples(zig, tmp_path, triple):
    abi = native.ABIS[triple]
    facts = (
        f"(MAP_PRIVATE | MAP_ANON) == {abi.private_pages}",
        f"MADV_NORMAL == {abi.use_huge_pages}",
        f"CLOCK_UPTIME_RAW == {abi.monotonic_clock}",
        f"(PROT_READ | PROT_WRITE) == {native.READ_WRITE} && PROT_NONE == {native.NO_ACCESS}",
        f"PAGE_MAX_SIZE == 16384 && {native.HUGE_PAGE_BYTES} / 2 % PAGE_MAX_SIZE == 0",
        "sizeof(timespec) == 16 && sizeof(pthread_key_t) == 8 && sizeof(fenv_t) <= 64",
        "FE_DFL_ENV == &_FE_DFL_ENV",
        "true _LIBCPP_ABI_ALTERNATE_STRING_LAYOUT",  # It compiles only if that is defined.
    )
    headers = "version", "fenv.h", "mach/vm_param.h", "pthread.h", "sys/mman.h", "time.h"
    lines = [*(f"#include <{x}>" for x in headers), *(f"static_assert({x});" for x in facts)]
    done = compile_cpp(zig, tmp_path, "\n".join(lines), "-target", "aarch64-macos")
    # Linux's three differ, which shows that the check can fail.
    assert done.stderr.count("error:") == (0 if abi.system == "macos" else 3), done.stderr
    assert (done.returncode == 0) == (abi.system == "macos")


@pytest.mark.slow
@with_linux_tools
def test_the_system_has_the_functions_that_are_called(system_symbols):
    by_executor = {word.name for word in State if word.name.islower()}
    by_python = "_FE_DFL_ENV fegetenv fesetenv malloc_size pthread_key_create sysctlbyname"
    assert {*by_executor, *by_python.split()} <= system_symbols
    assert not {"_pthread_cleanup_push", "malloc_usable_size", "getauxval"} & system_symbols


TABLE = """
#include <cstdlib>
#include <string>
#include <unordered_map>
// What the compiled part of the library would define.
template class std::basic_string<char>;
size_t std::__next_prime(size_t count) { return count | 1; }
size_t std::__hash_memory(_LIBCPP_NOESCAPE const void *, size_t size) noexcept { return size; }
void std::__libcpp_verbose_abort(const char *, ...) noexcept { abort(); }
void *operator new(size_t size) { return calloc(size, 1); }
void operator delete(void *block) noexcept { free(block); }
void operator delete(void *block, size_t) noexcept { free(block); }

struct Options { std::string path; std::unordered_map<std::string, void *> tensors; };
extern "C" Options *create() { return new Options; }
extern "C" void set_path(Options *options, char *path) { options->path = path; }
extern "C" void add(Options *options, char *name, void *x) { options->tensors.emplace(name, x); }
"""


@pytest.mark.slow
@with_linux_tools
def test_apples_strings_and_hash_tables_are_read(zig, tmp_path, monkeypatch):
    flags = "-O1", "-fPIC", "-fno-exceptions", "-D_LIBCPP_ABI_ALTERNATE_STRING_LAYOUT"
    assert (done := compile_cpp(zig, tmp_path, TABLE, *flags)).returncode == 0, done.stderr
    subprocess.run(["cc", "-shared", "probe.o", "-o", "probe.so", "-lm"], cwd=tmp_path, check=True)
    library = ctypes.CDLL(tmp_path / "probe.so")
    library.create.restype = ctypes.c_void_p
    options = ctypes.c_void_p(start := library.create())
    monkeypatch.setattr("nxrt.system.IS_MACOS", True)
    apple = runpy.run_path(ROOT / "nxrt/system/hash_tables.py")

    field = apple["STRING_LENGTH"]
    offset = fields.offset_of(start, lambda _: library.set_path(options, b"x" * 13), field, 0, 13)
    for length in 0, 1, 8, 22, 23, 256:
        library.set_path(options, b"x" * length)
        assert bool(field.from_address(start + offset).value) == bool(length)

    wanted = {b"n" * length: 1000 + length for length in (1, 8, 16, 22, 23, 24, 128, 300)}
    add = lambda _: [library.add(options, x, ctypes.c_void_p(y)) for x, y in wanted.items()]  # noqa: E731
    offset = fields.offset_of(start, add, ctypes.c_size_t, 0, len(wanted))
    assert apple["read_table"](start + offset) == wanted


# Object code


def faults_of(code, known_imports, folder):
    """What would keep an object from being linked or run on macOS."""
    guests.require(objdump := "aarch64-linux-gnu-objdump")
    (path := folder / "code.o").write_bytes(code)
    parsed = lief.ELF.parse(path)
    assert parsed.header.machine_type == lief.ELF.ARCH.AARCH64
    imports = {x.name for x in parsed.symbols if x.name and not x.shndx}
    assert imports == set(loader._imports(code))
    relocations = {x.type.name.removeprefix("AARCH64_") for x in parsed.relocations}
    listing = subprocess.check_output([objdump, "-d", "--no-show-raw-insn", path], text=True)
    assert re.search(r"\t(ret|b)\b", listing)
    # x29 must always point to a frame record, so it may only be saved, restored and set from sp.
    reserved = re.findall(r"\b[xw]18\b|\t(?!stp|ldp|stur|ldur)\w+\t[xw]29, (?!sp)", listing)
    return {*reserved, *(relocations - RELOCATIONS), *(imports - known_imports)}


def one_kernel_of_each_name(folder):
    unplanned = (  # No compiled model of their cases holds these.
        Count.unbound(dtype=DType.float32),
        TopIndices.unbound(dtype=DType.float32, largest=True),
        MultiplyAdds.unbound(streams=24),
        Reads.unbound(streams=4),
    )
    found = {kernel.name: kernel for kernel in (spec.kernel() for spec in unplanned)}

    def collect(kernels, level):
        found.update({x.name: x for x in kernels.values() if x.name not in found})
        return dict.fromkeys(kernels, b"no code")

    collector = mock.Mock(wraps=cache, object_codes=collect)
    collecting = mock.patch.multiple(writer, cache=collector, cache_for=lambda _: collector)
    with collecting, mock.patch.object(cache, "prepare"):
        for case in (x for x in CASES.values() if not found.keys() >= {*x.kernels}):
            small = {x: [n for n in y if n <= max(33, y[0])][-1] for x, y in case.sizes.items()}
            model, _ = case.build(**small)
            nxrt.compile(model, folder / "model.onnx", cpu=LEVEL, precision=case.precision)
    return found


@pytest.mark.slow
@with_linux_tools
@pytest.mark.usefixtures("int16_on_any_cpu")
def test_every_kind_of_kernel_is_fit(level, system_symbols, tmp_path):
    kernels = one_kernel_of_each_name(tmp_path)
    by_hand = {name for case in CASES.values() for name in case.kernels}
    assert kernels.keys() >= {*by_hand, "loops", "finish_tile", "compute", "run_task"}
    codes = cache.object_codes({cache.symbol_of(x, level): x for x in kernels.values()}, level)
    known = system_symbols | {target.SCRATCH_KEY_SYMBOL}
    assert not {x: y for x, code in codes.items() if (y := faults_of(code, known, tmp_path))}


@pytest.mark.slow
@with_linux_tools
def test_the_hooks_and_a_trampoline_are_fit(level, system_symbols, tmp_path):
    numbers = dict.fromkeys(("flag_offset", "latest_flag", "get_entry", "shrink"), 1 << 40)
    operands = (Operand(DType.float32, 3),) * 40
    sources = (
        hooks._SOURCE.format(key="k", key_size=2, **numbers),
        trampoline.Trampoline(Layout(operands, operands), "", None).llvm_ir(),
    )
    with mock.patch.object(loader, "runnable", lambda: [level]):
        codes = list(map(loader.assemble, sources))
    assert [faults_of(code, system_symbols, tmp_path) for code in codes] == [set()] * 2


@pytest.mark.slow
@with_linux_tools
def test_a_users_kernel_is_fit(level, system_symbols, tmp_path, monkeypatch):
    """It raises through a variadic function, and imports names that start with an underscore."""
    compiled, compile_kernel = [], jit.compile_kernel
    monkeypatch.setattr(custom_ops, "_defined", {})
    monkeypatch.setenv("NXRT_CACHE_DIR", str(tmp_path / "cache"))
    with mock.patch.object(jit, "compile_kernel") as spy:
        spy.side_effect = lambda *x: compiled.append(compile_kernel(*x)) or compiled[-1]

        @nxrt.kernel("my", "F")
        def turn(x, y):
            if x[0] > 100:
                raise ValueError("too large")
            y[0] = np.sin(x[0]) + np.cos(x[0])

        models.run("F", random(1))
    monkeypatch.setattr(jit, "host", lambda: level)
    code = jit.object_code(compiled[0], "entry", level)
    from_python = {x for x in loader._imports(code) if re.match("_?Py|nxrt_", x)}
    assert {"Py_BuildValue", "_Py_NoneStruct"} <= from_python
    assert not faults_of(code, system_symbols | from_python, tmp_path)


@pytest.mark.slow
@with_linux_tools
def test_code_for_linux_is_found_unfit(system_symbols, tmp_path):
    loads = [f"%v{i} = load volatile i64, ptr %p" for i in range(32)]
    stores = [f"store volatile i64 %v{i}, ptr %p" for i in range(32)]
    body = "\n".join([*loads, *stores, "store i64 1, ptr @own", "call void @getauxval()"])
    source = f"""@own = thread_local(initialexec) global i64 0
        declare void @getauxval()
        define void @f(ptr %p) {{ {body} ret void }}"""
    linux = replace(target.LEVELS[LEVEL], triple="aarch64-unknown-linux-gnu")
    code = build.object_code(llvm.parse_assembly(source), linux)
    faults = " ".join(faults_of(code, system_symbols, tmp_path))
    assert all(x in faults for x in ("x18", "x29", "TLS", "getauxval"))
