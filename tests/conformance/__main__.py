"""Runs ONNX's node tests on nxrt with fallback off, and prints those that do not pass."""

import argparse
import faulthandler
import re
import sys
from collections import Counter

import onnxruntime as ort

from tests.conformance import cases


def _parse_arguments():
    parser = argparse.ArgumentParser("python -m tests.conformance", description=__doc__)
    parser.add_argument("op_types", nargs="*", help="run only the tests of these ops")
    parser.add_argument("-k", default="", metavar="REGEX", help="run only the names that match")
    parser.add_argument("--plain", action="store_true", help="leave out expanded functions")
    parser.add_argument("--verbose", action="store_true", help="name each test before it runs")
    parser.add_argument("--update", action="store_true", help=f"rewrite {cases.EXPECTED.name}")
    return parser.parse_args()


def main():
    arguments, expected = _parse_arguments(), cases.read_expected()
    chosen = [
        case
        for case in cases.all_cases()
        if case.op_type in (arguments.op_types or [case.op_type])
        and re.search(arguments.k, case.name)
        and not (arguments.plain and "_expanded" in case.name)
    ]
    counts, surprises = Counter(), 0
    for case in chosen:
        if arguments.verbose:
            print(case.name, flush=True)
        outcome, listed = cases.run(case), expected.get(case.name, cases.PASSED)
        if listed.kind == "faulty" and outcome.satisfies(listed):
            outcome = listed
        elif arguments.update and outcome == cases.PASSED:
            expected.pop(case.name, None)
        elif arguments.update and outcome.kind in ("declined", "unloadable"):
            expected[case.name] = outcome
        else:
            surprises += not outcome.satisfies(listed)
        counts[outcome.kind] += 1
        if outcome != cases.PASSED:
            print(f"{case.name} | {outcome.kind} | {outcome.cause}", flush=True)
    if arguments.update:
        cases.write_expected(expected)
    print(f"{len(chosen)} tests: {dict(counts)}; {surprises} differ from {cases.EXPECTED.name}")
    return bool(surprises) or not chosen


if __name__ == "__main__":
    faulthandler.enable()
    ort.set_default_logger_severity(4)
    sys.exit(main())
