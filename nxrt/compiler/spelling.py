"""The text of generated kernels that is the same for every device."""

from __future__ import annotations

from nxrt.compiler.fusion.scalars import Apply


def conversion(node: Apply, operand: str) -> str:
    """For a narrow float it gives the bits, which the caller widens again."""
    if not node.dtype.is_narrow_float:
        return f"convert({operand}, {node.dtype.name})"
    source = node.operands[0].dtype
    if not source.is_float:
        operand = f"convert({operand}, {'float32' if source.itemsize < 4 else 'float64'})"
    return f"{'_'.join(filter(None, ('narrow', node.detail, node.dtype.name)))}({operand})"


def failure_message(check: Apply) -> str:
    origin = check.tensor.origin
    return f"{origin.label}: {check.detail}" if origin else check.detail
