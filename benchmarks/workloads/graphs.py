"""Small graphs with symbolic sizes: call overhead, a plain product, and work that fuses."""

import numpy as np

from benchmarks.workload import Random, Workload, graph, text_type


def tiny(scale: int) -> Workload:
    text = "(float[N] a, float[N] b) => (float[N] y) { y = Add(a, b) }"
    return graph("tiny", text, dict.fromkeys("ab", Random((4 * scale,))), target=0.85)


def matmul(scale: int) -> Workload:
    text = "(float[M, 1024] x) => (float[M, 1024] y) { y = MatMul(x, w) }"
    inputs = {"x": Random((512 * scale, 1024))}
    return graph("matmul", text, inputs, {"w": Random((1024, 1024))}, target=1.0)


def attention(scale: int) -> Workload:
    text = """(float[B, H, S, D] q, float[B, H, D, T] k, float[B, H, T, D] v)
        => (float[B, H, S, D] y) {
        scores = MatMul(q, k)
        scaled = Mul(scores, scale)
        weights = Softmax<axis = -1>(scaled)
        y = MatMul(weights, v)
    }"""
    tokens = round(1024 * scale**0.5)
    rows, columns = Random((1, 8, tokens, 64)), Random((1, 8, 64, tokens))
    inputs = {"q": rows, "k": columns, "v": rows}
    return graph("attention", text, inputs, {"scale": np.array(0.125, np.float32)}, target=1.3)


def chain(scale: int, dtype: str, target: float, tolerance: float = 2e-4) -> Workload:
    vector = f"{text_type(dtype)}[N]"
    text = f"""({vector} a, {vector} b, {vector} c) => ({vector} y) {{
        total = Add(a, b)
        product = Mul(total, c)
        squashed = Tanh(product)
        weighted = Mul(squashed, a)
        difference = Sub(weighted, b)
        magnitude = Abs(difference)
        root = Sqrt(magnitude)
        gate = Sigmoid(root)
        y = Mul(gate, c)
    }}"""
    inputs = dict.fromkeys("abc", Random((2**21 * scale,), dtype))
    return graph(f"chain-{dtype}", text, inputs, target=target, tolerance=tolerance)


def preprocess(scale: int) -> Workload:
    text = """(uint8[N, H, W, 3] image) => (float[N, 3, H, W] y) {
        pixels = Cast<to = 1>(image)
        unit = Div(pixels, full)
        centred = Sub(unit, mean)
        normalised = Div(centred, std)
        y = Transpose<perm = [0, 3, 1, 2]>(normalised)
    }"""
    constants = {
        "full": np.array(255, np.float32),
        "mean": np.array([0.485, 0.456, 0.406], np.float32),
        "std": np.array([0.229, 0.224, 0.225], np.float32),
    }
    inputs = {"image": Random((scale, 1080, 1920, 3), np.uint8, 256)}
    return graph("preprocess", text, inputs, constants, target=10.0)


def pairwise(scale: int) -> Workload:
    text = """(float[N, 1, D] a, float[1, M, D] b) => (float[N, M] y) {
        difference = Sub(a, b)
        squared = Mul(difference, difference)
        total = ReduceSum<keepdims = 0>(squared, axes)
        y = Sqrt(total)
    }"""
    points = round(512 * scale**0.5)
    inputs = {"a": Random((points, 1, 64)), "b": Random((1, points, 64))}
    return graph("pairwise", text, inputs, {"axes": np.array([2])}, target=10.0)


def at_scale(scale: int) -> list[Workload]:
    """Every graph, with `scale` times its work."""
    return [
        tiny(scale),
        matmul(scale),
        attention(scale),
        chain(scale, "float32", target=2.5),
        chain(scale, "float64", target=4.0),
        chain(scale, "float16", target=3.0, tolerance=2e-3),
        preprocess(scale),
        pairwise(scale),
    ]


WORKLOADS = at_scale(1)
