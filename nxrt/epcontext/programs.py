"""A partition's program and packed weights as JSON, for the release that wrote them."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from nxrt.compiler.unit import Unit
from nxrt.dtypes import Array
from nxrt.epcontext import objects
from nxrt.epcontext.archive import Archive, Span
from nxrt.graph import Initializer
from nxrt.program import Program
from nxrt.threads import map_on_threads


def read_programs(
    archive: Archive, span: Span, constants: Sequence[Initializer], unit: Unit
) -> list[Program]:
    """Restores the packed weights into `unit`, and gives the programs that were stored."""
    code, array = archive.json(span), functools.partial(_array, archive)
    stored = [(x["key"], array(x["array"])) for x in code["weights"] if "array" in x]
    unit.stored_weights = lambda: {objects.decode(key, {}): x for key, x in stored}
    if not code["programs"]:
        return []
    recipes = [_recipe(entry, constants) for entry in code["weights"] if "array" not in entry]
    pack = unit.weights.packed if recipes else None
    derived = iter(map_on_threads(lambda x: pack(*x), recipes, unit.target.cores) if pack else ())
    weights = [array(x["array"]) if "array" in x else next(derived) for x in code["weights"]]

    def view(described: list[Any]) -> Array:
        number, offset, dtype, shape, strides = described
        return np.ndarray(shape, dtype, weights[number], offset, strides)

    special: dict[str, Any] = {"kernel": str, "weight": view, "array": array}
    return [objects.decode(program, special) for program in code["programs"]]


def _array(archive: Archive, described: tuple[Span, str, list[int]]) -> Array:
    span, dtype, shape = described
    return archive.blob(span).view(dtype).reshape(shape)


def _recipe(entry: dict[str, Any], constants: Sequence[Initializer]) -> tuple[Any, ...]:
    """The arguments of `Weights.packed`."""
    tensors: list[Any] = []
    special: dict[str, Any] = {"tensor": tensors.__getitem__, "constant": constants.__getitem__}
    for tensor in entry["recipe"]:
        tensors.append(objects.decode(tensor, special))
    return tensors[-1], *objects.decode(entry["key"], {})
