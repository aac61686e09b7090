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
    ORT only logs the failure of a wait, so Ctrl-C must not cut one short. The exception is
    `OnSessionRunEnd`, which comes before the last `Flush`, and so reports a kernel's fault.
    """

    def wait(this: int) -> None:
        gpu.synchronize(gpu.stream)

    def wait_on_device(this: int, consumer: int) -> None:
        if handle_of(consumer) != gpu.stream:
            wait(this)

    notification = Struct("OrtSyncNotificationImpl", Activate=no_op, Release=no_op)
    notification.implement("WaitOnHost", wait, must_finish=True)
    notification.implement("WaitOnDevice", wait_on_device, must_finish=True)
    stream = Struct("OrtSyncStreamImpl", Release=no_op)
    stream.answer("GetHandle", gpu.stream)
    stream.implement("CreateNotification", lambda this, out: write_word(out, notification.address))
    for member in "OnSessionRunEnd", "Flush":
        stream.implement(member, wait, must_finish=True)
    return stream
