"""A draw is one node with random shapes and attributes. `Dice` rolls them."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from benchmarks.workload import Array, Random, Shape

_T = TypeVar("_T")
MOST_ELEMENTS = 1 << 22
"""A draw with a larger input is passed over."""


@functools.cache
def _normals() -> Array:
    return np.random.default_rng(0).standard_normal(2 * MOST_ELEMENTS, np.float32)


@dataclass(frozen=True)
class Data(Random):
    """Cut from one pool of normal values, since drawing them takes longer than most ops."""

    least: float | None = None
    """If given, the values are `least + abs(x)`."""

    def draw(self, generator: np.random.Generator) -> Array:
        if np.issubdtype(self.dtype, np.integer):
            return super().draw(generator) + int(self.least or 0)
        start = generator.integers(MOST_ELEMENTS)
        x = _normals()[start : start + math.prod(self.shape)].reshape(self.shape) * self.scale
        if self.least is not None:
            x = abs(x) + self.least
        return np.asarray(x > 0 if self.dtype is bool else x, self.dtype)


Operand = Random | Array | None


@dataclass
class Draw:
    """The first `fed` inputs arrive at run time. The rest are constants, or None if left out."""

    op_type: str
    inputs: Sequence[Operand]
    attributes: dict[str, Any] = field(default_factory=dict)
    fed: int = 1
    outputs: int = 1
    tied: Sequence[int] = ()
    """Axes of the first input whose sizes the constants fix, so that they are never free."""
    free: str = "none"
    """Which sizes are symbolic: `none`, the `first` of each input, or `all`."""

    def __str__(self) -> str:
        attributes = (f"{key}={value}".replace(" ", "") for key, value in self.attributes.items())
        inputs = " ".join(map(_describe, self.inputs))
        return " ".join([self.op_type, inputs, *attributes, f"free={self.free}"])

    @property
    def is_too_large(self) -> bool:
        return any(x is not None and math.prod(x.shape) > MOST_ELEMENTS for x in self.inputs)

    def feeds(self) -> dict[str, Array]:
        return self._values(range(self.fed))

    def model(self) -> bytes:
        from onnx import helper, numpy_helper

        names = [f"x{place}" * (x is not None) for place, x in enumerate(self.inputs)]
        results = [f"y{place}" for place in range(self.outputs)]
        constants = self._values(range(self.fed, len(self.inputs)))
        graph = helper.make_graph(
            [helper.make_node(self.op_type, names, results, **self.attributes)],
            "draw",
            [
                helper.make_tensor_value_info(
                    name, helper.np_dtype_to_tensor_dtype(np.dtype(x.dtype)), self._declared(x)
                )
                for name, x in zip(names[: self.fed], self.inputs, strict=False)
            ],
            [helper.make_empty_tensor_value_info(name) for name in results],
            [numpy_helper.from_array(x, name) for name, x in constants.items()],
        )
        imports = [helper.make_opsetid("", 21)]
        return helper.make_model(graph, opset_imports=imports, ir_version=10).SerializeToString()

    def _values(self, places: range) -> dict[str, Array]:
        return {
            f"x{place}": x.draw(np.random.default_rng(place)) if isinstance(x, Random) else x
            for place in places
            if (x := self.inputs[place]) is not None
        }

    def _declared(self, x: Operand) -> list[int | str]:
        """Equal sizes share a symbol, as an exporter's do. A 1 that may broadcast stays fixed."""
        first = self.inputs[0].shape
        count = {"none": 0, "first": 1, "all": len(first)}[self.free]
        free = set(first[:count]) - {first[axis] for axis in self.tied}
        return [
            f"n{size}" if size in free and (size > 1 or (axis == 0 and self.fed == 1)) else size
            for axis, size in enumerate(x.shape)
        ]


def _describe(x: Operand) -> str:
    if x is None:
        return "-"
    if isinstance(x, np.ndarray) and x.size <= 10:
        return str(x.tolist()).replace(" ", "")
    return f"{np.dtype(x.dtype).name}[{'x'.join(map(str, x.shape))}]"


def ints(*values: int) -> Array:
    return np.array(values, np.int64)


class Dice:
    def __init__(self, seed: Sequence[int]) -> None:
        self.generator = np.random.default_rng(seed)

    def pick(self, *choices: _T) -> _T:
        return choices[self.below(len(choices))]

    def word(self, words: str) -> str:
        return self.pick(*words.split())

    def below(self, stop: int) -> int:
        return int(self.generator.integers(stop))

    def chance(self, probability: float = 0.5) -> bool:
        return bool(self.generator.random() < probability)

    def size(self, least: float, most: float) -> int:
        """Even on a logarithmic scale. Half of them are rounded to a multiple of 8."""
        size = int(math.exp(self.generator.uniform(math.log(least), math.log(most + 1))))
        return size // 8 * 8 if self.chance() and size // 8 * 8 >= least else size

    def elements(self) -> int:
        return self.size(1 << 15, 1 << 21)

    def shape(self, least_rank: int = 1, elements: int | None = None) -> Shape:
        """Short axes are as likely as long ones, in any place."""
        left, sizes = elements or self.elements(), []
        for _ in range(max(least_rank, self.pick(1, 2, 2, 3, 3, 4, 4)) - 1):
            sizes.append(self.size(1, min(left, 1024)))
            left //= sizes[-1]
        return tuple(self.generator.permutation([*sizes, left]).tolist())

    def image(self, rank: int = 2, elements: int | None = None) -> Shape:
        """A batch, channels, and `rank` spatial sizes."""
        batch, channels = self.pick(1, 1, 1, 2, 4, 8), self.pick(3, *[self.size(1, 512)] * 4)
        side = max((elements or self.elements()) / batch / channels, 4**rank) ** (1 / rank)
        return batch, channels, *(round(side * self.pick(1, 1, 0.75, 1.3)) for _ in range(rank))

    def axes(self, rank: int) -> list[int]:
        """One axis more often than several."""
        count = self.pick(1, 1 + self.below(rank))
        return sorted(self.generator.permutation(rank)[:count].tolist())

    def dtype(self, *others: DTypeLike) -> DTypeLike:
        return self.pick(*others) if self.chance(0.25) else np.float32

    def floats(self, shape: Shape, **options: float) -> Data:
        return Data(shape, self.dtype(np.float16, np.float64), **options)

    def numbers(self, shape: Shape, *more: DTypeLike) -> Data:
        dtype = self.dtype(np.float16, np.float64, np.int32, np.int64, *more)
        return Data(shape, dtype, 100 if np.issubdtype(dtype, np.integer) else 1)
