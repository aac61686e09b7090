"""Takes string labels out of classifiers, since an `EPContext` node can give only numbers."""

from __future__ import annotations

from pathlib import Path

from nxrt.epcontext import files

_NUMERIC_LABELS = {
    "TreeEnsembleClassifier": "classlabels_int64s",
    "SVMClassifier": "classlabels_ints",
    "LinearClassifier": "classlabels_ints",
}
_ML = "ai.onnx.ml"
_STRINGS = "classlabels_strings"


def with_numeric_labels(source: str | bytes) -> str | bytes:
    """Each classifier gives its class's number, and a CategoryMapper, left to ORT, the string."""
    content = Path(source).read_bytes() if isinstance(source, str) else source
    if _STRINGS.encode() not in content or (model := files.parse(content)) is None:
        return source
    from onnx import external_data_helper, helper

    graph, count = model.graph, len(model.graph.node)
    for position, node in reversed(list(enumerate(graph.node))):
        labels = next((x for x in node.attribute if x.name == _STRINGS and x.strings), None)
        if node.domain != _ML or node.op_type not in _NUMERIC_LABELS or labels is None:
            continue
        name, numbers = node.output[0], range(len(labels.strings))
        node.output[0] = f"nxrt.class:{name}"
        mapper = helper.make_node("CategoryMapper", node.output[:1], [name], domain=_ML)
        mapper.attribute.append(helper.make_attribute("cats_int64s", numbers))
        mapper.attribute.append(helper.make_attribute("cats_strings", list(labels.strings)))
        graph.node.insert(position + 1, mapper)
        stale = [x for x in node.attribute if x.name in (_STRINGS, _NUMERIC_LABELS[node.op_type])]
        for attribute in stale:
            node.attribute.remove(attribute)
        node.attribute.append(helper.make_attribute(_NUMERIC_LABELS[node.op_type], numbers))
    if len(graph.node) == count:
        return source
    if isinstance(source, str):
        external_data_helper.load_external_data_for_model(model, str(Path(source).parent))
    serialized: bytes = model.SerializeToString()
    return serialized
