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
    keys = [objects.decode(entry["key"], {}) for entry in code["weights"] if "array" not in entry]
    # An earlier variant has packed most of them.
    held = unit.weights.entries if keys else {}
    pairs = zip(keys, (entry for entry in code["weights"] if "array" not in entry), strict=True)
    recipes = [(_recipe(entry, constants), *key) for key, entry in pairs if key not in held]
    map_on_threads(lambda recipe: unit.weights.packed(*recipe), recipes, unit.target.cores)
    derived = (held[key].array for key in keys)
    weights = [array(x["array"]) if "array" in x else next(derived) for x in code["weights"]]

    def view(described: list[Any]) -> Array:
        number, offset, dtype, shape, strides = described
        return np.ndarray(shape, dtype, weights[number], offset, strides)

    special: dict[str, Any] = {"kernel": str, "weight": view, "array": array}
    return [objects.decode(program, special) for program in code["programs"]]


def _array(archive: Archive, described: tuple[Span, str, list[int]]) -> Array:
    span, dtype, shape = described
    return archive.blob(span).view(dtype).reshape(shape)


def _recipe(entry: dict[str, Any], constants: Sequence[Initializer]) -> Any:
    """The tensor to pack."""
    tensors: list[Any] = []
    special: dict[str, Any] = {"tensor": tensors.__getitem__, "constant": constants.__getitem__}
    for tensor in entry["recipe"]:
        tensors.append(objects.decode(tensor, special))
    return tensors[-1]
