"""`numba_private.py` alone uses Numba's private API, and `system/` alone what differs by system."""

import ast
import re
from pathlib import Path

import pytest

import nxrt

PACKAGE = Path(nxrt.__file__).parent

PUBLIC_NUMBA = """TypingError cfunc from_dtype jit njit prange typeof types extending cuda"""
PRIVATE_NUMBA = re.compile(
    rf"numba\.(?!({'|'.join(PUBLIC_NUMBA.split())})\b)|numba_cuda"
    r"|numba\.cuda\.(cudadrv|core|config|np|simulator|compiler|dispatcher)\b"
    r"|[\w.]*\.(_can_compile|call_conv|fndesc|nopython_signatures|overloads|targetoptions)\b"
    r"|(typing_)?context\.(get_|make_|call_|add_linking|compile_|resolve_)"
)

PORTABLE_OS = """O_WRONLY PathLike SEEK_END W_OK X_OK access close cpu_count devnull dup2
    environ fsdecode fsencode fspath fstat getcwd getpid listdir makedirs open path pathsep scandir
    sep stat stat_result strerror urandom utime walk"""
SYSTEM_CALL = re.compile(
    rf"os\.(?!({'|'.join(PORTABLE_OS.split())})\b)"
    r"|(_ctypes|fcntl|mmap|msvcrt|posix|pwd|resource|signal|termios|winreg)\b"
    r"|sys\.platform|ctypes\.(\w+DLL\(None|windll|util)|time\.(CLOCK|clock)_"
    r"|'/(proc|sys|dev)/"
)


def uses(source):
    """Each imported name, attribute, call and string, with the names of imports spelled out."""
    nodes, imported = list(ast.walk(ast.parse(source))), {}
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            imported |= {each.asname or each.name: prefix + each.name for each in node.names}
    yield from imported.values()
    for node in nodes:
        if isinstance(node, ast.Constant):
            yield repr(node.value)
        elif isinstance(node, ast.Attribute | ast.Call):
            root = node
            while isinstance(root, ast.Attribute | ast.Call):
                root = root.func if isinstance(root, ast.Call) else root.value
            name = root.id if isinstance(root, ast.Name) else ""
            # A variable may share its name with a module, as `signal` does.
            if name in imported or name.endswith("context"):
                yield imported.get(name, name) + ast.unparse(node).removeprefix(name)
            elif isinstance(node, ast.Attribute):
                yield f".{node.attr}"


@pytest.fixture(scope="module")
def uses_by_file():
    paths = PACKAGE.rglob("*.py")
    return {x.relative_to(PACKAGE).as_posix(): set(uses(x.read_bytes())) for x in paths}


@pytest.mark.parametrize(
    ("pattern", "owner"),
    [(PRIVATE_NUMBA, "numba_private.py"), (SYSTEM_CALL, "system/")],
    ids=["Numba", "system"],
)
def test_one_module_holds_them_all(pattern, owner, uses_by_file):
    found = {path: list(filter(pattern.match, names)) for path, names in uses_by_file.items()}
    found = {path: names for path, names in found.items() if names}
    assert found
    assert {path: names for path, names in found.items() if not path.startswith(owner)} == {}


@pytest.mark.parametrize(
    ("pattern", "source"),
    [
        (PRIVATE_NUMBA, "from numba.core import cgutils"),
        (PRIVATE_NUMBA, "import numba as nb; nb.config.DISABLE_JIT"),
        (PRIVATE_NUMBA, "from numba import cuda; cuda.cudadrv"),
        (PRIVATE_NUMBA, "function.overloads[kinds]"),
        (PRIVATE_NUMBA, "context.get_dummy_value()"),
        (SYSTEM_CALL, "from os import geteuid"),
        (SYSTEM_CALL, "import signal"),
        (SYSTEM_CALL, "import ctypes; ctypes.CDLL(None)"),
        (SYSTEM_CALL, "open('/proc/self/status')"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_a_stray_use_is_noticed(pattern, source):
    assert any(map(pattern.match, uses(source)))
