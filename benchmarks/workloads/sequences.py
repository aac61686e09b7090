"""One node of each family that works along a sequence, at a size that models use."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from benchmarks.workload import Array, Random, Workload, draw

Input = Random | Array | None


def node(
    name: str,
    op_type: str,
    inputs: Sequence[Input],
    *,
    fixed: Sequence[int] = (),
    outputs: int = 1,
    opset: int = 23,
    **attributes: Any,
) -> Workload:
    """The inputs numbered in `fixed` are constants. A fed input's first size is symbolic."""
    names = ["" if x is None else f"x{i}" for i, x in enumerate(inputs)]
    given = {names[i]: x for i, x in enumerate(inputs) if x is not None}
    fed = {key: x for key, x in given.items() if names.index(key) not in fixed}

    def model() -> bytes:
        from onnx import helper, numpy_helper

        results = [f"y{i}" for i in range(outputs)]
        constants = draw({key: x for key, x in given.items() if key not in fed}, seed=1)
        declared = [
            helper.make_tensor_value_info(
                key,
                helper.np_dtype_to_tensor_dtype(np.dtype(x.dtype)),
                [f"N{x.shape[0]}", *x.shape[1:]] if x.shape else [],
            )
            for key, x in fed.items()
        ]
        graph = helper.make_graph(
            [helper.make_node(op_type, names, results, **attributes)],
            name,
            declared,
            [helper.make_empty_tensor_value_info(result) for result in results],
            [numpy_helper.from_array(value, key) for key, value in constants.items()],
        )
        imports = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
        built = helper.make_model(graph, opset_imports=imports, ir_version=10)
        return built.SerializeToString()

    return Workload(name, model, lambda: draw(fed), target=0.9)


def einsum(name: str, equation: str, *inputs: Random) -> Workload:
    return node(f"einsum-{name}", "Einsum", inputs, equation=equation)


def recurrent(op_type: str, batch: int, hidden: int, sides: int = 1, steps: int = 100) -> Workload:
    rows, scale = {"RNN": 1, "GRU": 3, "LSTM": 4}[op_type] * hidden, 0.5 / hidden**0.5
    weights = Random((sides, rows, hidden), scale=scale)
    return node(
        f"{'bi' * (sides - 1)}{op_type.lower()}-{steps}x{batch}x{hidden}",
        op_type,
        [Random((steps, batch, hidden)), weights, weights, Random((sides, 2 * rows), scale=scale)],
        fixed=(1, 2, 3),
        hidden_size=hidden,
        direction="forward" if sides == 1 else "bidirectional",
    )


def rotary(name: str, interleaved: int) -> Workload:
    inputs = [Random((1, 32, 512, 128)), *[Random((2048, 64))] * 2, np.arange(512)[None]]
    return node(name, "RotaryEmbedding", inputs, fixed=(1, 2), interleaved=interleaved)


def linear_attention(tokens: int) -> Workload:
    vectors, gates = Random((1, tokens, 2048), scale=128**-0.5), np.ones((1, tokens, 16), "float32")
    return node(
        f"linear-attention-{tokens}",
        "LinearAttention",
        [vectors, vectors, vectors, Random((1, 16, 128, 128)), gates * -0.1, gates * 0.5],
        outputs=2,
        domain="com.microsoft",
        q_num_heads=16,
        kv_num_heads=16,
    )


def causal_convolution(length: int) -> Workload:
    inputs = [
        Random((1, 4096, length)),
        Random((4096, 1, 4)),
        Random((4096,)),
        Random((1, 4096, 3)),
    ]
    options: dict[str, Any] = {"fixed": (1, 2), "outputs": 2, "opset": 27, "activation": "silu"}
    return node(f"causal-conv-{length}", "CausalConvWithState", inputs, **options)


def top(name: str, rows: int, length: int, k: int) -> Workload:
    return node(
        f"topk-{name}", "TopK", [Random((rows, length)), np.array([k])], fixed=[1], outputs=2
    )


def cumsum(name: str, shape: tuple[int, ...], axis: int) -> Workload:
    return node(f"cumsum-{name}", "CumSum", [Random(shape), np.array(axis)], fixed=[1])


_KEYS, _PAST = Random((1, 8, 1, 64)), Random((1, 8, 2047, 64))
_MEL = [
    np.array(80),
    np.array(1024),
    np.array(16000),
    np.array(0, "float32"),
    np.array(8000, "float32"),
]

WORKLOADS = [
    einsum("scores", "bsnh,btnh->bnts", *[Random((4, 256, 12, 64))] * 2),
    einsum(
        "channels",
        "nchw,c->nchw",
        Random((4, 64, 56, 56), np.int64, 99),
        Random((64,), np.int64, 99),
    ),
    einsum("masks", "bqc,bchw->bqhw", Random((1, 100, 256)), Random((1, 256, 96, 96))),
    recurrent("LSTM", 1, 256, sides=2),
    recurrent("LSTM", 1, 512),
    recurrent("LSTM", 1, 128, steps=1),
    recurrent("LSTM", 32, 256),
    recurrent("LSTM", 4, 64),
    recurrent("GRU", 16, 256),
    recurrent("RNN", 16, 256),
    node("attention-causal", "Attention", [Random((1, 12, 512, 64))] * 3, is_causal=1),
    node(
        "attention-step",
        "Attention",
        [Random((1, 32, 1, 64)), _KEYS, _KEYS, None, _PAST, _PAST],
        outputs=3,
    ),
    rotary("rotary", 0),
    rotary("rotary-interleaved", 1),
    linear_attention(1),
    linear_attention(128),
    causal_convolution(1),
    causal_convolution(128),
    node("dft-1024", "DFT", [Random((64, 1024, 2))]),
    node("dft-prime", "DFT", [Random((1, 10007, 1))]),
    node("stft", "STFT", [Random((1, 48000, 1)), np.array(160), Random((400,))], fixed=(1, 2)),
    node("hann-window", "HannWindow", [np.array(4096)]),
    node("mel-filters", "MelWeightMatrix", _MEL),
    top("vocabulary", 1, 128256, 50),
    top("classes", 256, 1000, 5),
    top("experts", 512, 64, 8),
    top("sort", 8, 4096, 4096),
    cumsum("rows", (512, 2048), 1),
    cumsum("columns", (8, 256, 512), 1),
    cumsum("single", (1, 100_000), 1),
    node("det-3", "Det", [Random((10000, 3, 3))]),
    node("det-64", "Det", [Random((32, 64, 64), scale=0.2)]),
]
