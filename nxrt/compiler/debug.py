"""`NXRT_DEBUG=FOLDER`: writes down what each pass made of a partition, and how long it took."""

from __future__ import annotations

import itertools
import os
import re
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from nxrt.compiler.launch import Launch, closures_in
from nxrt.compiler.listing import Listing
from nxrt.compiler.passes import Outcome
from nxrt.errors import NxrtError
from nxrt.graph import Graph
from nxrt.program import Kernel
from nxrt.system.paths import long_path

_serials = itertools.count()


class Dump:
    """The folder of one variant of one partition."""

    def __init__(self, root: str, graph: Graph) -> None:
        ends = (re.sub(r"\W", "_", graph.nodes[i].op_type)[:32] for i in (0, -1))
        self.folder = Path(root, f"{os.getpid()}-{next(_serials)}-{'-'.join(ends)}")
        self.kernels: dict[Kernel, str] = {}
        """The name that each kernel has in the listings."""
        self._listing, self._passes = Listing(), itertools.count(1)
        nodes = (f"{x.label}: {list(x.inputs)} -> {list(x.outputs)}\n" for x in graph.nodes)
        self.write("00-graph.txt", "".join(nodes))

    def write(self, name: str, text: str) -> None:
        try:
            (path := Path(long_path(self.folder / name))).parent.mkdir(parents=True, exist_ok=True)
            with path.open("a", encoding="utf-8", errors="backslashreplace", newline="") as file:
                file.write(text)
        except OSError as error:
            raise NxrtError(f"cannot write to the folder in NXRT_DEBUG: {error}") from None

    def note_time(self, name: str, seconds: float) -> None:
        self.write("times.txt", f"{seconds * 1e3:9.2f} ms  {name}\n")

    def write_code(self, compile: Callable[[Kernel], Sequence[str]], *suffixes: str) -> None:
        """`compile` gives a kernel's listings, such as its assembly, in the order of `suffixes`."""
        for kernel, name in self.kernels.items():
            start = time.perf_counter()
            listings = compile(kernel)
            self.note_time(f"kernels/{name}", time.perf_counter() - start)
            for suffix, text in zip(suffixes, listings, strict=False):
                self.write(f"kernels/{name}.{suffix}", text)

    def __call__(self, outcome: Outcome) -> None:
        name, form = f"{next(self._passes):02}-{outcome.name}", outcome.after
        self.write(f"{name}.txt", self._listing.text(form))
        self.note_time(name, outcome.seconds)
        launches = [x for x in form if isinstance(x, Launch)] if isinstance(form, list) else []
        closures = (x for each in launches if not each.nested for x in closures_in(each.closure))
        for kernel in (closure.kernel for closure in closures):
            if kernel not in self.kernels:
                self.kernels[kernel] = self._listing.kernel_name(kernel)
                if kernel.source:
                    self.write(f"kernels/{self.kernels[kernel]}.py", kernel.source)
