"""Every pass of the compiler, in order. A pass is a function from one form to the next.

    graph       ONNX nodes, as ORT handed them over                            graph.py
    primitives  lazy tensors over symbolic sizes: views, maps, sums, products  primitives/tensor.py
    steps       one expression for each tensor that goes to memory             fusion/steps.py
    launches    a kernel for each step, with its arguments                     launch.py
    waves       launches in groups that need no barrier inside                 launch.py
    program     bytecode that checks sizes, finds memory and starts the waves  program.py

`run_pass` calls a pass, and shows its result to `NXRT_DEBUG` and to the tests' verifier.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from nxrt.compiler.assemble.program import assemble
from nxrt.compiler.assemble.waves import form_waves
from nxrt.compiler.cpu import expand as cpu_expand
from nxrt.compiler.cpu import launches as cpu_launches
from nxrt.compiler.cpu.chains import chain_layers
from nxrt.compiler.cpu.gemm.requantize import shorten_requantization
from nxrt.compiler.cpu.image_norms import fuse_image_norms
from nxrt.compiler.cpu.loops.short_rows import provide_for_short_rows
from nxrt.compiler.cpu.loops.stages import split_reductions
from nxrt.compiler.cpu.planar import convolve_in_planes
from nxrt.compiler.cpu.tied_embeddings import tie_embeddings
from nxrt.compiler.cpu.upsampling import fuse_upsampling
from nxrt.compiler.cuda import expand as cuda_expand
from nxrt.compiler.cuda import launches as cuda_launches
from nxrt.compiler.cuda.assembler import CudaAssembler
from nxrt.compiler.cuda.parameters import limit_parameters
from nxrt.compiler.fusion.schedule import fuse
from nxrt.compiler.launch import Wave
from nxrt.compiler.lowering import Feed, lower_graph
from nxrt.compiler.passes import run_pass
from nxrt.compiler.rewrite.attention import recognise_attention
from nxrt.compiler.rewrite.centring import pivot_means
from nxrt.compiler.rewrite.halves import widen_halves
from nxrt.compiler.rewrite.padding import skip_padding
from nxrt.compiler.rewrite.unread import skip_unread_rows
from nxrt.compiler.weights import Weights
from nxrt.dtypes import Array
from nxrt.geometry import Geometry
from nxrt.graph import Graph
from nxrt.primitives import Tensor
from nxrt.program import Program
from nxrt.target import Target


def compile_for_cpu(
    graph: Graph, feeds: Sequence[Feed] | None, weights: Weights, target: Target
) -> tuple[Program, list[Wave]]:
    """One variant of a partition. Without `feeds` it is the variant for every size."""
    lowered = run_pass(lower_graph, graph, feeds)
    zeroable = graph.final_positions() if target.zeroes_padding else ()
    waves = plan_for_cpu(lowered.outputs, weights, target, zeroable)
    return run_pass(assemble, waves, lowered), waves


def plan_for_cpu(
    primitives: Sequence[Tensor], weights: Weights, target: Target, zeroable: Sequence[int] = ()
) -> list[Wave]:
    """The body of an If, Loop or Scan takes these passes too, from inside `choose_kernels`."""
    plan_body = partial(plan_for_cpu, weights=weights, target=target)
    primitives = run_pass(widen_halves, primitives)
    primitives = run_pass(fuse_upsampling, primitives)
    primitives = run_pass(fuse_image_norms, primitives)
    primitives = _rewrite_for_any_device(primitives)
    primitives = run_pass(skip_unread_rows, primitives)
    primitives = run_pass(skip_padding, primitives, zeroable)
    primitives = run_pass(convolve_in_planes, primitives, target)
    primitives = run_pass(cpu_expand.expand_products, primitives, target)
    primitives = run_pass(shorten_requantization, primitives)
    primitives = run_pass(tie_embeddings, primitives, target)
    steps = run_pass(fuse, primitives, weights)
    steps = run_pass(split_reductions, steps)
    steps = run_pass(provide_for_short_rows, steps)
    steps = run_pass(chain_layers, steps, target)
    launches = run_pass(cpu_launches.choose_kernels, steps, target, plan_body)
    return run_pass(form_waves, launches)


def compile_for_cuda(
    graph: Graph, feeds: Sequence[Feed] | None, weights: Weights, geometry: Geometry
) -> tuple[Program, list[Wave]]:
    lowered = run_pass(lower_graph, graph, feeds)
    quantized: dict[int, Array] = {}
    errors: list[str] = []
    primitives = _rewrite_for_any_device(run_pass(widen_halves, lowered.outputs))
    primitives = run_pass(cuda_expand.expand_products, primitives, weights, quantized)
    steps = run_pass(fuse, primitives, weights, limit_parameters)
    launches = run_pass(cuda_launches.choose_kernels, steps, geometry, errors)
    waves = run_pass(form_waves, launches)
    return run_pass(assemble, waves, lowered, CudaAssembler(quantized, errors)), waves


def _rewrite_for_any_device(primitives: Sequence[Tensor]) -> list[Tensor]:
    primitives = run_pass(pivot_means, primitives)
    return run_pass(recognise_attention, primitives)
