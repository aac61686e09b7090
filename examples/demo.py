"""Runs a small transformer encoder on nxrt beside ORT's CPU provider. Downloads nothing."""

import sys
import time
from collections import Counter

import numpy as np
import onnx
import onnxruntime as ort

import nxrt
from nxrt.tools import bench

LAYERS, WIDTH, HEADS, HIDDEN = 2, 384, 6, 1536
BATCH, TOKENS = 2, 128
THREADS = 2
TOLERANCE = 1e-4


class Builder:
    """Collects the nodes and the random weights of a graph."""

    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []
        self.random = np.random.default_rng(0)

    def op(self, op_type: str, *inputs: str, **attributes) -> str:
        name = f"{op_type}_{len(self.nodes)}"
        self.nodes.append(onnx.helper.make_node(op_type, inputs, [name], name, **attributes))
        return name

    def constant(self, value: np.ndarray) -> str:
        name = f"constant_{len(self.constants)}"
        self.constants.append(onnx.numpy_helper.from_array(value, name))
        return name

    def weights(self, *shape: int, mean: float = 0.0) -> str:
        return self.constant(self.random.normal(mean, shape[0] ** -0.5, shape).astype(np.float32))

    def linear(self, x: str, inputs: int, outputs: int) -> str:
        product = self.op("MatMul", x, self.weights(inputs, outputs))
        return self.op("Add", product, self.weights(outputs))

    def reshape(self, x: str, *shape: int) -> str:
        return self.op("Reshape", x, self.constant(np.array(shape, np.int64)))


def attention(graph: Builder, x: str) -> str:
    head_width = WIDTH // HEADS

    def heads(order: list[int]) -> str:
        split = graph.reshape(graph.linear(x, WIDTH, WIDTH), 0, 0, HEADS, head_width)
        return graph.op("Transpose", split, perm=order)

    queries, keys, values = heads([0, 2, 1, 3]), heads([0, 2, 3, 1]), heads([0, 2, 1, 3])
    scale = graph.constant(np.array(head_width**-0.5, np.float32))
    scores = graph.op("Mul", graph.op("MatMul", queries, keys), scale)
    mixed = graph.op("MatMul", graph.op("Softmax", scores, axis=-1), values)
    merged = graph.reshape(graph.op("Transpose", mixed, perm=[0, 2, 1, 3]), 0, 0, WIDTH)
    return graph.linear(merged, WIDTH, WIDTH)


def feed_forward(graph: Builder, x: str) -> str:
    return graph.linear(graph.op("Gelu", graph.linear(x, WIDTH, HIDDEN)), HIDDEN, WIDTH)


def encoder() -> bytes:
    graph, x = Builder(), "x"
    for _ in range(LAYERS):
        for sublayer in (attention, feed_forward):
            residual = graph.op("Add", x, sublayer(graph, x))
            gain, bias = graph.weights(WIDTH, mean=1.0), graph.weights(WIDTH)
            x = graph.op("LayerNormalization", residual, gain, bias)
    source, result = (
        onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["batch", "tokens", WIDTH])
        for name in ("x", x)
    )
    body = onnx.helper.make_graph(graph.nodes, "encoder", [source], [result], graph.constants)
    opsets = [onnx.helper.make_opsetid("", 20)]
    return onnx.helper.make_model(body, opset_imports=opsets, ir_version=10).SerializeToString()


def print_claims(session: ort.InferenceSession) -> None:
    by_provider: dict[str, Counter[str]] = {}
    for part in session.get_provider_graph_assignment_info():
        ops = by_provider.setdefault(part.ep_name, Counter())
        ops.update(node.op_type for node in part.get_nodes())
    total = sum(ops.total() for ops in by_provider.values())
    for provider, ops in by_provider.items():
        print(f"Claims:   {provider} runs {ops.total()} of {total} nodes")
        print(" " * 9, ", ".join(f"{count} {op_type}" for op_type, count in ops.most_common()))


def main() -> None:
    model = encoder()
    feeds = {"x": np.random.default_rng(1).standard_normal((BATCH, TOKENS, WIDTH), np.float32)}
    print(f"Model:    {LAYERS} transformer layers, {WIDTH} wide, on {BATCH} x {TOKENS} tokens")

    options = ort.SessionOptions()
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    start = time.perf_counter()
    session = nxrt.session(model, options, strict=True)  # a plain ort.InferenceSession
    print(f"Session:  ready in {time.perf_counter() - start:.1f} s")
    print_claims(session)

    reference = ort.InferenceSession(model, providers=["CPUExecutionProvider"])
    error = bench.relative_error(session.run(None, feeds), reference.run(None, feeds))
    print(f"Error:    {error:.1e} (relative L2, against ORT's CPU provider)")
    if not error < TOLERANCE:
        sys.exit(f"The error should be under {TOLERANCE:g}.")

    # Idle thread pools spin and slow their neighbours, so each engine is timed in its own process.
    del session, reference
    theirs, ours = bench.compare(model, feeds, [bench.Ort(), bench.Nxrt()], bench.Method(THREADS))
    if ours.speedup is None:
        sys.exit(f"Timing failed: {ours.failure or theirs.failure}")
    print(
        f"Speed-up: {ours.speedup.median:.2f}x on {THREADS} threads "
        f"(ORT {theirs.seconds * 1e3:.2f} ms, nxrt {ours.seconds * 1e3:.2f} ms)"
    )


if __name__ == "__main__":
    main()
