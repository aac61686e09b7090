"""Index arithmetic: a thread's place in its block, and a block's tile of the result."""

from __future__ import annotations

from typing import Any

import numpy as np
from numba import cuda

from nxrt.kernels.cuda.tracing import inlined


@inlined
def thread_among(threads: int) -> int:
    """`threadIdx.x`, masked so that the compiler drops Python's checks for negative indices."""
    return cuda.threadIdx.x & (threads - 1)


@inlined
def corner(rows: int, columns: int, height: int, width: int) -> tuple[int, int, int]:
    """The batch, first row and first column of this block's piece of the result."""
    across, down = (columns + width - 1) // width, (rows + height - 1) // height
    rest = _divide_blocks(cuda.blockIdx.x, across)
    batch = _divide_blocks(rest, down)
    return batch, (rest - batch * down) * height, (cuda.blockIdx.x - rest * across) * width


@inlined
def _divide_blocks(count: int, size: int) -> Any:
    """A 32-bit division: a grid has under 2^31 blocks, and a 64-bit one would be a call."""
    return np.int64(np.uint32(count) // np.uint32(size))
