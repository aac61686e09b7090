"""Draws random legal nodes of the ops that pool, convolve and resample images."""

import functools

import numpy as np
import onnx
from onnx import numpy_helper

from tests.ops.index_cases import FLOATS, Case, computed, draws
from tests.support import on_ort, on_reference
from tests.versions import HAS_RECENT_SCHEMAS


def on_ort_in_float32(model, feeds, oracle=on_ort):
    """ORT lacks most of these ops in the other float types."""

    def narrowed(x):
        return x if x.dtype.kind in "iub" else x.astype(np.float32)

    twin = onnx.ModelProto.FromString(model.SerializeToString())
    if twin.graph.node[0].op_type in ("RoiAlign", "MaxRoiPool"):
        twin.opset_import[0].version = 21  # ORT has no kernel for 22, which only adds bfloat16.
    for value in twin.graph.input:
        kind = narrowed(feeds[value.name]).dtype
        value.type.tensor_type.elem_type = onnx.helper.np_dtype_to_tensor_dtype(kind)
    for tensor in twin.graph.initializer:
        tensor.CopyFrom(
            numpy_helper.from_array(narrowed(numpy_helper.to_array(tensor)), tensor.name)
        )
    first, *rest = oracle(twin, {name: narrowed(x) for name, x in feeds.items()})
    return [first.astype(feeds["x0"].dtype), *rest]


def _window(dice, rank, dilates=True):
    sizes = dice.several(rank, 1, 5 if rank < 3 else 3)
    attributes = {"kernel_shape": sizes, "strides": dice.several(rank, 1, 3)}
    attributes["pads"] = [dice.between(0, size - 1) for size in sizes * 2]
    if dilates:
        attributes["dilations"] = [dice.pick(1, 1, 2, 3) for _ in sizes]
    dilations = attributes.get("dilations", [1] * rank)
    reaches = [(size - 1) * step + 1 for size, step in zip(sizes, dilations, strict=True)]
    return attributes, [reach + dice.pick(0, 1, 4, 18 // rank) for reach in reaches]


def _maybe_automatic(dice, attributes):
    """ORT mishandles automatic padding of dilated windows, and of those that skip elements."""
    pairs = zip(attributes["kernel_shape"], attributes["strides"], strict=True)
    if (
        max(attributes["dilations"]) == 1
        and all(size >= stride for size, stride in pairs)
        and dice.flag()
    ):
        del attributes["pads"]
        attributes["auto_pad"] = dice.pick("VALID", "SAME_UPPER", "SAME_LOWER")


def _pool(dice, dtypes=FLOATS, outputs=1, **extra):
    attributes, space = _window(dice, dice.between(1, 3))
    _maybe_automatic(dice, attributes)
    x = dice.data([dice.between(1, 2), dice.pick(1, 3, 9), *space], *dtypes)
    attributes |= extra | {"ceil_mode": dice.flag()}
    return Case([x], attributes, on_ort_in_float32, outputs=outputs)


@draws("MaxPool")
def _max_pool(dice):
    return _pool(dice, (*FLOATS, np.int8, np.uint8), dice.between(1, 2), storage_order=dice.flag())


@draws("AveragePool")
def _average_pool(dice):
    return _pool(dice, count_include_pad=dice.flag())


@draws("LpPool")
def _lp_pool(dice):
    return _pool(dice, p=dice.between(1, 3))


@draws("GlobalMaxPool", "GlobalAveragePool")
def _global_pool(dice):
    return Case([dice.data(dice.shape(3, 5, empty=False), *FLOATS)], oracle=on_ort_in_float32)


@draws("GlobalLpPool")
def _global_lp_pool(dice):
    x, order = dice.data(dice.shape(3, empty=False), *FLOATS), dice.between(1, 3)
    total = (abs(x.astype(np.float64)) ** order).sum(tuple(range(2, x.ndim)), keepdims=True)
    return Case([x], {"p": order}, computed((total ** (1 / order)).astype(x.dtype)))


@draws("MaxUnpool")
def _max_unpool(dice):
    x = dice.data(dice.shape(3, empty=False), *FLOATS)
    attributes = {"kernel_shape": dice.several(x.ndim - 2, 2, 3), "strides": [2] * (x.ndim - 2)}
    shape = dice.pick(None, dice.control([*x.shape[:2], *(2 * n + 1 for n in x.shape[2:])]))
    return Case([x, dice.rng.integers(0, 2 * x.size, x.shape), shape], attributes)


def _convolution(dice, transposed):
    attributes, space = _window(dice, dice.between(1, 3))
    _maybe_automatic(dice, attributes)
    group, inputs, outputs = dice.pick(1, 1, 2, 5), dice.pick(1, 3, 8), dice.pick(1, 2, 17)
    x = dice.data([dice.between(1, 2), group * inputs, *space], *FLOATS)
    channels = (group * inputs, outputs) if transposed else (group * outputs, inputs)
    weights = dice.data([*channels, *attributes["kernel_shape"]], x.dtype)
    bias = dice.pick(None, dice.data([group * outputs], x.dtype))
    inputs = [x, dice.control(weights, x.dtype), bias]
    return Case(inputs, attributes | {"group": group}, on_ort_in_float32)


@draws("Conv")
def _conv(dice):
    return _convolution(dice, transposed=False)


@draws("ConvTranspose")
def _conv_transpose(dice):
    case = _convolution(dice, transposed=True)
    case.attributes["output_padding"] = [dice.between(0, s - 1) for s in case.attributes["strides"]]
    return case


def _counts(attributes, space):
    rank, pads = len(space), attributes["pads"]
    rows = zip(
        space, *(attributes[name] for name in ("kernel_shape", "dilations", "strides")), strict=True
    )
    return [
        (length + pads[d] + pads[rank + d] - (size - 1) * dilation - 1) // stride + 1
        for d, (length, size, dilation, stride) in enumerate(rows)
    ]


@draws("Col2Im")
def _col2im(dice):
    attributes, space = _window(dice, dice.between(2, 3))
    count, block = np.prod(_counts(attributes, space)), attributes.pop("kernel_shape")
    x = dice.data([dice.between(1, 2), dice.between(1, 3) * np.prod(block), count], *FLOATS)
    # With three axes, ORT misreads uneven pads.
    oracle = functools.partial(on_ort_in_float32, oracle=on_reference)
    return Case([x, dice.control(space), dice.control(block)], attributes, oracle)


@draws("DeformConv")
def _deform_conv(dice):
    attributes, space = _window(dice, 2)
    batch, group, offsets = dice.several(3, 1, 2)
    x = dice.data([batch, 2 * dice.pick(1, 3, 8), *space], *FLOATS)
    taps, counts = offsets * np.prod(attributes["kernel_shape"]), _counts(attributes, space)
    shapes = (
        [6, x.shape[1] // group, *attributes["kernel_shape"]],
        *([batch, 2 * taps, *counts], [6], [batch, taps, *counts]),
    )
    inputs = [x, *(dice.data(shape, x.dtype) for shape in shapes[: dice.between(2, 4)])]
    # ORT 1.24 has no kernel for this op.
    oracle = functools.partial(
        on_ort_in_float32, oracle=on_ort if HAS_RECENT_SCHEMAS else on_reference
    )
    return Case(inputs, attributes | {"group": group, "offset_group": offsets}, oracle)


@draws("Resize")
def _resize(dice):
    mode = dice.pick("nearest", "linear", "cubic")
    shape = [dice.between(1, 2), dice.pick(1, 3), *dice.several(2, 1, 12)]
    transform = dice.pick(
        *("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners"),
        *("asymmetric", "tf_crop_and_resize"),
    )
    attributes = {"mode": mode, "coordinate_transformation_mode": transform, "axes": [2, 3]}
    roi = np.array([-0.13, 0.21, 0.83, 1.17], np.float32) if "crop" in transform else None
    scales = dice.control([dice.pick(0.5, 0.75, 1.5, 2, 3) for _ in range(2)], np.float32)
    target = dice.pick([scales], [None, dice.control(dice.several(2, 1, 20))])
    if len(target) == 2:
        attributes["keep_aspect_ratio_policy"] = dice.pick("stretch", "not_larger", "not_smaller")
    else:
        shape[2:] = dice.several(2, 2, 12)
    if mode == "nearest":
        attributes["nearest_mode"] = dice.pick(
            "round_prefer_floor", "round_prefer_ceil", "floor", "ceil"
        )
        return Case([dice.data(shape, np.float32, np.uint8), roi, *target], attributes, on_ort, 19)
    attributes |= {"antialias": dice.flag(), "extrapolation_value": 7.0}
    if mode == "cubic":
        attributes |= {"exclude_outside": dice.flag(), "cubic_coeff_a": dice.pick(-0.5, -0.75)}
    return Case([dice.data(shape, *FLOATS), roi, *target], attributes)


@draws("Upsample")
def _upsample(dice):
    x = dice.data(dice.shape(4, empty=False), np.float32)
    scales = dice.control([1, 1, dice.pick(1, 1.5, 2), dice.pick(2, 2.5, 3)], np.float32)
    return Case([x, scales], {"mode": dice.pick("nearest", "linear")}, on_ort, 9)


@draws("GridSample")
def _grid_sample(dice):
    mode, rank = dice.pick("nearest", "linear", "cubic"), dice.between(2, 3)
    rank = 2 if mode == "cubic" else rank
    x = dice.data([dice.between(1, 2), dice.pick(1, 3, 19), *dice.several(rank, 2, 7)], *FLOATS)
    grid = dice.data([x.shape[0], *dice.several(rank, 1, 6), rank], x.dtype)
    padding = dice.pick("zeros", "border", "reflection")
    attributes = {"mode": mode, "padding_mode": padding, "align_corners": dice.flag()}
    return Case([x, grid], attributes, on_ort_in_float32)


def _regions(dice):
    x = dice.data([2, dice.pick(1, 5, 70), *dice.several(2, 1, 12)], *FLOATS)
    first = dice.rng.uniform(-3, 12, (dice.between(1, 5), 2))
    rois = np.hstack([first, first + dice.rng.uniform(0, 14, first.shape)])
    return x, rois.astype(x.dtype), dice.rng.integers(0, 2, len(rois))


@draws("RoiAlign")
def _roi_align(dice):
    attributes = {
        "mode": dice.pick("avg", "max"),
        "coordinate_transformation_mode": dice.pick("half_pixel", "output_half_pixel"),
        "output_height": dice.between(1, 4),
        "output_width": dice.between(1, 4),
        "sampling_ratio": dice.between(0, 2),
        "spatial_scale": dice.pick(1.0, 0.5),
    }
    return Case(list(_regions(dice)), attributes, on_ort_in_float32)


@draws("MaxRoiPool")
def _max_roi_pool(dice):
    x, rois, images = _regions(dice)
    attributes = {"pooled_shape": dice.several(2, 1, 4), "spatial_scale": dice.pick(1.0, 0.5)}
    rois = np.hstack([images[:, None], rois.astype(np.float32)]).astype(x.dtype)
    return Case([x, rois], attributes, on_ort_in_float32)
