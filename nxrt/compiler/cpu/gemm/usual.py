"""Guesses the costliest kernel of a graph that has not been planned, to compile it meanwhile."""

from __future__ import annotations

from nxrt.dtypes import DType
from nxrt.graph import Graph
from nxrt.kernels.specs.gemm import Matmul
from nxrt.kernels.specs.inner_product import InnerProduct
from nxrt.program import Kernel
from nxrt.target import Target


def likely_kernels(graph: Graph, target: Target) -> list[Kernel]:
    """Nearly every network with float32 weights needs these. A wrong guess only costs time."""
    products = (x for x in graph.all_nodes() if x.op_type in ("Conv", "Gemm", "MatMul"))
    weights = [graph.constants.get(node.inputs[1] or "") for node in products]
    sizes = [min(x.shape[:2]) for x in weights if x and x.dtype is DType.float32 and x.shape]
    kernels, single = [], DType.float32
    # A single layer may well be an exception.
    if target.has_spare_adders and sum(size >= InnerProduct.least_size for size in sizes) > 1:
        kernels.append(InnerProduct.unbound().kernel())
    if len(sizes) > 1:
        types = {"left": single, "right": single, "dtype": single}
        kernels.append(Matmul.unbound(**types, packed=True, vectors=target.tile_vectors).kernel())
    return kernels
