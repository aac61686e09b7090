"""Races nxrt against the libraries' own predictors: `python -m benchmarks.predictors`.

They run in turn in one process, on two threads. Each figure is a median, in milliseconds.
"""

import statistics
import time
from collections.abc import Callable
from functools import partial

import onnxruntime as ort

import nxrt
from benchmarks.workloads.fitted import converted, estimator, feeds

THREADS = 2
_SECONDS = 0.4
_SPINNING_SECONDS = 0.1


def _milliseconds(run: Callable[[], object]) -> float:
    time.sleep(_SPINNING_SECONDS)  # Until the last entrant's threads rest.
    times, end = [], time.perf_counter() + _SECONDS
    while (start := time.perf_counter()) < end:
        run()
        times.append(time.perf_counter() - start)
    return 1000 * statistics.median(times)


def main() -> None:
    lightgbm, xgboost = estimator("lightgbm").booster_, estimator("xgboost").get_booster()
    xgboost.set_param("nthread", THREADS)
    predictors = {
        "lightgbm": partial(lightgbm.predict, num_threads=THREADS),
        "xgboost": xgboost.inplace_predict,
    }
    options = ort.SessionOptions()
    options.intra_op_num_threads = THREADS
    for name, predict in predictors.items():
        session = nxrt.session(converted(name), options)
        for rows in (1, 256, 10_000):
            fed = feeds(rows)
            own = _milliseconds(partial(predict, fed["X"]))
            ours = _milliseconds(partial(session.run, None, fed))
            print(f"{name}, {rows} rows: its own {own:.3f}, nxrt {ours:.3f}")


if __name__ == "__main__":
    main()
