"""`OrtSyncStreamImpl` and `OrtSyncNotificationImpl`, on the driver's streams and events."""

from __future__ import annotations

from typing import NamedTuple

from nxrt.abi.api import ort, write_word
from nxrt.abi.gpu.backend import Gpu
from nxrt.abi.gpu.ledger import Loans


class _Stream(NamedTuple):
    gpu: Gpu
    handle: int


class _Notification(NamedTuple):
    gpu: Gpu
    stream: int
    event: int


def handle_of(stream: int) -> int:
    """The driver's handle behind an `OrtSyncStream`, which may be NULL."""
    return (ort.SyncStream_GetHandle(stream) or 0) if stream else 0


class Streams:
    def __init__(self, no_op: int) -> None:
        self._streams = Loans[_Stream](
            "OrtSyncStreamImpl",
            no_op,
            lambda stream: stream.gpu.destroy_stream(stream.handle),
            GetHandle=lambda stream: stream.handle,
            CreateNotification=self._create_notification,
            Flush=lambda stream: stream.gpu.synchronize(stream.handle),
            OnSessionRunEnd=lambda stream: None,
        )
        self._notifications = Loans[_Notification](
            "OrtSyncNotificationImpl",
            no_op,
            lambda it: it.gpu.destroy_event(it.event),
            Activate=lambda it: it.gpu.record(it.event, it.stream),
            WaitOnDevice=lambda it, stream: it.gpu.wait_in_stream(it.event, handle_of(stream)),
            WaitOnHost=lambda it: it.gpu.wait_on_host(it.event),
        )

    def create(self, gpu: Gpu) -> int:
        return self._streams.lend(_Stream(gpu, gpu.create_stream()))

    def _create_notification(self, stream: _Stream, result: int) -> None:
        notification = _Notification(stream.gpu, stream.handle, stream.gpu.create_event())
        write_word(result, self._notifications.lend(notification))
