"""Single ops at the shapes that whole models hide: thin, odd, strided, along every axis."""

import numpy as np

from benchmarks.workload import Random, Shape, Workload, graph, text_type


def _symbolic(prefix: str, rank: int) -> str:
    return f"[{', '.join(f'{prefix}{axis}' for axis in range(rank))}]"


def constant_matmul(name: str, rows: int, depth: int, columns: int, dtype="float32") -> Workload:
    element = text_type(dtype)
    text = f"({element}[M, {depth}] x) => ({element}[M, {columns}] y) {{ y = MatMul(x, w) }}"
    inputs, constants = {"x": Random((rows, depth), dtype)}, {"w": Random((depth, columns), dtype)}
    return graph(f"matmul-{name}", text, inputs, constants)


def dynamic_matmul(name: str, left: Shape, right: Shape, dtype="float32") -> Workload:
    element, batch = text_type(dtype), "B, " * (len(left) - 2)
    text = f"""({element}[{batch}M, K] a, {element}[{batch}K, N] b) => ({element}[{batch}M, N] y) {{
        y = MatMul(a, b)
    }}"""
    return graph(f"matmul-{name}", text, {"a": Random(left, dtype), "b": Random(right, dtype)})


def conv(
    name: str, shape: Shape, filters: int, size: int, *, stride=1, dilation=1, group=1
) -> Workload:
    rank, channels = len(shape) - 2, shape[1]
    pad = dilation * (size - 1) // 2
    text = f"""(float[N, {channels}, {_symbolic("X", rank)[1:]} x)
        => (float[N, {filters}, {_symbolic("Y", rank)[1:]} y) {{
        y = Conv<kernel_shape = {[size] * rank}, strides = {[stride] * rank}, group = {group},
                 dilations = {[dilation] * rank}, pads = {[pad] * 2 * rank}>(x, w, bias)
    }}"""
    weights = Random((filters, channels // group, *[size] * rank), scale=0.05)
    constants = {"w": weights, "bias": Random((filters,))}
    return graph(f"conv-{name}", text, {"x": Random(shape)}, constants)


def row_wise(name: str, nodes: str, *constant_names: str, opset: int = 20) -> Workload:
    width = 768
    known = {
        "gain": Random((width,)),
        "bias": Random((width,)),
        "last": np.array([-1]),
        "two": np.array(2, np.float32),
        "epsilon": np.array(1e-5, np.float32),
    }
    text = f"(float[N, {width}] x) => (float[N, {width}] y) {{ {nodes} }}"
    constants = {constant: known[constant] for constant in constant_names}
    return graph(name, text, {"x": Random((1024, width))}, constants, opset=opset)


def reduction(op: str, *axes: int) -> Workload:
    kept = ", ".join("1" if axis in axes else size for axis, size in enumerate("ABC"))
    text = f"(float[A, B, C] x) => (float[{kept}] y) {{ y = Reduce{op}(x, axes) }}"
    name = f"reduce-{op.lower()}-axis{''.join(map(str, axes))}"
    return graph(name, text, {"x": Random((96, 128, 160))}, {"axes": np.array(axes)})


def transpose(name: str, shape: Shape, order: list[int]) -> Workload:
    permuted = ", ".join(f"D{axis}" for axis in order)
    text = f"""(float{_symbolic("D", len(shape))} x) => (float[{permuted}] y) {{
        y = Transpose<perm = {order}>(x)
    }}"""
    return graph(f"transpose-{name}", text, {"x": Random(shape)})


SOFTMAX_PARTS = """
    largest = ReduceMax(x, last)
    shifted = Sub(x, largest)
    weights = Exp(shifted)
    total = ReduceSum(weights, last)
    y = Div(weights, total)
"""
LAYER_NORM_PARTS = """
    mean = ReduceMean(x, last)
    centred = Sub(x, mean)
    squared = Pow(centred, two)
    variance = ReduceMean(squared, last)
    padded = Add(variance, epsilon)
    deviation = Sqrt(padded)
    normalised = Div(centred, deviation)
    scaled = Mul(normalised, gain)
    y = Add(scaled, bias)
"""
RMS_NORM_PARTS = """
    squared = Pow(x, two)
    mean = ReduceMean(squared, last)
    padded = Add(mean, epsilon)
    root = Sqrt(padded)
    normalised = Div(x, root)
    y = Mul(normalised, gain)
"""

WORKLOADS = [
    *(constant_matmul(f"rows{rows}", rows, 4096, 4096) for rows in (1, 2, 4, 8, 16, 33, 64)),
    constant_matmul("odd", 257, 1001, 515),
    constant_matmul("narrow", 4099, 515, 7),
    constant_matmul("shallow", 1021, 13, 1027),
    constant_matmul("float64", 256, 1024, 1024, "float64"),
    dynamic_matmul("dynamic", (512, 1024), (1024, 1024)),
    dynamic_matmul("dynamic-odd", (257, 1001), (1001, 515)),
    dynamic_matmul("dynamic-float64", (512, 512), (512, 512), "float64"),
    dynamic_matmul("batched", (48, 128, 64), (48, 64, 128)),
    dynamic_matmul("batched-small", (2048, 9, 17), (2048, 17, 11)),
    conv("1x1", (1, 256, 56, 56), 128, 1),
    conv("3x3", (1, 64, 56, 56), 64, 3),
    conv("3x3-deep", (1, 512, 7, 7), 512, 3),
    conv("stem", (1, 3, 224, 224), 64, 7, stride=2),
    conv("depthwise", (1, 144, 56, 56), 144, 3, group=144),
    conv("depthwise-7x7", (1, 192, 28, 28), 192, 7, group=192),
    conv("grouped", (1, 256, 28, 28), 256, 3, group=32),
    conv("strided", (1, 128, 56, 56), 128, 3, stride=2),
    conv("dilated", (1, 128, 33, 33), 128, 3, dilation=2),
    conv("1d", (1, 80, 3000), 384, 3),
    row_wise("softmax", "y = Softmax(x)"),
    row_wise("softmax-parts", SOFTMAX_PARTS, "last"),
    row_wise("layernorm", "y = LayerNormalization(x, gain, bias)", "gain", "bias"),
    row_wise("layernorm-parts", LAYER_NORM_PARTS, "last", "two", "epsilon", "gain", "bias"),
    row_wise("rmsnorm", "y = RMSNormalization(x, gain)", "gain", opset=23),
    row_wise("rmsnorm-parts", RMS_NORM_PARTS, "last", "two", "epsilon", "gain"),
    *(reduction(op, axis) for op in ("Sum", "Max") for axis in range(3)),
    reduction("Mean", 0, 2),
    reduction("L2", 0, 1, 2),
    transpose("2d", (1024, 1536), [1, 0]),
    transpose("heads", (8, 128, 12, 64), [0, 2, 1, 3]),
    transpose("to-nhwc", (1, 96, 112, 112), [0, 2, 3, 1]),
    transpose("to-nchw", (1, 112, 112, 96), [0, 3, 1, 2]),
]
