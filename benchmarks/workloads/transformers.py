"""The fused `com.microsoft` ops of optimised transformers, one node each."""

from typing import Any

import numpy as np

from benchmarks.workload import Random, Workload
from benchmarks.workloads.sequences import Input, node


def contrib(name: str, op_type: str, *inputs: Input, **options: Any) -> Workload:
    return node(name, op_type, inputs, domain="com.microsoft", **options)


def group_query(name: str, tokens: int, total: int, **attributes: int) -> Workload:
    keys, past = Random((1, tokens, 8 * 64)), Random((1, 8, total - tokens, 64))
    return contrib(
        f"gqa-{name}",
        "GroupQueryAttention",
        *(Random((1, tokens, 32 * 64)), keys, keys, past, past),
        *(np.array([total - 1], np.int32), np.array(total, np.int32)),
        *[Random((total, 32), scale=0.7)] * 2,
        fixed=(7, 8),
        outputs=3,
        num_heads=32,
        kv_num_heads=8,
        do_rotary=1,
        **attributes,
    )


_TOKENS, _FEATURES = Random((4, 128, 768)), Random((768,))
_IDS, _LENGTHS = Random((4, 128), np.int32, 2), np.array([128, 100, 64, 128], np.int32)

WORKLOADS = [
    contrib(
        "skip-norm", "SkipLayerNormalization", *[_TOKENS] * 2, *[_FEATURES] * 3, fixed=(2, 3, 4)
    ),
    contrib("skip-rms", "SkipSimplifiedLayerNormalization", *[_TOKENS] * 2, _FEATURES, fixed=[2]),
    contrib(
        "embed-norm",
        "EmbedLayerNormalization",
        *(Random((4, 128), np.int32, 8000), _IDS),
        *(Random((rows, 768)) for rows in (8000, 512, 2)),
        *[_FEATURES] * 2,
        fixed=range(2, 7),
        outputs=2,
    ),
    contrib("bias-gelu", "BiasGelu", Random((4, 128, 3072)), Random((3072,)), fixed=[1]),
    contrib("fused-matmul", "FusedMatMul", *[Random((4, 12, 128, 64))] * 2, transB=1, alpha=0.125),
    contrib(
        "bert-attention",
        "Attention",
        *(_TOKENS, Random((768, 2304), scale=0.03), Random((2304,)), _LENGTHS),
        fixed=(1, 2),
        num_heads=12,
    ),
    contrib(
        "cross-attention", "MultiHeadAttention", _TOKENS, *[Random((4, 512, 768))] * 2, num_heads=12
    ),
    contrib(
        "cross-attention-step",
        "MultiHeadAttention",
        *(Random((1, 1, 768)), *[Random((1, 12, 1500, 64))] * 2),
        num_heads=12,
    ),
    group_query("prompt", 512, 512),
    group_query("step", 1, 2048),
    group_query("step-short", 1, 64),
    group_query("step-window", 1, 4096, local_window_size=512),
]
