"""Lowers a node of a Python op to primitives: traced arithmetic, or a call of compiled code."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nxrt import primitives as p
from nxrt.custom_ops import Schema
from nxrt.dtypes import Array, DType
from nxrt.errors import Decline, NxrtError, ShapeError
from nxrt.extend import calls, interpreted, sizes, tracing
from nxrt.extend.calls import Layout
from nxrt.extend.frozen import freeze, thaw
from nxrt.extend.stored import NumbaCode
from nxrt.graph import Node
from nxrt.ops.casts import widen
from nxrt.primitives import Tensor
from nxrt.shape.dim import Shape, product
from nxrt.shape.rules import broadcast_shapes, same_size

Inputs = Sequence[Tensor | None]


class PythonLowering:
    def __init__(self, function: Any, schema: Schema, accepts: frozenset[DType] | None) -> None:
        self._function, self._schema, self._accepts = freeze(function), schema, accepts
        code = self._function.original.__code__
        self._name, self._parameters = code.co_name, code.co_varnames[: code.co_argcount]
        self._keywords = code.co_varnames[code.co_argcount :][: code.co_kwonlyargcount]

    def lower(self, node: Node, inputs: Inputs) -> list[Tensor | None]:
        inputs = calls.padded(inputs, self._schema.input_count)
        first = next(x.dtype for x in inputs if x is not None)
        if self._accepts is not None and first not in self._accepts:
            accepted = ", ".join(sorted(map(str, self._accepts)))
            raise Decline(f"{self._name} accepts {accepted}, not {first}: cast its first input")
        types = self._schema.types_for(first)
        wide = [None if x is None else widen(x) for x in inputs]
        results = self._lower(node, wide, self.attributes(node), [x.compute for x in types])
        return list(map(p.cast, results, types))

    def _lower(
        self, node: Node, inputs: Inputs, attributes: dict[str, Any], types: list[DType]
    ) -> list[Tensor]:
        raise NotImplementedError

    def interpret(
        self, inputs: Sequence[Array | None], attributes: dict[str, Any], types: list[DType]
    ) -> list[Array]:
        """The outputs that the undecorated function gives in the interpreter."""
        raise NotImplementedError

    def attributes(self, node: Node) -> dict[str, Any]:
        """The node's attributes and the function's defaults, in the order of its parameters."""
        values = self._function.keyword_defaults | calls.attribute_values(node)
        for name in sorted(values.keys() - self._keywords):
            raise Decline(f"{self._name} lacks the attribute {name!r}: add it after a * there")
        for name in sorted(self._keywords - values.keys()):
            raise Decline(f"{self._name} needs the attribute {name!r}: set it on the node")
        return {name: values[name] for name in self._keywords}


class OverElements(PythonLowering):
    def _lower(
        self, node: Node, inputs: Inputs, attributes: dict[str, Any], types: list[DType]
    ) -> list[Tensor]:
        required = self._parameters[: len(inputs) - len(self._function.defaults)]
        for name, x in zip(required, inputs, strict=False):
            if x is None:
                raise Decline(f"{self._name} needs its input {name!r}: give it to the node")
        shape = broadcast_shapes(*(x.shape for x in inputs if x is not None))
        check = functools.partial(self._check_results, types)
        try:
            traced = tracing.trace(self._function, inputs, attributes, check)
            return [p.broadcast_to(x, shape) for x in traced]
        except tracing.Fault as error:
            raise NxrtError(f"{node.label}: {self._function.place}: {error}") from None
        except tracing.Untraceable:
            pass
        flat = (product(shape),)
        inputs = [None if x is None else p.reshape(p.broadcast_to(x, shape), flat) for x in inputs]
        results = [(dtype, flat) for dtype in types]
        layout, values = Layout.of(inputs, results), tuple(attributes.values())
        sliced = tuple(range(len(inputs)))
        code = NumbaCode(self._function, self._schema, layout, values, sliced, node.label, check)
        outputs = calls.call(self._name, code, inputs, results, by_rows=inputs[0])
        return [p.reshape(x, shape) for x in outputs]

    def interpret(
        self, inputs: Sequence[Array | None], attributes: dict[str, Any], types: list[DType]
    ) -> list[Array]:
        results = interpreted.over_elements(self._function, inputs, attributes, len(types))
        return [
            # Through a wide type, so that an integer wraps as it does in compiled code.
            np.array(x.tolist()).reshape(x.shape).astype(dtype.storage)
            for x, dtype in zip(results, types, strict=True)
        ]

    def _check_results(self, types: list[DType], are_floats: list[bool]) -> list[DType]:
        if len(are_floats) != len(types):
            raise tracing.Fault(f"it returns {len(are_floats)} values: list as many `dtypes`")
        for is_float, dtype, given in zip(
            are_floats, types, self._schema.output_types, strict=True
        ):
            if is_float and not dtype.is_float and given is None:
                raise tracing.Fault(f"it returns a float for {dtype} input: choose its `dtypes`")
        return types


class OverArrays(PythonLowering):
    def __init__(
        self,
        function: Any,
        schema: Schema,
        accepts: frozenset[DType] | None,
        shape: Callable[..., Any] | None,
        parallel: bool | tuple[str, ...],
    ) -> None:
        super().__init__(function, schema, accepts)
        self._rule, self._parallel = shape and thaw(freeze(shape)), parallel

    def _lower(
        self, node: Node, inputs: Inputs, attributes: dict[str, Any], types: list[DType]
    ) -> list[Tensor]:
        given = [None if x is None else x.shape for x in inputs]
        shapes = self._shapes(given, attributes, len(types))
        results, values = list(zip(types, shapes, strict=True)), tuple(attributes.values())
        sliced = self._sliced(given, shapes, values) if self._parallel else ()
        layout = Layout.of(inputs, results)
        code = NumbaCode(self._function, self._schema, layout, values, sliced, node.label)
        by_rows = inputs[sliced[0]] if sliced else None
        return calls.call(self._name, code, inputs, results, by_rows=by_rows)

    def interpret(
        self, inputs: Sequence[Array | None], attributes: dict[str, Any], types: list[DType]
    ) -> list[Array]:
        given = [None if x is None else x.shape for x in inputs]
        shapes: list[Any] = self._shapes(given, attributes, len(types))
        results = list(zip(types, shapes, strict=True))
        return interpreted.over_arrays(self._function, inputs, attributes, results)

    def _sliced(
        self, given: Sequence[Shape | None], outputs: Sequence[Shape], attributes: Sequence[Any]
    ) -> tuple[int, ...]:
        """The inputs to slice. With none, one thread gets whole arrays, which is always right."""
        shapes = {position: shape for position, shape in enumerate(given) if shape is not None}
        names = self._parallel if isinstance(self._parallel, tuple) else self._parameters[:1]
        named = tuple(position for position in shapes if self._parameters[position] in names)
        first, *others = [shapes[position] for position in named] + list(outputs)
        if not all((first, *others)):
            raise ShapeError(f"{self._name} is parallel, which a scalar cannot be")
        for shape in others:
            problem = "a parallel kernel needs the same first axis in {} and {}"
            same_size(first[0], shape[0], problem, first, shape)
        read = *attributes, *self._function.names.values(), *self._function.cells
        is_alone = not any(given[1:]) and not any(isinstance(x, tuple | np.ndarray) for x in read)
        if isinstance(self._parallel, tuple) or is_alone:
            return named
        if self._paired is None:
            return ()
        paired = tuple(i for i in shapes if i == 0 or self._parameters[i] in self._paired)
        fits = all(shapes[i] and sizes.are_equal(shapes[i][0], first[0]) for i in paired[1:])
        return paired if fits else ()

    @functools.cached_property
    def _paired(self) -> set[str] | None:
        from nxrt.extend.rows import paired_inputs

        names, count = self._parameters, self._schema.input_count
        return paired_inputs(self._function.original, names[:count], (names[0], *names[count:]))

    def _shapes(
        self, given: Sequence[Shape | None], attributes: dict[str, Any], count: int
    ) -> list[Shape]:
        if self._rule is None:
            return [given[0] or ()] * count
        found = inspect.getfullargspec(self._rule)
        named = [*found.args[len(given) :], *found.kwonlyargs]
        wanted = {k: x for k, x in attributes.items() if found.varkw or k in named}
        return sizes.output_shapes(self._rule, given, wanted, count)
