"""An ONNX Runtime plugin execution provider written in Python, on Numba kernels."""

import importlib
from typing import TYPE_CHECKING, Any

from nxrt._version import VERSION
from nxrt.system.forks import delaying_forks

if TYPE_CHECKING:
    from nxrt.activation.switch import disable, enable
    from nxrt.ep.ahead_of_time import compatibility, compile, public_key
    from nxrt.ep.sessions import (
        get_ep_name,
        get_ep_names,
        get_library_path,
        register,
        session,
        unregister,
        wait,
    )
    from nxrt.extend.plugins import get_include, load_plugin
    from nxrt.extend.python import elementwise, kernel
    from nxrt.tools.benchmarking import bench
    from nxrt.tools.checking import check
    from nxrt.tools.explaining import explain
    from nxrt.tools.profiling import profile

__version__ = VERSION

__all__ = [
    "__version__",
    "bench",
    "check",
    "compatibility",
    "compile",
    "disable",
    "elementwise",
    "enable",
    "explain",
    "get_ep_name",
    "get_ep_names",
    "get_include",
    "get_library_path",
    "kernel",
    "load_plugin",
    "profile",
    "public_key",
    "register",
    "session",
    "unregister",
    "wait",
]

# These are imported on first use, which keeps `import nxrt` and `nxrt exec` light.
_MODULES = {
    "get_ep_name": "nxrt.ep.sessions",
    "get_ep_names": "nxrt.ep.sessions",
    "get_library_path": "nxrt.ep.sessions",
    "register": "nxrt.ep.sessions",
    "session": "nxrt.ep.sessions",
    "unregister": "nxrt.ep.sessions",
    "wait": "nxrt.ep.sessions",
    "enable": "nxrt.activation.switch",
    "disable": "nxrt.activation.switch",
    "compatibility": "nxrt.ep.ahead_of_time",
    "compile": "nxrt.ep.ahead_of_time",
    "public_key": "nxrt.ep.ahead_of_time",
    "elementwise": "nxrt.extend.python",
    "kernel": "nxrt.extend.python",
    "get_include": "nxrt.extend.plugins",
    "load_plugin": "nxrt.extend.plugins",
    "bench": "nxrt.tools.benchmarking",
    "check": "nxrt.tools.checking",
    "explain": "nxrt.tools.explaining",
    "profile": "nxrt.tools.profiling",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'nxrt' has no attribute {name!r}")
    with delaying_forks():  # A child would wait for ever for the module's import lock.
        globals()[name] = found = getattr(importlib.import_module(_MODULES[name]), name)
    return found


def __dir__() -> list[str]:
    return list(__all__)
