"""Predicts which tensors `fuse` will store with axis 1, the channels, innermost.

A convolution writes its result so, and what reads that inherits the layout. No result depends on
the prediction: a wrong one costs a copy.
"""

from __future__ import annotations

from collections.abc import Container

from nxrt.primitives import tensor as t
from nxrt.primitives.tensor import Tensor


def has_channels_last(x: Tensor, known: Container[Tensor]) -> bool:
    """`known` holds those of its inputs that do."""
    if x.rank < 3 or isinstance(x, t.MatMul | t.Attention):
        return False
    if isinstance(x, t.Conv) and (x.inputs[1].shape[1] != 1 or x.groups == 1):
        return True
    if isinstance(x, t.View) and x.source.rank >= 3:
        channels = 1 if x.source in known else -1
        return [axis for axis, _ in x.steps[channels]] == [1]
    return any(source in known for source in x.inputs)
