"""Times whole processes, from start to first result, against ORT's CPU provider.

nxrt starts with a full kernel cache (warm), and with an empty one: plainly (cold), with
start="background", and from a compiled model. Each figure is the median over the rounds, in which
the ways take turns. A slower start is paid back after so many runs, at the speed that a paired
benchmark then measures.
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
from nxrt.tools.bench import Method, Nxrt, Ort, compare, runs_to_pay_back

WAYS = ("ort", "cold", "warm", "background", "compiled", "embedded")
MODELS = (
    *("minilm-1x16", "resnet50", "silero-vad", "magika", "ocr-detection", "ocr-recognition"),
    *("unet", "swin", "piper"),
)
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
    session = nxrt.session(model, options, start=way if way == "background" else "blocking")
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


def measure(
    model: Path, feeds: Path, ways: list[str], rounds: int, folder: Path
) -> dict[str, float]:
    """Prints a line for each way, and gives its time as a multiple of ORT's."""
    models, inputs = dict.fromkeys(ways, model), dict(np.load(feeds))
    for way in {"compiled", "embedded"}.intersection(ways):
        output, embed = folder / f"{way}.onnx", way == "embedded"
        models[way] = nxrt.compile(model, output, embed=embed, samples=[inputs])[0]
    # In the background, runs gain nothing until the switch, so no count of them would be right.
    paying = set(ways) - {"ort", "background"}
    # This also fills the cache for the warm start.
    steady = compare(model, inputs, [Ort(), Nxrt()], Method(rounds=5))[1] if paying else None
    if steady and steady.failure:
        sys.exit(f"nxrt failed on {model}: {steady.failure}")
    samples = defaultdict(list)
    for number in range(rounds):
        for way in ways:
            cache = None if way == "warm" else folder / f"cache-{way}-{number}"
            samples[way].append(_start(way, models[way], feeds, cache))
    medians = {way: [*map(statistics.median, zip(*samples[way], strict=True))] for way in ways}
    ort_total, ort_loading, _ = medians["ort"]
    for way, (total, loading, compiled) in medians.items():
        payback = ""
        if steady and way in paying:
            runs = runs_to_pay_back(total - ort_total, steady)
            payback = "never pays back" if runs is None else f"pays back after {runs:,} runs"
        print(
            f"  {way:10} process {total:6.2f} s {total / ort_total:5.2f}x"
            f"   session {loading:6.2f} s {loading / ort_loading:5.1f}x"
            f"   {'compiled' if compiled else '':8}   {payback}".rstrip(),
            flush=True,
        )
    return {way: medians[way][0] / ort_total for way in ways}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.start_times", description=__doc__)
    parser.add_argument("names", nargs="*", default=MODELS)
    parser.add_argument("--ways", nargs="+", choices=WAYS[1:], default=list(WAYS[1:]))
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    ratios, ways = {}, ["ort", *arguments.ways]
    for workload in workloads.select(arguments.names):
        model = workload.model()
        if not isinstance(model, Path):
            parser.error(f"{workload.name} is not a model file")
        print(workload.name)
        with tempfile.TemporaryDirectory() as name:
            np.savez(feeds := Path(name, "feeds.npz"), **workload.feeds())
            ratios[workload.name] = measure(model, feeds, ways, arguments.rounds, Path(name))
    print("all")
    for way in arguments.ways:
        mean = statistics.geometric_mean(each[way] for each in ratios.values())
        worst, name = max((each[way], name) for name, each in ratios.items())
        print(f"  {way:10} geometric mean {mean:5.2f}x   worst {worst:5.2f}x ({name})")


if __name__ == "__main__":
    main()
