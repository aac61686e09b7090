"""Measures this machine's peak multiply-add rate and memory bandwidth, as the best of 7 bursts."""

from __future__ import annotations

import ctypes
import functools
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nxrt.dtypes import DType
from nxrt.ep.sessions import require_usable
from nxrt.jit import cache
from nxrt.kernels.specs.limits import MultiplyAdds, Reads
from nxrt.target import host

_BURSTS = 7
_STEPS = 5_000_000
_STREAMS = 4
# Several times the last-level cache that a core can reach on common CPUs.
_MEMORY_BYTES = 256 << 20


def measure_fma_gflops(threads: int) -> float:
    """The float32 multiply-add rate of `threads` threads, in GFLOP/s."""
    target = host()
    # As many independent sums as a matmul tile has: enough to hide the latency.
    chains = target.tile_rows * target.tile_vectors
    size = chains * target.lanes(DType.float32)
    shares = [np.ones(size, np.float32) for _ in range(threads)]
    seconds = _best_seconds(_native(MultiplyAdds, chains), shares, _STEPS)
    return 2 * size * _STEPS * threads / seconds / 1e9


fma_peak_gflops = functools.cache(measure_fma_gflops)


@functools.cache
def memory_peak_gbps(threads: int) -> float:
    """The rate at which `threads` threads read main memory, in GB/s. Caches are faster."""
    count = _MEMORY_BYTES // (4 * _STREAMS * threads)
    shares = [np.ones(count * _STREAMS, np.float32) for _ in range(threads)]
    seconds = _best_seconds(_native(Reads, _STREAMS), shares, count)
    return sum(share.nbytes for share in shares) / seconds / 1e9


def _native(spec: type[MultiplyAdds], streams: int) -> Any:
    require_usable()
    kernel = spec.unbound(streams=streams).kernel()
    signature = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_int64)
    return signature(cache.addresses([kernel], host())[kernel])


def _best_seconds(function: Any, shares: list[NDArray[np.float32]], count: int) -> float:
    """The shortest time from the first thread's start to the last one's end."""
    together = threading.Barrier(len(shares))

    def bursts(share: NDArray[np.float32]) -> list[tuple[float, float]]:
        spans = []
        for _ in range(_BURSTS):
            together.wait()
            start = time.perf_counter()
            function(share.ctypes.data, count)
            spans.append((start, time.perf_counter()))
        return spans

    with ThreadPoolExecutor(len(shares)) as pool:
        times = np.array(list(pool.map(bursts, shares)))
    return float((times[..., 1].max(axis=0) - times[..., 0].min(axis=0)).min())
