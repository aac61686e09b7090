"""Finds a kernel's code: in this process, on disk, or by compiling it."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Mapping
from typing import Any

from nxrt.jit import loader, progress, sources, store
from nxrt.jit.exclusive import exclusive
from nxrt.jit.store import clear as clear
from nxrt.jit.store import summary as summary
from nxrt.program import Kernel
from nxrt.target import Target

offered: dict[str, bytes] = {}
"""The code of users' kernels that trusted compiled models have brought, by symbol."""


def is_storable(kernel: Kernel) -> bool:
    return kernel.foreign is None


def symbol_of(kernel: Kernel, target: Target) -> str:
    toolchain = sources.digest("nxrt.jit.build", kernel.module)
    digest = hashlib.sha256(repr((kernel, target, toolchain)).encode()).hexdigest()
    return f"nxrt_{kernel.name[:64]}_{digest[:40]}"


def optimized_module(kernel: Kernel, target: Target) -> Any:
    from nxrt.jit import build
    from nxrt.kernels import generated

    symbol = symbol_of(kernel, target)
    if kernel.source:
        function = generated.define(kernel.name, kernel.source, symbol)
    else:
        function = kernel.build(target)
    return build.optimized_module(
        function, kernel.parameters, kernel.direct, symbol, target, kernel.framed, kernel.args
    )


def _compile(kernel: Kernel, symbol: str, target: Target) -> bytes:
    from nxrt.jit import build

    code: bytes = build.object_code(optimized_module(kernel, target), target)
    if sources.are_unchanged("nxrt.jit.build", kernel.module):
        store.write(symbol, code)
    return code


def object_codes(kernels: Mapping[str, Kernel], target: Target) -> dict[str, bytes]:
    """The code of each kernel by its symbol. None of it is loaded."""
    codes = {symbol: code for symbol in kernels if (code := store.read(symbol)) is not None}
    with progress.counting([symbol for symbol in kernels if symbol not in codes]) as missing:
        for symbol in missing:
            with exclusive():
                # Another thread may have compiled it meanwhile.
                codes[symbol] = store.read(symbol) or _compile(kernels[symbol], symbol, target)
    return codes


def listings(kernel: Kernel, target: Target) -> tuple[str, str]:
    """A kernel's LLVM IR and its assembly. It is compiled anew, cached or not."""
    from nxrt.jit import build

    with exclusive():
        if kernel.foreign:
            return kernel.foreign.llvm_ir(), kernel.foreign.assembly()
        return str(module := optimized_module(kernel, target)), build.assembly(module, target)


def object_code(kernel: Kernel, target: Target) -> bytes:
    [code] = object_codes({symbol_of(kernel, target): kernel}, target).values()
    return code


def addresses(kernels: Iterable[Kernel | str], target: Target) -> dict[Kernel | str, int]:
    """A string is the symbol of code that is loaded already."""
    symbols: dict[Kernel | str, str] = {}
    foreign: dict[Kernel | str, int] = {}
    wanted = {}
    for kernel in (distinct := dict.fromkeys(kernels)):
        if isinstance(kernel, str):
            symbols[kernel] = kernel
        elif kernel.foreign:
            foreign[kernel] = kernel.foreign.address(target)
        else:
            symbol = symbols[kernel] = symbol_of(kernel, target)
            if not loader.is_loaded(symbol):
                wanted[symbol] = kernel
    loader.load_all(object_codes(wanted, target))
    return {
        kernel: loader.address(symbols[kernel]) if kernel in symbols else foreign[kernel]
        for kernel in distinct
    }
