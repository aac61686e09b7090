"""What each number format costs on real tasks: `python -m benchmarks.quality [TASK...]`.

search      MiniLM finds the rest of a standard library docstring from its first paragraph.
perplexity  DistilGPT-2 predicts the language reference that Python ships for `help()`.

Needs the `hub` extra, and the `export` extra to make DistilGPT-2 once.
"""

import argparse
import ast
import dataclasses
import platform
import sysconfig
from collections.abc import Callable, Iterator
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort
from onnx import helper, numpy_helper
from tokenizers import Tokenizer, Truncation

import nxrt
from benchmarks.sources import cached, exported, from_hub
from benchmarks.workload import Array
from benchmarks.workloads.models import minilm
from nxrt import target
from nxrt.dtypes import DType

PAIRS, MOST_TOKENS, BEST = 200, 64, 10
WINDOWS, WINDOW_TOKENS = 32, 64

Row = dict[str, str]


def simulating_bfloat16(model: onnx.ModelProto) -> onnx.ModelProto:
    """Rounds both operands of each product with weights, as `precision=bf16` does.

    Veltkamp's splitting keeps a float32's top 8 bits, and works in opsets that have no bfloat16.
    """
    model.graph.initializer.append(numpy_helper.from_array(np.array(2**16 + 1, "f"), "splitter"))
    constants, nodes = {tensor.name for tensor in model.graph.initializer}, []
    for node in model.graph.node:
        if constants.issuperset(node.input):
            constants.update(node.output)
        elif node.op_type in ("MatMul", "Gemm") and node.input[1] in constants:
            for side in (0, 1):
                x = node.input[side]
                big, gap, rounded = (f"{node.output[0]}/{side}/{step}" for step in range(3))
                nodes += [
                    helper.make_node("Mul", [x, "splitter"], [big]),
                    helper.make_node("Sub", [big, x], [gap]),
                    helper.make_node("Sub", [big, gap], [rounded]),
                ]
                node.input[side] = rounded
        nodes.append(node)
    model.graph.ClearField("node")
    model.graph.node.extend(nodes)
    return model


def _in_int8(name: str, path: Path) -> Path:
    def write(quantized: Path) -> None:
        from onnxruntime.quantization import quantize_dynamic

        model = onnx.load(path)
        model.graph.ClearField("value_info")  # The quantizer transposes weights under their names.
        quantize_dynamic(model, quantized, op_types_to_quantize=["MatMul"], per_channel=True)

    return cached(f"{name}-dynamic-int8", write)


def sessions(name: str, path: Path, threads: int) -> Iterator[tuple[str, ort.InferenceSession]]:
    """The first is the reference."""
    options, cpu = ort.SessionOptions(), target.host()
    options.intra_op_num_threads = threads

    def on_ort(model: Path | bytes) -> ort.InferenceSession:
        return ort.InferenceSession(model, options, providers=["CPUExecutionProvider"])

    yield "float32, on ORT", on_ort(path)
    if dataclasses.replace(cpu, precision="i16").int16_speed > 1:
        yield "`precision=i16`", nxrt.session(path, options, strict=True, precision="i16")
    else:
        print(f"precision=i16 changes nothing on {cpu.name}")
    if DType.bfloat16 in cpu.dot_types:
        yield "`precision=bf16`", nxrt.session(path, options, strict=True, precision="bf16")
    else:
        yield (
            "bfloat16, simulated",
            on_ort(simulating_bfloat16(onnx.load(path)).SerializeToString()),
        )
    yield "dynamic int8", nxrt.session(_in_int8(name, path), options, strict=True)


def _tokenizer(repository: str, most: int | None = None) -> Any:
    tokenizer = Tokenizer.from_file(str(from_hub(repository, "tokenizer.json")))
    tokenizer.padding, tokenizer.truncation = None, Truncation(most) if most else None
    return tokenizer.compile()


def docstring_pairs() -> list[tuple[str, str]]:
    """The first paragraph and the rest, of docstrings from all over the standard library."""
    found: dict[str, str] = {}
    for file in sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py")):
        for node in ast.parse(file.read_bytes()).body:
            if isinstance(node, ast.FunctionDef | ast.ClassDef):
                first, _, rest = (ast.get_docstring(node) or "").partition("\n\n")
                if len(first.split()) >= 5 and len(rest.split()) >= 20:
                    found.setdefault(first, rest)
    pairs = list(found.items())
    return [pairs[i * len(pairs) // PAIRS] for i in range(PAIRS)]


def _error(values: Array, reference: Array) -> str:
    return f"{np.linalg.norm(values - reference) / np.linalg.norm(reference):.1e}"


def search(threads: int) -> Iterator[Row]:
    tokenizer = _tokenizer("Xenova/all-MiniLM-L6-v2", MOST_TOKENS)
    texts = [np.array([tokenizer.encode(x).ids]) for pair in docstring_pairs() for x in pair]

    def embed(session: ort.InferenceSession, ids: Array) -> Array:
        feeds = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
        mean = session.run(None, feeds)[0][0].mean(0)
        return np.asarray(mean / np.linalg.norm(mean))

    reference = None
    for label, session in sessions("minilm", minilm(), threads):
        vectors = np.stack([embed(session, ids) for ids in texts])
        order = np.argsort(-vectors[0::2] @ vectors[1::2].T)
        reference = reference or (vectors, order)
        ranks, same = 1 + (order == np.arange(PAIRS)[:, None]).argmax(1), order == reference[1]
        yield {
            "Format": label,
            "Mean reciprocal rank": f"{np.mean(1 / ranks):.4f}",
            "Same best match": f"{same[:, 0].mean():.1%}",
            f"Same best {BEST}, in order": f"{same[:, :BEST].all(1).mean():.1%}",
            "Error of the embeddings": _error(vectors, reference[0]),
        }


def perplexity(threads: int) -> Iterator[Row]:
    text = " ".join(" ".join(topics[name] for name in sorted(topics)).split())
    ids = np.array(_tokenizer("distilbert/distilgpt2").encode(text).ids)
    starts = np.linspace(0, len(ids) - WINDOW_TOKENS - 1, WINDOWS).astype(int)

    def predict(session: ort.InferenceSession, start: int) -> tuple[Array, Array]:
        """For each position, the surprise at the next token, and the likeliest one."""
        given, wanted = (ids[start + i : start + i + WINDOW_TOKENS] for i in (0, 1))
        feeds = {"input_ids": given[None], "attention_mask": np.ones_like(given[None])}
        logits = session.run(None, feeds)[0][0]
        logits -= logits.max(1, keepdims=True)
        totals = np.exp(logits).sum(1, dtype=np.float64)
        return np.log(totals) - logits[np.arange(WINDOW_TOKENS), wanted], logits.argmax(1)

    reference = None
    for label, session in sessions("distilgpt2", exported("distilgpt2"), threads):
        parts = zip(*(predict(session, start) for start in starts), strict=True)
        surprise, likeliest = map(np.concatenate, parts)
        reference = reference or (surprise, likeliest)
        yield {
            "Format": label,
            "Perplexity": f"{np.exp(surprise.mean()):.2f}",
            "Same likeliest token": f"{np.mean(likeliest == reference[1]):.1%}",
            "Mean change of a log-probability": f"{abs(surprise - reference[0]).mean():.1e}",
        }


TASKS: dict[str, Callable[[int], Iterator[Row]]] = {"search": search, "perplexity": perplexity}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("tasks", nargs="*", metavar="TASK", help="both, unless given")
    parser.add_argument("--threads", type=int, default=2)
    arguments = parser.parse_args()
    if unknown := set(arguments.tasks) - set(TASKS):
        parser.error(f"unknown task {min(unknown)!r}; valid tasks: {', '.join(TASKS)}")
    print(f"Texts of Python {platform.python_version()}, on {target.host().name}")
    for name in arguments.tasks or TASKS:
        for number, row in enumerate(TASKS[name](arguments.threads)):
            if number == 0:
                print(f"\n| {' | '.join(row)} |\n|---|{'--:|' * (len(row) - 1)}")
            print(f"| {' | '.join(row.values())} |", flush=True)


if __name__ == "__main__":
    main()
