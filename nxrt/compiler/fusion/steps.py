"""Fused steps: what each kernel computes and where its operands are, for any device."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from nxrt.compiler.fusion.indexing import Affine, Axis, Loop
from nxrt.compiler.fusion.nest import Nest
from nxrt.compiler.fusion.scalars import Load, Scalar
from nxrt.compiler.fusion.storage import Buffer, Stored, input_and_output
from nxrt.compiler.weights import Packing
from nxrt.dtypes import Array
from nxrt.primitives import tensor as t
from nxrt.shape.dim import Dim
from nxrt.shape.window import Window


@dataclass(frozen=True)
class Store:
    """`for each index of axes: buffer[position] = value`."""

    value: Scalar
    axes: tuple[Axis, ...]
    buffer: Buffer
    position: Affine

    @property
    def copied_input(self) -> tuple[int, int] | None:
        """An input and an output, if it only moves elements to the same positions in the output."""
        value = self.value
        if isinstance(value, Load) and not value.operands and value.position == self.position:
            return input_and_output(value.buffer, self.buffer)
        return None


@dataclass(frozen=True)
class Epilogue:
    """A store that reads a product's result, with its loops sorted into the product's axes."""

    store: Store
    batch: tuple[Loop, ...]
    rows: tuple[Loop, ...]
    columns: Loop


@dataclass(frozen=True)
class MatMulStep:
    product: t.MatMul
    a: Load
    b: Load | Callable[[Packing], Array]
    """A constant is left for the device to pack."""
    batch: tuple[Axis, ...]
    rows: tuple[Axis, ...]
    depth: tuple[Axis, ...]
    b_axes: tuple[Axis, Axis]
    epilogue: Epilogue
    tables: tuple[Callable[[Packing], Array], ...] = ()
    """Any further inputs, which are constants."""


@dataclass(frozen=True)
class Padded:
    """The axes of the logits of a `PackedAttention`, and where each sequence's tokens are."""

    batch: tuple[Axis, ...]
    queries: Axis
    keys: Axis
    spans: Load


@dataclass(frozen=True)
class AttentionStep:
    product: t.Attention
    query: Load
    key: Load
    value: Load
    logits: Scalar
    batch: tuple[Axis, ...]
    queries: Axis
    keys: Axis
    depth: Axis
    width: Axis
    epilogue: Epilogue
    padded: Padded | None = None


@dataclass(frozen=True)
class CallStep:
    call: t.Call
    results: tuple[Stored, ...]
    inputs: tuple[Stored, ...]


@dataclass(frozen=True)
class LoopStep:
    store: Store
    nest: Nest
    condition: Dim = 1
    """The step is skipped in a run where this is 0. Another then writes the same result."""


@dataclass(frozen=True)
class Side:
    """One spatial axis of a depthwise convolution."""

    loop: Loop
    """Over the outputs."""
    window: Window
    length: Dim
    step: Dim
    """The input's length, and its stride in memory."""


@dataclass(frozen=True)
class ChainStep:
    """A product and the depthwise convolution of its result, which is never whole in memory."""

    product: MatMulStep | None
    """Without one, the image is in memory, and is copied band by band."""
    store: Store
    epilogue: Scalar
    """The stored value, with a `Tile` in place of the sum over the window."""
    image: Load
    weights: Load
    batch: tuple[Axis, ...]
    down: Side
    across: Side
    channels: Loop

    @property
    def origin(self) -> Dim:
        """Where the image's first pixel lies."""
        margins = (side.window.before * side.step for side in (self.down, self.across))
        return self.image.position.offset + sum(margins)


Step = LoopStep | MatMulStep | AttentionStep | CallStep | ChainStep
