import ctypes
import gc
import itertools
import os
import pickle
import re
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest

import nxrt
from nxrt.errors import NxrtError
from nxrt.extend import contract
from nxrt.system import IS_WINDOWS
from nxrt.system.libraries import LIBRARY_SUFFIX, close_library
from nxrt.tools.cli import main
from scripts import plugin_header
from tests import support
from tests.abi import process
from tests.support import assert_close, random

EXAMPLE = (process.ROOT / "examples/plugin/row_peaks.c").read_text()
HEADER = Path(nxrt.get_include(), "nxrt_plugin.h").read_text()
MODEL = support.parse("""g (float[N, M] x) => (float[N] y, int64[N] j) {
    a = Abs(x)  peak, i = example.plugin.RowPeak<scale = 2.0>(a)  y = Neg(peak)  j = Neg(i) }""")
MODEL.opset_import.append(onnx.helper.make_opsetid("example.plugin", 1))


def assert_right(session, *shape):
    x = random(*shape)
    assert_close(session.run(None, {"x": x}), [-2 * abs(x).max(1), -abs(x).argmax(1)])


def test_check_needs_a_reference_for_a_plugins_op(build):
    path = build()
    nxrt.load_plugin(path)
    found = nxrt.check(MODEL)
    assert not found and "pass references={'RowPeak': ...} to load_plugin" in " ".join(
        str(found).split()
    )
    nxrt.load_plugin(path, references={"RowPeak": lambda x, scale: (scale * x.max(1), x.argmax(1))})
    assert nxrt.check(MODEL, dims={"N": 5})
    nxrt.load_plugin(path, references={"example.plugin.RowPeak": lambda x: (x.max(1), x.argmax(1))})
    assert nxrt.check(MODEL).first_mismatch.op_type == "RowPeak"
    with pytest.raises(NxrtError, match="which 'Peak' does not"):
        nxrt.load_plugin(path, references={"Peak": max})


def test_the_command_line_loads_a_plugin(build, tmp_path, capsys):
    onnx.save(MODEL, model := tmp_path / "m.onnx")
    assert main(["run", str(model), "--strict", "--import", str(build())]) == 0
    assert "nxrt ran 4 of 4 nodes" in capsys.readouterr().out


def compile_c(source, output, *flags):
    command = [
        "cc",
        "-std=c11",
        "-Wall",
        "-Werror",
        f"-I{nxrt.get_include()}",
        *flags,
        "-o",
        output,
    ]
    subprocess.run([*command, "-x", "c", "-"], input=source, text=True, check=True)
    return output


@pytest.fixture
def build(tmp_path):
    """Builds the example, after replacing pieces of its text or the header's."""
    numbers = itertools.count()

    def build(*changes):
        source = EXAMPLE.replace('#include "nxrt_plugin.h"', HEADER) if changes else EXAMPLE
        for old, new in zip(changes[::2], changes[1::2], strict=True):
            assert old in source
            source = source.replace(old, new)
        flags = "-shared", "-Wno-unused", *([] if IS_WINDOWS else ["-fPIC", "-fvisibility=hidden"])
        return compile_c(source, tmp_path / f"lib{next(numbers)}.{LIBRARY_SUFFIX}", *flags)

    return build


def live(path):
    """The factories, providers and kernels. This keeps the library, and so its counters, loaded."""
    library = ctypes.CDLL(str(path))
    gc.collect()
    kinds = "factories", "providers", "kernels"
    return [ctypes.c_int.in_dll(library, f"live_{kind}").value for kind in kinds]


def test_the_header_is_current_and_agrees_with_ctypes(tmp_path):
    assert plugin_header.header() == HEADER
    facts = {}
    for name, struct in contract.STRUCTS.items():
        assert struct._fields_[0][0] == "struct_size"
        facts[f"sizeof({name})"] = ctypes.sizeof(struct)
        for member, _ in struct._fields_:
            facts[f"offsetof({name}, {member})"] = getattr(struct, member).offset
            facts[f"sizeof((({name} *)0)->{member})"] = getattr(struct, member).size
    prints = "".join(f'printf("%d ", (int){fact});' for fact in facts)
    source = f'#include <stdio.h>\n#include "nxrt_plugin.h"\nint main(void) {{ {prints} }}'
    printed = subprocess.check_output(compile_c(source, tmp_path / "sizes.exe"))
    assert dict(zip(facts, map(int, printed.split()), strict=True)) == facts


def test_it_runs_between_built_in_ops_and_everything_is_released(build):
    plugin = nxrt.load_plugin(path := build())
    assert (plugin.ops, live(path)) == (("example.plugin.RowPeak",), [1, 0, 0])
    first, second = support.nxrt_session(MODEL), support.nxrt_session(MODEL, optimize=True)
    assert [len(x) for x in support.assignment(first)[nxrt.get_ep_name()]] == [4]
    assert live(path) == [1, 2, 2]
    del second
    plugin.unregister()
    assert live(path) == [1, 1, 1]
    for shape in (5, 7), (0, 3), (300, 1):
        assert_right(first, *shape)
    with pytest.raises(Exception, match="not a registered function/op"):
        support.nxrt_session(MODEL)
    del first
    assert live(path) == [0, 0, 0]


def is_loaded(path):
    if IS_WINDOWS:
        return bool(ctypes.windll.kernel32.GetModuleHandleW(str(path)))
    try:
        close_library(ctypes.CDLL(path, os.RTLD_NOLOAD))
    except OSError:
        return False
    return True


def test_the_library_closes_with_its_last_session(build):
    plugin = nxrt.load_plugin(path := build())
    session = support.nxrt_session(MODEL)
    plugin.unregister()
    gc.collect()
    assert_right(session, 3, 4)
    assert is_loaded(path)
    del session
    gc.collect()
    assert not is_loaded(path)


def test_execute_runs_without_the_gil(build):
    address = ctypes.cast(ctypes.pythonapi.PyGILState_Check, ctypes.c_void_p).value
    check = f'if (((int (*)(void)){address}u)()) return nxrt_status(1, "GIL");'
    nxrt.load_plugin(build("if (rows && !columns)", f"{check} if (rows && !columns)"))
    assert_right(support.nxrt_session(MODEL), 3, 4)


ASKS = "if (inputs[0]->shape[0] < 0) return nxrt_status(NXRT_NEEDS_SIZES, 0); if (inputs[0]->rank"
OWN_SIZE = 'if (inputs[0]->shape[0] < 0) return nxrt_status(1, "symbol"); if (inputs[0]->rank'


@pytest.mark.parametrize(
    "changes",
    [
        ("if (inputs[0]->rank", ASKS),
        ("if (inputs[0]->rank", OWN_SIZE, "factory, NXRT_CAP_SYMBOLIC_SIZES", "factory, 0"),
    ],
)
def test_a_plugin_may_want_actual_sizes(build, changes):
    nxrt.load_plugin(build(*changes))
    session = support.nxrt_session(MODEL)
    for shape in (5, 7), (2, 3):
        assert_right(session, *shape)


def test_a_missing_library_is_named(tmp_path):
    with pytest.raises(NxrtError, match=r"load the plugin .*absent\.so: .*(such file|not find)"):
        nxrt.load_plugin(tmp_path / "absent.so")


FAILED_LOADS = {
    "does not export NxrtNegotiate": ("NxrtNegotiate", "Other"),
    "does not export NxrtCreateEpFactories": ("NxrtCreateEpFactories", "Other"),
    "built for another ABI": ("NxrtNumbaAbi", "Other", "*plugin = ours;", "abort();"),
    "ABI 2.0 and nxrt has 1.0, another major": ("MAJOR 1", "MAJOR 2"),
    "ABI 0.0 and nxrt has 1.0, another major": ("MAJOR 1", "MAJOR 0"),
    "ABI 1.1 and nxrt has 1.0, an older minor": ("MINOR 0", "MINOR 1"),
    "unknown capability bits 0x40": ("SYMBOLIC_SIZES 1", "SYMBOLIC_SIZES 65"),
    "NxrtNegotiate failed: the host's": ("host->struct_size <", "host->struct_size >="),
    "NxrtVersion is too short: struct_size is 8, not 24": ("{sizeof ours,", "{8,"),
    "NxrtStatus is too short": ("{sizeof(NxrtStatus),", "{16,"),
    "NxrtFactory is too short": ("= sizeof factory", "= 16"),
    "NxrtOp is too short": ("{sizeof row_peak", "{24"),
    "lacks the function create_provider": ("= create_provider", "= NULL"),
    "NxrtCreateEpFactories failed: no licence": (
        "*result = &factory;",
        'return nxrt_status(NXRT_ERROR, "no licence");',
    ),
    "unknown status code 77: odd": ("*result = &factory;", 'return nxrt_status(77, "odd");'),
    "zero devices": ("device_count = 1", "device_count = 0"),
    "defines no op": ("op_count = 1", "op_count = 0"),
    "unknown output type": ("{NXRT_FLOAT32, NXRT_INT64}", "{8, 0}"),
}


@pytest.mark.parametrize("message", FAILED_LOADS)
def test_a_failed_load_says_why_and_leaves_nothing(build, message):
    path = build(*FAILED_LOADS[message])
    assert live(path) == [0, 0, 0]
    with pytest.raises(NxrtError, match=f"load the plugin {re.escape(str(path))}: .*{message}"):
        nxrt.load_plugin(path)
    assert live(path) == [0, 0, 0]
    assert not nxrt.custom_ops.defined()


FAILED_SESSIONS = {
    "create_provider failed: busy": ("*result = &provider;", 'return nxrt_status(1, "busy");'),
    "NxrtProvider is too short": ("{sizeof provider,", "{16,"),
    "NxrtKernel is too short": ("{{sizeof(NxrtKernel),", "{{24,"),
    "declines it: RowPeak takes only float32": ("!= NXRT_FLOAT32", "!= NXRT_INT8"),
    "refuses its shapes: RowPeak takes a matrix": ("rank != 2", "rank != 3"),
    "illegal rank or size": ("= inputs[0]->shape[0]; /*", "= -9; /*"),
}


@pytest.mark.parametrize("message", FAILED_SESSIONS)
def test_a_failed_session_says_why_and_leaves_nothing(build, message):
    plugin = nxrt.load_plugin(path := build(*FAILED_SESSIONS[message]))
    try:
        nxrt.session(MODEL, support.session_options())
    except Exception as error:
        text = str(error)
    assert "RowPeak node 'rowpeak1'" in text and message in text
    plugin.unregister()
    assert live(path) == [0, 0, 0]


@pytest.mark.parametrize(
    ("code", "message"), [("NXRT_ERROR", "an empty row"), ("-5", "unknown status code -5")]
)
def test_an_error_from_execute_fails_only_that_run(build, code, message):
    nxrt.load_plugin(build('NXRT_ERROR, "an empty', f'{code}, "an empty'))
    session = support.nxrt_session(MODEL)
    with pytest.raises(Exception, match=f"RowPeak node 'rowpeak1': RowPeak failed: {message}"):
        session.run(None, {"x": np.zeros((2, 0), np.float32)})
    assert_right(session, 2, 3)


def test_it_is_explained_and_profiled(build):
    nxrt.load_plugin(path := build())
    [partition] = nxrt.explain(MODEL).partitions
    [step] = (step for step in partition.steps if "RowPeak" in step.op_types)
    assert repr(str(path)) in step.source
    assert "sret" in step.llvm_ir and "nxrt_plugin" in step.assembly
    assert "RowPeak" in str(nxrt.profile(MODEL, {"x": random(50, 50)}, runs=3).to_dict())


def test_a_compiled_model_needs_its_plugin_which_pickles(build, tmp_path):
    plugin = nxrt.load_plugin(build())
    [compiled] = nxrt.compile(MODEL, tmp_path / "compiled.onnx", embed=True)
    pickled = pickle.dumps(plugin)
    plugin.unregister()
    with pytest.raises(Exception, match=r"example\.plugin::RowPeak.*load the plugin"):
        support.nxrt_session(compiled)
    pickle.loads(pickled)
    assert_right(support.nxrt_session(compiled), 4, 5)
