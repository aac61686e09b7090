"""Caches a large partition's first program on disk, so that a warm start skips the compiler.

An entry holds no graph and no large weight: it refers to the model's initializers by number.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import io
from collections.abc import Callable, Iterator

import numpy as np

from nxrt.compiler.arena import aligned_bytes
from nxrt.compiler.unit import Planned, Unit
from nxrt.dtypes import Array
from nxrt.epcontext.archive import Archive, Writer, bytes_of, to_json
from nxrt.epcontext.compatibility import code_digest, user_ops
from nxrt.epcontext.constants import ConstantWriter, read_constant
from nxrt.epcontext.graphs import write_graph
from nxrt.epcontext.objects import Unstorable
from nxrt.epcontext.programs import read_programs
from nxrt.epcontext.writer import CodeWriter
from nxrt.graph import Initializer
from nxrt.jit import loader, sources, store

FEWEST_NODES = 80
"""A smaller graph is planned about as fast as its entry would be found and read."""


def cached(unit: Unit, plan: Callable[[], Planned | None]) -> Planned | None:
    """`plan()`, or what that gave for the same unit in an earlier process."""
    if len(list(unit.graph.all_nodes())) < FEWEST_NODES or unit.keeps_plans or user_ops(unit.graph):
        return plan()
    name, lent = _identify(unit)
    if (entry := store.read(name)) and (planned := _read(entry, lent, unit)):
        return planned
    with _noting_reads([each for each in lent if each.share]) as used:
        planned = plan()
    if planned and sources.package_is_unchanged():
        with contextlib.suppress(Unstorable):
            store.write(name, _write(planned, lent, used, unit))
    return planned


def _identify(unit: Unit) -> tuple[str, list[Initializer]]:
    """The cache key, and the graph's constants. The key covers their values too.

    Memory-mapped constants are the exception, since hashing would read them whole. The entry
    instead holds the hashes of those that the compiler did read.
    """
    numbers: dict[Initializer, int] = {}
    graph = write_graph(unit.graph, lambda each: numbers.setdefault(each, len(numbers)))
    graph["name"] = ""  # ORT derives it from the model's path.
    types = [(x.dtype, x.shape, x.share is None) for x in numbers]
    facts = code_digest(), vars(unit.target), types
    digest = hashlib.sha256(repr(facts).encode() + to_json(graph))
    for constant in numbers:
        if constant.share is None:
            digest.update(bytes_of(constant.read()))
    return f"plan_{digest.hexdigest()[:40]}", list(numbers)


@contextlib.contextmanager
def _noting_reads(constants: list[Initializer]) -> Iterator[set[Initializer]]:
    """Gives a set that gains each of the constants as it is read."""
    used, readers = set(), {each: each.read for each in constants}

    def read(constant: Initializer) -> Array:
        used.add(constant)
        return readers[constant]()

    try:
        for constant in constants:
            constant.read = functools.partial(read, constant)
        yield used
    finally:
        for constant in constants:
            constant.read = readers[constant]


def _hash(constant: Initializer) -> str:
    return hashlib.sha256(bytes_of(constant.read())).hexdigest()


def _write(planned: Planned, lent: list[Initializer], used: set[Initializer], unit: Unit) -> bytes:
    archive = Writer(file := io.BytesIO())
    constants = ConstantWriter(archive, lent)
    code = CodeWriter(archive, constants, unit.target)
    span = code.add(unit, [planned.program])
    hashes = [(number, _hash(each)) for number, each in enumerate(lent) if each in used]
    index = {"code": span, "constants": constants.entries, "kernels": list(code.kernels)}
    archive.finish(index | {"hashes": hashes})
    return file.getvalue()


def _read(entry: bytes, lent: list[Initializer], unit: Unit) -> Planned | None:
    """None if one of its kernels has left the cache, or it was planned for other weights."""
    content = aligned_bytes(len(entry))
    content[:] = np.frombuffer(entry, np.uint8)
    archive = Archive(content)
    if any(_hash(lent[number]) != digest for number, digest in archive.index["hashes"]):
        return None
    wanted = [symbol for symbol in archive.index["kernels"] if not loader.is_loaded(symbol)]
    codes = {symbol: code for symbol in wanted if (code := store.read(symbol))}
    if len(codes) < len(wanted):
        return None
    loader.load_all(codes)
    constants = lent + [read_constant(archive, each) for each in archive.index["constants"]]
    programs = read_programs(archive, archive.index["code"], constants, unit)
    return Planned(programs[0]) if programs else None
