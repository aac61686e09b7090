"""Shape rules for the ops that ORT runs, so that the nodes after them can be claimed.

ORT infers these shapes too, but only where it knows the rank of the input, and nxrt often knows
more. A rule gets a node and the shapes of its inputs, and gives the shape of each output. None
stands for a size that depends on the data, or for a shape that the rule cannot tell.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from nxrt.graph import DeclaredDim, Node, ValueType

Sizes = tuple[DeclaredDim, ...]
Rule = Callable[[Node, Sizes | None], Sequence[Sizes | None]]
"""Takes the shape of the node's first input."""

_ML = "ai.onnx.ml."


def _like_input(node: Node, x: Sizes | None) -> list[Sizes | None]:
    return [x] * len(node.outputs)


def _non_zero(node: Node, x: Sizes | None) -> list[Sizes]:
    """ORT treats a scalar as a vector."""
    return [(None if x is None else max(len(x), 1), None)]


def _selection(node: Node, x: Sizes | None) -> list[Sizes | None]:
    """Some of the slices along `axis`, or else some of the elements. Other results are vectors."""
    axis, vector = node.attributes.get("axis"), (None,)
    chosen: Sizes | None = vector
    if axis is not None:
        chosen = x and tuple(None if d == axis % len(x) else size for d, size in enumerate(x))
    return [chosen or None, vector, vector, vector]


def _rows(x: Sizes | None) -> DeclaredDim:
    """The number of samples. A vector is a single one."""
    return None if not x else 1 if len(x) == 1 else x[0]


_NAMES_BY_RULE: dict[Rule, list[str]] = {
    _like_input: [
        "Bernoulli", "Cast", "CastLike", "Dropout", "Identity", "RandomNormalLike",
        "RandomUniformLike", "RegexFullMatch", _ML + "CategoryMapper", _ML + "LabelEncoder",
    ],
    _non_zero: ["NonZero"],
    _selection: ["Compress", "Unique"],
    lambda node, x: [(None, 3)]: ["NonMaxSuppression"],
    lambda node, x: [(None, None, None)]: ["ImageDecoder"],
    lambda node, x: [node.attributes.get("shape")]: ["RandomNormal", "RandomUniform"],
    lambda node, x: [(_rows(x), node.attributes.get("sample_size", 1))]: ["Multinomial"],
    lambda node, x: [None if x is None else (*x, None)]: [_ML + "OneHotEncoder"],
    lambda node, x: [(_rows(x), None)]: [_ML + "TreeEnsemble", _ML + "TreeEnsembleRegressor"],
    lambda node, x: [(_rows(x),), (_rows(x), None)]: [_ML + "TreeEnsembleClassifier"],
}  # fmt: skip
_RULES = {name: rule for rule, names in _NAMES_BY_RULE.items() for name in names}


def output_shapes(node: Node, types: Mapping[str, ValueType]) -> dict[str, Sizes]:
    """What a rule adds to the declared shapes. A size that is still unknown gets a new name."""
    rule = _RULES.get(f"{node.domain}.{node.op_type}".lstrip("."))
    if rule is None or node.user_lowering:
        return {}
    first = next(iter(node.inputs), None)
    shapes: dict[str, Sizes] = {}
    for name, shape in zip(
        node.outputs, rule(node, types[first].shape if first else None), strict=False
    ):
        if name is None or shape is None:
            continue
        declared = types[name].shape
        if declared is None or len(declared) != len(shape):
            declared = shape
        sizes = (
            b if a is None or isinstance(b, int) else a
            for a, b in zip(shape, declared, strict=True)
        )
        shapes[name] = tuple(f"{name}[{d}]" if n is None else n for d, n in enumerate(sizes))
    return shapes
