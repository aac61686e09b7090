"""The program of the compile workers. Its arguments are its parent's id and a file for each."""

from __future__ import annotations

import gc
import sys
from multiprocessing.connection import Connection
from typing import Any, cast

from nxrt.system.processes import become_worker, fork_workers


def main() -> None:
    become_worker(int(sys.argv[1]))
    # Nearly all that Numba allocates stays alive until the kernel is done.
    gc.disable()
    # Numba would import these only to look for BLAS, CFFI's types and a configuration file.
    cast(Any, sys.modules).update(scipy=None, cffi=None, yaml=None)
    from nxrt import numba_private
    from nxrt.jit import cache
    from nxrt.kernels import generated  # noqa: F401

    numba_private.kernel_context()
    gc.freeze()
    files = [Connection(int(each)) for each in sys.argv[2].split(",")]
    own = files.pop(fork_workers(len(files)))
    for other in files:
        other.close()
    code = b""
    while True:
        own.send_bytes(code)
        gc.collect(0)
        kernel, symbol, target = own.recv()
        try:
            code = cache.compile_exactly(kernel, symbol, target)
        except Exception:  # The parent compiles it again, and reports the error.
            code = b""
