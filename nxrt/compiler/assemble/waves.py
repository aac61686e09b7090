"""Groups launches into waves, to save barriers."""

from __future__ import annotations

from nxrt.compiler.fusion.storage import Buffer
from nxrt.compiler.launch import Launch, Wave


def form_waves(launches: list[Launch]) -> list[Wave]:
    """A launch joins the latest wave, or that of a sibling product, if its inputs are ready.

    Moving it any earlier would only keep its result in memory for longer. Launches that write
    to one buffer without reading it fill separate regions, so they may share a wave.
    """
    waves: list[Wave] = []
    written: dict[Buffer, int] = {}
    siblings: dict[Buffer | None, int] = {}
    for launch in launches:
        addresses = launch.addresses
        earliest = 1 + max((written.get(a.buffer, -1) for a in addresses if a.reads), default=-1)
        position = siblings.get(launch.shared_input, -1)
        if position < earliest:
            position = max(len(waves) - 1, earliest)
        if position == len(waves):
            waves.append([])
        waves[position].append(launch)
        for address in addresses:
            if address.writes:
                written[address.buffer] = max(position, written.get(address.buffer, -1))
        if launch.shared_input is not None:
            siblings[launch.shared_input] = position
    return waves
