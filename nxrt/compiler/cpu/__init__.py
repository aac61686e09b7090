"""The CPU's half of the compiler: layouts, packing, blocking and kernel source."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from nxrt.compiler.assemble.control import annotate
from nxrt.compiler.assemble.waves import form_waves
from nxrt.compiler.cpu.expand import Expander
from nxrt.compiler.cpu.gemm.requantize import shorten_requantization
from nxrt.compiler.cpu.launches import launches_for
from nxrt.compiler.cpu.loops.stages import in_stages
from nxrt.compiler.fusion.schedule import Scheduler
from nxrt.compiler.fusion.storage import Buffer, lay_out
from nxrt.compiler.launch import Wave
from nxrt.compiler.rewrite.attention import recognise_attention
from nxrt.compiler.rewrite.centring import pivot_means
from nxrt.compiler.rewrite.halves import widen_halves
from nxrt.compiler.rewrite.rules import rewrite
from nxrt.compiler.weights import Weights
from nxrt.primitives import Tensor
from nxrt.target import Target


def plan(outputs: Sequence[Tensor], weights: Weights, target: Target) -> list[Wave]:
    """The waves of one variant of a partition."""
    return _plan_graph(outputs, weights, target)


def _plan_graph(outputs: Sequence[Tensor], weights: Weights, target: Target) -> list[Wave]:
    outputs = recognise_attention(pivot_means(widen_halves(outputs)))
    outputs = shorten_requantization(rewrite(outputs, Expander(target)))
    places = [lay_out(Buffer(x.dtype, x.size, "output", i), x.shape) for i, x in enumerate(outputs)]
    scheduler = Scheduler(weights)
    scheduler.schedule(outputs, places)
    plan_body = functools.partial(_plan_graph, weights=weights, target=target)
    launches = (
        annotate(launch, step, plan_body)
        for step in in_stages(scheduler.steps)
        for launch in launches_for(step, target)
    )
    return form_waves([launch for launch in launches if launch.items != 0])
