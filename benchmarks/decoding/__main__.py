"""Races ORT and nxrt on SmolLM2-135M through onnxruntime-genai, and prints a table in Markdown.

A prompt has 256 tokens, and 64 follow it. Each side has a process of its own, which is stopped
while the other runs, and a speed-up is the median of the paired ratios. The first token is timed
from the start of a process, with a warm cache. llama.cpp runs apart, if it is given.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from pathlib import Path

import onnx

from benchmarks.decoding import generating
from benchmarks.decoding.generating import NEW, PROMPT
from benchmarks.sources import genai_model
from nxrt import primitives
from nxrt.compiler.cpu.gemm.exact_halves import exact_half_type
from nxrt.tools.bench.paired import Method, Speedup
from nxrt.tools.bench.subject import Subject
from nxrt.tools.bench.worker import Worker
from nxrt.tools.limits import memory_peak_gbps

_WEIGHTS = "int4", "fp32"
_STEPS = 8
_LONG = 4096
_BATCHES, _BATCH_PROMPT = (4, 16), 64
_PARTS = "start", "short", "long", "batches"
_HEADER = "| Weights | Measure | ORT | nxrt | Ratio |\n|---|---|--:|--:|--:|"

Times = list[list[float]]
Row = tuple[str, ...]


def _in_turn(rounds: int, measure: Callable[[int], float]) -> Times:
    times: Times = [[], []]
    for number in range(rounds):
        for side in (number % 2, 1 - number % 2):
            times[side].append(measure(side))
    return times


def _rates(label: str, tokens: int, times: Times) -> Row:
    ratio = Speedup.of(times[1], times[0])
    rates = (f"{tokens / statistics.median(each):.0f}" for each in times)
    return f"{label}, tokens/s", *rates, f"{ratio.median:.2f}x ({ratio.low:.2f}–{ratio.high:.2f})"


def _costs(label: str, theirs: float, ours: float, digits: int) -> Row:
    return label, f"{theirs:.{digits}f}", f"{ours:.{digits}f}", f"{ours / theirs:.2f} of ORT's"


def _first_token(folder: Path, report: str, threads: int) -> float:
    command = [sys.executable, generating.__file__, str(folder), report, str(threads)]
    start = time.time()
    return float(subprocess.check_output(command)) - start


def _bytes_per_token(folder: Path) -> tuple[int, int]:
    """What a step must read on ORT and on nxrt: the products' weights, and the cache."""
    graph = onnx.load(folder / "model.onnx").graph
    read = {name for node in graph.node if "MatMul" in node.op_type for name in node.input}
    decoder = json.loads((folder / "genai_config.json").read_text())["model"]["decoder"]
    heads = decoder["num_hidden_layers"] * decoder["num_key_value_heads"]
    theirs = ours = 2 * heads * (PROMPT + NEW // 2) * decoder["head_size"] * 4
    for values in (onnx.numpy_helper.to_array(x) for x in graph.initializer if x.name in read):
        is_halved = values.dtype.kind == "f" and exact_half_type(primitives.constant(values), 1)
        theirs, ours = theirs + values.nbytes, ours + values.nbytes // (2 if is_halved else 1)
    return theirs, ours


def measure(folder: Path, parts: list[str], threads: int, rounds: int) -> Iterator[Row]:
    with ExitStack() as cleanup:
        report = cleanup.enter_context(tempfile.NamedTemporaryFile())
        reports = "", report.name
        _first_token(folder, report.name, threads)  # Fills the cache.
        if (record := json.load(report)).get("claimed") != record.get("nodes", 0):
            raise SystemExit(f"nxrt did not run the whole of {folder}: {record}")
        if "start" in parts:
            times = _in_turn(rounds, lambda side: _first_token(folder, reports[side], threads))
            theirs, ours = map(statistics.median, times)
            yield _costs("First token, s", theirs, ours, 2)
        workers = [cleanup.enter_context(closing(Worker(Method.timeout_seconds))) for _ in reports]
        for worker, path in zip(workers, reports, strict=True):
            worker.call(generating.load, str(folder), path, threads)

        def prefill(rounds: int, *sizes: int) -> Times:
            return _in_turn(rounds, lambda side: workers[side].call(generating.prefill, *sizes))

        def decode() -> Times:
            return _in_turn(NEW // _STEPS, lambda x: workers[x].call(generating.decode, _STEPS))

        if "short" in parts:
            yield _rates("Prefill", PROMPT, prefill(rounds, PROMPT, 1))
            yield _rates("Decoding", 1, times := decode())
            peak = memory_peak_gbps(threads)
            speeds = zip(_bytes_per_token(folder), map(statistics.median, times), strict=True)
            shares = (f"{size / seconds / 1e9 / peak:.0%}" for size, seconds in speeds)
            yield f"Decoding, share of {peak:.0f} GB/s", *shares, ""
            theirs, ours = (worker.call(Subject.peak_bytes) / 2**20 for worker in workers)
            yield _costs("Peak memory, MiB", theirs, ours, 0)
        if "long" in parts:
            yield _rates(f"Prefill of {_LONG:,}", _LONG, prefill(1, _LONG, 1))
            yield _rates(f"Decoding after {_LONG:,}", 1, decode())
        for count in _BATCHES if "batches" in parts else ():
            prefill(1, _BATCH_PROMPT, count)
            yield _rates(f"Decoding {count} sequences after {_BATCH_PROMPT}", count, decode())


def llama_rates(program: str, gguf: str, threads: int, rounds: int) -> list[float]:
    """The tokens per second of prefill and of decoding."""
    command = [program, "-m", gguf, "-t", str(threads), "-r", str(rounds), "-o", "json"]
    tests = ["-p", str(PROMPT), "-n", "0"], ["-p", "0", "-n", str(NEW), "-d", str(PROMPT)]
    results = (json.loads(subprocess.check_output(command + test)) for test in tests)
    return [statistics.median(result["samples_ts"]) for [result] in results]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.decoding", description=__doc__)
    parser.add_argument("--weights", nargs="*", choices=_WEIGHTS, default=_WEIGHTS)
    parser.add_argument("--parts", nargs="+", choices=_PARTS, default=_PARTS)
    parser.add_argument("--threads", type=int, default=Method.threads, help="default: %(default)s")
    parser.add_argument("--rounds", type=int, default=5, help="default: %(default)s")
    parser.add_argument("--llama-bench", metavar="PATH", help="llama.cpp's, built for this CPU")
    parser.add_argument("--gguf", nargs="+", default=(), metavar="FILE", help="its models")
    arguments = parser.parse_args()
    sizes = arguments.threads, arguments.rounds
    if min(sizes) < 1:
        parser.error("--threads and --rounds must be at least 1")
    if bool(arguments.llama_bench) != bool(arguments.gguf):
        parser.error("--llama-bench and --gguf must be given together")
    print(_HEADER, flush=True)
    for weights in arguments.weights:
        for row in measure(genai_model(weights), arguments.parts, *sizes):
            print(f"| {' | '.join((weights, *row))} |", flush=True)
    if arguments.gguf:
        print("\n| llama.cpp | Prefill, tokens/s | Decoding, tokens/s |\n|---|--:|--:|")
    for gguf in arguments.gguf:
        prefill, decoding = llama_rates(arguments.llama_bench, gguf, *sizes)
        print(f"| {Path(gguf).stem} | {prefill:.0f} | {decoding:.0f} |", flush=True)


if __name__ == "__main__":
    main()
