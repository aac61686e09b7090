"""Groups launches into waves. The launches of a wave are independent, and share one barrier.

for each launch, in order:
    earliest = 1 + the last wave that writes a buffer which it reads
    join the wave of a product with the same left operand, or else the last wave,
    or start a new one if both come before `earliest`
"""

from __future__ import annotations

from nxrt.compiler.fusion.storage import Buffer
from nxrt.compiler.launch import Launch, Wave


def form_waves(launches: list[Launch]) -> list[Wave]:
    """No launch moves further up, since that would only lengthen its result's live range.

    Launches that write a buffer without reading it fill disjoint parts, so they may share a wave.
    """
    waves: list[Wave] = []
    written: dict[Buffer, int] = {}
    siblings: dict[Buffer | None, int] = {}
    measuring = -1
    for launch in launches:
        addresses = launch.addresses
        earliest = 1 + max((written.get(a.buffer, -1) for a in addresses if a.reads), default=-1)
        earliest = max(earliest, measuring + 1)  # Its sizes may be the measured ones.
        position = siblings.get(launch.shared_input, -1)
        if position < earliest:
            position = max(len(waves) - 1, earliest)
        if position == len(waves):
            waves.append([])
        waves[position].append(launch)
        if launch.measures is not None:
            measuring = position
        for address in addresses:
            if address.writes:
                written[address.buffer] = max(position, written.get(address.buffer, -1))
        if launch.shared_input is not None:
            siblings[launch.shared_input] = position
    return waves
