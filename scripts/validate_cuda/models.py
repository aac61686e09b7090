"""A fused chain, a transformer and a CNN in ONNX, with random weights. `modules.py` has twins."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from benchmarks.workload import Array, Random, draw, graph


@dataclass(frozen=True)
class Model:
    name: str
    onnx: bytes
    weights: dict[str, Array]
    shape: object
    """What its twin must know beside the weights."""
    cases: dict[str, Random]
    """The input, `x`, in each size that is checked. The first is the smallest."""

    def inputs(self) -> Iterator[tuple[str, Array]]:
        return ((label, draw({"x": x})["x"]) for label, x in self.cases.items())


@dataclass(frozen=True)
class Encoder:
    """The defaults are those of MiniLM."""

    layers: int = 6
    heads: int = 12
    width: int = 384
    vocabulary: int = 30522
    tokens: int = 128


@dataclass(frozen=True)
class ResNet:
    """The defaults are those of ResNet-50, whose batch norms an export folds into the weights."""

    depths: tuple[int, ...] = (3, 4, 6, 3)
    width: int = 64
    classes: int = 1000
    side: int = 224

    def blocks(self) -> Iterator[tuple[str, int, int, bool]]:
        """Each bottleneck's name, width and stride, and whether its shortcut is a convolution."""
        for stage, depth in enumerate(self.depths):
            for i in range(depth):
                yield f"b{stage}_{i}", self.width << stage, 2 if stage and not i else 1, not i


class _Writer:
    """Collects nodes in ONNX's text syntax, and their weights."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.weights: dict[str, Random | Array] = {}

    def node(self, op: str, *inputs: str) -> str:
        self.lines.append(f"t{len(self.lines)} = {op}({', '.join(inputs)})")
        return f"t{len(self.lines) - 1}"

    def constant(self, name: str, value: Random | Array) -> str:
        self.weights[name] = value
        return name

    def bias(self, name: str, size: int) -> str:
        return self.constant(f"{name}_bias", Random((size,), scale=0.1))

    def linear(self, name: str, x: str, inputs: int, outputs: int) -> str:
        weight = self.constant(name, Random((inputs, outputs), scale=inputs**-0.5))
        return self.node("Add", self.node("MatMul", x, weight), self.bias(name, outputs))

    def norm(self, name: str, x: str, size: int) -> str:
        scale = self.constant(name, Random((size,)))
        return self.node("LayerNormalization", x, scale, self.bias(name, size))

    def conv(self, name: str, x: str, inputs: int, outputs: int, side=1, stride=1) -> str:
        weight = Random((outputs, inputs, side, side), scale=1 / side / math.sqrt(inputs))
        op = f"Conv<strides = {[stride] * 2}, pads = {[side // 2] * 4}>"
        return self.node(op, x, self.constant(name, weight), self.bias(name, outputs))

    def model(self, name: str, signature: str, shape: object, cases: dict[str, Random]) -> Model:
        """The last node gives `y`."""
        self.lines[-1] = "y =" + self.lines[-1].partition("=")[2]
        weights, text = draw(self.weights, seed=1), f"{signature} {{ {'  '.join(self.lines)} }}"
        return Model(name, graph(name, text, {}, weights).model(), weights, shape, cases)


def chain(is_small: bool) -> Model:
    """Six ops that fuse, and so read and write each float once, as a copy does."""
    w = _Writer()
    squashed = w.node("Tanh", w.node("Add", w.node("Mul", "x", "x"), "x"))
    w.node("Mul", w.node("Relu", w.node("Sub", squashed, "x")), "x")
    count = 1000 if is_small else 1 << 24
    cases = {f"{count} floats": Random((count,))}
    return w.model("chain", "(float[n] x) => (float[n] y)", None, cases)


def transformer(is_small: bool) -> Model:
    shape = Encoder(layers=1, heads=2, width=32, vocabulary=50, tokens=9) if is_small else Encoder()
    w, width, head = _Writer(), shape.width, shape.width // shape.heads
    apart = w.constant("apart", np.array([0, 0, shape.heads, head]))
    together = w.constant("together", np.array([0, 0, width]))
    scale = w.constant("scale", np.array(head**-0.5, np.float32))
    x = w.node("Gather", w.constant("words", Random((shape.vocabulary, width))), "x")
    x = w.node("Add", x, w.constant("positions", Random((shape.tokens, width))))
    x = w.norm("embedded", x, width)
    for i in range(shape.layers):
        q, k, v = (w.node("Reshape", w.linear(f"{n}{i}", x, width, width), apart) for n in "qkv")
        q, v = (w.node("Transpose<perm = [0, 2, 1, 3]>", each) for each in (q, v))
        scores = w.node("MatMul", q, w.node("Transpose<perm = [0, 2, 3, 1]>", k))
        mixed = w.node("MatMul", w.node("Softmax", w.node("Mul", scores, scale)), v)
        mixed = w.node("Reshape", w.node("Transpose<perm = [0, 2, 1, 3]>", mixed), together)
        x = w.norm(f"first{i}", w.node("Add", x, w.linear(f"o{i}", mixed, width, width)), width)
        hidden = w.node("Gelu", w.linear(f"up{i}", x, width, 4 * width))
        hidden = w.linear(f"down{i}", hidden, 4 * width, width)
        x = w.norm(f"second{i}", w.node("Add", x, hidden), width)
    n, cases = _batches(is_small, (shape.tokens,), np.int64, shape.vocabulary)
    signature = f"(int64[{n}, {shape.tokens}] x) => (float[{n}, {shape.tokens}, {width}] y)"
    return w.model("transformer", signature, shape, cases)


def cnn(is_small: bool) -> Model:
    shape = ResNet(depths=(1, 1), width=4, classes=10, side=16) if is_small else ResNet()
    w, channels = _Writer(), shape.width
    x = w.node("Relu", w.conv("stem", "x", 3, channels, side=7, stride=2))
    x = w.node("MaxPool<kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]>", x)
    for name, width, stride, projects in shape.blocks():
        y = w.node("Relu", w.conv(f"{name}_in", x, channels, width))
        y = w.node("Relu", w.conv(f"{name}_mid", y, width, width, side=3, stride=stride))
        y = w.conv(f"{name}_out", y, width, 4 * width)
        if projects:
            x = w.conv(f"{name}_skip", x, channels, 4 * width, stride=stride)
        x, channels = w.node("Relu", w.node("Add", x, y)), 4 * width
    w.linear("head", w.node("Flatten", w.node("GlobalAveragePool", x)), channels, shape.classes)
    n, cases = _batches(is_small, (3, shape.side, shape.side))
    signature = f"(float[{n}, 3, {shape.side}, {shape.side}] x) => (float[{n}, {shape.classes}] y)"
    return w.model("cnn", signature, shape, cases)


def _batches(is_small: bool, sample: tuple[int, ...], *kind) -> tuple[str, dict[str, Random]]:
    """The model's first dimension, and its cases. A fixed one compiles a third of the kernels."""
    dimension, sizes = ("2", [2]) if is_small else ("n", [1, 8])
    return dimension, {f"batch {n}": Random((n, *sample), *kind) for n in sizes}


MODELS = {build.__name__: build for build in (chain, transformer, cnn)}
"""Each takes whether to be small, for the mock."""
