"""What a process does for the benchmark. As a program, it stops after its first token."""

import json
import os
import statistics
import sys
import time
from typing import Any

import numpy as np

PROMPT, NEW = 256, 64
_state: dict[str, Any] = {}


def load(subject: object, folder: str, report: str, threads: int) -> None:
    """On nxrt if there is a `report`, the file to which it adds a line for the session."""
    import onnxruntime_genai as og

    if report:
        import nxrt
        from nxrt.activation.settings import VARIABLE, Settings

        os.environ[VARIABLE] = Settings(report=report).to_json()
        nxrt.enable()
    config, options = og.Config(folder), {"intra_op_num_threads": threads}
    config.overlay(json.dumps({"model": {"decoder": {"session_options": options}}}))
    _state["model"] = og.Model(config)


def prefill(subject: object, tokens: int, sequences: int) -> float:
    """Begins anew with random prompts. Gives the seconds to the first token."""
    import onnxruntime_genai as og

    _state.pop("generator", None)
    parameters, length = og.GeneratorParams(_state["model"]), tokens + NEW + 1
    parameters.set_search_options(
        do_sample=False, batch_size=sequences, min_length=length, max_length=length
    )
    generator = _state["generator"] = og.Generator(_state["model"], parameters)
    prompts = np.random.default_rng(0).integers(100, 30_000, (sequences, tokens), np.int32)
    start = time.perf_counter()
    generator.append_tokens(prompts)
    generator.generate_next_token()
    return time.perf_counter() - start


def decode(subject: object, steps: int) -> float:
    """The median seconds of so many more steps."""
    times = []
    for _ in range(steps):
        start = time.perf_counter()
        _state["generator"].generate_next_token()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


if __name__ == "__main__":
    load(None, sys.argv[1], sys.argv[2], int(sys.argv[3]))
    prefill(None, PROMPT, 1)
    print(time.time())
