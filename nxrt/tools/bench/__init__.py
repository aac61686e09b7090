"""Measures inference engines side by side, each in its own process. Not yet a public API."""

from nxrt.tools.bench.accuracy import relative_error
from nxrt.tools.bench.engines import Engine, Feeds, Nxrt, OpenVino, Ort, parse_engine
from nxrt.tools.bench.paired import Measurement, Method, Speedup, compare

__all__ = [
    "Engine",
    "Feeds",
    "Measurement",
    "Method",
    "Nxrt",
    "OpenVino",
    "Ort",
    "Speedup",
    "compare",
    "parse_engine",
    "relative_error",
]
