"""Finds a kernel's code: in this process, on disk, or by compiling it."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import importlib
import importlib.metadata
import os
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from nxrt.compiler.steps import Kernel
from nxrt.folders import cache_folder
from nxrt.runtime import loader
from nxrt.target import Target

_PACKAGE = Path(__file__).parent.parent
_DIGEST_BYTES = 32


@functools.cache
def _toolchain_digest(hand_written: bool) -> str:
    """Covers every source file and library that can shape a kernel's code."""
    digest = hashlib.sha256()
    shared = (_PACKAGE / name for name in ("bytecode.py", "dtypes.py", "target.py"))
    for path in (*shared, *sorted((_PACKAGE / "kernels").rglob("*.py"))):
        if hand_written or path.parent.name != "cpu":
            digest.update(path.read_bytes())
    for library in ("numba", "llvmlite"):
        digest.update(importlib.metadata.version(library).encode())
    return digest.hexdigest()


def symbol_of(kernel: Kernel, target: Target) -> str:
    toolchain = _toolchain_digest(kernel.name.startswith("cpu."))
    digest = hashlib.sha256(repr((kernel, target, toolchain)).encode()).hexdigest()
    return f"nxrt_{kernel.name.rpartition(':')[2]}_{digest[:40]}"


def optimized_module(kernel: Kernel, target: Target) -> Any:
    from nxrt.kernels import build, generated

    symbol = symbol_of(kernel, target)
    if kernel.source:
        function = generated.define(kernel.name, kernel.source, symbol)
    else:
        module, _, name = kernel.name.partition(":")
        factory = getattr(importlib.import_module(f"nxrt.kernels.{module}"), name)
        function = factory(target, **dict(kernel.options))
    return build.optimized_module(
        function, kernel.parameters, kernel.direct, symbol, target, kernel.framed
    )


def _read(symbol: str) -> bytes | None:
    try:
        entry = (cache_folder() / "kernels" / symbol).read_bytes()
    except OSError:
        return None
    checksum, code = entry[:_DIGEST_BYTES], entry[_DIGEST_BYTES:]
    return code if hashlib.sha256(code).digest() == checksum else None


def _write(symbol: str, code: bytes) -> None:
    with contextlib.suppress(OSError):
        folder = cache_folder() / "kernels"
        folder.mkdir(mode=0o700, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=folder, delete=False) as partial:
            partial.write(hashlib.sha256(code).digest() + code)
        os.replace(partial.name, folder / symbol)


def object_code(kernel: Kernel, target: Target) -> bytes:
    symbol = symbol_of(kernel, target)
    code = _read(symbol)
    if code is None:
        from nxrt.kernels import build

        code = build.object_code(optimized_module(kernel, target), target)
        _write(symbol, code)
    return code


def addresses(kernels: Iterable[Kernel], target: Target) -> dict[Kernel, int]:
    found = {}
    for kernel in dict.fromkeys(kernels):
        symbol = symbol_of(kernel, target)
        found[kernel] = loader.loaded(symbol) or loader.load(symbol, object_code(kernel, target))
    return found
