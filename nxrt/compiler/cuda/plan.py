"""Plans a partition for a GPU, with the same fusion as for the CPU."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from nxrt.compiler.cuda.expand import Expander
from nxrt.compiler.cuda.geometry import Geometry
from nxrt.compiler.cuda.launches import Launcher
from nxrt.compiler.fusion.schedule import Scheduler
from nxrt.compiler.fusion.storage import Buffer, lay_out
from nxrt.compiler.launch import Launch
from nxrt.compiler.rewrite.attention import recognise_attention
from nxrt.compiler.rewrite.centring import pivot_means
from nxrt.compiler.rewrite.halves import widen_halves
from nxrt.compiler.rewrite.rules import rewrite
from nxrt.compiler.weights import Weights
from nxrt.dtypes import Array
from nxrt.primitives import Tensor


@dataclass(frozen=True)
class Plan:
    launches: list[Launch]
    """In order. `items` counts blocks, and may come to 0."""
    errors: list[str]
    """The message for each code, from 1, that a kernel may leave in `STATUS`."""
    quantized: dict[int, Array]
    """Constants that kernels read as inputs, by their negative positions."""


def plan(outputs: Sequence[Tensor], weights: Weights, geometry: Geometry) -> Plan:
    expander = Expander(weights)
    outputs = rewrite(recognise_attention(pivot_means(widen_halves(outputs))), expander)
    places = [lay_out(Buffer(x.dtype, x.size, "output", i), x.shape) for i, x in enumerate(outputs)]
    scheduler = Scheduler(weights)
    scheduler.schedule(outputs, places)
    launcher = Launcher(geometry)
    launches = [launch for step in scheduler.steps for launch in launcher.launches_for(step)]
    return Plan(launches, launcher.errors, expander.quantized)
