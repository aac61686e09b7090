"""ONNX's node tests against expected.txt. A seeded share is fast, and the rest are slow."""

import zlib

import pytest

from tests.conformance import cases
from tests.versions import HAS_RECENT_SCHEMAS

_FAST_SHARE = 1 / 16
_TARGET = 1620
_EXPECTED = cases.read_expected()


def _parameter(case):
    is_fast = zlib.crc32(case.name.encode()) < _FAST_SHARE * 2**32
    return pytest.param(case, id=case.name, marks=() if is_fast else pytest.mark.slow)


@pytest.mark.parametrize("case", list(map(_parameter, cases.all_cases())))
def test_node(case):
    outcome, expected = cases.run(case), _EXPECTED.get(case.name, cases.PASSED)
    if not HAS_RECENT_SCHEMAS and (outcome.kind == "unloadable" or "needs ORT" in outcome.cause):
        pytest.skip(f"this ORT is too old for the model: {outcome.cause}")
    assert outcome.satisfies(expected), f"{outcome}, but {cases.EXPECTED.name} says {expected}"


def test_the_list_names_real_cases_and_gives_causes():
    assert _EXPECTED.keys() <= {case.name for case in cases.all_cases()}
    assert {each.kind for each in _EXPECTED.values()} <= {"declined", "unloadable", "faulty"}
    assert all(each.cause not in ("", "no reason was given") for each in _EXPECTED.values())


def test_enough_cases_are_held_to_pass():
    assert len(cases.all_cases()) - len(_EXPECTED) >= _TARGET
