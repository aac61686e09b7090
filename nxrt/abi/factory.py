"""The plugin library as ORT sees it: its entry point and an `OrtEpFactory` for each backend."""

from __future__ import annotations

import atexit
import ctypes
import functools
import itertools
from collections.abc import Sequence

from nxrt.abi import api, context, guard
from nxrt.abi.api import ort, read_words, write_word
from nxrt.abi.backend import Backend
from nxrt.abi.custom_ops import CustomDomains
from nxrt.abi.ep import Ep
from nxrt.abi.generated import OrtHardwareDeviceType
from nxrt.abi.gpu.backend import GpuBackend
from nxrt.abi.gpu.devices import Devices
from nxrt.abi.private import OptionsEditor
from nxrt.abi.session_options import SharedInitializers, read_config
from nxrt.abi.structs import Struct
from nxrt.abi.stub import load_stub
from nxrt.errors import NxrtError

_ENTRY_SIGNATURE = "status(str, ptr, ptr, ptr, size, ptr)"


class Library:
    """Connects the stub to `backends`. Make one for a process: it is never freed."""

    def __init__(self, backends: Sequence[Backend]) -> None:
        self._stub = stub = load_stub()
        self.path = stub.path
        self._backends = backends
        self._factories_of: dict[api.Binding, list[Factory]] = {}
        self._entry = guard.guarded(_ENTRY_SIGNATURE, self._create_factories, must_finish=True)
        # Sessions outlive both unregistration and the clearing of modules at exit.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))
        stub.slot.value = self._entry.address

    @functools.cached_property
    def editor(self) -> OptionsEditor:
        """Adds the CPU provider to `SessionOptions`, even if the library is not registered."""
        return OptionsEditor(
            self._stub, lambda: self._factories()[0].vtable.address, self._is_own_domain
        )

    def _factories(self) -> list[Factory]:
        """Each copy of ORT has its own, whose callbacks call that copy."""
        if (binding := api.current()) not in self._factories_of:
            made = [Factory(backend, self._stub.no_op) for backend in self._backends]
            self._factories_of.setdefault(binding, made)
        return self._factories_of[binding]

    def _is_own_domain(self, domain: int) -> bool:
        owners = itertools.chain(*self._factories_of.values())
        return any(domain in factory.domains for factory in owners)

    def _create_factories(
        self, name: int, api_base: int, logger: int, factories: int, capacity: int, count: int
    ) -> None:
        ours = api.bind(api_base).run(self._factories)
        if capacity < len(ours):
            raise NxrtError(f"ORT has room for only {capacity} of nxrt's providers")
        for index, factory in enumerate(ours):
            write_word(factories, factory.vtable.address, index)
        write_word(count, len(ours))


class Factory:
    """Offers the CPU or the backend's GPUs as devices, and owns the `Ep` of each live session."""

    def __init__(self, backend: Backend, no_op: int) -> None:
        self._backend, self._no_op = backend, no_op
        self._eps: dict[int, Ep] = {}
        self.vtable = vtable = Struct(
            "OrtEpFactory", GetVendorId=no_op, IsStreamAware=no_op, ReleaseAllocator=no_op
        )
        vtable.answer("GetName", backend.name)
        vtable.answer("GetVendor", backend.vendor)
        vtable.answer("GetVersion", backend.version)
        vtable.implement("GetSupportedDevices", self._get_supported_devices, must_finish=True)
        vtable.implement("CreateEp", self._create_ep, must_finish=True, may_be_ignored=True)
        vtable.implement("ReleaseEp", self._release_ep, must_finish=True)
        validate = functools.partial(context.validate, backend)
        vtable.implement("ValidateCompiledModelCompatibilityInfo", validate)
        for member in ("CreateAllocator", "CreateDataTransfer", "CreateSyncStreamForDevice"):
            vtable.implement(member, _create_nothing, must_finish=True)
        self.domains = CustomDomains(backend.name, vtable, no_op)
        self._gpus = Devices(backend, vtable, no_op) if isinstance(backend, GpuBackend) else None
        # Sessions that die while Python finalises must not call into it. Theirs is the only
        # release callback that is not native already.
        atexit.register(vtable.set, "ReleaseEp", no_op)

    def _get_supported_devices(
        self, this: int, devices: int, device_count: int, ep_devices: int, capacity: int, count: int
    ) -> None:
        processors = [
            device
            for device in read_words(devices, device_count)
            if ort.HardwareDevice_Type(device) == OrtHardwareDeviceType.OrtHardwareDeviceType_CPU
        ]
        offered = processors[: min(capacity, 1)]
        for device in offered:
            ort.CreateEpDevice(this, device, None, None, ep_devices)
        write_word(count, len(offered))

    def _create_ep(
        self,
        this: int,
        devices: int,
        metadata: int,
        device_count: int,
        session_options: int,
        logger: int,
        result: int,
    ) -> None:
        config = read_config(session_options)
        if self._gpus:
            config |= self._gpus.selection(metadata, device_count)
        ep = Ep(self._backend, config, SharedInitializers(session_options), logger, self._no_op)
        if self._gpus:
            self._gpus.equip(ep.vtable, config)
        write_word(result, ep.vtable.address)
        self._eps[ep.vtable.address] = ep

    def _release_ep(self, this: int, address: int) -> None:
        if address in self._eps:
            self._eps[address].close()
            del self._eps[address]


def _create_nothing(*arguments: int) -> None:
    """Sets the out parameter to NULL: host memory needs no allocator, transfer or stream."""
    write_word(arguments[-1], 0)
