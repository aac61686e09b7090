"""For each family of ops, a function that rolls one draw."""

import math
import zlib
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from benchmarks.sweep.draws import Data, Dice, Draw, ints
from benchmarks.workload import Shape

FAMILIES: dict[str, Callable[[Dice], Draw]] = {}


def family(function: Callable[[Dice], Draw]) -> Callable[[Dice], Draw]:
    FAMILIES[function.__name__] = function
    return function


def draw_named(name: str) -> Draw:
    """The draw `FAMILY:SEED:NUMBER`, which depends on nothing else."""
    kind, seed, number = name.split(":")
    dice = Dice([zlib.crc32(kind.encode()), int(seed), int(number)])
    return replace(FAMILIES[kind](dice), free=dice.word("none first all"))


def _resized(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def _broadcast(d: Dice, x: Data) -> Data:
    shape = d.pick(x.shape, tuple(d.pick(1, size) for size in x.shape))
    return replace(x, shape=shape[d.pick(0, 0, d.below(len(shape) + 1)) :])


@family
def unary(d: Dice) -> Draw:
    shape = d.shape()
    if d.chance(0.15):
        return Draw("Cast", [d.numbers(shape, np.uint8, bool)], {"to": d.pick(1, 6, 7, 9, 10, 11)})
    if d.chance(0.15):
        return Draw(d.word("Log Sqrt Reciprocal"), [d.floats(shape, least=0.1)])
    names = """Abs Neg Relu LeakyRelu Elu Selu Sigmoid Tanh Exp Erf Gelu Softplus Softsign Mish
        HardSigmoid HardSwish Sin Cos Atan Floor Round Sign IsNaN"""
    return Draw(d.word(names), [d.floats(shape)])


@family
def broadcasting(d: Dice) -> Draw:
    x = d.numbers(d.shape())
    op = d.word("Add Add Sub Mul Mul Div Max Min Less Equal Pow PRelu Mod Where Sum Clip")
    y = _broadcast(d, x)
    match op:
        case "Where":
            mask = replace(_broadcast(d, x), dtype=bool)
            return Draw(op, [mask, x, y], fed=3)
        case "Sum":
            return Draw(op, [x, y, _broadcast(d, x)], fed=3)
        case "Clip":
            return Draw(op, [x, np.array(0, x.dtype), np.array(6, x.dtype)])
        case "Pow":
            return Draw(op, [d.floats(x.shape, least=0.1), np.float32(d.pick(2, 3, 0.5, 1.7))[...]])
        case "Div" | "Mod":
            is_fmod = op == "Mod" and np.issubdtype(x.dtype, np.floating)
            return Draw(op, [x, replace(y, least=1)], {"fmod": 1} if is_fmod else {}, fed=2)
    if op != "PRelu" and d.chance(0.2):
        x = replace(x, shape=_resized(x.shape, d.below(len(x.shape)), 1))
    return Draw(op, [x, y], fed=2)


@family
def reductions(d: Dice) -> Draw:
    x, keep = d.numbers(d.shape()), {"keepdims": d.below(2)}
    axes = d.axes(len(x.shape))
    op = d.word("Sum Sum Mean Mean Max Min L1 L2 SumSquare LogSumExp ArgMax ArgMin CumSum")
    if op == "CumSum":
        return Draw(op, [x, np.array(axes[0])], {"reverse": int(d.chance(0.2))})
    if op.startswith("Arg"):
        return Draw(op, [x], keep | {"axis": axes[-1]})
    # A total near zero has no relative accuracy, and a large one does not fit a half.
    x = x if op in ("Max", "Min") else Data(x.shape, d.dtype(np.float64), least=0)
    return Draw(f"Reduce{op}", [x, ints(*axes)], keep)


@family
def norms(d: Dice) -> Draw:
    op = d.word("Layer Layer Instance Group Batch Lp LRN MeanVariance")
    name = f"{op}Normalization"
    if op in ("Layer", "Lp"):
        x = d.floats(d.shape(2))
        axis = d.pick(len(x.shape) - 1, 1 + d.below(len(x.shape) - 1))
        if op == "Lp":
            return Draw(name, [x], {"axis": axis, "p": d.pick(1, 2, 2)})
        scale = replace(x, shape=x.shape[axis:])
        return Draw(name, [x, scale, scale], {"axis": axis}, tied=range(axis, len(x.shape)))
    x = Data(d.image(2 if op in ("LRN", "MeanVariance") else d.pick(1, 2, 2, 3)))
    each = Data(x.shape[1:2], least=0.5)
    match op:
        case "LRN":
            return Draw(op, [x], {"size": d.pick(3, 5)})
        case "MeanVariance":
            return Draw(name, [x])
        case "Group":
            groups = math.gcd(x.shape[1], d.pick(1, 4, 8, 32))
            return Draw(name, [x, each, each], {"num_groups": groups}, tied=[1])
    return Draw(name, [x, *[each] * (4 if op == "Batch" else 2)], tied=[1])


@family
def softmax(d: Dice) -> Draw:
    x = d.floats(d.shape(2))
    op = d.word("Softmax Softmax Softmax LogSoftmax LogSoftmax Hardmax SoftmaxCrossEntropyLoss")
    if op.endswith("Loss"):
        labels = Data((x.shape[0], *x.shape[2:]), np.int64, x.shape[1])
        return Draw(op, [Data(x.shape), labels], {"reduction": d.word("mean none")}, fed=2)
    return Draw(op, [x], {"axis": d.pick(-1, d.below(len(x.shape)))})


@family
def layout(d: Dice) -> Draw:
    x = d.numbers(d.shape(2), np.uint8)
    shape, rank = x.shape, len(x.shape)
    axis = d.below(rank)
    op = d.word("Transpose Transpose Concat Concat Split Slice Pad Tile Expand Trilu DepthToSpace")
    match op:
        case "Transpose":
            order = d.generator.permutation(rank).tolist()
            return Draw(op, [x], {"perm": order[::-1] if order == sorted(order) else order})
        case "Concat":
            sizes = [d.size(1, shape[axis]) for _ in range(d.pick(1, 1, 2, 4))]
            pieces = [x, *(replace(x, shape=_resized(shape, axis, size)) for size in sizes)]
            return Draw(op, pieces, {"axis": axis}, fed=len(pieces))
        case "Split":
            count = min(d.pick(2, 2, 3, 4), shape[axis])
            sizes = [len(part) for part in np.array_split(np.empty(shape[axis]), count)]
            return Draw(op, [x, ints(*sizes)], {"axis": axis}, outputs=count, tied=[axis])
        case "Slice":
            step, start = d.pick(1, 1, 2, 3, -1), d.below(shape[axis] // 2 + 1)
            ends = (start, 2**31) if step > 0 else (-1, -(2**31))
            return Draw(op, [x, *map(ints, (*ends, axis, step))])
        case "Pad":
            axes = d.axes(rank)
            pads = [d.below(min(shape[each], 4)) for each in axes * 2]
            mode = d.word("constant constant reflect edge")
            return Draw(op, [x, ints(*pads), None, ints(*axes)], {"mode": mode})
        case "Tile":
            return Draw(op, [x, ints(*_resized((1,) * rank, axis, d.pick(2, 3, 4)))])
        case "Expand":
            return Draw(op, [replace(x, shape=_resized(shape, axis, 1)), ints(*shape)])
        case "Trilu":
            return Draw(op, [x], {"upper": d.below(2)})
    block, (batch, channels, height, width) = d.pick(2, 2, 3, 4), d.image(2, d.elements() // 4)
    if d.chance():
        x = Data((batch, channels, height * block, width * block))
        return Draw("SpaceToDepth", [x], {"blocksize": block}, tied=[1])
    x = Data((batch, channels * block**2, height, width))
    return Draw(op, [x], {"blocksize": block, "mode": d.word("DCR CRD")}, tied=[1])


@family
def indexing(d: Dice) -> Draw:
    x = d.numbers(d.shape())
    shape, axis = x.shape, d.below(len(x.shape))
    count = d.size(max(shape[axis] // 8, 1), 2 * shape[axis])
    op = d.word("Gather Gather Gather GatherElements GatherND ScatterElements ScatterND OneHot")
    match op:
        case "Gather":
            return Draw(op, [x, Data((count,), np.int64, shape[axis])], {"axis": axis}, fed=2)
        case "GatherElements" | "ScatterElements":
            indices = Data(_resized(shape, axis, count), np.int64, shape[axis])
            if op == "GatherElements":
                return Draw(op, [x, indices], {"axis": axis}, fed=2)
            # Without a reduction, repeated indices would leave the result open.
            attributes = {"axis": axis, "reduction": d.word("add max")}
            return Draw(op, [Data(shape), indices, Data(indices.shape)], attributes, fed=3)
        case "OneHot":
            indices = Data(shape[:-1] or (1,), np.int64, shape[-1])
            return Draw(op, [indices, np.array(shape[-1]), np.float32([0, 1])])
    places = math.prod(shape[: axis + 1])
    chosen = d.generator.choice(places, d.size(max(places // 16, 1), places), replace=False)
    rows = np.stack(np.unravel_index(chosen, shape[: axis + 1]), -1)
    if op == "GatherND":
        return Draw(op, [x, rows], fed=2)
    return Draw(op, [x, rows, replace(x, shape=(len(rows), *shape[axis + 1 :]))], fed=3)


@family
def pooling(d: Dice) -> Draw:
    rank, op = d.pick(1, 2, 2, 2, 3), d.word("Max Max Max Average Average Lp")
    x = Data(d.image(rank, d.elements() // 2))
    if d.chance(0.15):
        return Draw(f"Global{op}Pool", [x], tied=[1])
    window = min(d.pick(2, 3, 3, d.size(2, (512, 13, 4)[rank - 1])), *x.shape[2:])
    attributes = {
        "kernel_shape": [window] * rank,
        "strides": [d.pick(1, 2, window)] * rank,
        "pads": [d.pick(0, (window - 1) // 2)] * 2 * rank,
    }
    if op == "Average":
        attributes["count_include_pad"] = d.below(2)
    return Draw(f"{op}Pool", [x], attributes, tied=[1])


@family
def resize(d: Dice) -> Draw:
    rank = d.pick(1, 2, 2, 2, 2, 3)
    scale = d.pick(2, 2, 2, 4, 0.5, 0.25, 1.5, 0.75)
    x = Data(d.image(rank, int(d.elements() / max(scale, 1) ** rank)))
    if rank == 2 and d.chance(0.2):
        grid = Data((x.shape[0], *x.shape[2:], 2), scale=0.5)
        attributes = {"mode": d.word("linear nearest"), "padding_mode": d.word("zeros border")}
        return Draw("GridSample", [x, grid], attributes, fed=2)
    attributes = {
        "mode": d.word("nearest linear linear cubic" if rank == 2 else "nearest linear"),
        "coordinate_transformation_mode": d.word("half_pixel asymmetric align_corners"),
    }
    if attributes["mode"] == "nearest":
        attributes["nearest_mode"] = d.word("floor round_prefer_floor")
    return Draw("Resize", [x, None, np.float32([1, 1, *[scale] * rank])], attributes, tied=[1])


@family
def convolutions(d: Dice) -> Draw:
    rank = d.pick(1, 2, 2, 2, 2, 3)
    shape = d.image(rank, d.elements() // 8)
    channels, window = shape[1], min(d.pick(1, 3, 3, 5, 7 if rank > 1 else 15), *shape[2:])
    groups = d.pick(1, 1, 1, channels, math.gcd(channels, d.pick(2, 4, 32)))
    filters = channels if groups == channels > 1 else groups * d.size(1, 128 // groups)
    stride, dilation = d.pick((1, 1), (1, 1), (1, 1), (2, 1), (1, 2))
    attributes = {"group": groups, "strides": [stride] * rank, "dilations": [dilation] * rank}
    attributes["pads"] = [(window - 1) // 2 * dilation] * 2 * rank
    op, leading = "Conv", (filters, channels // groups)
    if d.chance(0.2):
        op, leading = "ConvTranspose", (channels, filters // groups)
    weights = Data((*leading, *[window] * rank))
    return Draw(op, [Data(shape), weights, Data((filters,))], attributes, tied=[1])


@family
def products(d: Dice) -> Draw:
    depth, columns = d.size(2, 2048), d.size(1, 2048)
    rows = min(max(d.size(1 << 20, 1 << 27) // (depth * columns), 1), 4096)
    dtype = d.dtype(np.float32, np.float64)
    match d.word("weights weights Gemm batched batched"):
        case "weights":
            operands = [Data((rows, depth), dtype), Data((depth, columns), dtype)]
            return Draw("MatMul", operands, tied=[1])
        case "Gemm":
            shapes = (rows, depth), (columns, depth), (columns,)
            return Draw("Gemm", [Data(x, dtype) for x in shapes], {"transB": 1}, tied=[1])
    batch = d.size(1, min(rows, 64))
    left = Data((batch, rows // batch, depth), dtype)
    if d.chance(0.3):
        right = Data((batch, columns, depth), dtype)
        return Draw("Einsum", [left, right], {"equation": "bik,bjk->bij"}, fed=2)
    return Draw("MatMul", [left, Data((batch, depth, columns), dtype)], fed=2)


@family
def topk(d: Dice) -> Draw:
    x = Data(d.shape(elements=d.elements() // 4))
    axis = d.pick(len(x.shape) - 1, len(x.shape) - 1, d.below(len(x.shape)))
    count = min(d.pick(1, 5, d.size(1, x.shape[axis])), x.shape[axis])
    return Draw("TopK", [x, ints(count)], {"axis": axis, "largest": d.pick(1, 1, 0)}, outputs=2)


@family
def recurrent(d: Dice) -> Draw:
    op, gates = d.pick(("LSTM", 4), ("LSTM", 4), ("GRU", 3), ("RNN", 1))
    hidden, features, ways = d.size(8, 384), d.size(4, 384), d.pick(1, 2)
    x = Data((d.size(1, 100), d.pick(1, d.size(1, 32)), features))
    weights = [
        Data((ways, gates * hidden, size), scale=0.5 / size**0.5) for size in (features, hidden)
    ]
    attributes = {"hidden_size": hidden, "direction": ("forward", "bidirectional")[ways - 1]}
    if op == "GRU":
        attributes["linear_before_reset"] = d.below(2)
    return Draw(op, [x, *weights, Data((ways, 2 * gates * hidden))], attributes, tied=[2])


@family
def quantization(d: Dice) -> Draw:
    shape, codes = d.shape(2), d.pick(np.uint8, np.int8)
    op = d.word("QuantizeLinear DequantizeLinear DynamicQuantizeLinear")
    if op.startswith("Dynamic"):
        return Draw(op, [Data(shape)], outputs=3)
    axis = d.below(len(shape))
    each = d.pick((), shape[axis : axis + 1])
    x = Data(shape) if op == "QuantizeLinear" else Data(shape, codes, 128)
    operands = [x, Data(each, scale=0.01, least=0.02), Data(each, codes, 8)]
    return Draw(op, operands, {"axis": axis}, tied=[axis] * len(each))
