"""A user's function as a kernel. Its code comes from a compiled model, the cache, or Numba.

    symbol = hash of the function, the operands' types, the attributes and the CPU level
    code = a loaded model's, else the cache's, else compile with Numba and write it to the cache

A function without a digest, or whose code holds an address, stays in Numba's JIT and is not stored.
"""

from __future__ import annotations

import functools
import hashlib
import inspect
import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from nxrt.custom_ops import Schema
from nxrt.errors import NxrtError
from nxrt.extend import digests, raised, tracing
from nxrt.extend.calls import Layout
from nxrt.extend.digests import Digest, Uncovered
from nxrt.extend.frozen import Frozen
from nxrt.jit import cache, loader, sources, store
from nxrt.jit.exclusive import exclusive
from nxrt.target import Target

if TYPE_CHECKING:
    from nxrt.extend.jit import Compiled

_MODULES = "nxrt.extend.stored", "nxrt.extend.jit"

_unstorable: set[str] = set()
"""The symbols whose code this process has compiled, and found unfit to store."""


@dataclass(frozen=True, eq=False)
class NumbaCode:
    function: Frozen
    schema: Schema
    layout: Layout
    attributes: tuple[Any, ...]
    sliced: tuple[int, ...]
    """The inputs that the threads share out by rows, along with the outputs."""
    label: str
    check_results: Callable[[list[bool]], object] | None = None
    """Given for a function of numbers, which is applied to each element."""

    def address(self, target: Target) -> int:
        symbol = self._symbol(target)
        if symbol and self._digest and (loader.is_loaded(symbol) or self._load(symbol, target)):
            raised.note_places(self._digest)
            return loader.address(symbol)
        return int(self._compiled.entry.address)

    def object_code(self, target: Target) -> tuple[str, bytes] | None:
        symbol = self._symbol(target)
        if symbol is None or symbol in _unstorable:
            return None
        code = store.read(symbol) or self._emit(symbol, target)
        return (symbol, code) if code else None

    def source(self) -> str:
        try:
            return inspect.getsource(self.function.original)
        except OSError:
            return f"# The source of {self.function.place} is not available."

    def llvm_ir(self) -> str:
        return str(self._compiled.dispatcher.inspect_llvm(self._compiled.signature))

    def assembly(self) -> str:
        return str(self._compiled.dispatcher.inspect_asm(self._compiled.signature))

    @functools.cached_property
    def _digest(self) -> Digest | None:
        try:
            return digests.digest_of(self.function)
        except Uncovered as cause:
            self._say_uncached(cause)
            return None

    def _symbol(self, target: Target) -> str | None:
        if self._digest is None:
            return None
        call = self.schema, self.layout, self.sliced, bool(self.check_results)
        key = self._digest.text, call, digests.data_form(self.attributes), target
        text = ascii((key, sources.digest(*_MODULES)))
        return f"nxrt_user_{hashlib.sha256(text.encode()).hexdigest()[:40]}"

    @functools.cached_property
    def _compiled(self) -> Compiled:
        from nxrt.extend.jit import compile_kernel

        arguments = self.layout, self.attributes, self.sliced, self.check_results
        try:
            return compile_kernel(self.function, raised.origin_of(self._digest), *arguments)
        except tracing.Fault as error:
            raise NxrtError(f"{self.label}: {self.function.place}: {error}") from None
        except NxrtError as error:
            raise NxrtError(f"{self.label}: {error}") from None

    def _emit(self, symbol: str, target: Target) -> bytes | None:
        from nxrt.extend.jit import object_code

        assert self._digest is not None
        compiled = self._compiled
        try:
            digests.check_numba(self._digest)  # Compiling has loaded Numba's extension packages.
            with exclusive():
                code = object_code(compiled, symbol, target)
            if missing := loader.unresolved(code):
                raise Uncovered(f"it calls {missing[0]}, which only Numba's JIT can link")
        except Uncovered as cause:
            self._say_uncached(cause)
            _unstorable.add(symbol)
            return None
        if sources.are_unchanged(*_MODULES):
            store.write(symbol, code)
        return code

    def _load(self, symbol: str, target: Target) -> bool:
        """Imports Numba only for code that calls its runtime, as to allocate."""
        if (code := cache.offered.get(symbol)) is None:
            _, code = self.object_code(target) or (symbol, None)
        if code is None:
            return False
        if loader.unresolved(code):
            with exclusive():
                from nxrt import numba_private

                numba_private.export_runtime()
            if loader.unresolved(code):
                return False
        loader.load(symbol, code)
        return True

    def _say_uncached(self, cause: Uncovered) -> None:
        logging.getLogger("nxrt").info("%s is not cached: %s", self.function.place, cause)
