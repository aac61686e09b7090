"""Names a graph in the cache, so that what was decided about it once is found again.

The name covers the graph's structure and some of its constants. For the others, an entry holds
the hashes of those that were read while deciding, and is valid only where they match.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence

import blake3

from nxrt.dtypes import Array
from nxrt.epcontext.archive import bytes_of, to_json
from nxrt.epcontext.compatibility import code_digest, user_ops
from nxrt.epcontext.graphs import write_graph
from nxrt.graph import Graph, Initializer
from nxrt.threads import map_on_threads

FEWEST_NODES = 1
"""Nothing is cached for a smaller graph. Tests raise it, to watch the compiler's work."""
_LARGE_BYTES = 1 << 16


def is_cached(graph: Graph) -> bool:
    return len(list(graph.all_nodes())) >= FEWEST_NODES and not user_ops(graph)


class Fingerprint:
    def __init__(
        self, graph: Graph, facts: object, is_in_name: Callable[[Initializer], bool], threads: int
    ) -> None:
        """`facts` is whatever else the decision depends on, and must have a faithful `repr`."""
        numbers: dict[Initializer, int] = {}
        written = write_graph(graph, lambda each: numbers.setdefault(each, len(numbers)))
        written["name"] = ""  # ORT derives it from the model's path.
        self.constants, self._threads = list(numbers), threads
        self._unnamed = [each for each in numbers if not is_in_name(each)]
        self._used: set[Initializer] = set()
        self._digests: dict[tuple[int, ...], str] = {}
        kinds = [(x.dtype.value, x.shape, x.is_outer, is_in_name(x)) for x in numbers]
        values = self._hash(list(filter(is_in_name, numbers)))
        text = repr((code_digest(), facts, kinds, values)).encode() + to_json(written)
        self.name = blake3.blake3(text).hexdigest(20)

    @contextlib.contextmanager
    def noting_reads(self) -> Iterator[None]:
        readers = {each: each.read for each in self._unnamed}

        def read(constant: Initializer) -> Array:
            self._used.add(constant)
            return readers[constant]()

        try:
            for constant in readers:
                constant.read = functools.partial(read, constant)
            yield
        finally:
            for constant, reader in readers.items():
                constant.read = reader

    def reads(self) -> tuple[list[int], str]:
        """What an entry stores: the constants that were read, by number, and their hash."""
        numbers = [number for number, each in enumerate(self.constants) if each in self._used]
        return numbers, self._digest_of(tuple(numbers))

    def matches(self, numbers: Sequence[int], digest: str) -> bool:
        """If so, those constants count as read: what is decided next may build on the entry."""
        if self._digest_of(tuple(numbers)) != digest:
            return False
        self._used.update(self.constants[number] for number in numbers)
        return True

    def add_reads_to_name(self) -> None:
        """Later entries then need not hash those constants again."""
        self.name = blake3.blake3(repr((self.name, self.reads())).encode()).hexdigest(20)
        self._unnamed = [each for each in self._unnamed if each not in self._used]
        self._used = set()

    def _digest_of(self, numbers: tuple[int, ...]) -> str:
        if numbers not in self._digests:
            self._digests[numbers] = self._hash([self.constants[number] for number in numbers])
        return self._digests[numbers]

    def _hash(self, constants: Sequence[Initializer]) -> str:
        """A large constant is read when its turn comes, so that few are in memory at once."""
        whole, large = blake3.blake3(), []
        for each in constants:
            if math.prod(each.shape) * each.dtype.itemsize < _LARGE_BYTES:
                whole.update(bytes_of(each.read()))
            else:
                large.append(each)
        return whole.update(b"".join(map_on_threads(_digest, large, self._threads))).hexdigest()


def _digest(constant: Initializer) -> bytes:
    return blake3.blake3(bytes_of(constant.read())).digest()
