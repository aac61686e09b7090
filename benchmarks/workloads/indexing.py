"""The ops that move, index, pool and resample, each alone at a size from a real model."""

from typing import Any

import numpy as np

from benchmarks.workload import Array, Random, Workload, graph, text_type

TARGET = 0.9


def single(
    name: str, op_type: str, *inputs: Any, outputs: int = 1, opset: int = 21, **attributes: Any
) -> Workload:
    """One node. `Random` inputs are fed, `Weights` and lists are constants, None is omitted."""
    names = ['""' if value is None else f"x{i}" for i, value in enumerate(inputs)]
    fed, constants = {}, {}
    for input_name, value in zip(names, inputs, strict=True):
        if isinstance(value, Weights):
            constants[input_name] = value
        elif isinstance(value, list):
            constants[input_name] = _constant(value)
        elif value is not None:
            fed[input_name] = value
    declared = (f"{text_type(x.dtype)}{list(x.shape) or ''} {key}" for key, x in fed.items())
    results = ", ".join(f"y{i}" for i in range(outputs))
    settings = ", ".join(f"{key} = {value!r}" for key, value in attributes.items())
    node = op_type + f"<{settings}>".replace("'", '"') * bool(attributes)
    text = f"({', '.join(declared)}) => ({results}) {{ {results} = {node}({', '.join(names)}) }}"
    return graph(f"index-{name}", text, fed, constants, opset=opset, target=TARGET)


class Weights(Random):
    pass


def _constant(numbers: list[Any]) -> Array:
    array = np.array(numbers)
    return array.astype(np.float32) if array.dtype.kind == "f" else array


def data(*shape: int) -> Random:
    return Random(shape)


def indices(*shape: int, below: int) -> Random:
    return Random(shape, np.int64, below)


def upconvolution(
    name: str, x: Random, filters: int, size: int, stride: int, pad: int, **more: Any
) -> Workload:
    rank, channels = len(x.shape) - 2, x.shape[1]
    weights = Weights((channels, filters // more.get("group", 1), *[size] * rank), scale=0.05)
    window = {"strides": [stride] * rank, "pads": [pad] * 2 * rank}
    return single(
        f"upconv-{name}", "ConvTranspose", x, weights, Weights((filters,)), **window, **more
    )


def pool(
    name: str, op_type: str, x: Random, size: int, stride: int, pad: int, **more: Any
) -> Workload:
    rank = len(x.shape) - 2
    window = {"kernel_shape": [size] * rank, "strides": [stride] * rank, "pads": [pad] * 2 * rank}
    return single(name, op_type, x, **window, **more)


def resize(name: str, x: Random, scale: float, **attributes: Any) -> Workload:
    scales = [1.0, 1.0, *[scale] * (len(x.shape) - 2)]
    return single(f"resize-{name}", "Resize", x, None, scales, **attributes)


def _boxes(count: int, extent: int) -> Array:
    generator = np.random.default_rng(0)
    corner = generator.uniform(0, extent * 0.6, (count, 2))
    size = generator.uniform(2, extent * 0.4, (count, 2))
    return np.hstack([corner, corner + size]).astype(np.float32)


def _warp(height: int, width: int) -> Array:
    y, x = np.meshgrid(np.linspace(-1, 1, height), np.linspace(-1, 1, width), indexing="ij")
    return np.stack([x + 0.05 * np.sin(9 * y), y + 0.05 * np.cos(7 * x)], -1)[None].astype(
        np.float32
    )


FEATURES, STEM, PHOTO = data(1, 128, 56, 56), data(1, 64, 112, 112), data(1, 3, 512, 512)
TOKENS, SQUARE, BORDER = data(8, 128, 768), data(1024, 1024), [0, 0, 1, 1, 0, 0, 1, 1]
UNPOOLED = np.arange(128 * 56 * 56).reshape(FEATURES.shape) * 4

LAYOUT = [
    single("transpose", "Transpose", FEATURES, perm=[0, 2, 3, 1]),
    single("slice", "Slice", STEM, [0, 1], [112, 112], [2, 3], [2, 2]),
    single("split", "Split", TOKENS, [256, 256, 256], outputs=3, axis=2),
    single("concat", "Concat", FEATURES, FEATURES, axis=1),
    single("expand", "Expand", data(1, 8, 1, 256, 64), [1, 8, 4, 256, 64]),
    single("tile", "Tile", data(128, 768), [4, 2]),
    single("depth-to-space", "DepthToSpace", STEM, blocksize=2, mode="CRD"),
    single("space-to-depth", "SpaceToDepth", STEM, blocksize=2),
    single("trilu", "Trilu", SQUARE),
    single("reverse-sequence", "ReverseSequence", data(128, 16, 256), indices(16, below=128)),
    single("one-hot", "OneHot", indices(1024, below=1000), [1000], [0.0, 1.0]),
    single("constant-of-shape", "ConstantOfShape", np.array([1024, 1024])),
    single("range", "Range", np.array(0), np.array(100_000), np.array(1)),
    single("affine-grid", "AffineGrid", data(4, 2, 3), [4, 3, 256, 256]),
    single("pad-constant", "Pad", FEATURES, BORDER),
    single("pad-reflect", "Pad", FEATURES, BORDER, mode="reflect"),
    single("pad-edge", "Pad", data(1, 128, 8000), [0, 0, 3, 0, 0, 3], mode="edge"),
]
GATHERS = [
    single("gather-rows", "Gather", Weights((30000, 384)), indices(8, 128, below=30000)),
    single("gather-columns", "Gather", SQUARE, indices(512, below=1024), axis=1),
    single("gather-elements", "GatherElements", SQUARE, indices(1024, 256, below=1024), axis=1),
    single("gather-nd", "GatherND", data(64, 64, 128), indices(4096, 2, below=64)),
    single(
        "scatter-elements",
        "ScatterElements",
        *(SQUARE, indices(1024, 256, below=1024), data(1024, 256)),
        axis=1,
        reduction="add",
    ),
    single("scatter-nd", "ScatterND", SQUARE, np.arange(0, 1024, 4)[:, None], data(256, 1024)),
    single(
        "tensor-scatter",
        "TensorScatter",
        data(4, 8, 512, 64),
        data(4, 8, 1, 64),
        indices(4, below=512),
        opset=24,
    ),
]
POOLS = [
    pool("max-pool-3", "MaxPool", STEM, 3, 2, 1),
    pool("max-pool-2", "MaxPool", STEM, 2, 2, 0),
    pool("max-pool-5", "MaxPool", data(1, 256, 20, 20), 5, 1, 2),
    pool("max-pool-indices", "MaxPool", STEM, 2, 2, 0, outputs=2),
    pool("average-pool-3", "AveragePool", data(1, 192, 35, 35), 3, 1, 1),
    pool("average-pool-2", "AveragePool", FEATURES, 2, 2, 0),
    pool("lp-pool", "LpPool", FEATURES, 3, 2, 1),
    pool("max-pool-1d", "MaxPool", data(1, 128, 8000), 4, 4, 0),
    single("global-average-pool", "GlobalAveragePool", data(8, 2048, 7, 7)),
    single("global-max-pool", "GlobalMaxPool", FEATURES),
    single("max-unpool", "MaxUnpool", FEATURES, UNPOOLED, kernel_shape=[2, 2], strides=[2, 2]),
]
SAMPLERS = [
    resize(
        "nearest",
        data(1, 256, 40, 40),
        2.0,
        coordinate_transformation_mode="asymmetric",
        nearest_mode="floor",
    ),
    resize("nearest-uneven", FEATURES, 1.5),
    resize("linear", FEATURES, 2.0, mode="linear"),
    resize("linear-down", data(1, 3, 1080, 1920), 0.25, mode="linear"),
    resize("linear-1d", data(1, 9, 400), 300.0, mode="linear"),
    resize("cubic", PHOTO, 1.5, mode="cubic"),
    resize("antialias", data(1, 3, 1080, 1920), 0.25, mode="linear", antialias=1),
    single("grid-sample", "GridSample", FEATURES, _warp(56, 56)),
    single("grid-sample-photo", "GridSample", PHOTO, _warp(512, 512), padding_mode="border"),
    single(
        "roi-align",
        "RoiAlign",
        *(data(1, 256, 50, 50), _boxes(100, 50), indices(100, below=1)),
        output_height=7,
        output_width=7,
    ),
    single(
        "max-roi-pool",
        "MaxRoiPool",
        *(data(1, 256, 50, 50), np.pad(_boxes(100, 50), [(0, 0), (1, 0)])),
        pooled_shape=[7, 7],
    ),
]
OVERLAPS = [
    upconvolution("vocoder", data(1, 256, 800), 128, 12, 6, 3),
    upconvolution("waveform", data(1, 22, 12000), 1, 20, 5, 0),
    upconvolution("depthwise", data(1, 512, 400), 512, 3, 2, 1, group=512, output_padding=[1]),
    upconvolution("2x2", FEATURES, 64, 2, 2, 0),
    upconvolution("3x3", data(1, 256, 28, 28), 128, 3, 2, 1, output_padding=[1, 1]),
    upconvolution("4x4", data(1, 256, 16, 16), 128, 4, 2, 1),
    upconvolution("rgb", data(1, 64, 128, 128), 3, 4, 2, 1),
    upconvolution("3d", data(1, 64, 16, 16, 16), 32, 2, 2, 0),
    single("col2im", "Col2Im", data(1, 32 * 9, 56 * 56), [56, 56], [3, 3], pads=[1, 1, 1, 1]),
    single(
        "deform-conv",
        "DeformConv",
        *(data(1, 64, 56, 56), Weights((64, 64, 3, 3), scale=0.05), data(1, 18, 56, 56)),
        pads=[1, 1, 1, 1],
    ),
]
WORKLOADS = [*LAYOUT, *GATHERS, *POOLS, *SAMPLERS, *OVERLAPS]
