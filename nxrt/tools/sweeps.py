"""The cases that `nxrt.bench` measures: a model at several sizes, or one op."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from nxrt import custom_ops
from nxrt.ep import sessions
from nxrt.tools import feeds as feeding
from nxrt.tools.models import InputError, Model, described, model_name
from nxrt.tools.report.wording import shape_text

_IR_VERSION = 10


@dataclass(frozen=True)
class Case:
    label: str
    columns: dict[str, Any]
    """What sets it apart in the sweep, as columns of a table."""
    model: str | bytes
    feeds: dict[str, Any]


def listed(values: Any) -> list[Any]:
    """One value, or several to sweep over."""
    found = list(values) if isinstance(values, list | tuple | range | np.ndarray) else [values]
    if not found:
        raise InputError("a sweep needs at least one value")
    return found


def model_cases(
    model: Model,
    feeds: Mapping[str, Any] | None,
    dims: Mapping[str, int | Sequence[int]],
    options: Mapping[str, Any],
) -> Iterator[Case]:
    session, source = described(model, options), sessions.path_or_bytes(model)
    for sizes in itertools.product(*map(listed, dims.values())):
        chosen = dict(zip(dims, sizes, strict=True))
        values = feeding.complete(session, feeds, chosen).values
        label = ", ".join(f"{name}={size}" for name, size in chosen.items()) or model_name(model)
        columns = {name: int(size) for name, size in chosen.items()}
        yield Case(label, columns, source, values)


def op_cases(
    op: str, shapes: Sequence[Any], dtypes: Any, attributes: Mapping[str, Any], opset: int
) -> Iterator[Case]:
    for dtype, operands in itertools.product(map(_dtype, listed(dtypes)), listed(shapes)):
        if not isinstance(operands, list | tuple):
            raise InputError(f"shapes must be a list of cases, such as [(64, 1024)], not {shapes}")
        operands = [operands] if _is_shape(operands) else operands
        try:
            model, feeds = _one_node(op, operands, dtype, attributes, opset)
        except InputError:
            raise
        except (MemoryError, OverflowError, TypeError, ValueError) as error:
            raise InputError(f"cannot make a model of {op}: {error}") from None
        sizes = " ".join(shape_text(getattr(x, "shape", x)) for x in operands if x is not None)
        yield Case(f"{dtype} {sizes}", {"dtype": str(dtype), "shapes": sizes}, model, feeds)


def _dtype(given: Any) -> np.dtype[Any]:
    with contextlib.suppress(SyntaxError, TypeError, ValueError):
        if np.dtype(given).kind in "fiub":
            dtype: np.dtype[Any] = np.dtype(given)
            return dtype
    raise InputError(f"{given!r} is not one of NumPy's float, integer or bool types")


def _is_shape(value: object) -> bool:
    return isinstance(value, list | tuple) and all(isinstance(n, int | np.integer) for n in value)


def _one_node(
    op: str,
    operands: Sequence[Any],
    dtype: np.dtype[Any],
    attributes: Mapping[str, Any],
    opset: int,
) -> tuple[bytes, dict[str, Any]]:
    from onnx import helper, numpy_helper

    generator = np.random.default_rng(0)
    names = ["" if x is None else f"x{i}" for i, x in enumerate(operands)]
    feeds, constants = {}, []
    for name, operand in zip(names, operands, strict=True):
        if _is_shape(operand):
            feeds[name] = feeding.random_array(tuple(map(int, operand)), dtype, generator)
        elif isinstance(operand, np.ndarray | np.generic):
            # Weights follow the swept dtype; axes and indices keep their own.
            follows = operand.dtype.kind == dtype.kind == "f"
            values = np.asarray(operand, dtype if follows else None)
            constants.append(numpy_helper.from_array(values, name))
        elif operand is not None:
            raise InputError(f"an operand is a shape, an array or None, not {operand!r}")
    domain, _, op_type = op.rpartition(".")
    outputs = [f"y{i}" for i in range(_output_count(op_type, domain, opset, attributes))]
    code = helper.np_dtype_to_tensor_dtype(dtype)
    graph = helper.make_graph(
        [helper.make_node(op_type, names, outputs, op_type, domain=domain, **attributes)],
        op_type,
        [helper.make_tensor_value_info(name, code, x.shape) for name, x in feeds.items()],
        [helper.make_empty_tensor_value_info(name) for name in outputs],
        constants,
    )
    imports = [helper.make_opsetid(*pair) for pair in ({domain: 1} | {"": opset}).items()]
    model = helper.make_model(graph, opset_imports=imports, ir_version=_IR_VERSION)
    return model.SerializeToString(), feeds


def _output_count(op_type: str, domain: str, opset: int, attributes: Mapping[str, Any]) -> int:
    from onnx import defs

    if domain:
        known = {(x.domain, x.op_type): len(x.output_types) for x in custom_ops.new_schemas()}
        return known.get((domain, op_type), 1)
    try:
        schema = defs.get_schema(op_type, opset)
    except defs.SchemaError:
        raise InputError(f"opset {opset} has no op {op_type!r}") from None
    return int(attributes.get("num_outputs", max(schema.min_output, 1)))
