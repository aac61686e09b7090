"""Finds a kernel's code: in this process, on disk, or by compiling it."""

from __future__ import annotations

import hashlib
import importlib
from collections.abc import Iterable
from typing import Any

from nxrt.compiler.steps import Kernel
from nxrt.runtime import loader, sources, store
from nxrt.runtime.store import clear as clear
from nxrt.runtime.store import summary as summary
from nxrt.target import Target

_foreign: dict[Kernel, int] = {}


def adopt(kernel: Kernel, address: int) -> None:
    """Names code that lives only in this process, such as a user's. It is never stored."""
    _foreign[kernel] = address


def is_storable(kernel: Kernel) -> bool:
    return kernel not in _foreign


def _modules_behind(kernel: Kernel) -> tuple[str, str]:
    module = "generated" if kernel.source else kernel.name.partition(":")[0]
    return "nxrt.kernels.build", f"nxrt.kernels.{module}"


def symbol_of(kernel: Kernel, target: Target) -> str:
    toolchain = sources.digest(*_modules_behind(kernel))
    digest = hashlib.sha256(repr((kernel, target, toolchain)).encode()).hexdigest()
    return f"nxrt_{kernel.name.rpartition(':')[2][:64]}_{digest[:40]}"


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


def object_code(kernel: Kernel, target: Target) -> bytes:
    symbol = symbol_of(kernel, target)
    code = store.read(symbol)
    if code is None:
        from nxrt.kernels import build

        code = build.object_code(optimized_module(kernel, target), target)
        if sources.are_unchanged(*_modules_behind(kernel)):
            store.write(symbol, code)
    return code


def addresses(kernels: Iterable[Kernel], target: Target) -> dict[Kernel, int]:
    found = {}
    for kernel in dict.fromkeys(kernels):
        if kernel in _foreign:
            found[kernel] = _foreign[kernel]
            continue
        symbol = symbol_of(kernel, target)
        found[kernel] = loader.loaded(symbol) or loader.load(symbol, object_code(kernel, target))
    return found
