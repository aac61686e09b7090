"""Determinants, by Gaussian elimination with partial pivoting."""

from __future__ import annotations

from collections.abc import Callable

from nxrt.kernels.dsl.arithmetic import multiply_add
from nxrt.kernels.dsl.lanewise import lanewise
from nxrt.kernels.dsl.memory import load, store
from nxrt.kernels.dsl.values import Pointer, Span, Value, loop, where
from nxrt.kernels.specs.arrays import Determinant
from nxrt.target import Target


def determinant(spec: Determinant, target: Target) -> Callable[..., int]:
    lanes = target.lanes(spec.dtype)

    @lanewise
    def subtract_row(
        row: Pointer, pivot_row: Pointer, factor: Value, first: Value, size: Value
    ) -> None:
        """From column `first` on. Vectors may reach back into columns that are finished with."""
        covering = size - ((size - first + lanes - 1) & -lanes)
        split = where(covering < 0, covering + lanes, covering)
        for begin, end, span in ((first, split, None), (split, size, Span(lanes))):
            with loop(begin, end, span.count if span else 1) as j:
                rest = multiply_add(-factor, load(pivot_row + j, span), load(row + j, span))
                store(row + j, rest, span)

    def kernel(start: int, stop: int, args: Determinant) -> int:
        size = args.size
        for item in range(start, stop):
            matrix, result = args.matrices + item * size * size, 1.0
            for k in range(size):
                top, best = matrix + k * size, k
                for i in range(k + 1, size):
                    candidate = abs(matrix[i * size + k])
                    if candidate > abs(matrix[best * size + k]) or candidate != candidate:
                        best = i
                if best != k:
                    other, result = matrix + best * size, -result
                    for j in range(k, size):
                        top[j], other[j] = other[j], top[j]
                pivot = top[k]
                result *= pivot
                if pivot != 0:
                    for i in range(k + 1, size):
                        row = matrix + i * size
                        subtract_row(row, top, row[k] / pivot, k + 1, size)
            args.results[item] = result
        return 0

    return kernel
