"""Kernels that carry a state from step to step."""

from typing import Annotated, Any

from nxrt.dtypes import DType
from nxrt.kernels.specs import Function, Hint, In, Indices, InOut, Out, Scratch, Size, Spec
from nxrt.shape.dim import Dim, ceil_divide, clamp
from nxrt.target import Target


class Recurrence(Spec):
    """An item is one task of a step: a direction, `block_rows` sequences and `task_panels` panels.

    A panel is 16 hidden units. All but `y` and `inputs` are padded to whole panels.
    """

    panel, block_rows, counter_room = 16, 24, 16
    dtype: DType
    cell: str
    gates: int
    activations: tuple[Any, ...]
    clip: float | None
    keeps_nan: bool
    variant: bool
    has_peepholes: bool

    counters: Annotated[InOut, DType.int64]  # for `next_task`: zeros, far apart by direction
    state: InOut
    memory: InOut
    y: Out
    spares: Scratch = None
    inputs: In
    weights: In  # [directions, panels, gates, hidden, panel]
    extras: In
    lengths: Indices
    steps: Size
    directions: Size
    batch: Size
    hidden: Size
    task_panels: Size
    reverse: Size

    @classmethod
    def panel_products(cls, batch: Dim, gates: int, hidden: Dim) -> Dim:
        """The multiplications of one step, for one panel and one block of the batch."""
        return clamp(batch, 4, cls.block_rows) * gates * cls.panel * hidden

    def scratch(self) -> Dim:
        return 3 * self.directions * self.batch * ceil_divide(self.hidden, self.panel) * self.panel

    def work(self, target: Target) -> tuple[Dim, Dim]:
        parts = ceil_divide(ceil_divide(self.hidden, self.panel), self.task_panels)
        # Threads meet after every step, so the work of one step decides whether they pay.
        cycles = self.task_panels * self.panel_products(self.batch, self.gates, self.hidden) // 12
        return self.directions * ceil_divide(self.batch, self.block_rows) * parts, cycles

    def build(self, target: Target) -> Function:
        from nxrt.kernels.cpu.recurrent.rnn import recurrence

        return recurrence(self, target)


class _LinearRecurrence(Spec):
    """An item is `block` value channels of one head's state, through one whole sequence."""

    dtype, block = DType.float32, 32
    delta: bool

    y: Out
    q: In
    k: In
    v: In
    decay: In
    beta: In
    tokens: Size
    key_heads: Size
    heads: Size
    depth: Size
    width: Size
    batch: Hint

    def items(self) -> Dim:
        return self.batch * self.heads * ceil_divide(self.width, self.block)


class LinearAttention(_LinearRecurrence):
    gated: bool

    present: Out
    workspace: Scratch = None
    past: In
    scale: In
    query_heads: Size
    decays: Size  # for each head: 1 or `depth`

    def scratch(self) -> Dim:
        return self.items() * self.depth * self.block

    def work(self, target: Target) -> tuple[Dim, Dim]:
        return self.items(), 10 * (self.tokens + 2) * self.depth

    def build(self, target: Target) -> Function:
        from nxrt.kernels.cpu.recurrent.linear_attention import linear_attention

        return linear_attention(self, target)


class DeltaNet(_LinearRecurrence):
    per_key: bool  # whether `decay` has a factor for each key channel, rather than for each head
    records: bool

    state: InOut
    deltas: Out
    overlaps: In
    offsets: Indices

    def work(self, target: Target) -> tuple[Dim, Dim]:
        return self.items(), (self.tokens // self.batch + 1) * self.block * (self.depth // 3 + 8)

    def build(self, target: Target) -> Function:
        from nxrt.kernels.cpu.recurrent.delta_net import delta_net

        return delta_net(self, target)
