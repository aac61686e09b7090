"""What a session's `OrtSessionOptions` say, beyond the config entries that ORT hands out."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable
from typing import Any

from nxrt.abi import backend, fields
from nxrt.abi.api import OrtError, decode, encode, ort, read_words
from nxrt.abi.generated import ONNXTensorElementDataType, OrtAllocatorType, OrtMemType
from nxrt.abi.getters import Getters

_MARK = 13
"""No field holds it by chance, and a C++ string of this length records no capacity beside it."""
_FIELDS: dict[str, tuple[Callable[[int], object], Any, int, int]] = {
    backend.THREADS_KEY: (lambda x: ort.SetIntraOpNumThreads(x, _MARK), ctypes.c_int, 0, _MARK),
    backend.OWN_THREADS_KEY: (lambda x: ort.DisablePerSessionThreads(x), ctypes.c_uint8, 1, 0),
    backend.ARENA_KEY: (lambda x: ort.DisableCpuMemArena(x), ctypes.c_uint8, 1, 0),
    backend.SAVED_PATH_LENGTH_KEY: (
        lambda x: ort.SetOptimizedModelFilePath(x, b"x" * _MARK), ctypes.c_size_t, 0, _MARK,
    ),
}  # fmt: skip
"""For each field: a change, its type, and its values before and after that change."""


def read_config(options: int) -> dict[str, str]:
    """The config entries, and the fields that bear on a provider."""
    pairs, count = ctypes.c_void_p(), ctypes.c_size_t()
    keys, values = ctypes.POINTER(ctypes.c_char_p)(), ctypes.POINTER(ctypes.c_char_p)()
    ort.GetSessionOptionsConfigEntries(options, ctypes.byref(pairs))
    try:
        ort.GetKeyValuePairs(pairs, *map(ctypes.byref, (keys, values, count)))
        config = {decode(keys[index]): decode(values[index]) for index in range(count.value)}
    finally:
        ort.ReleaseKeyValuePairs(pairs)
    for key, (_, ctype, default, _) in _FIELDS.items():
        offset = _offset(key)
        config[key] = str(default if offset is None else ctype.from_address(options + offset).value)
    return config


@functools.cache
def _offset(key: str) -> int | None:
    with fields.fresh("SessionOptions") as options:
        return fields.offset_of(options, *_FIELDS[key])


@functools.cache
def cpu_memory_info() -> int:
    """An `OrtMemoryInfo` that lasts as long as the process."""
    info = ctypes.c_size_t()
    ort.CreateCpuMemoryInfo(
        OrtAllocatorType.OrtArenaAllocator, OrtMemType.OrtMemTypeDefault, ctypes.byref(info)
    )
    return info.value


class SharedInitializers:
    """The tensors of `SessionOptions.add_initializer`.

    ORT puts them in place only after it has partitioned the graph, so a provider is shown the
    model's own. That a name has one is plain from the C API, which refuses to add a second. The
    tensor itself is looked up in ORT's hash table.
    """

    def __init__(self, options: int) -> None:
        self._copy = Getters().word(ort.CloneSessionOptions, options)
        self._known: dict[str, bool] = {}
        self._tensors: dict[str, int] = {}

    def close(self) -> None:
        copy, self._copy = self._copy, 0
        ort.ReleaseSessionOptions(copy)

    def __contains__(self, name: str) -> bool:
        if name not in self._known:
            try:
                ort.AddInitializer(self._copy, encode(name), _placeholder())
                self._known[name] = False
            except OrtError:
                self._known[name] = True
        return self._known[name]

    def tensor(self, name: str) -> int | None:
        """The `OrtValue` for a name that has one. None if this ORT's table cannot be read."""
        if not self._tensors and (layout := _table_layout()):
            [entry], value_word = read_words(self._copy + layout[0], 1), layout[1]
            while entry:
                entry, key, *_, tensor = read_words(entry, value_word + 1)
                self._tensors[decode(ctypes.string_at(key))] = tensor
        return self._tensors.get(name)


@functools.cache
def _placeholder() -> int:
    """An `OrtValue` with no elements, which lasts as long as the process."""
    value, shape = ctypes.c_size_t(), ctypes.c_int64(0)
    element = ONNXTensorElementDataType.ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT
    ort.CreateTensorWithDataAsOrtValue(
        cpu_memory_info(), None, 0, ctypes.byref(shape), 1, element, ctypes.byref(value)
    )
    return value.value


@functools.cache
def _table_layout() -> tuple[int, int] | None:
    """Where the options point to the first entry, and which word of an entry is its tensor.

    The table is a `std::unordered_map`. Its count follows the head of a list, and an entry holds
    the next one, the name and the tensor.
    """
    name = b"the name of an initializer"
    with fields.fresh("SessionOptions") as options:
        count = fields.offset_of(
            options, lambda x: ort.AddInitializer(x, name, _placeholder()), ctypes.c_size_t, 0, 1
        )
        if not count or not (entry := read_words(options + count - 8, 1)[0]):
            return None
        # A table of another kind has no list there: check before following a second pointer.
        words = read_words(entry, 6)
        if words[0] or words[2] != len(name) or _placeholder() not in words:
            return None
        is_understood = ctypes.string_at(words[1]) == name
        return (count - 8, words.index(_placeholder())) if is_understood else None
