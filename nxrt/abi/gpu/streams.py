"""`OrtSyncStreamImpl` and `OrtSyncNotificationImpl`, on a GPU's one stream."""

from __future__ import annotations

from nxrt.abi.api import ort, write_word
from nxrt.abi.gpu.backend import Gpu
from nxrt.abi.structs import Struct


def handle_of(stream: int) -> int:
    """The driver's handle behind an `OrtSyncStream`, which may be NULL."""
    return (ort.SyncStream_GetHandle(stream) or 0) if stream else 0


def stream_for(gpu: Gpu, no_op: int) -> Struct:
    """A struct without state, which ORT may take and release any number of times.

    A notification needs no event: work that waits for it on the same stream is in order already.
    What ORT calls in every run is native. It only logs the failure of a wait, except for
    `OnSessionRunEnd`, which comes before the last `Flush`, and so reports a kernel's fault.
    """

    def wait_on_device(this: int, consumer: int) -> None:
        if handle_of(consumer) != gpu.stream:
            gpu.synchronize(gpu.stream)

    wait = gpu.stream_members["Flush"]
    notification = Struct("OrtSyncNotificationImpl", Activate=no_op, Release=no_op, WaitOnHost=wait)
    notification.implement("WaitOnDevice", wait_on_device, must_finish=True)
    stream = Struct("OrtSyncStreamImpl", Release=no_op, OnSessionRunEnd=wait, **gpu.stream_members)
    stream.implement("CreateNotification", lambda this, out: write_word(out, notification.address))
    return stream
