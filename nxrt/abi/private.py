"""Adds a provider to one `SessionOptions`, without registering it with ORT.

ORT offers a registered provider to every session that chooses by a policy or takes all providers.
So the stub is loaded as a library of custom ops instead. ORT calls such a library with the
`OrtSessionOptions`, and there the C API appends a device that ORT's environment never lists.
"""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import Any

from nxrt.abi import api, fields, guard
from nxrt.abi.api import encode, ort, read_words
from nxrt.abi.generated import OrtHardwareDeviceType, OrtLoggingLevel
from nxrt.abi.getters import Getters
from nxrt.abi.stub import Stub
from nxrt.errors import NxrtError
from nxrt.system.memory import heap_block

_SHARED_POINTER_BYTES = 16
_action: ContextVar[Callable[[int], object] | None] = ContextVar("action", default=None)


class OptionsEditor:
    """Applies ORT's C API to a Python `SessionOptions`."""

    def __init__(
        self, stub: Stub, factory: Callable[[], int], is_own_domain: Callable[[int], bool]
    ) -> None:
        """`factory` gives the address of the provider's `OrtEpFactory`."""
        self._path, self._factory, self._is_own_domain = stub.path, factory, is_own_domain
        self._entry = guard.guarded("status(ptr, ptr)", _register_custom_ops)
        stub.custom_ops_slot.value = self._entry.address

    def _with_handle(self, options: Any, action: Callable[[int], object]) -> None:
        """Calls `action` with the `OrtSessionOptions` behind `options`."""
        guard.require_stack()
        results: list[object] = []
        token = _action.set(lambda handle: results.append(action(handle)))
        try:
            options.register_custom_ops_library(self._path)
        finally:
            _action.reset(token)
        if not results:
            raise NxrtError("this release of ORT did not call nxrt's library: use nxrt.register")

    def add_provider(self, options: Any, provider_options: Mapping[str, str]) -> None:
        self._with_handle(options, functools.partial(self._append, provider_options))

    def _append(self, given: Mapping[str, str], options: int) -> None:
        keys, values = (
            (ctypes.c_char_p * len(given))(*map(encode, texts)) for texts in (given, given.values())
        )
        environment = ctypes.c_void_p()
        # ORT has one environment, which Python has made by now.
        ort.CreateEnv(OrtLoggingLevel.ORT_LOGGING_LEVEL_WARNING, b"", ctypes.byref(environment))
        try:
            ort.SessionOptionsAppendExecutionProvider_V2(
                options, environment, ctypes.byref(self._device), 1, keys, values, len(given)
            )
        finally:
            ort.ReleaseEnv(environment)

    @functools.cached_property
    def _device(self) -> ctypes.c_void_p:
        """An `OrtEpDevice` for the CPU. It is never freed, since sessions point to it."""
        hardware, device = ctypes.c_void_p(), ctypes.c_void_p()
        kind = OrtHardwareDeviceType.OrtHardwareDeviceType_CPU
        ort.CreateHardwareDevice(kind, 0, 0, b"", None, ctypes.byref(hardware))
        ort.CreateEpDevice(self._factory(), hardware, None, None, ctypes.byref(device))
        return device

    def copy_custom_ops(self, source: Any, target: Any) -> bool:
        """Gives `target` the domains of the libraries in `source`. Tells if there were any."""
        domains: list[int] = []
        self._with_handle(source, lambda options: domains.extend(_custom_domains(options)))
        foreign = [each for each in domains if not self._is_own_domain(each)]
        self._with_handle(target, lambda x: [ort.AddCustomOpDomain(x, each) for each in foreign])
        return bool(foreign)

    def copy_providers(self, source: Any, target: Any) -> None:
        """Gives `target`, which has none, the providers that were added to `source`."""

        def take(clone: int, options: int) -> None:
            # Their vectors trade places, so that C++ has counted each reference.
            theirs, ours = self._providers(clone), self._providers(options)
            theirs[:], ours[:] = ours[:], theirs[:]

        def hand_over(options: int) -> None:
            clone = Getters().word(ort.CloneSessionOptions, options)
            try:
                self._with_handle(target, functools.partial(take, clone))
            finally:
                ort.ReleaseSessionOptions(clone)

        self._with_handle(source, hand_over)

    def insert_provider(self, options: Any, position: int, given: Mapping[str, str]) -> None:
        """`add_provider`, but ahead of the providers from `position` on."""

        def move_last(handle: int) -> None:
            start, end, _ = self._providers(handle)
            start += position * _SHARED_POINTER_BYTES
            if (length := end - start - _SHARED_POINTER_BYTES) > 0:
                tail = ctypes.string_at(start, end - start)
                ctypes.memmove(start, tail[length:] + tail[:length], len(tail))

        self.add_provider(options, given)
        self._with_handle(options, move_last)

    def _providers(self, options: int) -> Any:
        """The three words of a `std::vector` of `std::shared_ptr`: its start, end and capacity."""
        return (ctypes.c_size_t * 3).from_address(options + self._providers_offset)

    @functools.cached_property
    def _providers_offset(self) -> int:
        with fields.fresh("SessionOptions") as options:
            grown = _vectors_begun(options, functools.partial(self._append, {}), 2)
        # The provider's own ops come with it, in the vector of domains.
        if len(found := set(grown) - {_domains_offset()}) != 1:
            raise NxrtError("nxrt cannot find the providers in this ORT's SessionOptions")
        return found.pop()


def _register_custom_ops(options: int, api_base: int) -> None:
    binding = api.bind(api_base)
    if (action := _action.get()) is None:
        raise NxrtError("this library holds a provider: use register_execution_provider_library")
    binding.run(action, options)


def _custom_domains(options: int) -> list[int]:
    if (offset := _domains_offset()) is None:
        return []
    start, end = read_words(options + offset, 2)
    return read_words(start, (end - start) // 8)


@functools.cache
def _domains_offset() -> int | None:
    """The offset of the options' `std::vector` of domains: its begin and end pointers."""
    domain = ctypes.c_void_p()
    ort.CreateCustomOpDomain(b"", ctypes.byref(domain))
    try:
        with fields.fresh("SessionOptions") as options:
            grown = _vectors_begun(options, lambda x: ort.AddCustomOpDomain(x, domain), 1)
        return next((offset for offset, first in grown.items() if first == domain.value), None)
    finally:
        ort.ReleaseCustomOpDomain(domain)


def _vectors_begun(options: int, change: Callable[[int], object], words: int) -> dict[int, int]:
    """Each empty `std::vector` to which `change` adds so many words: its offset and first word."""
    before = memoryview(heap_block(options)).cast("Q")
    change(options)
    after = memoryview(heap_block(options)).cast("Q")
    return {
        8 * word: first
        for word in range(len(after) - 1)
        if before[word] == 0 and after[word + 1] - after[word] == 8 * words
        for first in fields.peek_words(after[word], 1)
    }
