"""Reads `OrtSessionOptions`: its config entries, some private fields, and its initializers."""

from __future__ import annotations

import ctypes
import functools
import logging
from collections.abc import Callable
from typing import Any

from nxrt.abi import backend, fields
from nxrt.abi.api import OrtError, decode, encode, ort
from nxrt.abi.generated import OrtAllocatorType, OrtMemType
from nxrt.abi.getters import released, result_of
from nxrt.dtypes import DType
from nxrt.errors import Decline
from nxrt.system.files import PATH_ENCODING
from nxrt.system.hash_tables import STRING_LENGTH, read_table

_NAME, _SHORT_NAME = b"the name of an initializer", b"short"
_MARK = 13
"""A probe value: no default has it, and a `std::string` of this length stores no capacity."""
_PATH = ("x" * _MARK + "\0").encode(PATH_ENCODING)
_FIELDS: dict[str, tuple[Callable[[int], object], Any, int, int]] = {
    backend.THREADS_KEY: (lambda x: ort.SetIntraOpNumThreads(x, _MARK), ctypes.c_int, 0, _MARK),
    backend.OWN_THREADS_KEY: (lambda x: ort.DisablePerSessionThreads(x), ctypes.c_uint8, 1, 0),
    backend.ARENA_KEY: (lambda x: ort.DisableCpuMemArena(x), ctypes.c_uint8, 1, 0),
    backend.SAVED_PATH_LENGTH_KEY: (
        lambda x: ort.SetOptimizedModelFilePath(x, _PATH), STRING_LENGTH, 0, _MARK,
    ),
}  # fmt: skip
"""For each field: a change, its type, and its values before and after that change."""


def read_config(options: int) -> dict[str, str]:
    """The config entries, and the fields that bear on a provider."""
    keys, values = ctypes.POINTER(ctypes.c_char_p)(), ctypes.POINTER(ctypes.c_char_p)()
    with released("KeyValuePairs", result_of(ort.GetSessionOptionsConfigEntries, options)) as pairs:
        count = result_of(ort.GetKeyValuePairs, pairs, ctypes.byref(keys), ctypes.byref(values))
        config = {decode(keys[index]): decode(values[index]) for index in range(count)}
    for key, (_, ctype, default, _) in _FIELDS.items():
        offset = _offset(key)
        config[key] = str(default if offset is None else ctype.from_address(options + offset).value)
    return config


@functools.cache
def _offset(key: str) -> int | None:
    with fields.fresh("SessionOptions") as options:
        offset = fields.offset_of(options, *_FIELDS[key])
    if offset is None:
        message = "nxrt cannot read %s in this release of ORT, and assumes the default"
        logging.getLogger("nxrt").warning(message, key.removeprefix("nxrt."))
    return offset


@functools.cache
def cpu_memory_info() -> int:
    """An `OrtMemoryInfo` that lasts as long as the process."""
    allocator = OrtAllocatorType.OrtArenaAllocator
    return result_of(ort.CreateCpuMemoryInfo, allocator, OrtMemType.OrtMemTypeDefault)


class SharedInitializers:
    """The tensors of `SessionOptions.add_initializer`.

    ORT puts them in place only after it has partitioned the graph, so a provider is shown the
    model's own. To test for a name, this adds it to a copy of the options: ORT refuses a duplicate.
    The tensor itself is then looked up in ORT's hash table.
    """

    def __init__(self, options: int) -> None:
        self._copy = result_of(ort.CloneSessionOptions, options)
        self._known: dict[str, bool] = {}
        self._tensors: dict[str, int] = {}

    def close(self) -> None:
        copy, self._copy = self._copy, 0
        ort.ReleaseSessionOptions(copy)

    def __contains__(self, name: str) -> bool:
        if not _refuses_duplicates():
            raise Decline("a constant that add_initializer may replace unseen in this ORT")
        if name not in self._known:
            self._known[name] = not _try_to_add(self._copy, encode(name))
        return self._known[name]

    def tensor(self, name: str) -> int | None:
        """The `OrtValue` for a name that has one. None if this ORT's table cannot be read."""
        if not self._tensors and (offset := _table_offset()):
            entries = read_table(self._copy + offset)
            self._tensors = {decode(name): tensor for name, tensor in entries.items()}
        return self._tensors.get(name)


def _try_to_add(options: int, name: bytes) -> bool:
    try:
        ort.AddInitializer(options, name, _placeholder())
    except OrtError:
        return False
    return True


@functools.cache
def _refuses_duplicates() -> bool:
    """Whether a copy of the options refuses a name that the original holds."""
    with fields.fresh("SessionOptions") as options:
        is_added = _try_to_add(options, _NAME)
        with released("SessionOptions", result_of(ort.CloneSessionOptions, options)) as copy:
            return is_added and not _try_to_add(copy, _NAME)


@functools.cache
def _placeholder() -> int:
    """An `OrtValue` with no elements, which lasts as long as the process."""
    info, shape, element = cpu_memory_info(), (ctypes.c_int64 * 1)(0), DType.float32.value
    return result_of(ort.CreateTensorWithDataAsOrtValue, info, None, 0, shape, 1, element)


@functools.cache
def _table_offset() -> int | None:
    """The offset of the hash table's count. None unless a trial table can be read back."""
    with fields.fresh("SessionOptions") as options:
        offset = fields.offset_of(options, lambda x: _try_to_add(x, _NAME), ctypes.c_size_t, 0, 1)
        _try_to_add(options, _SHORT_NAME)
        wanted = dict.fromkeys((_NAME, _SHORT_NAME), _placeholder())
        return offset if offset and read_table(options + offset) == wanted else None
