"""Caches a partition's first program on disk, so that a warm start skips the compiler.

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
from nxrt.jit import loader, sources, store


def cached(unit: Unit, plan: Callable[[], Planned | None]) -> Planned | None:
    """`plan()`, or what that gave for the same unit in an earlier process."""
    if unit.keeps_plans or not is_cached(unit.graph):
        return plan()
    # Hashing a memory-mapped constant would read it whole, which running it may never do.
    mark = Fingerprint(unit.graph, vars(unit.target), lambda x: not x.share, unit.target.cores)
    name = f"plan_{mark.name}"
    if (entry := store.read(name)) and (planned := _read(entry, mark, unit)):
        return planned
    with mark.noting_reads():
        planned = plan()
    if planned and sources.package_is_unchanged():
        with contextlib.suppress(Unstorable):
            store.write(name, _write(planned, mark, unit))
    return planned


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
    wanted = [symbol for symbol in archive.index["kernels"] if not loader.is_loaded(symbol)]
    codes = {symbol: code for symbol in wanted if (code := store.read(symbol))}
    if len(codes) < len(wanted):
        return None
    loader.load_all(codes)
    constants = mark.constants + [read_constant(archive, x) for x in archive.index["constants"]]
    programs = read_programs(archive, archive.index["code"], constants, unit)
    return Planned(programs[0]) if programs else None
