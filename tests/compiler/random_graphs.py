"""Builds seeded random graphs over symbolic sizes, with feeds for several runs."""

import math
from dataclasses import dataclass

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from tests.support import IR_VERSION, assert_close, on_ort

RUNS = 4
"""In the last run one symbolic size is 0, which may well be illegal."""
_MAX_ELEMENTS = 40_000
_SIZES = (1, 2, 3, 4, 5, 7, 8, 9, 16, 17, 24, 33, 64)
_UNARY = ("Relu", "Tanh", "Sigmoid", "Neg", "Abs", "Erf", "Identity", "Softplus", "Sin")
_BINARY = ("Add", "Sub", "Mul", "Max", "Min")


def assert_agrees_with_ort(session, model, feeds):
    # ORT's Sigmoid, Tanh and Erf are off by about 1e-7 whatever the size of their result.
    assert_close(session.run(None, feeds), on_ort(model, feeds), tolerance=5e-5, terms=0.02)


@dataclass(frozen=True)
class Value:
    name: str
    shape: tuple
    """Each size is a tuple, with its value in each run."""


def fixed(size):
    return (int(size),) * RUNS


ONE = fixed(1)


def is_fixed(size):
    return len(set(size)) == 1


def each(function, *sizes):
    return tuple(int(function(*numbers)) for numbers in zip(*sizes, strict=True))


def product(sizes):
    return each(lambda *numbers: math.prod(numbers), ONE, *sizes)


def replaced(shape, axis, *sizes):
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


class RandomGraph:
    """Each `add_` method gives a new value made from `x`, or None if it does not apply."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.nodes, self.inputs, self.initializers, self.values = [], [], [], []
        self.feeds = [{} for _ in range(RUNS)]
        self.symbols = [(self.pick(_SIZES), 1, self.pick(_SIZES), last) for last in (0, 3)]
        self.symbols.append(tuple(self.pick(_SIZES[1:9]) for _ in range(RUNS)))
        rank = self.pick((1, 2, 2, 3, 3, 3, 4, 4))
        while max(product(shape := tuple(self.size() for _ in range(rank)))) > _MAX_ELEMENTS // 4:
            pass
        self.values.append(self.fed(shape))
        builders = [getattr(self, name) for name in dir(self) if name.startswith("add_")]
        builders += [self.add_unary] + [self.add_binary] * 4 + [self.add_matmul, self.add_conv]
        for _ in range(self.pick(range(6, 22))):
            x = self.pick(self.values[-2:] if self.chance(0.75) else self.values)
            y = self.pick(builders)(x)
            if y is not None and max(product(y.shape)) <= _MAX_ELEMENTS:
                self.values.append(y)
        self.values.append(self.add_unary(self.values[-1]))

    def model(self):
        read = {name for node in self.nodes for name in node.input}
        outputs = [
            helper.make_tensor_value_info(x.name, TensorProto.FLOAT, [None] * len(x.shape))
            for x in self.values[1:]
            if x.name not in read or self.chance(0.12)
        ]
        graph = helper.make_graph(self.nodes, "random", self.inputs, outputs, self.initializers)
        opsets = [helper.make_opsetid("", 21)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=IR_VERSION)

    def pick(self, items):
        return items[self.rng.integers(len(items))]

    def chance(self, probability):
        return self.rng.random() < probability

    def size(self):
        return self.pick(self.symbols) if self.chance(0.4) else fixed(self.pick(_SIZES))

    def axis(self, x):
        return self.pick(range(len(x.shape)))

    def _input(self, code, declared, arrays):
        name = f"x{len(self.inputs)}"
        self.inputs.append(helper.make_tensor_value_info(name, code, declared))
        for feeds, array in zip(self.feeds, arrays, strict=True):
            feeds[name] = array
        return name

    def fed(self, shape):
        def declare(size):
            return size[0] if is_fixed(size) else str(size) if self.chance(0.8) else None

        arrays = [
            self.rng.standard_normal([size[run] for size in shape], np.float32)
            for run in range(RUNS)
        ]
        return Value(self._input(TensorProto.FLOAT, list(map(declare, shape)), arrays), shape)

    def constant(self, array):
        self.initializers.append(numpy_helper.from_array(array, f"c{len(self.initializers)}"))
        return self.initializers[-1].name

    def weights(self, shape, scale=1.0):
        if not all(map(is_fixed, shape)) or self.chance(0.2):
            return self.fed(shape).name
        values = self.rng.standard_normal([size[0] for size in shape]) * scale
        return self.constant(np.asarray(values, np.float32))

    def integers(self, *numbers):
        return self.constant(np.array(numbers, np.int64))

    def control(self, sizes):
        """Sizes as a tensor, which has to be fed unless they are the same in every run."""
        if all(map(is_fixed, sizes)):
            return self.integers(*(size[0] for size in sizes))
        return self._input(TensorProto.INT64, [len(sizes)], np.array(sizes, np.int64).T.copy())

    def node(self, op_type, shape, *inputs, **attributes):
        name = f"v{len(self.nodes)}"
        names = [x.name if isinstance(x, Value) else x for x in inputs]
        self.nodes.append(helper.make_node(op_type, names, [name], f"n{name}", **attributes))
        return Value(name, tuple(shape))

    def partner(self, x):
        """A value that broadcasts with `x`, and the shape of the two together."""

        def joint(other):
            rank = max(len(x.shape), len(other.shape))
            padded = ((ONE,) * (rank - len(v.shape)) + v.shape for v in (x, other))
            pairs = list(zip(*padded, strict=True))
            if all(a == b or ONE in (a, b) for a, b in pairs):
                return tuple(b if a == ONE else a for a, b in pairs)
            return None

        found = [(y, shape) for y in self.values if (shape := joint(y)) is not None]
        if len(found) > 1 and self.chance(0.7):
            return self.pick(found)
        tail = x.shape[self.pick(range(len(x.shape) + 1)) :]
        return self.weights(tuple(ONE if self.chance(0.3) else n for n in tail)), x.shape

    def add_unary(self, x):
        return self.node(self.pick(_UNARY), x.shape, x)

    def add_binary(self, x):
        y, shape = self.partner(x)
        return self.node(self.pick(_BINARY), shape, *self.pick(((x, y), (y, x))))

    def add_late_broadcast(self, x):
        shape = tuple(each(lambda n: 1 if self.chance(0.4) else n, size) for size in x.shape)
        return self.node("Add", x.shape, x, self.fed(shape))

    def add_where(self, x):
        # The condition reads an input, so that no rounding can change it.
        mask = self.node("Less", (), self.fed(x.shape[-1:]), self.weights(()))
        y, shape = self.partner(x)
        return self.node("Where", shape, mask, x, y)

    def add_transpose(self, x):
        order = [int(d) for d in self.rng.permutation(len(x.shape))]
        return self.node("Transpose", [x.shape[d] for d in order], x, perm=order) if order else None

    def add_flatten(self, x):
        axis = self.pick(range(len(x.shape) + 1))
        shape = product(x.shape[:axis]), product(x.shape[axis:])
        return self.node("Flatten", shape, x, axis=axis)

    def add_reshape(self, x):
        if not 0 < len(x.shape) < 5:
            return None
        first = self.axis(x)
        last = min(first + self.pick((1, 2)), len(x.shape))
        total = product(x.shape[first:last])
        factor = self.pick([n for n in range(1, 18) if math.gcd(*total) % n == 0])
        parts = self.pick((1, -1)), (fixed(factor), each(lambda n: n // factor, total))
        middle = (total,) if last - first == 2 and self.chance(0.5) else parts[1][:: parts[0]]
        shape = (*x.shape[:first], *middle, *x.shape[last:])
        if self.chance(0.15):
            return self.node("Reshape", shape, x, self.control(shape), allowzero=1)
        pieces = [
            self.node("Shape", (), x, end=first),
            self.integers(*(size[0] if is_fixed(size) else -1 for size in middle)),
            self.node("Shape", (), x, start=last),
        ]
        return self.node("Reshape", shape, x, self.node("Concat", (), *pieces, axis=0))

    def add_expand(self, x):
        if len(x.shape) > 3:
            return None
        axis, size = self.pick(range(len(x.shape) + 1)), self.size()
        before, after = x.shape[:axis], x.shape[axis:]
        spread = self.node("Unsqueeze", (), x, self.integers(axis))
        wanted = self.control((size, *(ONE,) * len(after)))
        return self.node("Expand", (*before, size, *after), spread, wanted)

    def add_slice(self, x):
        if not x.shape:
            return None
        axis, step = self.axis(x), self.pick((1, 1, 2, 3, -1, -2))
        start, stop = self.pick((0, 0, 1, 2, -3)), self.pick((-1, 4, 2**63 - 1, 2**31))
        start, stop = (start, stop) if step > 0 else (self.pick((-1, 99)), self.pick((0, -999)))
        size = each(lambda n: len(range(n)[start:stop:step]), x.shape[axis])
        if 0 in size[:-1]:
            return None
        bounds = map(self.integers, (start, stop, axis, step))
        return self.node("Slice", replaced(x.shape, axis, size), x, *bounds)

    def add_concat(self, x):
        if not x.shape:
            return None
        axis = self.axis(x)
        others = [y for y in self.values if len(y.shape) == len(x.shape)]
        others = [y for y in others if replaced(y.shape, axis) == replaced(x.shape, axis)]
        y = (
            self.pick(others)
            if self.chance(0.7)
            else self.fed(replaced(x.shape, axis, self.size()))
        )
        size = each(lambda a, b: a + b, x.shape[axis], y.shape[axis])
        parts = self.pick(((x, y), (y, x)))
        return self.node("Concat", replaced(x.shape, axis, size), *parts, axis=axis)

    def add_pad(self, x):
        if not x.shape:
            return None
        widths = self.rng.choice((0, 0, 1, 2), (2, len(x.shape)))
        extra = map(fixed, widths.sum(0))
        shape = [each(lambda n, more: n + more, *pair) for pair in zip(x.shape, extra, strict=True)]
        return self.node("Pad", shape, x, self.integers(*widths.flat))

    def add_gather(self, x):
        if not x.shape:
            return None
        axis, shape = self.axis(x), self.pick(((), (1,), (5,), (2, 3)))
        limit = min(x.shape[axis][:-1])
        indices = self.constant(np.asarray(self.rng.integers(-limit, limit, shape)))
        result = replaced(x.shape, axis, *map(fixed, shape))
        return self.node("Gather", result, x, indices, axis=axis) if len(result) < 6 else None

    def add_reduce(self, x):
        if not x.shape:
            return None
        axes, keep = {self.axis(x) for _ in range(self.pick((1, 1, 2)))}, self.chance(0.7)
        shape = [ONE if d in axes else n for d, n in enumerate(x.shape) if keep or d not in axes]
        op_type = self.pick(("ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin", "ReduceL2"))
        return self.node(op_type, shape, x, self.integers(*axes), keepdims=int(keep))

    def add_normalization(self, x):
        if not x.shape:
            return None
        if self.chance(0.5):
            return self.node("Softmax", x.shape, x, axis=self.axis(x))
        return self.node("LayerNormalization", x.shape, x, self.weights(x.shape[-1:]), epsilon=0.1)

    def add_matmul(self, x):
        if len(x.shape) < 2:
            return None
        *batch, rows, depth = x.shape
        found = [y for y in self.values if y.shape[:-1] == (*batch, depth)]
        if found and self.chance(0.5):
            y = self.pick(found)
            return self.node("MatMul", (*batch, rows, y.shape[-1]), x, y)
        own, size = batch[self.pick(range(len(batch) + 1)) :] * self.chance(0.3), self.size()
        if max(product((*own, depth, size, rows))) > 50 * _MAX_ELEMENTS:
            return None
        if self.chance(0.2):
            return self.node("MatMul", (*batch, size, depth), self.weights((*own, size, rows)), x)
        weights = self.weights((*own, depth, size), depth[0] ** -0.5)
        return self.node("MatMul", (*batch, rows, size), x, weights)

    def add_attention(self, x):
        if len(x.shape) < 2 or max(product((*x.shape[:-1], x.shape[-2]))) > _MAX_ELEMENTS:
            return None
        order = [*range(len(x.shape) - 2), len(x.shape) - 1, len(x.shape) - 2]
        keys = self.node("Transpose", (), self.node("Tanh", (), x), perm=order)
        scores = self.node("MatMul", (*x.shape[:-1], x.shape[-2]), x, keys)
        scaled = self.node("Mul", (), scores, self.constant(np.array(0.25, np.float32)))
        if self.chance(0.5):
            scaled = self.node("Add", (), scaled, self.fed(scores.shape[-self.pick((1, 2)) :]))
        return self.node("MatMul", x.shape, self.node("Softmax", (), scaled), x)

    def _window(self, x):
        """The spatial sizes after a random window, and its attributes."""
        rank = len(x.shape) - 2
        size, stride, dilation = self.pick((1, 2, 3, 3)), self.pick((1, 1, 2)), self.pick((1, 1, 2))
        pad = self.pick((0, size // 2, size // 2))
        reach = dilation * (size - 1) + 1 - 2 * pad
        space = [each(lambda n: max((n - reach) // stride + 1, 0), n) for n in x.shape[2:]]
        lists = {"kernel_shape": size, "strides": stride, "dilations": dilation}
        attributes = {name: [n] * rank for name, n in lists.items()} | {"pads": [pad] * 2 * rank}
        return None if any(0 in n[:-1] for n in space) else space, attributes

    def add_conv(self, x):
        if len(x.shape) not in (3, 4) or not is_fixed(x.shape[1]) or x.shape[1][0] > 64:
            return None
        (space, attributes), channels = self._window(x), x.shape[1][0]
        if space is None:
            return None
        groups = self.pick([1, 1, channels, *(n for n in (2, 3) if channels % n == 0)])
        filters = groups * self.pick(_SIZES if groups < 4 else (1, 1, 2))
        kernel = (channels // groups, *attributes["kernel_shape"])
        operands = [self.weights(tuple(map(fixed, (filters, *kernel))), math.prod(kernel) ** -0.5)]
        operands += [self.weights((fixed(filters),))] * self.chance(0.5)
        shape = (x.shape[0], fixed(filters), *space)
        return self.node("Conv", shape, x, *operands, group=groups, **attributes)

    def add_pool(self, x):
        if len(x.shape) not in (3, 4):
            return None
        space, attributes = self._window(x)
        if space is None or 2 in attributes["dilations"]:
            return None
        op_type = self.pick(("MaxPool", "AveragePool"))
        return self.node(op_type, (*x.shape[:2], *space), x, **attributes)

    def add_scan(self, x):
        if not x.shape:
            return None
        axis = self.axis(x)
        nodes = [
            helper.make_node("Add", ["state", "slice"], ["sum"]),
            helper.make_node("Sigmoid", ["sum"], ["next"]),
            helper.make_node(self.pick(_BINARY), ["next", "state"], ["item"]),
        ]
        ends = [
            [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in names]
            for names in (("state", "slice"), ("next", "item"))
        ]
        y = self.node(
            "Scan",
            x.shape,
            self.weights(replaced(x.shape, axis)),
            x,
            body=helper.make_graph(nodes, "body", *ends),
            num_scan_inputs=1,
            scan_input_axes=[axis],
            scan_output_axes=[axis],
            scan_input_directions=[self.pick((0, 1))],
        )
        self.nodes[-1].output.insert(0, f"{y.name}_state")
        return y
