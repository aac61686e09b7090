"""How scripts/validate_cuda judges values, times and the output of tests."""

import io
import json

import numpy as np
import pytest

from scripts.validate_cuda import speed, suite, values
from scripts.validate_cuda.job import Job


def status_of(report, *arguments):
    job = Job(io.StringIO(), is_mock=False, test_filter="")
    with job.attempting("part"):
        report(job, "part", *arguments)
    return json.loads(job.reports.getvalue())["status"]


@pytest.mark.parametrize(
    ("element", "status"), [(1.0001, "passed"), (1.001, "FAILED"), (np.nan, "FAILED")]
)
def test_one_wrong_element_fails(element, status):
    actual, expected = np.ones((2, 10_000), np.float32)
    actual[5] = element
    assert status_of(values.report_agreement, actual, expected) == status


@pytest.mark.parametrize(
    ("rival", "seconds", "status"),
    [
        ("a copy", 1.2, "passed"),
        ("a copy", 1.3, "FAILED"),
        ("eager", 0.9, "passed"),
        ("eager", 1.1, "FAILED"),
        ("compiled", 9, "passed"),
    ],
)
def test_a_missed_target_fails(rival, seconds, status, monkeypatch):
    monkeypatch.setattr(speed, "_burst", lambda run, *_: run())
    assert status_of(speed.race, rival, lambda: seconds, lambda: 1, None) == status


@pytest.mark.parametrize(
    ("output", "code", "status"),
    [
        ("test session starts\n3 passed in 1.0s\n= ERROR SUMMARY: 0 errors", 0, "passed"),
        ("test session starts\n3 passed in 1.0s\n= ERROR SUMMARY: 0 errors", 1, "FAILED"),
        ("test session starts\n3 passed in 1.0s\n= RACECHECK SUMMARY: 2 hazards", 0, "FAILED"),
        ("test session starts\n1 failed, 2 passed in 1.0s\nERROR SUMMARY: 0 errors", 0, "FAILED"),
        ("test session starts\n3 passed in 1.0s", 0, "FAILED"),
        ("test session starts\n= ERROR SUMMARY: 0 errors", 0, "FAILED"),
        ("test session starts\n= Error: Device not supported", 1, "not run"),
        ("= Error: process didn't terminate successfully", 0, "not run"),
    ],
    ids=range(8),
)
def test_both_pytest_and_the_sanitizer_must_say_that_all_is_well(output, code, status):
    assert status_of(suite.report_output, output, code, True) == status
