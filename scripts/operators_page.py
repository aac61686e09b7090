"""Print docs/operators.md: `python scripts/operators_page.py > docs/operators.md`."""

from collections import defaultdict

from nxrt.tools.operators import describe_types, table

_INTRODUCTION = """\
# Operators

`python scripts/operators_page.py > docs/operators.md` writes this page from the code.

*Versions* are the opsets in which the op changed, from the one in force at opset 7. *Types* are
the whole-byte types that ONNX's schema allows for the first input (the output, if there is no
input). `floats` are float16, bfloat16, float32 and float64; `integers` are the signed and unsigned
ones of 8 to 64 bits; `float8` leaves out float8e8m0. For types of under 8 bits, see
[Quantization](quantization.md). Complex numbers are declined, and strings but for a
[classifier's labels](trees.md). So is a node with an attribute value
or a shape that nxrt cannot handle: `nxrt explain` gives the reason.

- Integers are exact, and wrap on overflow, but a signed Reduce op saturates. Division by zero is an
  error that names the node.
- Float16 and bfloat16 are [computed in float32](quantization.md#half-precision).
- ORT replaces an ONNX function that has no lowering by its body, which nxrt may then claim.
"""


def markdown() -> str:
    rows, declined = table(), defaultdict(list)
    lines = [_INTRODUCTION, "## Supported", "", "| Op | Versions | Types |", "|---|---|---|"]
    for row in rows:
        if row.declined:
            declined[row.declined].append(row.name)
        else:
            versions, types = ", ".join(map(str, row.versions)), describe_types(row.dtypes)
            lines.append(f"| {row.name} | {versions} | {types or 'no ONNX schema'} |")
    lines += ["", "## Declined", "", "| Ops | Reason |", "|---|---|"]
    lines += [f"| {', '.join(names)} | {reason} |" for reason, names in declined.items()]
    return "\n".join([*lines, ""])


if __name__ == "__main__":
    print(markdown(), end="")
