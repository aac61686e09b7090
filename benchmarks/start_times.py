"""Times whole processes, from start to first result, against ORT's CPU provider.

nxrt starts with an empty kernel cache (cold), with a full one (warm), and from a compiled model
with an empty one. Each figure is the median over the rounds, in which the ways take turns.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import numpy as np

import nxrt
from benchmarks import workloads

WAYS = ("ort", "cold", "warm", "compiled", "embedded")
_SCRIPT = """
import sys, time, numpy as np, onnxruntime as ort
way, model, feeds = sys.argv[1:]
options = ort.SessionOptions()
options.intra_op_num_threads = 2
start = time.perf_counter()
if way == "ort":
    session = ort.InferenceSession(model, options, providers=["CPUExecutionProvider"])
else:
    import nxrt
    session = nxrt.session(model, options)
loading = time.perf_counter() - start
session.run(None, dict(np.load(feeds)))
print(time.time(), loading, "nxrt.jit.workers" in sys.modules)
"""


def _start(way: str, model: Path, feeds: Path, cache: Path | None) -> tuple[float, float, bool]:
    """The seconds to the first result, those of loading alone, and whether it compiled."""
    environment = os.environ | ({"NXRT_CACHE_DIR": str(cache)} if cache else {})
    command = [sys.executable, "-c", _SCRIPT, way, model, feeds]
    start = time.time()
    end, loading, compiled = subprocess.check_output(command, env=environment).split()
    return float(end) - start, float(loading), compiled == b"True"


def measure(model: Path, feeds: Path, ways: list[str], rounds: int, folder: Path) -> None:
    models = dict.fromkeys(ways, model)
    for way in {"compiled", "embedded"}.intersection(ways):
        models[way] = nxrt.compile(model, folder / f"{way}.onnx", embed=way == "embedded")[0]
    if "warm" in ways:
        _start("warm", model, feeds, None)
    samples = defaultdict(list)
    for number in range(rounds):
        for way in ways:
            cache = None if way == "warm" else folder / f"cache-{way}-{number}"
            samples[way].append(_start(way, models[way], feeds, cache))
    medians = {way: [*map(statistics.median, zip(*samples[way], strict=True))] for way in ways}
    for way, (total, loading, compiled) in medians.items():
        print(
            f"  {way:9} process {total:6.2f} s {total / medians['ort'][0]:5.1f}x"
            f"   session {loading:6.2f} s {loading / medians['ort'][1]:5.1f}x"
            f"{'   imported Numba' if compiled else ''}",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.start_times", description=__doc__)
    parser.add_argument("names", nargs="*", default=["minilm-1x16", "resnet50", "kokoro"])
    parser.add_argument("--ways", nargs="+", choices=WAYS[1:], default=list(WAYS[1:]))
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    for workload in workloads.select(arguments.names):
        model = workload.model()
        if not isinstance(model, Path):
            parser.error(f"{workload.name} is not a model file")
        print(workload.name)
        with tempfile.TemporaryDirectory() as name:
            np.savez(feeds := Path(name, "feeds.npz"), **workload.feeds())
            measure(model, feeds, ["ort", *arguments.ways], arguments.rounds, Path(name))


if __name__ == "__main__":
    main()
