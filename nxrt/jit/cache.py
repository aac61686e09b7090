"""Finds a kernel's code: in this process, on disk, or by compiling it."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Mapping
from typing import Any

from nxrt.jit import loader, progress, sources, store
from nxrt.jit.exclusive import exclusive
from nxrt.jit.loader import is_loaded as is_loaded
from nxrt.jit.loader import load_all as load_all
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


def compile_exactly(kernel: Kernel, symbol: str, target: Target) -> bytes:
    """For a worker. Empty if its nxrt or its Numba differs from the one that named `symbol`."""
    from nxrt.jit import build

    code: bytes = build.object_code(optimized_module(kernel, target), target)
    is_same = symbol == symbol_of(kernel, target)
    return code if is_same and sources.are_unchanged("nxrt.jit.build", kernel.module) else b""


def prepare(kernels: Iterable[Kernel | str], target: Target, more_follow: bool = False) -> bool:
    """Has workers start on the kernels that are not cached, without waiting. False if all are."""
    own = (x for x in dict.fromkeys(kernels) if isinstance(x, Kernel) and is_storable(x))
    named = ((symbol_of(kernel, target), kernel) for kernel in own)
    if missing := {x: kernel for x, kernel in named if not (loader.is_loaded(x) or store.has(x))}:
        from nxrt.jit import workers

        workers.submit(missing, target, more_follow)
    return bool(missing)


def object_codes(kernels: Mapping[str, Kernel], target: Target) -> dict[str, bytes]:
    """The code of each kernel by its symbol. None of it is loaded."""
    codes = {symbol: code for symbol in kernels if (code := store.read(symbol)) is not None}
    if missing := {symbol: kernel for symbol, kernel in kernels.items() if symbol not in codes}:
        from nxrt.jit import workers

        workers.submit(missing, target)
        with progress.counting(list(missing)) as symbols:
            for symbol in symbols:
                codes[symbol] = workers.result(symbol) or _obtain(missing[symbol], symbol, target)
    return codes


def _obtain(kernel: Kernel, symbol: str, target: Target) -> bytes:
    with store.claimed(symbol), exclusive():
        # Another process or thread may have compiled it meanwhile.
        return store.read(symbol) or _compile(kernel, symbol, target)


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
