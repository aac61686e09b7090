"""The text of generated kernels that is the same for every device.

A device's writer extends `Spelling` with its own loops, loads, stores and reductions.
No name from the model reaches the text.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Sequence

from nxrt.compiler.fusion.scalars import Apply, Fold
from nxrt.compiler.fusion.storage import Buffer
from nxrt.compiler.launch import Address, Argument
from nxrt.dtypes import DType
from nxrt.primitives.operations import identity_of
from nxrt.shape.dim import Dim

CASTS = "convert", "reinterpret"
"""The operations that give their result in its memory type."""


def number(text: str, dtype: DType) -> str:
    """A literal's value in Python, without its type."""
    return str(text not in ("0", "False")) if dtype is DType.bool_ else text


def identity(fold: Fold) -> str:
    return repr(identity_of(fold.op, fold.dtype))


class Spelling:
    """One kernel's names, parameters and error messages, and the text of each scalar operation.

    A narrow float is computed as float32. It is widened after a load and narrowed before a store.
    """

    def __init__(self, errors: list[str]) -> None:
        self.parameters: dict[str, Argument] = {}
        self.errors = errors
        """The message for each error code, from 1."""
        self._serials: Counter[str] = Counter()
        self._names: dict[Hashable, str] = {}
        self._bits: dict[str, str] = {}
        """For each widened variable, the one with its exact bits: a copy keeps a NaN's payload."""

    def fresh(self, prefix: str) -> str:
        self._serials[prefix] += 1
        return f"{prefix}{self._serials[prefix] - 1}"

    def name(self, prefix: str, key: Hashable) -> str:
        """The same name for the same key."""
        if (prefix, key) not in self._names:
            self._names[prefix, key] = self.fresh(prefix)
        return self._names[prefix, key]

    def parameter(self, prefix: str, key: Hashable, argument: Argument) -> str:
        name = self.name(prefix, key)
        self.parameters.setdefault(name, argument)
        return name

    def address(self, buffer: Buffer, offset: Dim = 0, writes: bool = False) -> str:
        address = Address(buffer, offset, reads=not writes, writes=writes)
        return self.parameter("out" if writes else "x", address, address)

    def scaled(self, term: str, stride: Dim, key: Hashable) -> str:
        return term if stride == 1 else f"{term} * {self.parameter('stride', key, stride)}"

    def error_code(self, check: Apply) -> int:
        origin = check.tensor.origin
        self.errors.append(f"{origin.label}: {check.detail}" if origin else check.detail)
        return len(self.errors)

    def memory_type(self, dtype: DType) -> DType:
        """The type in which kernels load and store `dtype`."""
        return dtype.unsigned if dtype.is_narrow_float else dtype

    def widen(self, bits: str, dtype: DType, name: str) -> str:
        """The expression for the variable `name`, from the variable `bits` in the memory type."""
        if not dtype.is_narrow_float:
            return f"convert({bits}, {dtype.name})"
        self._bits[name] = bits
        return f"widen_{dtype.name}({bits})"

    def narrow(self, name: str, dtype: DType) -> str:
        """A variable's value in the memory type."""
        if dtype.is_narrow_float:
            return self._bits.get(name, f"narrow_{dtype.name}({name})")
        stored = self.memory_type(dtype)
        return name if stored is dtype else f"convert({name}, {stored.name})"

    def operation(self, node: Apply, operands: Sequence[str]) -> str:
        """Any but a check. The caller widens the result of one of the `CASTS`."""
        if node.op not in CASTS:
            return f"{node.op}({', '.join(operands)})"
        operand, source, dtype = operands[0], node.operands[0].dtype, node.dtype
        if node.op == "reinterpret":
            return f"reinterpret({self.narrow(operand, source)}, {self.memory_type(dtype).name})"
        if not dtype.is_narrow_float:
            return f"convert({operand}, {dtype.name})"
        if not source.is_float:
            operand = f"convert({operand}, {'float32' if source.itemsize < 4 else 'float64'})"
        return f"{'_'.join(filter(None, ('narrow', node.detail, dtype.name)))}({operand})"
