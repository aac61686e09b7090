"""Measures inference engines side by side, each in its own process. Not yet a public API."""

# ruff: noqa: F401
# mypy: implicit-reexport

from nxrt.tools.bench.accuracy import relative_error
from nxrt.tools.bench.engines import Engine, Feeds, Nxrt, OpenVino, Ort, parse_engine
from nxrt.tools.bench.paired import Measurement, Method, Speedup, compare, runs_to_pay_back
