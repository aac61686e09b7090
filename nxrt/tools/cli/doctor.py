"""Tests each part of the installation."""

from __future__ import annotations

import importlib.metadata
import platform
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from nxrt import target
from nxrt.ep import sessions
from nxrt.errors import NxrtError
from nxrt.jit import store
from nxrt.jit.cuda import toolkit
from nxrt.runtime import cuda
from nxrt.system.machine import is_untried, require_supported
from nxrt.tools.models import session_options
from nxrt.tools.report.wording import byte_size, counted, one_line

Status = Literal["ok", "missing", "broken"]
"""nxrt works without a part that is missing."""


@dataclass(frozen=True)
class Finding:
    subject: str
    status: Status
    detail: str


def examine() -> list[Finding]:
    basics = [_finding("Platform", _platform), _finding("Packages", _packages)]
    if is_untried():
        basics.append(self_test := _finding("Self-test", _self_test))
        if self_test.status == "broken":
            return basics  # The rest would repeat its output.
    return [
        *basics,
        _finding("ONNX Runtime", _runtime),
        _finding("CPU", _processor),
        _finding("Kernel cache", _cache, otherwise="missing"),
        _finding("Test run", _test_run),
        *([_finding("CUDA compiler", _cuda_compiler, "missing")] if toolkit.is_installed() else []),
        _finding("CUDA", _cuda, "broken" if cuda.devices() else "missing"),
    ]


def _finding(subject: str, test: Callable[[], str], otherwise: Status = "broken") -> Finding:
    try:
        return Finding(subject, "ok", test())
    except Exception as error:
        return Finding(subject, otherwise, one_line(str(error)))


def _platform() -> str:
    require_supported()
    return f"Python {platform.python_version()}, {platform.system()} {platform.machine()}"


def _packages() -> str:
    """Imports the dependencies, which reveals a clash of versions that their metadata would not."""
    names = "numba", "llvmlite", "numpy", "onnx"
    return ", ".join(f"{name} {importlib.import_module(name).__version__}" for name in names)


def _self_test() -> str:
    sessions.require_usable()
    return "passed, on a system that nxrt's own tests have never run on"


def _runtime() -> str:
    import onnxruntime

    wheels = sorted(set(importlib.metadata.packages_distributions().get("onnxruntime", ())))
    if len(wheels) > 1:
        raise NxrtError(
            f"{' and '.join(wheels)} overwrite each other: uninstall them all, and install one"
        )
    sessions.register()
    return f"{onnxruntime.__version__}, with {sessions.get_ep_name()} registered"


def _processor() -> str:
    return f"{target.host().name}, {counted(target.core_count(), 'core')}"


def _cache() -> str:
    try:
        found = store.summary()
    except OSError as error:
        raise NxrtError(f"{error}: set NXRT_CACHE_DIR, or each process compiles anew") from None
    return f"{found.folder}, {byte_size(found.bytes)}"


def _test_run(**options: Any) -> str:
    import onnx.parser

    model = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["": 17]> g (float[N] x) => (float[N] y) { y = Mul(x, x) }'
    )
    x = np.arange(100, dtype=np.float32)
    [y] = sessions.session(model, session_options(), strict=True, **options).run(None, {"x": x})
    if not np.array_equal(y, x * x):
        raise NxrtError("a kernel gave wrong values: run `nxrt cache clear`")
    return "a kernel ran through ORT and gave the right values"


def _cuda_compiler() -> str:
    nvvm = toolkit.require_compiler()["nvvm"]
    packages = ", ".join(f"{name} {version}" for name, version in toolkit.releases().items())
    return f"{packages}; NVVM is {nvvm}"


def _cuda() -> str:
    if lacking := cuda.missing():
        raise NxrtError("; ".join(lacking))
    return f"on {cuda.devices()[0].name}, {_test_run(device='cuda')}"
