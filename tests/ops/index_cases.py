"""Draws random legal nodes of the ops that move and index elements."""

from dataclasses import dataclass, field

import ml_dtypes
import numpy as np
from onnx import numpy_helper

from tests.support import Fixed, on_ort, on_reference

FLOATS = np.float32, np.float32, np.float64, np.float16, ml_dtypes.bfloat16
NUMBERS = *FLOATS, np.int64, np.int32, np.int16, np.int8, np.uint8, np.uint16, np.uint32, np.uint64
ANY = *NUMBERS, np.bool_
DRAWERS = {}


@dataclass
class Case:
    inputs: list
    attributes: dict = field(default_factory=dict)
    oracle: object = on_reference
    opset: int = 22
    outputs: int = 1


class Dice:
    def __init__(self, *seed):
        self.rng = np.random.default_rng(seed)
        self._fixed = self.flag()

    def pick(self, *options):
        return options[self.rng.integers(len(options))]

    def flag(self):
        return self.pick(0, 1)

    def between(self, low, high):
        return int(self.rng.integers(low, high + 1))

    def several(self, count, low, high):
        return [self.between(low, high) for _ in range(count)]

    def shape(self, low=1, high=4, empty=True):
        shape = [self.pick(1, 2, 3, 5, 8, 19) for _ in range(self.between(low, high))]
        if shape and empty and self.rng.random() < 0.15:
            shape[self.rng.integers(len(shape))] = 0
        return shape

    def axis(self, rank):
        return self.between(-rank, rank - 1)

    def axes(self, rank):
        chosen = self.rng.permutation(rank)[: self.between(1, rank)]
        return [int(axis) - rank * self.flag() for axis in chosen]

    def data(self, shape, *dtypes):
        dtype = np.dtype(self.pick(*(dtypes or ANY)))
        if dtype.kind in "iub":
            low, high = {"i": (-9, 10), "u": (0, 10), "b": (0, 2)}[dtype.kind]
            return np.asarray(self.rng.integers(low, high, shape)).astype(dtype)
        return np.asarray(self.rng.standard_normal(shape)).astype(dtype)

    def indices(self, shape, length):
        return np.asarray(self.rng.integers(-length, max(length, 1), shape))

    def control(self, values, dtype=np.int64):
        """An initializer in some cases, and fed at run time in the others."""
        array = np.array(values, dtype)
        return Fixed(array) if self._fixed else array


def draws(*op_types):
    def register(function):
        DRAWERS.update(dict.fromkeys(op_types, function))
        return function

    return register


def computed(value):
    return lambda model, feeds: [value]


@draws("Reshape")
def _reshape(dice):
    x = dice.data(dice.shape(empty=False))
    shape = [*dice.rng.permutation(x.shape), 1]
    shape[dice.axis(len(shape))] = -1
    return Case([x, dice.control([0 if shape[0] == x.shape[0] else shape[0], *shape[1:]])])


@draws("Flatten")
def _flatten(dice):
    x = dice.data(dice.shape(empty=False))
    return Case([x], {"axis": dice.between(-x.ndim, x.ndim)})


@draws("Unsqueeze")
def _unsqueeze(dice):
    x = dice.data(dice.shape(0))
    return Case([x, dice.control([dice.axis(x.ndim + 1)])])


@draws("Squeeze")
def _squeeze(dice):
    shape = dice.shape()
    shape[axis := dice.axis(len(shape))] = 1
    return Case([dice.data(shape), dice.pick(None, dice.control([axis]))])


@draws("Transpose")
def _transpose(dice):
    x = dice.data(dice.shape())
    return Case([x], {"perm": dice.rng.permutation(x.ndim).tolist()})


@draws("Shape")
def _shape(dice):
    return Case(
        [dice.data(dice.shape())], {"start": dice.between(-2, 2), "end": dice.between(-1, 5)}
    )


@draws("Size", "Identity")
def _any_input(dice):
    return Case([dice.data(dice.shape(0))])


@draws("Slice")
def _slice(dice):
    x = dice.data(dice.shape(), np.float32, np.uint8, np.int64)
    axes = dice.axes(x.ndim)
    steps = [dice.pick(1, 1, 2, 3, -1, -2, 2**40) for _ in axes]
    starts = [dice.between(-6, 3) * np.sign(step) for step in steps]
    ends = [dice.pick(2**62, 4, 9, -1) * np.sign(step) for step in steps]
    return Case([x, *map(dice.control, (starts, ends, axes, steps))], oracle=on_ort)


@draws("Split")
def _split(dice):
    shape, parts = dice.shape(), dice.several(dice.between(1, 3), 0, 9)
    shape[axis := dice.axis(len(shape))] = sum(parts)
    return Case([dice.data(shape), dice.control(parts)], {"axis": axis}, outputs=len(parts))


@draws("Concat")
def _concat(dice):
    shape, dtype, parts = dice.shape(), dice.pick(*ANY), []
    axis = dice.axis(len(shape))
    for shape[axis] in dice.several(dice.between(1, 3), 0, 9):
        parts.append(dice.data(shape, dtype))
    return Case(parts, {"axis": axis})


@draws("Expand")
def _expand(dice):
    shape = dice.shape()
    x = dice.data([dice.pick(1, size) for size in shape[dice.flag() :]])
    return Case([x, dice.control([dice.pick(1, size, size) for size in shape])])


@draws("Tile")
def _tile(dice):
    x = dice.data(dice.shape(1, 3))
    return Case([x, dice.control([dice.pick(1, 1, 2, 3, 3, 5, 0) for _ in x.shape])])


@draws("DepthToSpace")
def _depth_to_space(dice):
    size, (batch, depth, *space) = dice.between(1, 3), dice.shape(4, empty=False)
    x = dice.data([batch, depth * size**2, *space])
    return Case([x], {"blocksize": size, "mode": dice.pick("DCR", "CRD")})


@draws("SpaceToDepth")
def _space_to_depth(dice):
    size, (batch, depth, height, width) = dice.between(1, 3), dice.shape(4, empty=False)
    return Case([dice.data([batch, depth, height * size, width * size])], {"blocksize": size})


@draws("Trilu")
def _trilu(dice):
    k = dice.pick(None, dice.control(dice.between(-6, 6)))
    return Case([dice.data(dice.shape(2)), k], {"upper": dice.flag()})


@draws("ReverseSequence")
def _reverse_sequence(dice):
    x, time = dice.data(dice.shape(2, empty=False), np.float32, np.int8, np.float16), dice.flag()
    lengths = np.array(dice.several(x.shape[1 - time], 0, x.shape[time]))
    # ORT 1.24 does not write the output for a sequence of length 0.
    y = x.copy()
    for sequence, length in zip(np.moveaxis(y, 1 - time, 0), lengths, strict=True):
        sequence[:length] = sequence[:length][::-1]
    return Case([x, lengths], {"time_axis": time, "batch_axis": 1 - time}, computed(y))


@draws("CenterCropPad")
def _center_crop_pad(dice):
    x = dice.data(dice.shape(1, 3))
    axes = dice.axes(x.ndim)
    return Case([x, dice.control(dice.several(len(axes), 1, 12))], {"axes": axes})


@draws("Pad")
def _pad(dice):
    mode = dice.pick("constant", "reflect", "edge", "wrap")
    x = dice.data(dice.shape(1, 3, empty=mode == "constant"))
    axes, value = dice.axes(x.ndim), dice.data((), x.dtype)
    pads = [dice.between(-min(max(x.shape[d] - 1, 0) // 2, 2), 4) for d in axes * 2]
    y, widths = x, [(0, 0)] * x.ndim
    for axis, before, after in zip(axes, pads, pads[len(axes) :], strict=False):
        y = y.take(range(-min(before, 0), x.shape[axis] + min(after, 0)), axis)
        widths[axis] = max(before, 0), max(after, 0)
    y = np.pad(y, widths, mode, **({"constant_values": value} if mode == "constant" else {}))
    return Case([x, dice.control(pads), value, Fixed(axes)], {"mode": mode}, computed(y))


@draws("ConstantOfShape")
def _constant_of_shape(dice):
    value = numpy_helper.from_array(dice.data([1]))
    return Case([dice.control(dice.shape())], dice.pick({}, {"value": value}, {"value": value}))


@draws("Range")
def _range(dice):
    dtype = dice.pick(np.int64, np.int32, np.int16, np.float32, np.float64)
    unit = 0.25 if np.dtype(dtype).kind == "f" else 1
    numbers = dice.between(-9, 9), dice.between(-40, 40), dice.pick(1, 2, 7, -1, -3)
    return Case([dice.control(number * unit, dtype) for number in numbers])


@draws("EyeLike")
def _eye_like(dice):
    x = dice.data(dice.shape(2, 2), np.float32, np.int32, np.float64)
    return Case([x], {"k": dice.between(-3, 3), **dice.pick({}, {"dtype": 7}, {"dtype": 10})})


@draws("OneHot")
def _one_hot(dice):
    indices = dice.data(dice.shape(1, 2), np.int64, np.int32, np.uint8)
    depth = dice.control(dice.pick(1, 5, 21), dice.pick(np.int64, np.float32, np.int32))
    values = dice.data([2], np.float32, np.int64, np.float16, np.uint8)
    return Case([indices, depth, values], {"axis": dice.axis(indices.ndim + 1)})


@draws("AffineGrid")
def _affine_grid(dice):
    rank, batch = dice.between(2, 3), dice.between(1, 3)
    size = dice.control([batch, 2, *dice.several(rank, 2, 9)])
    return Case([dice.data([batch, rank, rank + 1], *FLOATS), size], {"align_corners": dice.flag()})


@draws("Gather")
def _gather(dice):
    x = dice.data(dice.shape(1, 3, empty=False))
    axis = dice.axis(x.ndim)
    indices = dice.indices(dice.shape(0, 2), x.shape[axis])
    inputs = [x, dice.control(indices, dice.pick(np.int32, np.int64))]
    return Case(inputs, {"axis": axis}, computed(x.take(indices, axis)))


def _element_indices(dice, x, axis):
    shape = [dice.pick(size, dice.between(1, size)) for size in x.shape]
    shape[axis] = dice.pick(0, 1, 4, 4, 23, 23)
    indices = dice.indices(shape, x.shape[axis]).astype(dice.pick(np.int32, np.int64))
    places = list(np.indices(shape))
    places[axis] = indices
    return indices, tuple(places)


@draws("GatherElements")
def _gather_elements(dice):
    x = dice.data(dice.shape(1, 3, empty=False))
    indices, places = _element_indices(dice, x, axis := dice.axis(x.ndim))
    return Case([x, indices], {"axis": axis}, computed(x[places]))


@draws("GatherND")
def _gather_nd(dice):
    x = dice.data(dice.shape(2, empty=False))
    batch = dice.flag()
    lengths = x.shape[batch : dice.between(batch + 1, x.ndim)]
    shape = [*x.shape[:batch], *dice.shape(1, 2, empty=False)]
    indices = np.stack([dice.indices(shape, length) for length in lengths], -1)
    y = x[(*np.indices(shape)[:batch], *np.moveaxis(indices, -1, 0))]
    return Case([x, indices], {"batch_dims": batch}, computed(y))


def _scattered(dice, x, indices, places, attributes):
    """Updates to one place apply in row-major order, and halves are rounded once."""
    reduction, updates = (
        dice.pick("none", "add", "mul", "max", "min"),
        dice.data(x[places].shape, x.dtype),
    )
    combine = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}
    wide = np.float32 if x.dtype.name in ("float16", "bfloat16") else x.dtype
    y = x.astype(wide)
    with np.errstate(over="ignore"):
        for i in np.ndindex(places[0].shape):
            place, new = tuple(axis[i] for axis in places), updates[i].astype(wide)
            y[place] = new if reduction == "none" else combine[reduction](y[place], new)
        y = y.astype(x.dtype)
    return Case([x, indices, updates], attributes | {"reduction": reduction}, computed(y))


@draws("ScatterElements")
def _scatter_elements(dice):
    x = dice.data(dice.shape(1, 3, empty=False))
    indices, places = _element_indices(dice, x, axis := dice.axis(x.ndim))
    return _scattered(dice, x, indices, places, {"axis": axis})


@draws("ScatterND")
def _scatter_nd(dice):
    x, shape = dice.data(dice.shape(empty=False)), dice.shape(1, 2)
    places = tuple(dice.indices(shape, length) for length in x.shape[: dice.between(1, x.ndim)])
    return _scattered(dice, x, np.stack(places, -1), places, {})


@draws("TensorScatter")
def _tensor_scatter(dice):
    cache, mode = dice.data(dice.shape(2, empty=False)), dice.pick("linear", "circular")
    shape, axis = list(cache.shape), dice.between(1, cache.ndim - 1)
    shape[axis] = dice.between(0, cache.shape[axis])
    last = 50 if mode == "circular" else cache.shape[axis] - shape[axis]
    starts = np.array(dice.several(shape[0], 0, last))
    inputs = [cache, dice.data(shape, cache.dtype), dice.pick(None, starts, starts)]
    return Case(inputs, {"axis": axis, "mode": mode}, opset=24)
