"""The cases that `nxrt.bench` measures: a model at several sizes, or one op on several shapes."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from nxrt import custom_ops
from nxrt.custom_ops import Extension
from nxrt.ep import sessions
from nxrt.extend.python import PythonOp
from nxrt.tools import feeds as feeding
from nxrt.tools import one_node
from nxrt.tools.models import InputError, Model, described, model_name
from nxrt.tools.report.wording import shape_text


@dataclass(frozen=True)
class Case:
    label: str
    columns: dict[str, Any]
    """The swept values that make this case, as columns of a table."""
    model: str | bytes
    feeds: dict[str, Any]
    operands: list[Any]
    """The arguments for a callable, in order: the name of a feed, a constant array, or None."""
    output_count: int
    sizes: Mapping[str, int] = field(default_factory=dict)
    """Of the model's free dimensions."""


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
    names, count = [x.name for x in session.get_inputs()], len(session.get_outputs())
    for sizes in itertools.product(*map(listed, dims.values())):
        chosen = dict(zip(dims, sizes, strict=True))
        inputs = feeding.complete(session, feeds, chosen)
        label = ", ".join(f"{name}={size}" for name, size in chosen.items()) or model_name(model)
        columns = {name: int(size) for name, size in chosen.items()}
        yield Case(label, columns, source, inputs.values, names, count, inputs.sizes)


def op_cases(
    op: str, shapes: Sequence[Any], dtypes: Any, attributes: Mapping[str, Any], opset: int
) -> Iterator[Case]:
    """A lone shape stands for each of a Python op's required inputs, and for any other's first."""
    defined = definition(op)
    count = len(defined._required_inputs) if isinstance(defined, PythonOp) else 1
    for dtype, operands in itertools.product(map(_dtype, listed(dtypes)), listed(shapes)):
        if not isinstance(operands, list | tuple):
            raise InputError(f"shapes must be a list of cases, such as [(64, 1024)], not {shapes}")
        with _building(op):
            feeds, values = _drawn([operands] * count if _is_shape(operands) else operands, dtype)
            case = _op_case(op, feeds, values, dtype, attributes, opset)
        yield case


def fed_op_case(
    op: PythonOp, feeds: Mapping[str, Any], attributes: Mapping[str, Any], opset: int
) -> Case:
    """`feeds` has an array for each of the function's inputs, by its parameter's name."""
    if not set(op._required_inputs) <= set(feeds) <= set(op._inputs):
        raise InputError(
            f"feeds must have the inputs of {op._schema.name}: {', '.join(op._inputs)}"
        )
    with _building(op._schema.name):
        arrays = {name: np.asarray(x, order="C") for name, x in feeds.items()}
        values = [name if name in feeds else None for name in op._inputs]
        dtype = arrays[op._inputs[0]].dtype
        return _op_case(op._schema.name, arrays, values, dtype, attributes, opset)


def definition(op: str) -> Extension | None:
    """The user's present definition of the op called `domain.type`."""
    return custom_ops.defined().get(op.rpartition(".")[::2])


@contextlib.contextmanager
def _building(op: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (KeyError, MemoryError, OverflowError, TypeError, ValueError) as error:
        raise InputError(f"cannot make a model of {op}: {error}") from None


def _dtype(given: Any) -> np.dtype[Any]:
    with contextlib.suppress(SyntaxError, TypeError, ValueError):
        if np.dtype(given).kind in "fiub":
            dtype: np.dtype[Any] = np.dtype(given)
            return dtype
    raise InputError(f"{given!r} is not one of NumPy's float, integer or bool types")


def _is_shape(value: object) -> bool:
    return isinstance(value, list | tuple) and all(isinstance(n, int | np.integer) for n in value)


def _drawn(operands: Sequence[Any], dtype: np.dtype[Any]) -> tuple[dict[str, Any], list[Any]]:
    """A random feed for each shape, and the operands with that feed's name in its place."""
    generator, feeds, values = np.random.default_rng(0), {}, []
    for position, operand in enumerate(operands):
        if _is_shape(operand):
            shape, operand = tuple(map(int, operand)), f"x{position}"
            feeds[operand] = feeding.random_array(shape, dtype, generator)
        elif isinstance(operand, np.ndarray | np.generic):
            # Weights follow the swept dtype; axes and indices keep their own.
            operand = np.asarray(
                operand, dtype if operand.dtype.kind == dtype.kind == "f" else None
            )
        elif operand is not None:
            raise InputError(f"an operand is a shape, an array or None, not {operand!r}")
        values.append(operand)
    return feeds, values


def _op_case(
    op: str,
    feeds: dict[str, Any],
    operands: list[Any],
    dtype: np.dtype[Any],
    attributes: Mapping[str, Any],
    opset: int,
) -> Case:
    constants = {f"x{i}": x for i, x in enumerate(operands) if isinstance(x, np.ndarray)}
    names = [f"x{i}" if isinstance(x, np.ndarray) else x or "" for i, x in enumerate(operands)]
    domain, _, op_type = op.rpartition(".")
    outputs = [f"output{i}" for i in range(_output_count(op, opset, attributes))]
    node = one_node.make_node(domain, op_type, names, outputs, attributes)
    model = one_node.make_model([node], feeds, constants, outputs, opset)
    sizes = " ".join(shape_text((feeds | constants)[name].shape) for name in names if name)
    columns = {"dtype": str(dtype), "shapes": sizes}
    return Case(f"{dtype} {sizes}", columns, model, feeds, operands, len(outputs))


def _output_count(op: str, opset: int, attributes: Mapping[str, Any]) -> int:
    from onnx import defs

    if "." in op:
        return len(defined._schema.output_types) if (defined := definition(op)) else 1
    try:
        schema = defs.get_schema(op, opset)
    except defs.SchemaError:
        raise InputError(f"opset {opset} has no op {op!r}") from None
    return int(attributes.get("num_outputs", max(schema.min_output, 1)))
