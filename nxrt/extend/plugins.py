"""`nxrt.load_plugin`: opens a native library, negotiates, and defines its ops."""

from __future__ import annotations

import ctypes
import os
import weakref
from collections.abc import Callable, Hashable, Mapping
from pathlib import Path
from typing import Any

from nxrt import custom_ops, dtypes
from nxrt.abi.api import read_words
from nxrt.custom_ops import Extension, Schema
from nxrt.extend import contract, native
from nxrt.extend.contract import MAJOR, MINOR, Capability
from nxrt.extend.native import Owned, PluginError
from nxrt.graph import UserLowering
from nxrt.system.libraries import close_library
from nxrt.system.paths import long_path

_MAX_FACTORIES = 16
_MAX_OPERANDS = 256


def get_include() -> str:
    """The folder with `nxrt_plugin.h`, for a C compiler's `-I`."""
    return str(Path(__file__).parent.parent / "include")


def load_plugin(
    path: str | os.PathLike[str], *, references: Mapping[str, Callable[..., Any]] | None = None
) -> Plugin:
    """Loads a native library. Sessions that are created afterwards can use its ops.

    `references` has NumPy functions for `nxrt.check`, each by its op's type or `domain.type`.
    A library runs with all the rights of the process: load only one that you trust.
    """
    return Plugin(os.path.abspath(os.fsdecode(path)), references)


class Plugin:
    """A loaded library. When unpickled, it loads the same path."""

    def __init__(self, path: str, references: Mapping[str, Any] | None = None) -> None:
        self.path = path
        try:
            ops = _Library(path).ops()
        except PluginError as error:
            ops, cause = [], str(error)
        if not ops:
            # Out here no traceback holds what the plugin created, so that is released already.
            raise PluginError(f"cannot load the plugin {path}: {cause}")
        self.ops = tuple(op._schema.name for op in ops)
        """Their names, as `domain.type`."""
        for name, reference in (references or {}).items():
            named = [op for op in ops if name in (op._schema.name, op._schema.op_type)]
            if not (named and callable(reference)):
                raise PluginError(
                    f"references must map ops of {path} to functions, which {name!r} does not: "
                    f"its ops are {', '.join(self.ops)}"
                )
            for op in named:
                op._reference = reference
        self._ops = weakref.WeakSet(ops)
        for op in ops:
            op._register()

    def __repr__(self) -> str:
        return f"<nxrt plugin {self.path}: {', '.join(self.ops)}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return Plugin, (self.path,)

    def unregister(self) -> None:
        """New sessions no longer see its ops. The library closes with the last that uses it."""
        for op in list(self._ops):
            op.unregister()


class _Library:
    def __init__(self, path: str) -> None:
        self.path = path
        try:
            library = ctypes.CDLL(long_path(path))
        except OSError as error:
            raise PluginError(str(error).removeprefix(f"{path}: ")) from None
        weakref.finalize(self, close_library, library).atexit = False
        for name in contract.EXPORTS:
            if not hasattr(library, name):
                raise PluginError(f"it does not export {name}: use the macro NXRT_PLUGIN")
        if not hasattr(library, contract.MARKER):
            raise PluginError(
                f"it does not export {contract.MARKER}, so it is built for another ABI that has "
                "the same function names. Build it with the header in nxrt.get_include()"
            )
        negotiate, self._create = (kind((x, library)) for x, kind in contract.EXPORTS.items())
        self.capabilities = _negotiate(negotiate)

    def ops(self) -> list[PluginOp]:
        addresses, count = (ctypes.c_void_p * _MAX_FACTORIES)(), ctypes.c_size_t()
        status = self._create(addresses, _MAX_FACTORIES, ctypes.byref(count))
        native.check(status, "NxrtCreateEpFactories")
        factories = [Owned("NxrtFactory", x, self) for x in dict.fromkeys(addresses[: count.value])]
        if not 1 <= count.value <= _MAX_FACTORIES:
            raise PluginError(f"it has {count.value} factories, not 1 to {_MAX_FACTORIES}")
        usable = [factory for factory in factories if factory.struct.device_count]
        if not usable:
            raise PluginError("it reports zero devices on this machine")
        ops = [
            PluginOp(self, factory, address)
            for factory in usable
            if factory.struct.ops
            for address in read_words(factory.struct.ops, factory.struct.op_count)
        ]
        if not ops:
            raise PluginError("it defines no op")
        return ops


def _negotiate(function: Any) -> int:
    known = sum(Capability)
    ours = native.new("NxrtVersion", major=MAJOR, minor=MINOR, capabilities=known)
    answer = native.new("NxrtVersion")
    native.check(function(ctypes.byref(ours), ctypes.byref(answer)), "NxrtNegotiate")
    theirs = native.read("NxrtVersion", ctypes.addressof(answer))
    versions = f"it is built for ABI {theirs.major}.{theirs.minor} and nxrt has {MAJOR}.{MINOR}"
    if theirs.major != MAJOR:
        raise PluginError(f"{versions}, another major version. Build it again")
    if theirs.minor > MINOR:
        raise PluginError(f"{versions}, an older minor version. Upgrade nxrt")
    if unknown := theirs.capabilities & ~known:
        raise PluginError(f"it has the unknown capability bits {unknown:#x}. Upgrade nxrt")
    return int(theirs.capabilities)


def _schema_of(op: Any) -> Schema:
    if not (op.domain and op.op_type):
        raise PluginError("one of its ops lacks a domain or a type")
    domain, op_type = (
        ctypes.string_at(x).decode(errors="replace") for x in (op.domain, op.op_type)
    )
    if not all(1 <= count <= _MAX_OPERANDS for count in (op.input_count, op.output_count)):
        raise PluginError(f"its op {op_type} must have 1 to {_MAX_OPERANDS} inputs and outputs")
    count = op.output_count
    codes = read_words(op.output_types, count) if op.output_types else [0] * count
    types = tuple(map(dtypes.from_code, codes))
    if any(code and (x is None or x.is_float8) for code, x in zip(codes, types, strict=True)):
        raise PluginError(f"its op {op_type} has an unknown output type among {codes}")
    return Schema("" if domain == "ai.onnx" else domain, op_type, op.input_count, types)


class PluginOp(Extension):
    def __init__(self, library: _Library, factory: Owned, address: int) -> None:
        self._schema = _schema_of(native.read("NxrtOp", address))
        self.path, self.capabilities = library.path, library.capabilities
        self.factory, self.address = factory, address

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrive, (self.path, self._schema.domain, self._schema.op_type)

    def _for_session(self, shared: dict[Hashable, Any]) -> UserLowering:
        from nxrt.extend.plugin_nodes import PluginLowering

        library = self.path, self.capabilities, self.factory
        return PluginLowering(self._schema, *library, self.address, shared)


def _arrive(path: str, domain: str, op_type: str) -> Extension:
    if getattr(custom_ops.defined().get((domain, op_type)), "path", None) != path:
        Plugin(path)
    return custom_ops.defined()[domain, op_type]
