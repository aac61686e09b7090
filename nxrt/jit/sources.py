"""Digests of the source files that shape compiled code. Finding them imports nothing."""

from __future__ import annotations

import functools
import hashlib
import importlib.util
import os
import re

from nxrt.errors import NxrtError

_ROOT = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
# Parsing would take ten times as long. A test holds this against Python's own parser.
_IMPORT = re.compile(rb"(?:from (nxrt[\w.]*) )?import (?:\(([^)]*)\)|([^\n]*))")


def _read(module: str) -> bytes | None:
    stem = os.path.join(_ROOT, *module.split("."))
    for path in (f"{stem}.py", os.path.join(stem, "__init__.py")):
        try:
            with open(path, "rb", buffering=0) as file:
                text = file.readall()
        except (FileNotFoundError, NotADirectoryError):
            continue
        # A checkout on Windows is the same build.
        return text.replace(b"\r\n", b"\n") if b"\r" in text else text
    return None


@functools.cache
def _source(module: str) -> bytes:
    """A module's text. A missing one is an error: hashed as empty, it would keep stale code."""
    if (text := _read(module)) is None:
        raise NxrtError(f"the source of {module} is missing, so no kernel can be cached for it")
    return text


@functools.cache
def imported_by(module: str) -> frozenset[str]:
    """The modules of nxrt that `module` names in an import statement."""
    found = set()
    for line in re.findall(rb"(?:from|import) nxrt[^\n(]*(?:\([^)]*\))?", _source(module)):
        match = _IMPORT.match(line)
        if match is None:
            continue
        package = (match[1] or b"").decode()
        names = re.sub(r"#.*| as \w+", "", (match[2] or match[3]).decode()).split(",")
        for name in filter(None, map(str.strip, names)):
            parent, _, child = (path := f"{package}.{name}".strip(".")).rpartition(".")
            found.add(path if child in _children(parent) else package)
    return frozenset(found - {""})


@functools.cache
def _children(package: str) -> frozenset[str]:
    try:
        names = os.listdir(os.path.join(_ROOT, *package.split(".")))
    except OSError:
        return frozenset()
    return frozenset(name.removesuffix(".py") for name in names)


@functools.cache
def reached_from(*modules: str) -> tuple[str, ...]:
    found: set[str] = set()
    pending = list(modules)
    while pending:
        if (module := pending.pop()) not in found:
            found.add(module)
            pending += imported_by(module)
    return tuple(sorted(found))


@functools.cache
def _file_digest(module: str) -> bytes:
    return hashlib.sha256(_source(module)).digest()


@functools.cache
def digest(*modules: str) -> str:
    """A hash of the modules, all of nxrt that they import, and Numba's and LLVM's releases."""
    files = b"".join(map(_file_digest, reached_from(*modules)))
    return hashlib.sha256(files + _toolchain()).hexdigest()


@functools.cache
def package_digest(salt: str) -> str:
    """A hash of all of nxrt but its tools, since a stored program depends on all the rest."""
    files = b"".join(module.encode() + _file_digest(module) for module in _all_modules())
    return hashlib.sha256(salt.encode() + files + _toolchain()).hexdigest()


@functools.cache
def _all_modules() -> list[str]:
    found = []
    for folder, folders, files in os.walk(os.path.join(_ROOT, "nxrt")):
        folders[:] = sorted(set(folders) - {"__pycache__", "tools"})
        package = os.path.relpath(folder, _ROOT).replace(os.sep, ".")
        found += [f"{package}.{name[:-3]}" for name in sorted(files) if name.endswith(".py")]
    return found


def package_is_unchanged() -> bool:
    return all(_read(module) == _source(module) for module in _all_modules())


def are_unchanged(*modules: str) -> bool:
    """False once an upgrade or an edit has replaced a file that `digest` covered."""
    return all(_read(module) == _source(module) for module in reached_from(*modules))


@functools.cache
def _toolchain() -> bytes:
    import llvmlite

    # importlib.metadata takes longer to import than the kernels take to load.
    spec = importlib.util.find_spec("numba")
    numba = b""
    if spec is not None and spec.origin is not None:
        with open(os.path.join(os.path.dirname(spec.origin), "_version.py"), "rb") as file:
            numba = b"".join(re.findall(rb'"version": "([^"]*)"', text := file.read())) or text
    return f"llvmlite {llvmlite.__version__}, numba ".encode() + numba
