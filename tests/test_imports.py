"""What the package imports, and when. import-linter holds the order of the folders."""

import ast
import functools
from pathlib import Path

import nxrt

ROOT = Path(nxrt.__file__).parents[1]
FILES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in (ROOT / "nxrt").rglob("*.py")
}
CUDA = {"cuda", "numba.cuda", "numba_cuda"}
NOT_AT_A_WARM_START = CUDA | {"numba", "onnx", "google", "ml_dtypes", "rich"}
COMPILER = "nxrt.primitives"
"""Every op and pass imports this. A compiled model loads without them, so they count as heavy."""
HEAVY = NOT_AT_A_WARM_START | {"onnxruntime", "llvmlite", "cryptography", "openvino", COMPILER}
HEAVY |= {"multiprocessing", "nxrt.shape", "psutil", "importlib.metadata"}
PLUGIN = {"nxrt.abi.factory", "nxrt.abi.gpu.backend", "nxrt.runtime.cuda"}
"""A session that starts in the background gives its first result without these."""


def imports_in(node, is_deferred=False):
    """Each module that is imported at run time, its line, and whether that is in a function."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.Import):
            yield from ((alias.name, child.lineno, is_deferred) for alias in child.names)
        elif isinstance(child, ast.ImportFrom):
            for name in (f"{child.module}.{alias.name}" for alias in child.names):
                yield name if name in FILES else child.module, child.lineno, is_deferred
        elif isinstance(child, ast.stmt | ast.excepthandler | ast.match_case) and not (
            isinstance(child, ast.If) and ast.unparse(child.test) == "TYPE_CHECKING"
        ):
            yield from imports_in(child, is_deferred or isinstance(child, ast.FunctionDef))


@functools.cache
def imports_of(module):
    return list(imports_in(ast.parse(FILES[module].read_bytes()))) if module in FILES else []


def loaded_by(*modules):
    """All that importing these brings with it, up to the first module of another library."""
    found, pending = set(), list(modules)
    while pending:
        if (module := pending.pop()) and module not in found:
            found.add(module)
            pending += [name for name, _, is_deferred in imports_of(module) if not is_deferred]
            pending.append(module.rpartition(".")[0])
    return found


def test_an_import_in_a_function_keeps_something_heavy_unloaded():
    deferred = [
        (module, name, line)
        for module in FILES
        for name, line, is_deferred in imports_of(module)
        if is_deferred
    ]
    assert ("nxrt.jit.cache", "nxrt.jit.build") in [each[:2] for each in deferred]
    needless = [
        f"{FILES[module].relative_to(ROOT)}:{line} imports {name}"
        for module, name, line in deferred
        if not (HEAVY | PLUGIN | {"numpy"}) & (loaded_by(name) - loaded_by(module))
        and not module.endswith(".sitecustomize")  # It runs in processes that never use nxrt.
    ]
    assert needless == []


def test_importing_nxrt_loads_nothing_heavy():
    assert HEAVY & loaded_by("nxrt") == set()


def test_a_background_start_needs_no_plugin():
    assert PLUGIN & loaded_by("nxrt.ep.sessions", "nxrt.activation.inference_session") == set()


def test_a_compiled_model_loads_without_the_compiler():
    assert HEAVY & loaded_by("nxrt.ep.cpu") == {"llvmlite"}


def test_no_op_or_pass_brings_numba_into_a_warm_start():
    """`test_api.py` watches a real warm start, which reaches only a few of these."""
    folders = "nxrt.ops", "nxrt.compiler", "nxrt.ep", "nxrt.epcontext"
    planning = [module for module in FILES if module.startswith(folders)]
    assert NOT_AT_A_WARM_START & loaded_by(*planning) == set()
    assert "numba" in loaded_by("nxrt.jit.build")
