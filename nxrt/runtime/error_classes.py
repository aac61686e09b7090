"""Gives a run's error the class that ORT's CPU kernel for the same node raises."""

from __future__ import annotations

import re

from nxrt.abi.api import StatusError
from nxrt.abi.generated import OrtErrorCode
from nxrt.errors import NxrtError
from nxrt.graph import Graph

_ALWAYS = {
    "": """BatchNormalization ConvTranspose DepthToSpace Det Einsum Expand Gather GatherND Gemm GRU
        InstanceNormalization LayerNormalization LSTM OneHot Range RMSNormalization RNN
        RoiAlign RotaryEmbedding Scatter ScatterElements ScatterND SimplifiedLayerNormalization
        SpaceToDepth Tile""",
    "ai.onnx.ml": "ArrayFeatureExtractor Scaler",
    "com.microsoft": """Attention BiasGelu EmbedLayerNormalization FastGelu FusedGemm
        GroupQueryAttention MultiHeadAttention RotaryEmbedding SkipLayerNormalization
        SkipSimplifiedLayerNormalization""",
}
_INVALID, _EXCEPTION = OrtErrorCode.ORT_INVALID_ARGUMENT, OrtErrorCode.ORT_RUNTIME_EXCEPTION
_CODES = {
    **{(domain, op): ("", _INVALID) for domain, ops in _ALWAYS.items() for op in ops.split()},
    **{("", op): ("does not fit", _INVALID) for op in ("Conv", "ConvInteger", "QLinearConv")},
    **{("", op): ("is empty", _EXCEPTION) for op in ("ArgMax", "ArgMin")},
    ("", "GatherElements"): ("shape", _INVALID),
    ("", "MaxUnpool"): ("index", _INVALID),
    ("", "Slice"): ("axis|step cannot", _INVALID),
    ("", "Unsqueeze"): ("twice", _INVALID),
}
"""For each op, a pattern for the errors that are not ORT's `Fail`, and their code."""
_ABOUT_MEMORY = "overflows 64 bits|cannot allocate|too large"


def classified(message: str, graph: Graph) -> NxrtError:
    """The error for a message, classed by the last node that it names: the innermost one."""
    named = (node for node in graph.all_nodes() if node.label in message)
    ends = {node: message.rfind(node.label) + len(node.label) for node in named}
    if ends and not re.search(_ABOUT_MEMORY, message):
        # One label may be the end of another, so the longer wins.
        node = max(ends, key=lambda x: (ends[x], len(x.label)))
        if (known := _CODES.get((node.domain, node.op_type))) and not node.user_lowering:
            pattern, code = known
            if re.search(pattern, message[ends[node] :]):
                return StatusError(message, code)
    return NxrtError(message)
