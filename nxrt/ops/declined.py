"""The ops that nxrt leaves to ORT on purpose, and what it tells the user about each."""

from nxrt.graph import Graph, Node

_ML = "ai.onnx.ml."

_NAMES_BY_REASON = {
    "the size of its output depends on the data: leave it to ORT, or mask with Where instead": [
        "Compress", "NonZero", "Unique",
    ],
    "the number of boxes depends on the data: leave it to ORT, or end the model before it": [
        "NonMaxSuppression",
    ],
    "the size of the image depends on the data: leave it to ORT, or decode before the model": [
        "ImageDecoder",
    ],
    "it works on text: leave it to ORT, or tokenize before the model": [
        "RegexFullMatch", "StringConcat", "StringNormalizer", "StringSplit", "TfIdfVectorizer",
    ],
    "it works on sequences: leave it to ORT, or use Split, Concat and Scan on tensors": [
        "ConcatFromSequence", "SequenceAt", "SequenceConstruct", "SequenceEmpty", "SequenceErase",
        "SequenceInsert", "SequenceLength", "SequenceMap", "SplitToSequence",
    ],
    "it gives an optional value: leave it to ORT, or pass a tensor and a flag": ["Optional"],
    "it is random: leave it to ORT, or draw the numbers outside and feed them in": [
        "Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform",
        "RandomUniformLike",
    ],
    "it works on maps: leave it to ORT, or export with tensors (zipmap=False in skl2onnx)": [
        _ML + "CastMap", _ML + "DictVectorizer", _ML + "ZipMap",
    ],
    "it maps between strings and numbers: leave it to ORT, or use LabelEncoder on numbers": [
        _ML + "CategoryMapper",
    ],
}  # fmt: skip

REASONS = {name: reason for reason, names in _NAMES_BY_REASON.items() for name in names}
"""By the op's name, which outside `ai.onnx` starts with its domain."""


def differs_from_ort(node: Node, graph: Graph) -> str | None:
    """Why ORT should run a node by default, although it lowers to a result that ONNX allows."""
    remedy = "or claim=all to take it anyway"
    if node.op_type == "TopK" and node.attributes.get("sorted", 1) != 1:
        count = graph.constants.get(node.inputs[1] or "")
        if count is None or (count.read() > 1).any():
            return f"ORT's unsorted results come in an order of its own: set sorted=1, {remedy}"
    if node.op_type == "Celu" and node.attributes.get("alpha") == 0:
        return f"it divides by alpha, which is 0: set another alpha, {remedy}"
    return None
