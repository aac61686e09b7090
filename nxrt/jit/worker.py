"""The program of the compile workers."""

from __future__ import annotations

import gc
import sys
from typing import Any, cast

from nxrt.system.workers import become_worker, own_pipe


def main() -> None:
    become_worker()
    # Nearly all that Numba allocates stays alive until the kernel is done.
    gc.disable()
    # Numba would import these only to look for BLAS, CFFI's types and a configuration file.
    cast(Any, sys.modules).update(scipy=None, cffi=None, yaml=None)
    from nxrt import numba_private
    from nxrt.jit import cache
    from nxrt.kernels import generated  # noqa: F401

    numba_private.kernel_context()
    gc.freeze()
    own, code = own_pipe(), b""
    while True:
        own.send(code)
        gc.collect(0)
        kernel, symbol, target = own.recv()
        try:
            code = cache.compile_exactly(kernel, symbol, target)
        except Exception:  # The parent compiles it again, and reports the error.
            code = b""
