"""Caches a partition's programs on disk, so that a warm start skips the compiler.

An entry holds no graph and no large weight: it refers to the model's initializers by number.
"""

from __future__ import annotations

import contextlib
import io
from collections.abc import Callable

import numpy as np

from nxrt.compiler.arena import aligned_bytes
from nxrt.compiler.unit import Planned, Unit
from nxrt.epcontext.archive import Archive, Writer
from nxrt.epcontext.constants import ConstantWriter, read_constant
from nxrt.epcontext.fingerprints import Fingerprint, is_cached
from nxrt.epcontext.objects import Unstorable
from nxrt.epcontext.programs import read_programs
from nxrt.jit import sources, store
from nxrt.jit.devices import cache_for

MOST_LATER = 8
"""How many of the variants that runs ask for are cached."""


class LaterPlans:
    """The variants that runs have needed, in that order. A run that finds none tries these first.

    A decoder needs one for its first prompt, if its cache is bound in place.
    """

    def __init__(self, mark: Fingerprint) -> None:
        self._mark, self._count, self._may_be_more = mark, 0, True

    def _name(self) -> str:
        return f"plan_{self._mark.name}_{self._count}"

    def next_stored(self, unit: Unit) -> Planned | None:
        entry = store.read(self._name()) if self._may_be_more else None
        planned = _read(entry, self._mark, unit) if entry else None
        self._may_be_more = planned is not None
        self._count += self._may_be_more
        return planned

    def add(self, unit: Unit, plan: Callable[[], Planned]) -> Planned:
        if self._count >= MOST_LATER:
            return plan()
        with self._mark.noting_reads():
            planned = plan()
        _store(self._name(), planned, self._mark, unit)
        self._count += 1
        return planned


def cached(unit: Unit, plan: Callable[[], Planned | None]) -> Planned | None:
    """`plan()`, or what that gave for the same unit in an earlier process."""
    if unit.keeps_plans or not is_cached(unit.graph):
        return plan()
    # Hashing a memory-mapped constant would read it whole, which running it may never do.
    mark = Fingerprint(unit.graph, vars(unit.target), lambda x: not x.share, unit.target.cores)
    name = f"plan_{mark.name}"
    if not ((entry := store.read(name)) and (planned := _read(entry, mark, unit))):
        with mark.noting_reads():
            planned = plan()
        if planned:
            _store(name, planned, mark, unit)
    mark.add_reads_to_name()
    unit.later_plans = LaterPlans(mark)
    return planned


def _store(name: str, planned: Planned, mark: Fingerprint, unit: Unit) -> None:
    if sources.package_is_unchanged():
        with contextlib.suppress(Unstorable):
            store.write(name, _write(planned, mark, unit))


def _write(planned: Planned, mark: Fingerprint, unit: Unit) -> bytes:
    from nxrt.epcontext.writer import CodeWriter

    archive = Writer(file := io.BytesIO())
    constants = ConstantWriter(archive, mark.constants)
    code = CodeWriter(archive, constants, unit.target)
    span = code.add(unit, [planned.program])
    index = {"code": span, "constants": constants.entries, "kernels": list(code.kernels)}
    archive.finish(index | {"reads": mark.reads()})
    return file.getvalue()


def _read(entry: bytes, mark: Fingerprint, unit: Unit) -> Planned | None:
    """None if one of its kernels has left the cache, or it was planned for other weights."""
    content = aligned_bytes(len(entry))
    content[:] = np.frombuffer(entry, np.uint8)
    archive = Archive(content)
    if not mark.matches(*archive.index["reads"]):
        return None
    cache = cache_for(unit.target)
    wanted = [symbol for symbol in archive.index["kernels"] if not cache.is_loaded(symbol)]
    codes = {symbol: code for symbol in wanted if (code := store.read(symbol))}
    if len(codes) < len(wanted):
        return None
    cache.load_all(codes)
    constants = mark.constants + [read_constant(archive, x) for x in archive.index["constants"]]
    programs = read_programs(archive, archive.index["code"], constants, unit)
    return Planned(programs[0]) if programs else None
