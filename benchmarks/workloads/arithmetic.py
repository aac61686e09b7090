"""One op of each arithmetic family, at a realistic size. None should fall under 0.9x ORT."""

import numpy as np

from benchmarks.workload import Array, Random, Workload, draw

_ROWS = (1024, 1024)
_IMAGES = (2, 64, 96, 96)
X, IMAGES = Random(_ROWS), Random(_IMAGES)
BYTES = Random(_ROWS, np.uint8, 256)
INTEGERS, CHANNELS = Random(_ROWS, np.int32, 10**6), Random((64,))
SCALE, ZERO = np.array(0.02, np.float32), np.array(128, np.uint8)


class Positive(Random):
    def draw(self, generator: np.random.Generator) -> Array:
        return abs(super().draw(generator)) + 1


class Mask(Random):
    def draw(self, generator: np.random.Generator) -> Array:
        return super().draw(generator) > 0


def node(
    name: str, op_type: str, *inputs: Random | Array, fed: int = 1, outputs: int = 1, **attributes
) -> Workload:
    """The first `fed` inputs arrive at run time with symbolic sizes; the rest are constants."""
    names = [f"x{position}" for position in range(len(inputs))]
    domain = attributes.get("domain", "")

    def feeds() -> dict[str, Array]:
        return draw(dict(zip(names[:fed], inputs, strict=False)))

    def model() -> bytes:
        from onnx import helper, numpy_helper

        constants = draw(dict(zip(names[fed:], inputs[fed:], strict=True)), seed=1)
        results = [f"y{position}" for position in range(outputs)]
        graph = helper.make_graph(
            [helper.make_node(op_type, names, results, **attributes)],
            name,
            [
                helper.make_tensor_value_info(
                    key, helper.np_dtype_to_tensor_dtype(x.dtype), [None] * x.ndim
                )
                for key, x in feeds().items()
            ],
            [helper.make_empty_tensor_value_info(key) for key in results],
            [numpy_helper.from_array(x, key) for key, x in constants.items()],
        )
        imports = [helper.make_opsetid(*pair) for pair in {domain: 1, "": 21}.items()]
        return helper.make_model(graph, opset_imports=imports, ir_version=10).SerializeToString()

    return Workload(f"op-{name}", model, feeds, target=0.9)


def _each(op_types: str, *inputs: Random | Array, **keywords) -> list[Workload]:
    return [node(op_type.lower(), op_type, *inputs, **keywords) for op_type in op_types.split()]


def _features(count: int) -> list[float]:
    return np.random.default_rng(0).standard_normal(count).tolist()


_TABLE = Random((8192, 64))
_WEIGHTS = Random((1024, 1024), np.int8, 64)
_ML = {"domain": "ai.onnx.ml"}

WORKLOADS = [
    *_each("Relu Exp Tanh Sigmoid Erf Gelu Sin Elu Softplus Mish HardSwish Round", X),
    *_each("Log Sqrt", Positive(_ROWS)),
    *_each("Add Div Max Less", X, X, fed=2),
    node("pow", "Pow", Positive(_ROWS), X, fed=2),
    node("mod", "Mod", X, Positive(_ROWS), fed=2, fmod=1),
    node("div-int32", "Div", INTEGERS, Positive(_ROWS, np.int32, 1000), fed=2),
    node("and", "And", Mask(_ROWS), Mask(_ROWS), fed=2),
    node("bitwise-xor", "BitwiseXor", INTEGERS, INTEGERS, fed=2),
    node("prelu", "PRelu", IMAGES, Random((64, 1, 1))),
    node("where", "Where", Mask((2048, 2048)), *[Random((2048, 2048))] * 2, fed=3),
    node(
        "where-mask", "Where", Mask(_ROWS), Random((8, *_ROWS)), np.array(-1e4, np.float32), fed=2
    ),
    node("cast-float16", "Cast", X, to=10),
    node("cast-int64", "Cast", X, to=7),
    node("cast-from-uint8", "Cast", BYTES, to=1),
    *_each("ReduceMin ReduceL1 ReduceLogSumExp", X, np.array([1])),
    node("argmax-rows", "ArgMax", Random((32, 32000)), axis=1),
    node("argmax-channels", "ArgMax", Random((1, 21, 256, 256)), axis=1),
    *_each("LogSoftmax Hardmax LpNormalization", X),
    node("softmax-channels", "Softmax", IMAGES, axis=1),
    node("instancenorm", "InstanceNormalization", IMAGES, CHANNELS, CHANNELS),
    node("groupnorm", "GroupNormalization", IMAGES, CHANNELS, CHANNELS, num_groups=8),
    node("batchnorm", "BatchNormalization", IMAGES, *[CHANNELS] * 3, Positive((64,))),
    node("lrn", "LRN", IMAGES, size=5),
    node("cross-entropy", "SoftmaxCrossEntropyLoss", X, Random((1024,), np.int64, 1024), fed=2),
    node("quantize", "QuantizeLinear", X, SCALE, ZERO),
    node("dequantize", "DequantizeLinear", BYTES, SCALE, ZERO),
    node("dequantize-blocks", "DequantizeLinear", BYTES, Random((1024, 32)), block_size=32),
    node("quantize-dynamic", "DynamicQuantizeLinear", X, outputs=3),
    node("matmul-integer", "MatMulInteger", Random((128, 1024), np.uint8, 256), _WEIGHTS, ZERO),
    node(
        "qlinear-conv",
        "QLinearConv",
        *(Random((1, 64, 56, 56), np.uint8, 256), SCALE, ZERO),
        *(Random((64, 64, 3, 3), np.int8, 64), SCALE, np.array(0, np.int8)),
        *(np.array(0.5, np.float32), ZERO),
        pads=[1, 1, 1, 1],
    ),
    node("scaler", "Scaler", _TABLE, offset=_features(64), scale=_features(64), **_ML),
    node("normalizer", "Normalizer", _TABLE, norm="L2", **_ML),
    node(
        "linear-classifier",
        "LinearClassifier",
        _TABLE,
        outputs=2,
        coefficients=_features(640),
        intercepts=_features(10),
        classlabels_ints=list(range(10)),
        post_transform="SOFTMAX",
        **_ML,
    ),
]
